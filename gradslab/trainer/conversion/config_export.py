"""A model as config.json, in the spellings that Transformers 4 and 5 both read."""

from dataclasses import asdict
from typing import Any

from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.conversion.families import ARCHITECTURES, biases_in, family_of

_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "squared_relu": "relu2"}


def exported_config(model: ModelConfig) -> dict[str, Any]:
    family = family_of(model)
    return {
        "model_type": family,
        "architectures": [ARCHITECTURES[family]],
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tied,
        **(_as_gpt2(model) if family == "gpt2" else _as_llama(model) | _particular(model, family)),
    }


def _as_gpt2(model: ModelConfig) -> dict[str, Any]:
    return {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_heads,
        "n_inner": model.ffn_hidden_size,
        "n_positions": model.max_positions,
        "activation_function": _ACTIVATIONS[model.activation],
        "layer_norm_epsilon": model.norm_epsilon,
        "embd_pdrop": model.hidden_dropout if model.embedding_dropout is None else model.embedding_dropout,
        "resid_pdrop": model.hidden_dropout,
        "attn_pdrop": model.attention_dropout,
    }


def _as_llama(model: ModelConfig) -> dict[str, Any]:
    llama3 = model.rope_scaling and {"rope_type": "llama3", **asdict(model.rope_scaling)}
    linear = {"rope_type": "linear", "factor": model.rope_interpolation}
    return {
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
        "rope_scaling": llama3 if model.rope_interpolation == 1 else linear,
        "attention_dropout": model.attention_dropout,
    }


def _particular(model: ModelConfig, family: str) -> dict[str, Any]:
    """What the families that descend from Llama do not share."""
    attention_bias, _, mlp_bias = biases_in(family, model)
    kinds = ["sliding_attention" if window else "full_attention" for window in model.windows]
    if family == "llama":
        return {"attention_bias": attention_bias, "mlp_bias": mlp_bias}
    if family == "mistral":
        return {"sliding_window": model.window}
    if family == "ministral":
        return {"sliding_window": model.window, "layer_types": kinds}
    return ({"attention_bias": attention_bias} if family == "qwen3" else {}) | {
        "use_sliding_window": model.window is not None,
        "sliding_window": model.window,
        "layer_types": kinds,
        # Readers from before layer_types give a window to the layers from this one on.
        "max_window_layers": kinds.index("sliding_attention") if model.window else model.num_layers,
    }
