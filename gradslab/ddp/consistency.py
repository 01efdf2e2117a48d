"""Checks that the ranks hold the same model."""

import json
import zlib
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.agreement import by_rank
from gradslab.comm.control import Control
from gradslab.ddp.options import Options
from gradslab.ddp.structure import describe
from gradslab.errors import ReplicaError, UsageError
from gradslab.tensors import as_bytes

_CHECKSUM_ROW = 1 << 10


def check_module(module: nn.Module, options: Options) -> None:
    """Refuse what no reduction could get right."""
    shared = dict(module.named_parameters()) | dict(
        module.named_buffers() if options.broadcast_buffers else ()
    )
    if kept_local := [name for name in _torch.names_that_ddp_ignores(module) if name in shared]:
        raise UsageError(
            f"{kept_local[0]} is marked for DDP to ignore, and gradslab would make it equal on all ranks. "
            "Keep such parameters in a module that is not wrapped; for buffers, pass broadcast_buffers=False."
        )
    for name, child in module.named_modules():
        if isinstance(child, nn.parallel.DistributedDataParallel):
            raise UsageError("The model is already wrapped in torch's DDP. Wrap unwrap_model(model) instead.")
        if isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse and child.weight.requires_grad:
            raise UsageError(sparse_message(f"{name}.weight".lstrip(".")))
    first: tuple[str, torch.device] | None = None
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise UsageError(
                f"Parameter {name} has no data yet. Run one forward (lazy modules) or load the weights "
                "(meta device) before wrapping."
            )
        if parameter.layout != torch.strided or type(parameter.data) is not torch.Tensor:
            raise UsageError(
                f"Parameter {name} is not an ordinary dense tensor. Wrap an unsharded, dense model."
            )
        first = first or (name, parameter.device)
        if parameter.device != first[1]:
            raise UsageError(
                f"Parameter {name} is on {parameter.device} and {first[0]} on {first[1]}. Put the whole "
                "model on this rank's device before wrapping."
            )


def sparse_message(name: str) -> str:
    return f"Parameter {name} gets sparse gradients, which a flat buffer cannot hold. Use sparse=False."


def first_difference(control: Control, lines: list[str]) -> str | None:
    """The first line on which the ranks differ, as each has it. Only a digest travels when none does."""
    if len(set(control.gather_json(zlib.crc32(json.dumps(lines).encode())))) == 1:
        return None
    rows = zip_longest(*control.gather_json(lines), fillvalue="nothing")
    return next(by_rank(row) for row in rows if len(set(row)) > 1)


def check_same_model(control: Control, module: nn.Module, options: Options) -> None:
    lines = [f"option {name}={_spell(value)}" for name, value in options.shared().items()]
    first_names: dict[int, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        name = _torch.plain_name(name)
        first = first_names.setdefault(id(parameter), name)
        lines.append(f"parameter {name}, " + (describe(parameter) if first == name else f"tied to {first}"))
    if options.broadcast_buffers:
        lines += [f"buffer {_torch.plain_name(name)}, {describe(b)}" for name, b in module.named_buffers()]
    if difference := first_difference(control, lines):
        raise ReplicaError(
            f"The ranks' models differ ({difference}). Build the same model, in the same order and types, "
            "and wrap it with the same options on every rank."
        )


def _spell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else repr(value)


def _checksum(tensor: torch.Tensor) -> int:
    """Of the bits. Sums by row and by column take two passes on the device, and notice a permutation too."""
    data = as_bytes(tensor)
    whole = data.numel() - data.numel() % (4 * _CHECKSUM_ROW) if data.storage_offset() % 4 == 0 else 0
    parts = [data[whole:]]
    if whole:
        grid = data[:whole].view(torch.int32).view(-1, _CHECKSUM_ROW)
        parts += [as_bytes(grid.sum(dim, dtype=torch.int32)) for dim in (0, 1)]
    return zlib.crc32(torch.cat(parts).cpu().numpy().tobytes())


def check_same_weights(control: Control, module: nn.Module) -> None:
    lines = [
        f"{_torch.plain_name(name)} has checksum {_checksum(p):08x}" for name, p in module.named_parameters()
    ]
    if difference := first_difference(control, lines):
        raise ReplicaError(
            f"The replicas' weights differ ({difference}). Make every edit of a weight, and use the same "
            "optimizer settings, on every rank; or load the same state on all to start again."
        )
