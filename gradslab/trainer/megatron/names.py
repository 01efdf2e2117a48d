"""gradslab's name for each of Megatron's tensors, and how tensor parallelism cuts it."""

import re
from pathlib import Path

import torch

from gradslab.errors import UsageError

Shapes = dict[str, tuple[int, ...]]
"""Of whole parameters, by our names."""

EMBEDDING, OUTPUT = "embedding.weight", "output.weight"

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "final_layernorm": "final_norm",
    "final_norm": "final_norm",
    "output_layer": "output",
    "word_embeddings_for_head": "output",
    "word_embeddings": "output",
    "lm_head.lm_head": "output",
}
_SPELLINGS = {
    "attention_norm": "input_layernorm input_norm attention.linear_qkv.layer_norm",
    "attention.qkv": "attention.linear_qkv attention.query_key_value",
    "attention.out": "attention.linear_proj attention.dense",
    "attention.query_norm": "attention.q_layernorm",
    "attention.key_norm": "attention.k_layernorm",
    "mlp_norm": "pre_mlp_layernorm post_attention_layernorm post_attention_norm mlp.linear_fc1.layer_norm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.linear_fc1 mlp.dense_h_to_4h mlp.up_proj mlp.proj",
    "mlp.down": "mlp.linear_fc2 mlp.dense_4h_to_h mlp.down_proj",
}
_INSIDE_LAYERS = {theirs: ours for ours, spellings in _SPELLINGS.items() for theirs in spellings.split()}
_KEY = re.compile(
    r"(?:module\.|language_model\.|encoder\.|decoder\.|transformer\.)*"
    r"(layers\.(?:(\d+)\.)?)?(?:self_)?(.+)[._](weight|bias)"
)


def is_parameter(key: str) -> bool:
    return "_extra_state" not in key and not key.endswith("inv_freq")


def translate(key: str, source: Path) -> tuple[str, int | None]:
    """The name, and the layer if the key has one. A name inside a layer has {} for the layer's number."""
    if match := _KEY.fullmatch(key):
        in_layer, layer, module, kind = match.groups()
        if name := (_INSIDE_LAYERS if in_layer else _OUTSIDE_LAYERS).get(module):
            return f"{'blocks.{}.' if in_layer else ''}{name}.{kind}", int(layer) if layer else None
    raise UsageError(
        f"{source} has a tensor {key}, which no model here has. Only dense GPT and Llama models can be"
        " loaded."
    )


def split_dimension(name: str) -> int | None:
    """Along which tensor parallelism cuts the parameter; None if each rank has all of it."""
    if name in (EMBEDDING, OUTPUT) or re.search(r"\.(qkv|gate|up)\.", name):
        return 0
    return 1 if name.endswith((".out.weight", ".down.weight")) else None


def is_gated(name: str, shapes: Shapes) -> bool:
    """Whether the parameter holds a gate's rows, and then as many of the up projection."""
    layer, found, _ = name.partition("mlp.up.")
    return bool(found) and shapes[name][0] == 2 * shapes[f"{layer}mlp.down.weight"][1]


def join(name: str, parts: list[torch.Tensor], shapes: Shapes) -> torch.Tensor:
    """The whole of what the tensor-parallel ranks hold. Each has its own gate rows before its up rows."""
    dimension = split_dimension(name)
    if dimension is None or len(parts) == 1:
        return parts[0]
    if is_gated(name, shapes):
        parts = [part.chunk(2)[half] for half in range(2) for part in parts]
    return torch.cat(parts, dimension)


def split(name: str, whole: torch.Tensor, ranks: int, shapes: Shapes) -> list[torch.Tensor]:
    """The inverse of `join`."""
    dimension = split_dimension(name)
    if dimension is None or ranks == 1:
        return [whole] * ranks
    if is_gated(name, shapes):
        return [torch.cat(pair) for pair in zip(*(half.chunk(ranks) for half in whole.chunk(2)), strict=True)]
    return list(whole.chunk(ranks, dimension))


def part_shape(name: str, ranks: int, shapes: Shapes) -> list[int]:
    return [size // ranks if at == split_dimension(name) else size for at, size in enumerate(shapes[name])]
