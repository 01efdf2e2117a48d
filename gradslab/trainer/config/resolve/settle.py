"""The run's model, wherever it is defined, and a notice for each model flag that then changes nothing."""

from collections.abc import Iterator
from dataclasses import replace

from gradslab.data import Tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.adopt import adopt_model
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.resolve.model import resolve_model
from gradslab.trainer.config.schema import BatchConfig

_SCALING = "rope_scaling_factor low_freq_factor high_freq_factor original_max_position_embeddings"
_ROPE = f"""rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling
    rope_scaling_type {_SCALING}"""


def settle_model(
    flags: Flags, tokenizer: Tokenizer, defined: ModelConfig | None, source: str, notify: Notify
) -> ModelConfig:
    """`defined` is the model of the checkpoint or folder `source`, if the flags are not to define it."""
    if flags.pre_tockens and flags.pre_tockens < flags.seq_length - 1:
        raise UsageError(
            f"--pre-tockens {flags.pre_tockens} is below the sequence length. Remove it, or ask for a window"
            " with --sliding-window."
        )
    sized = _with_extra_rows(flags, tokenizer)
    if defined:
        model = adopt_model(defined, source, sized, tokenizer, notify)
    else:
        model = resolve_model(sized, tokenizer.vocab_size, notify)
    for keys, reason in _unused(sized, model, tokenizer, adopted=defined is not None):
        if given := [flags.spellings[key] for key in keys.split() if key in sized.given]:
            notify(f"{' and '.join(given)} {'have' if given[1:] else 'has'} no effect {reason}.")
    return model


def _with_extra_rows(flags: Flags, tokenizer: Tokenizer) -> Flags:
    if not flags.extra_vocab_size or flags.pad_vocab_size_to:
        return flags
    rows = tokenizer.vocab_size - tokenizer.added_tokens + flags.extra_vocab_size
    return replace(
        flags,
        given={**flags.without("extra_vocab_size").given, "pad_vocab_size_to": rows},
        spellings={**flags.spellings, "pad_vocab_size_to": "--extra-vocab-size"},
    )


def _unused(
    flags: Flags, model: ModelConfig, tokenizer: Tokenizer, adopted: bool
) -> Iterator[tuple[str, str]]:
    """Settings that this run does not read, and why. Upstream ignores them too, so they are not refused."""
    if not model.rotary_size:
        yield _ROPE, "without --position-embedding-type rope"
    elif not model.rope_scaling:
        yield _SCALING, "without --use-rope-scaling or --rope-scaling-type llama3"
    if model.rotary_size and not model.position_table and flags.position_embedding_type != "rope":
        yield "position_embedding_type", "beside --use-rotary-position-embeddings"
    if flags.window_size is None and flags.sliding_window is None:
        yield "window_attn_skip_freq", "without --window-size"
    if flags.num_key_value_heads not in (None, flags.num_query_groups) and flags.group_query_attention:
        yield "num_query_groups", "beside --num-key-value-heads"
    if model.activation != "gelu_tanh":
        gelu = model.activation == "gelu"
        yield "openai_gelu", "in current Megatron, so GELU keeps its erf form" if gelu else "without GELU"
    # Some versions of NullTokenizer put the end id after --vocab-size others.
    if flags.vocab_size not in (tokenizer.vocab_size, tokenizer.vocab_size - (not tokenizer.reads_prose)):
        yield (
            "vocab_size",
            f"with {tokenizer.name}, which has {tokenizer.vocab_size} ids. --padded-vocab-size sets the rows",
        )
    if flags.pad_vocab_size_to or adopted:
        rows = f"since the model has exactly {model.padded_vocab_size} embedding rows"
        yield "extra_vocab_size", rows
        if model.padded_vocab_size % flags.make_vocab_size_divisible_by:
            yield "make_vocab_size_divisible_by", rows


def settle_documents(batch: BatchConfig, model: ModelConfig, flags: Flags, notify: Notify) -> BatchConfig:
    """What the flags that keep documents apart mean, where upstream does not do what they say."""
    unmasked = "no_create_attention_mask_in_dataloader" in flags.given and DIALECTS[flags.dialect] is HEAD
    if batch.reset_attention_mask and unmasked:
        notify(
            "Attention stays within documents here, while Megatron ignores --reset-attention-mask beside"
            " --no-create-attention-mask-in-dataloader. To match its losses, remove --reset-attention-mask."
        )
    if not batch.reset_position_ids or batch.reset_attention_mask:
        return batch
    if DIALECTS[flags.dialect].mindspeed:
        notify(
            "As in MindSpeed-LLM up to 2.1, --reset-position-ids also keeps attention within documents. If"
            " the script is for a later version, where rope ignores the flag, remove it."
        )
        return replace(batch, reset_attention_mask=True)
    if model.position_table:
        return batch
    notify(
        "As in Megatron, --reset-position-ids has no effect without a learned position table. For attention"
        " within documents, which MindSpeed-LLM up to 2.1 means by it, add --reset-attention-mask."
    )
    return replace(batch, reset_position_ids=False)
