"""The scale model's inputs, from a lone replica and a bare all-reduce."""

import statistics
import time
from typing import Any

import torch
from torch import nn

from gradslab import LocalDDP, World
from gradslab.bench.contenders import BUILDERS
from gradslab.bench.models import VOCABULARY
from gradslab.comm.codecs import CODECS

_REPEATS = 7


def calibrate(module: nn.Module, batch: torch.Tensor, world: World) -> dict[str, Any]:
    """`predict_step`'s keywords, but with a `cpu_s_per_gb` for each codec, and for none under ""."""
    ids = {token for row in world.all_gather_json(batch.flatten().tolist()) for token in row}
    sizes = [parameter.numel() for parameter in module.parameters()]
    return _phases(module, batch, world) | {
        "latency_ms": 1e3 * _bare_all_reduce(None, 64)[0] / 2,
        "cpu_s_per_gb": {codec or "": _bare_all_reduce(codec, 2 << 20)[1] for codec in (None, *CODECS)},
        "edge_share": sizes[0] / sum(sizes),
        "edge_density": len(ids) / VOCABULARY,
    }


def _phases(module: nn.Module, batch: torch.Tensor, world: World) -> dict[str, float]:
    optimizer, rows = BUILDERS["lone"](module, []).optimizer, []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = module(batch)
        forward = time.perf_counter()
        loss.backward()
        backward = time.perf_counter()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
        optimizer.step()
        own = forward - start, backward - forward, time.perf_counter() - backward
        rows.append([max(phase) for phase in zip(*world.all_gather_json(own), strict=True)])
    medians = map(statistics.median, zip(*rows, strict=True))
    return dict(zip(("forward_s", "backward_s", "optimizer_s"), medians, strict=True))


def _bare_all_reduce(codec: str | None, numel: int) -> tuple[float, float]:
    """Its seconds, and this process's computing for each GB on the wire.

    The least of several tries, since single ones vary severalfold. A busy training step pays more.
    """
    model, tensor = LocalDDP(nn.Linear(1, 1), compression=codec), torch.zeros(numel)
    collective, rows = model.collective, []
    residual = torch.zeros(numel) if collective.wants_residual else None
    for _ in range(_REPEATS):
        start, computed = time.perf_counter(), time.process_time()
        collective.all_reduce(tensor, 1.0, residual).wait()
        rows.append((time.perf_counter() - start, time.process_time() - computed))
    seconds, computing = map(min, zip(*rows, strict=True))
    return seconds, computing / (collective.bytes_sent / _REPEATS / 1e9)
