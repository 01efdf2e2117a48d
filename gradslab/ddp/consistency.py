"""Checks that the ranks hold the same model."""

import json
import math
import zlib
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.ddp.checksums import checksums
from gradslab.ddp.options import Options
from gradslab.ddp.settings import describe_ranks
from gradslab.ddp.structure import (
    averaged_parameters,
    describe,
    replicated_buffers,
    replicated_parameters,
    sparse_tables,
)
from gradslab.errors import ReplicaError

_ROUNDINGS = 32
"""Of a tensor's largest element: how far apart the ranks may be by rounding alone."""


def first_difference(control: Control, lines: list[str] | None) -> str | None:
    """The first line on which the ranks differ, as each has it. Only a digest travels when none does.

    A rank that gives None is not compared.
    """
    mine = None if lines is None else zlib.crc32(json.dumps(lines).encode())
    if len(set(control.gather_json(mine)) - {None}) <= 1:
        return None
    given = {rank: each for rank, each in enumerate(control.gather_json(lines)) if each is not None}
    rows = zip_longest(*given.values(), fillvalue="nothing")
    return next(describe_ranks(dict(zip(given, row, strict=True))) for row in rows if len(set(row)) > 1)


def check_same_model(control: Control, module: nn.Module, options: Options) -> None:
    lines = [f"option {name}={_spell(value)}" for name, value in options.shared().items()]
    first_names: dict[int, str] = {}
    for name, parameter in replicated_parameters(module, remove_duplicate=False).items():
        first = first_names.setdefault(id(parameter), name)
        lines.append(f"parameter {name}, " + (describe(parameter) if first == name else f"tied to {first}"))
    tables = sparse_tables(module, list((named := averaged_parameters(module)).values()))
    lines += [f"sparse gradients for {name}" for index, name in enumerate(named) if index in tables]
    if options.buffers_at_start:
        lines += [f"buffer {name}, {describe(each)}" for name, each in replicated_buffers(module).items()]
    if difference := first_difference(control, lines):
        raise ReplicaError(
            f"The ranks' models differ ({difference}). Build the same model, in the same order and types, "
            "and wrap it with the same options on every rank."
        )


def _spell(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else repr(value)


def weight_checksums(module: nn.Module) -> list[tuple[str, int]]:
    named = replicated_parameters(module)
    return list(zip(named, checksums(list(named.values())), strict=True))


def weight_difference(control: Control, sums: list[tuple[str, int]] | None) -> str | None:
    """The error for the first weight on which the ranks differ. A rank that has joined gives None."""
    lines = None if sums is None else [f"{name} has checksum {checksum:08x}" for name, checksum in sums]
    return (difference := first_difference(control, lines)) and (
        f"The replicas' weights differ ({difference}). Likely causes are a load or an edit on some ranks "
        "only, an update inside a gradient hook, Embedding(max_norm=...), and optimizers whose state "
        "differs. Change weights in the same way on every rank, after backward has ended, and load the same "
        "state on all to start again."
    )


def align_weights(control: Control, channel: Channel, parameters: list[nn.Parameter], joined: bool) -> bool:
    """Give all ranks the first one's weights, if some differ and only by rounding. Returns whether it did.

    Such is the trace of an edit that one rank has made and undone, as when it merges LoRA to evaluate.
    """
    rows = control.gather_json(None if joined else checksums(parameters))
    source = next(rank for rank, row in enumerate(rows) if row is not None)
    differing = [p for p, *sums in zip(parameters, *filter(None, rows), strict=True) if len(set(sums)) > 1]
    for parameter in differing:
        channel.broadcast([first := parameter.detach().clone()], source)
        if not all(control.gather_json(joined or _within_rounding(parameter.detach(), first))):
            return False
    channel.broadcast(differing, source)
    control.gather_json(None)  # no rank may update shared weights while another still copies
    return bool(differing)


def _within_rounding(mine: torch.Tensor, first: torch.Tensor) -> bool:
    """In 16 bits a rounding is as large as an update, so those get no more room than fp32."""
    if not mine.is_floating_point() or mine.itemsize < 2:
        return False
    unit = min(torch.finfo(mine.dtype).eps, torch.finfo(torch.float32).eps)
    return float((mine - first).abs().max()) <= _ROUNDINGS * unit * float(first.abs().max()) < math.inf
