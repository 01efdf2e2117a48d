"""Checks that the ranks hold the same model."""

import json
import math
import zlib
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.ddp.checksums import checksums
from gradslab.ddp.options import Options
from gradslab.ddp.settings import describe_ranks
from gradslab.ddp.structure import describe
from gradslab.errors import ReplicaError, UsageError

_ROUNDINGS = 32
"""Of a tensor's largest element: how far apart the ranks may be by rounding alone."""


def check_module(module: nn.Module, options: Options, deferred: bool = False) -> None:
    """Refuse what no reduction could get right. A `deferred` model is about to leave the meta device."""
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
        if nn.parameter.is_lazy(parameter) or (parameter.is_meta and not deferred):
            raise UsageError(
                f"Parameter {name} has no data yet. Run one forward (lazy modules) or load the weights "
                "(meta device) before wrapping. On the meta device, you may instead pass a sharding_strategy "
                "or initial_weights."
            )
        if parameter.layout != torch.strided or type(parameter.data) is not torch.Tensor:
            raise UsageError(
                f"Parameter {name} is not an ordinary dense tensor. Wrap an unsharded, dense model."
            )
        first = first or (name, parameter.device)
        if parameter.device != first[1] and not deferred:
            raise UsageError(
                f"Parameter {name} is on {parameter.device} and {first[0]} on {first[1]}. Put the whole "
                "model on this rank's device before wrapping."
            )


def sparse_message(name: str) -> str:
    return f"Parameter {name} gets sparse gradients, which a flat buffer cannot hold. Use sparse=False."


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


def weight_checksums(module: nn.Module) -> list[tuple[str, int]]:
    named = {_torch.plain_name(name): parameter for name, parameter in module.named_parameters()}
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
