"""How configs and weights correspond. Transformers itself is not imported here."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import torch

from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig, RopeScaling

_ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh"]] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def family_of(model: ModelConfig) -> str:
    """Transformers' `model_type` for a model. One with no counterpart is refused, with the reasons."""
    needs = {
        "gpt2": {
            "LayerNorm": model.normalization == "LayerNorm",
            "a GELU MLP": model.activation != "swiglu",
            "learned positions and no rope": model.position_table and not model.rotary_size,
            "heads that add up to the hidden size": model.qkv_sizes[0] == model.hidden_size,
        },
        "llama": {
            "RMSNorm": model.normalization == "RMSNorm",
            "SwiGLU": model.activation == "swiglu",
            "no learned positions": not model.position_table,
            "rope over the whole head": model.rotary_size == model.head_size,
            "a hidden size that is a multiple of the heads": model.hidden_size % model.num_heads == 0,
        },
    }
    for wants in needs.values():
        wants["no QK norm or lone QKV bias"] = not (model.qk_norm or model.qkv_bias)
    unmet = {family: [need for need, met in wants.items() if not met] for family, wants in needs.items()}
    for family, missing in unmet.items():
        if not missing:
            return family
    raise UsageError(
        f"This model has no counterpart in Transformers: GPT-2 needs {', '.join(unmet['gpt2'])}, and Llama"
        f" needs {', '.join(unmet['llama'])}. `gradslab generate` can still sample from it."
    )


def exported_config(model: ModelConfig) -> dict[str, Any]:
    """The entries of config.json, in the spellings that Transformers 4 and 5 both read."""
    shared = {"vocab_size": model.vocab_size, "tie_word_embeddings": model.tied}
    if family_of(model) == "gpt2":
        return shared | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": model.num_layers,
            "n_embd": model.hidden_size,
            "n_head": model.num_heads,
            "n_inner": model.ffn_hidden_size,
            "n_positions": model.max_positions,
            "activation_function": "gelu" if model.activation == "gelu" else "gelu_new",
            "layer_norm_epsilon": model.norm_epsilon,
            "embd_pdrop": model.hidden_dropout,
            "resid_pdrop": model.hidden_dropout,
            "attn_pdrop": model.attention_dropout,
        }
    return shared | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.ffn_hidden_size,
        "max_position_embeddings": model.max_positions,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rotary_base,
        "rope_scaling": model.rope_scaling and {"rope_type": "llama3", **asdict(model.rope_scaling)},
        "attention_bias": model.bias,
        "mlp_bias": model.bias,
        "attention_dropout": model.attention_dropout,
    }


def imported_config(config: Mapping[str, Any]) -> ModelConfig:
    """From a Transformers config's `to_dict()`."""
    if config["model_type"] not in ("gpt2", "llama"):
        raise UsageError(f"its model_type is {config['model_type']!r}, and only gpt2 and llama are supported")
    _require(config, quantization_config=None)
    return _from_gpt2(config) if config["model_type"] == "gpt2" else _from_llama(config)


def _require(config: Mapping[str, Any], **values: Any) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            raise UsageError(f"it has {key}={config[key]!r}, and only {value!r} is supported")


def _from_gpt2(config: Mapping[str, Any]) -> ModelConfig:
    _require(
        config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    if config["activation_function"] not in _ACTIVATIONS:
        raise UsageError(f"its activation is {config['activation_function']!r}, and only GELU is supported")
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
        attention_dropout=config["attn_pdrop"],
    )


def _from_llama(config: Mapping[str, Any]) -> ModelConfig:
    _require(config, hidden_act="silu", mlp_bias=config["attention_bias"])
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    _require(rope, partial_rotary_factor=1.0)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "llama3"):
        raise UsageError(f"its rope scaling is {rope_type!r}, and only llama3 is supported")
    scaling = {field.name: rope[field.name] for field in fields(RopeScaling) if rope_type == "llama3"}
    return ModelConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_size=config["head_dim"],
        ffn_hidden_size=config["intermediate_size"],
        vocab_size=config["vocab_size"],
        padded_vocab_size=config["vocab_size"],
        max_positions=config["max_position_embeddings"],
        position_table=False,
        rotary_size=config["head_dim"],
        rotary_base=float(rope["rope_theta"]),
        rope_scaling=RopeScaling(**scaling) if scaling else None,
        normalization="RMSNorm",
        norm_epsilon=config["rms_norm_eps"],
        activation="swiglu",
        bias=config["attention_bias"],
        tied=config.get("tie_word_embeddings", False),
        attention_dropout=config["attention_dropout"],
    )


@dataclass(frozen=True)
class _Link:
    """One of our modules, and theirs that hold its rows in order."""

    ours: str
    theirs: tuple[str, ...]
    rows: list[int] | None = None
    conv1d: bool = False
    """GPT-2's linear layer: transposed, and always with a bias."""


def _links(model: ModelConfig) -> Iterator[_Link]:
    gpt2 = family_of(model) == "gpt2"
    yield _Link("embedding", ("transformer.wte" if gpt2 else "model.embed_tokens",))
    yield _Link("final_norm", ("transformer.ln_f" if gpt2 else "model.norm",))
    if gpt2:
        yield _Link("positions", ("transformer.wpe",))
    if not model.tied:
        yield _Link("output", ("lm_head",))
    block = [
        ("attention_norm", "ln_1", "input_layernorm", None),
        (
            "attention.qkv",
            "attn.c_attn",
            "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            model.qkv_sizes,
        ),
        ("attention.out", "attn.c_proj", "self_attn.o_proj", None),
        ("mlp_norm", "ln_2", "post_attention_layernorm", None),
        ("mlp.up", "mlp.c_fc", "mlp.gate_proj mlp.up_proj", [model.ffn_hidden_size] * 2),
        ("mlp.down", "mlp.c_proj", "mlp.down_proj", None),
    ]
    for layer in range(model.num_layers):
        for ours, in_gpt2, in_llama, rows in block:
            name = f"blocks.{layer}.{ours}"
            if gpt2:
                yield _Link(name, (f"transformer.h.{layer}.{in_gpt2}",), conv1d=not ours.endswith("norm"))
            else:
                yield _Link(name, tuple(f"model.layers.{layer}.{part}" for part in in_llama.split()), rows)


def imported_weights(model: ModelConfig, theirs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ours = {}
    for link in _links(model):
        for kind in ("weight", "bias"):
            if f"{link.theirs[0]}.{kind}" in theirs:
                parts = [theirs[f"{name}.{kind}"] for name in link.theirs]
                joined = torch.cat(parts) if link.rows else parts[0]
                ours[f"{link.ours}.{kind}"] = joined.t() if link.conv1d else joined
    return ours | {"output.weight": ours["embedding.weight"]} if model.tied else ours


def exported_weights(model: ModelConfig, ours: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    theirs = {}
    for link in _links(model):
        weight, bias = ours[f"{link.ours}.weight"], ours.get(f"{link.ours}.bias")
        if link.ours in ("embedding", "output"):
            weight = weight[: model.vocab_size]
        if link.ours.endswith("norm") and model.norm_offset:
            weight = weight + 1
        if link.conv1d:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            if link.ours.endswith("qkv"):
                weight, bias = _ungrouped(model, weight), _ungrouped(model, bias)
            weight = weight.t()
        for kind, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None:
                for name, part in zip(link.theirs, tensor.split(link.rows or len(tensor)), strict=True):
                    theirs[f"{name}.{kind}"] = part
    return theirs


def _ungrouped(model: ModelConfig, qkv: torch.Tensor) -> torch.Tensor:
    """GPT-2 has no grouped queries, so each query head gets a copy of its group's keys and values."""
    by_head = (part.unflatten(0, (-1, model.head_size)) for part in qkv.split(model.qkv_sizes))
    return torch.cat([part.repeat_interleave(model.num_heads // len(part), 0) for part in by_head]).flatten(
        0, 1
    )
