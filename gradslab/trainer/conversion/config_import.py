"""A model from a Transformers config's `to_dict()`. Keys that would change the result are read or refused."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import Activation, HubSettings, ModelConfig, RopeScaling
from gradslab.trainer.conversion.families import ARCHITECTURES

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "squared_relu",
}


def imported_config(config: Mapping[str, Any], generation: dict[str, Any] | None) -> ModelConfig:
    family = config["model_type"]
    if family not in ARCHITECTURES:
        raise UsageError(f"its model_type is {family!r}, and only {', '.join(ARCHITECTURES)} are supported")
    _require(config, quantization_config=None, is_causal=True, per_layer_config=None)
    model = _from_gpt2(config) if family == "gpt2" else _from_llama(config)
    ids = {key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    named = {key: value for key, value in ids.items() if value is not None}
    return replace(model, hub=HubSettings(family, named, generation))


def _require(config: Mapping[str, Any], **values: Any) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            raise UsageError(f"it has {key}={config[key]!r}, and only {value!r} is supported")


def _from_gpt2(config: Mapping[str, Any]) -> ModelConfig:
    _require(
        config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    if config["activation_function"] not in _ACTIVATIONS:
        raise UsageError(
            f"its activation_function is {config['activation_function']!r}, and only"
            f" {', '.join(_ACTIVATIONS)} are supported"
        )
    return ModelConfig(
        num_layers=config["n_layer"],
        hidden_size=config["n_embd"],
        num_heads=config["n_head"],
        num_kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        ffn_hidden_size=config["n_inner"] or 4 * config["n_embd"],
        vocab_size=config["vocab_size"],
        padded_vocab_size=config["vocab_size"],
        max_positions=config["n_positions"],
        norm_epsilon=config["layer_norm_epsilon"],
        activation=_ACTIVATIONS[config["activation_function"]],
        tied=config.get("tie_word_embeddings", True),
        hidden_dropout=config["resid_pdrop"],
        embedding_dropout=None if config["embd_pdrop"] == config["resid_pdrop"] else config["embd_pdrop"],
        attention_dropout=config["attn_pdrop"],
    )


def _from_llama(config: Mapping[str, Any]) -> ModelConfig:
    """Also the families that descend from it. A key counts only in a family whose code reads it."""
    family = config["model_type"]
    _require(config, hidden_act="silu")
    attention_bias = family in ("llama", "qwen3") and config["attention_bias"]
    mlp_bias = family == "llama" and config["mlp_bias"]
    if mlp_bias and not attention_bias:
        raise UsageError("it has mlp_bias without attention_bias, which is not supported")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return ModelConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        ffn_hidden_size=config["intermediate_size"],
        vocab_size=config["vocab_size"],
        padded_vocab_size=config["vocab_size"],
        max_positions=config["max_position_embeddings"],
        position_table=False,
        rotary_size=head_size,
        normalization="RMSNorm",
        norm_epsilon=config["rms_norm_eps"],
        activation="swiglu",
        bias=mlp_bias,
        qkv_bias=family == "qwen2" or (attention_bias and not mlp_bias),
        out_bias=attention_bias and not mlp_bias,
        qk_norm=family == "qwen3",
        tied=config.get("tie_word_embeddings", False),
        attention_dropout=config["attention_dropout"],
        **_rope(config),
        **({} if family == "llama" else _windows(config)),
    )


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise UsageError("its rope_parameters differ between layers, which is not supported")
    rope = {**config, **given}
    _require(rope, partial_rotary_factor=1.0)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3", "linear"):
        raise UsageError(f"its rope_scaling is {kind!r}, and only llama3 and linear are supported")
    scaling = {field.name: rope[field.name] for field in fields(RopeScaling) if kind == "llama3"}
    return {
        "rotary_base": float(rope["rope_theta"]),
        "rope_scaling": RopeScaling(**scaling) if scaling else None,
        "rope_interpolation": float(rope["factor"]) if kind == "linear" else 1.0,
    }


def _windows(config: Mapping[str, Any]) -> dict[str, Any]:
    window = config["sliding_window"]
    kind = "full_attention" if window is None else "sliding_attention"
    kinds = config.get("layer_types") or [kind] * config["num_hidden_layers"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UsageError(f"its layer_types has {min(others)!r}, which is not supported")
    if "sliding_attention" not in kinds:
        return {}
    if window is None or window < 1:
        raise UsageError(f"its layer_types has sliding_attention, but its sliding_window is {window}")
    full_layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "full_attention")
    return {"window": window, "full_layers": full_layers}
