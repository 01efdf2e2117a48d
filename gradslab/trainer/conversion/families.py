"""Which of Transformers' models can hold one of ours."""

from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
}
"""By `model_type`. Ministral is Transformers' name for a Mistral whose layers differ in their windows."""


def family_of(model: ModelConfig) -> str:
    """Transformers' `model_type` for a model. One with no counterpart is refused, with the reasons."""
    unmet = {family: _unmet(model, family) for family in ARCHITECTURES}
    nearest = _nearest_to_llama(model)
    for family in (model.hub.model_type if model.hub else "gpt2", "gpt2", nearest):
        if not unmet[family]:
            return family
    raise UsageError(
        f"This model has no counterpart in Transformers: GPT-2 needs {', '.join(unmet['gpt2'])}, and"
        f" {nearest.title()} needs {', '.join(unmet[nearest])}. `gradslab generate` can still sample from it."
    )


def _nearest_to_llama(model: ModelConfig) -> str:
    if model.qk_norm:
        return "qwen3"
    if model.biases == (True, False, False):
        return "qwen2"
    return "ministral" if model.full_layers else "mistral" if model.window else "llama"


def _unmet(model: ModelConfig, family: str) -> list[str]:
    if family == "gpt2":
        needs = {
            "LayerNorm": model.normalization == "LayerNorm",
            "a GELU MLP": model.activation != "swiglu",
            "learned positions and no rope": model.position_table and not model.rotary_size,
            "heads that add up to the hidden size": model.qkv_sizes[0] == model.hidden_size,
        }
    else:
        needs = {
            "RMSNorm": model.normalization == "RMSNorm",
            "SwiGLU": model.activation == "swiglu",
            "no learned positions": not model.position_table,
            "rope over the whole head": model.rotary_size == model.head_size,
            "one kind of rope scaling": not model.rope_scaling or model.rope_interpolation == 1,
            "a hidden size that is a multiple of the heads": (
                family != "llama" or model.hidden_size % model.num_heads == 0
            ),
        }
    needs["QK norm" if family == "qwen3" else "no QK norm"] = model.qk_norm == (family == "qwen3")
    needs["no window"] = not (model.window and family in ("gpt2", "llama"))
    needs["one window for all layers"] = not (model.full_layers and family == "mistral")
    places = ("the QKV projection", "attention's output", "the MLP")
    for place, ours, theirs in zip(places, model.biases, biases_in(family, model), strict=True):
        needs[f"no bias in {place}"] = theirs or not ours
    return [need for need, met in needs.items() if not met]


def biases_in(family: str, model: ModelConfig) -> tuple[bool, bool, bool]:
    """`model.biases` once it is exported. Those that only the family has are written as zeros."""
    in_attention = any(model.biases[:2])
    return {
        "gpt2": (True, True, True),
        "llama": (in_attention, in_attention, model.bias),
        "qwen2": (True, False, False),
        "qwen3": (in_attention, in_attention, False),
    }.get(family, (False, False, False))
