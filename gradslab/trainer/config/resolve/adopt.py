"""A model that a checkpoint or a Hugging Face folder defines, and what flags may say about it."""

from dataclasses import replace
from typing import Any

from gradslab.data import Tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.resolve.model import resolve_windows


def adopt_model(
    model: ModelConfig, source: str, flags: Flags, tokenizer: Tokenizer, notify: Notify
) -> ModelConfig:
    """The flags may change its dropout, z-loss and context, and must agree with the rest."""
    if not model.position_table:
        model = replace(model, max_positions=flags.max_position_embeddings or model.max_positions)
    differing = [
        flags.spellings[key] + ("" if isinstance(value, bool) else f" (it has {value})")
        for key, value in _as_flags(model, flags).items()
        if flags.given.get(key, value) != value
    ] + _differing_windows(model, source, flags, notify)
    if differing:
        raise UsageError(f"The model of {source} does not match {', '.join(differing)}. Remove those flags.")
    if tokenizer.vocab_size > model.padded_vocab_size:
        raise UsageError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model of {source} has only"
            f" {model.padded_vocab_size} embedding rows. Use the model's own tokenizer."
        )
    named = any((flags.tokenizer_type, flags.vocab_file, flags.merge_file, flags.tokenizer_model))
    if model.hub and source == flags.init_from_hf and (not named or flags.tokenizer_model == source):
        model = replace(model, hub=replace(model.hub, eod=tokenizer.eod))
    if "hidden_dropout" in flags.given:
        model = replace(model, hidden_dropout=flags.hidden_dropout, embedding_dropout=None)
    return replace(
        model,
        attention_dropout=flags.given.get("attention_dropout", model.attention_dropout),
        z_loss=flags.given.get("z_loss_strength", model.z_loss),
    )


def _as_flags(model: ModelConfig, flags: Flags) -> dict[str, Any]:
    """The value that each model flag must have if it is to describe `model`."""
    scaling, (qkv_bias, out_bias, _) = model.rope_scaling, model.biases
    positions = "rope" if model.rotary_size else "learned_absolute" if model.position_table else "none"
    values = {
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_heads,
        "ffn_hidden_size": model.ffn_hidden_size,
        "kv_channels": model.head_size,
        "num_query_groups": model.num_kv_heads,
        "num_key_value_heads": model.num_kv_heads,
        "group_query_attention": model.num_kv_heads < model.num_heads or "num_query_groups" in flags.given,
        "max_position_embeddings": model.max_positions,
        "position_embedding_type": positions,
        "use_rotary_position_embeddings": model.rotary_size > 0,
        "position_table": model.position_table,
        "rotary_base": model.rotary_base,
        "rotary_percent": model.rotary_size / model.head_size,
        "rotary_interleaved": model.rotary_interleaved,
        "rotary_seq_len_interpolation_factor": model.rope_interpolation,
        "use_rope_scaling": scaling is not None,
        "rope_scaling_type": scaling and "llama3",
        "normalization": model.normalization,
        "norm_epsilon": model.norm_epsilon,
        "apply_layernorm_1p": model.norm_offset,
        "swiglu": model.activation == "swiglu",
        "squared_relu": model.activation == "squared_relu",
        "openai_gelu": model.activation == "gelu_tanh",
        "gelu_fusion": model.activation == "gelu_tanh",
        "bias": model.bias,
        "qkv_bias": qkv_bias,
        "out_bias": out_bias,
        "qk_layernorm": model.qk_norm,
        "tied": model.tied,
        "pad_vocab_size_to": model.padded_vocab_size,
        "rope_scaling_factor": scaling and scaling.factor,
    }
    tuning = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    return values | {key: scaling and getattr(scaling, key) for key in tuning}


def _differing_windows(model: ModelConfig, source: str, flags: Flags, notify: Notify) -> list[str]:
    keys = [key for key in ("window_size", "sliding_window") if key in flags.given]
    if not keys:
        return []
    flag, (window, full_layers) = flags.spellings[keys[0]], resolve_windows(flags, model.num_layers)
    if window and model.window and window == model.window + 1:  # Scripts copy the number from config.json.
        notify(f"{flag} means {window} tokens with the query's own; the run keeps {source}'s {model.window}.")
    elif window != model.window:
        return [f"{flag} (it has {model.window and model.window - 1})"]
    if full_layers != model.full_layers:
        pattern = ",".join("1" if own else "0" for own in model.windows)
        return [
            f"{flags.spellings.get('window_attn_skip_freq', flag)} (its layers have windows at [{pattern}])"
        ]
    return []
