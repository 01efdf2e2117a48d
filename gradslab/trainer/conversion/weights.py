"""How our weights and Transformers' correspond."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

import torch

from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.conversion.families import biases_in, family_of


@dataclass(frozen=True)
class _Link:
    """One of our modules, and theirs that hold its rows in order."""

    ours: str
    theirs: tuple[str, ...]
    rows: list[int] | None = None
    biased: bool = False
    """Theirs are linear layers with a bias, whether or not ours has one."""
    conv1d: bool = False
    """GPT-2's linear layer, which is transposed."""


def _links(model: ModelConfig) -> Iterator[_Link]:
    family = family_of(model)
    gpt2 = family == "gpt2"
    yield _Link("embedding", ("transformer.wte" if gpt2 else "model.embed_tokens",))
    yield _Link("final_norm", ("transformer.ln_f" if gpt2 else "model.norm",))
    if gpt2:
        yield _Link("positions", ("transformer.wpe",))
    if not model.tied:
        yield _Link("output", ("lm_head",))
    in_qkv, in_out, in_mlp = biases_in(family, model)
    qkv = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
    block = [
        ("attention_norm", "ln_1", "input_layernorm", None, False),
        ("attention.qkv", "attn.c_attn", qkv, model.qkv_sizes, in_qkv),
        ("attention.out", "attn.c_proj", "self_attn.o_proj", None, in_out),
        ("mlp_norm", "ln_2", "post_attention_layernorm", None, False),
        ("mlp.up", "mlp.c_fc", "mlp.gate_proj mlp.up_proj", [model.ffn_hidden_size] * 2, in_mlp),
        ("mlp.down", "mlp.c_proj", "mlp.down_proj", None, in_mlp),
    ]
    if model.qk_norm:
        block.append(("attention.query_norm", "", "self_attn.q_norm", None, False))
        block.append(("attention.key_norm", "", "self_attn.k_norm", None, False))
    for layer in range(model.num_layers):
        for ours, in_gpt2, in_llama, rows, biased in block:
            name = f"blocks.{layer}.{ours}"
            if gpt2:
                theirs: tuple[str, ...] = (f"transformer.h.{layer}.{in_gpt2}",)
                yield _Link(name, theirs, biased=biased, conv1d=not ours.endswith("norm"))
            else:
                theirs = tuple(f"model.layers.{layer}.{part}" for part in in_llama.split())
                yield _Link(name, theirs, rows, biased)


def imported_weights(
    model: ModelConfig, wanted: Container[str], read: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of our parameters that are `wanted`, one at a time. `read` gives a tensor of theirs by name."""
    for link in _links(model):
        for kind in ("weight", "bias"):
            if (name := f"{link.ours}.{kind}") in wanted:
                parts = [read(f"{theirs}.{kind}") for theirs in link.theirs]
                joined = torch.cat(parts) if link.rows else parts[0]
                yield name, joined.t() if link.conv1d else joined


def exported_weights(model: ModelConfig, ours: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    theirs: dict[str, torch.Tensor] = {}
    for link in _links(model):
        weight, bias = ours[f"{link.ours}.weight"], ours.get(f"{link.ours}.bias")
        if link.ours in ("embedding", "output"):
            weight = weight[: model.vocab_size]
        if link.ours.endswith("norm") and model.norm_offset:
            weight = weight + 1
        if link.biased and bias is None:
            bias = weight.new_zeros(len(weight))
        for kind, tensor in (("weight", weight), ("bias", bias)):
            if tensor is not None:
                parts = _laid_out(model, link, tensor)
                theirs |= {f"{name}.{kind}": part for name, part in zip(link.theirs, parts, strict=True)}
    return theirs


def _laid_out(model: ModelConfig, link: _Link, tensor: torch.Tensor) -> list[torch.Tensor]:
    """Our weight or bias, as each of their modules holds it."""
    if link.conv1d:
        return [(_ungrouped(model, tensor) if link.ours.endswith("qkv") else tensor).t()]
    parts = list(tensor.split(link.rows or len(tensor)))
    if model.rotary_interleaved and link.ours.endswith(("qkv", "query_norm", "key_norm")):
        parts[:2] = [_in_halves(model, part) for part in parts[:2]]  # the values are not turned
    return parts


def _in_halves(model: ModelConfig, rows: torch.Tensor) -> torch.Tensor:
    """Each head's even rows, then its odd ones, so that Transformers' rope pairs those that ours does."""
    return rows.unflatten(0, (-1, model.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _ungrouped(model: ModelConfig, qkv: torch.Tensor) -> torch.Tensor:
    """GPT-2 has no grouped queries, so each query head gets a copy of its group's keys and values."""
    by_head = (part.unflatten(0, (-1, model.head_size)) for part in qkv.split(model.qkv_sizes))
    repeated = [part.repeat_interleave(model.num_heads // len(part), 0) for part in by_head]
    return torch.cat(repeated).flatten(0, 1)
