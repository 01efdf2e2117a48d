"""The model that a command line means, in its dialect."""

from gradslab.errors import UsageError
from gradslab.tensors import round_up
from gradslab.trainer.config.architecture import Activation, ModelConfig, RopeScaling
from gradslab.trainer.config.dialects import ASCENDSPEED_08, DIALECTS, MEGATRON_2306
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.parser import model_parallel_sizes
from gradslab.trainer.config.resolve.common import Notify, at_most_one


def resolve_model(flags: Flags, vocab_size: int, notify: Notify) -> ModelConfig:
    if DIALECTS[flags.dialect] is ASCENDSPEED_08 and flags.family == "llama":
        if flags.hidden_dropout or flags.attention_dropout:
            notify(f"As in {flags.dialect}, the Llama model has no dropout, whatever the flags say.")
        flags = flags.without("hidden_dropout", "attention_dropout")
    at_most_one(flags, "swiglu", "squared_relu")
    if flags.squared_relu:
        flags = flags.with_defaults(swiglu=False)
    head_size = _head_size(flags)
    window, full_layers = resolve_windows(flags, flags.num_layers)
    rope = flags.position_embedding_type == "rope" or flags.use_rotary_position_embeddings
    rope_keeps_table = DIALECTS[flags.dialect] is MEGATRON_2306 and flags.position_embedding_type != "rope"
    table = flags.position_table and flags.position_embedding_type != "none"
    return ModelConfig(
        num_layers=flags.num_layers,
        hidden_size=flags.hidden_size,
        num_heads=flags.num_attention_heads,
        num_kv_heads=_kv_heads(flags, notify),
        head_size=head_size,
        ffn_hidden_size=_ffn_size(flags, notify),
        vocab_size=vocab_size,
        padded_vocab_size=_padded_vocab_size(flags, vocab_size),
        max_positions=flags.max_position_embeddings or flags.seq_length,
        position_table=table and (not rope or rope_keeps_table),
        rotary_size=_rotary_size(flags, head_size) if rope else 0,
        rotary_base=flags.rotary_base,
        rope_scaling=_rope_scaling(flags),
        rope_interpolation=flags.rotary_seq_len_interpolation_factor if rope else 1.0,
        rotary_interleaved=rope and flags.rotary_interleaved,
        window=window,
        full_layers=full_layers,
        normalization=flags.normalization,
        norm_epsilon=flags.norm_epsilon,
        norm_offset=flags.apply_layernorm_1p,
        activation=_activation(flags),
        bias=flags.bias,
        qkv_bias=flags.qkv_bias and not flags.bias,
        out_bias=flags.out_bias and not flags.bias,
        qk_norm=flags.qk_layernorm,
        tied=flags.tied,
        hidden_dropout=flags.hidden_dropout,
        attention_dropout=flags.attention_dropout,
        init_std=flags.init_method_std,
        z_loss=flags.z_loss_strength,
    )


def _activation(flags: Flags) -> Activation:
    if flags.swiglu or flags.squared_relu:
        return "swiglu" if flags.swiglu else "squared_relu"
    asked = flags.openai_gelu and not DIALECTS[flags.dialect].head
    return "gelu_tanh" if asked or (flags.bias and flags.gelu_fusion) else "gelu"


def _rope_scaling(flags: Flags) -> RopeScaling | None:
    at_most_one(flags, "use_rope_scaling", "rope_scaling_type")
    if not (flags.use_rope_scaling or flags.rope_scaling_type):
        return None
    low, high = flags.low_freq_factor, flags.high_freq_factor
    if low >= high:
        raise UsageError(f"--low-freq-factor {low:g} must be below --high-freq-factor {high:g}. Change one.")
    return RopeScaling(flags.rope_scaling_factor, low, high, flags.original_max_position_embeddings)


def resolve_windows(flags: Flags, layers: int) -> tuple[int | None, tuple[int, ...]]:
    """The window, and the layers without it. Both upstreams count only the tokens before the query."""
    if flags.window_size is not None and flags.sliding_window is not None:
        raise UsageError("--window-size and --sliding-window exclude each other. Keep one.")
    earlier, pattern = flags.sliding_window or flags.window_size, flags.window_attn_skip_freq
    if earlier in (None, -1):
        return None, ()
    if not isinstance(pattern, list):
        pattern = [layer % pattern if pattern else 1 for layer in range(1, layers + 1)]
    if len(pattern) != layers:
        raise UsageError(
            f"--window-attn-skip-freq lists {len(pattern)} layers, and the model has {layers}. List them all."
        )
    full_layers = tuple(layer for layer, windowed in enumerate(pattern) if not windowed)
    return (earlier + 1, full_layers) if any(pattern) else (None, ())


def _head_size(flags: Flags) -> int:
    if flags.kv_channels is None and flags.hidden_size % flags.num_attention_heads:
        raise UsageError(
            f"--hidden-size {flags.hidden_size} is not a multiple of --num-attention-heads"
            f" {flags.num_attention_heads}. Change one, or give the width of a head with --kv-channels."
        )
    return flags.kv_channels or flags.hidden_size // flags.num_attention_heads


def _kv_heads(flags: Flags, notify: Notify) -> int:
    heads = flags.num_attention_heads
    if "num_query_groups" in flags.given and not flags.group_query_attention:
        notify("As in Megatron, --num-query-groups counts only with --group-query-attention.")
    groups = flags.num_key_value_heads or (flags.num_query_groups if flags.group_query_attention else heads)
    if heads % groups:
        flag = "--num-key-value-heads" if flags.num_key_value_heads else "--num-query-groups"
        raise UsageError(f"--num-attention-heads {heads} is not a multiple of {flag} {groups}. Change one.")
    return groups


def _ffn_size(flags: Flags, notify: Notify) -> int:
    dialect = DIALECTS[flags.dialect]
    # AscendSpeed's models are gated without the flag, and then keep the width of 4h.
    if not flags.swiglu or (dialect.ascendspeed and "swiglu" not in flags.given):
        return flags.ffn_hidden_size or 4 * flags.hidden_size
    narrowed = 8 * flags.hidden_size // 3 // 64 * 64
    if flags.ffn_hidden_size and (dialect is not MEGATRON_2306 or "swiglu" not in flags.given):
        return flags.ffn_hidden_size
    if not narrowed:
        raise UsageError("With --swiglu, a hidden size below 24 leaves no MLP. Give --ffn-hidden-size.")
    if flags.ffn_hidden_size not in (None, narrowed):
        notify(f"As in {dialect.name}, --swiglu replaces --ffn-hidden-size with {narrowed}.")
    return narrowed


def _rotary_size(flags: Flags, head_size: int) -> int:
    size = int(head_size * flags.rotary_percent)
    if size == 0 or size % 2:
        raise UsageError(
            f"Rope turns pairs of dimensions, but would get {size} of a head's {head_size}."
            " Change --rotary-percent or the width of a head."
        )
    return size


def _padded_vocab_size(flags: Flags, vocab_size: int) -> int:
    # The padding takes part in the softmax, so a tensor-parallel script keeps its own.
    multiple = flags.make_vocab_size_divisible_by * model_parallel_sizes(flags)[0]
    rows = flags.pad_vocab_size_to or round_up(vocab_size, multiple)
    if rows < vocab_size:
        flag = flags.spellings["pad_vocab_size_to"]
        raise UsageError(f"{flag} gives {rows} rows, below the tokenizer's {vocab_size} ids. Raise it.")
    return rows
