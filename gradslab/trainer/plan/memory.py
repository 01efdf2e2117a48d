"""How much memory is free, and how much a run took."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

from gradslab.optional import require
from gradslab.trainer.plan.estimate import COMMUNICATOR, CPU_RUNTIME

_DRIVER = 2**30
"""An allowance for the driver's context and the libraries' work space."""


def usable_of(memory: int, device: torch.device) -> int:
    """What a rank would find free on an idle device with that much memory."""
    return memory if device.type == "cpu" else max(memory - _DRIVER - COMMUNICATOR, 0)


def free_per_rank(device: torch.device, local_ranks: int, started: bool) -> int:
    """What one rank may use. Ranks that have `started` already hold their runtime, which is counted in."""
    if device.type != "cpu":
        return torch.get_device_module(device).mem_get_info(device)[0]
    free = require("psutil", "Checking that the run fits").virtual_memory().available
    return min([free, *_container_headroom()]) // local_ranks + started * CPU_RUNTIME


def _container_headroom() -> list[int]:
    root = Path("/sys/fs/cgroup")
    headroom = []
    for limit, statistics, counters in (
        ("memory.max", "memory.stat", ("anon", "shmem")),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
    ):
        with suppress(OSError, ValueError):  # No such version of cgroups, or no limit.
            used = dict(line.split() for line in (root / statistics).read_text().splitlines())
            headroom.append(int((root / limit).read_text()) - sum(int(used.get(key, 0)) for key in counters))
    return headroom


def peak_memory(device: torch.device) -> int:
    """Of this rank. On a CPU it is the resident size, which counts shared pages in full."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    if sys.platform == "win32":
        return require("psutil", "Measuring memory").Process().memory_info().peak_wset
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_scalars(device: torch.device) -> dict[str, float]:
    if device.type == "cpu":
        resident = require("psutil", "--log-memory-to-tensorboard").Process().memory_info().rss
        return {"mem-allocated-bytes": resident, "mem-max-allocated-bytes": peak_memory(device)}
    statistics = torch.get_device_module(device).memory_stats(device)
    return {
        "mem-reserved-bytes": statistics["reserved_bytes.all.current"],
        "mem-allocated-bytes": statistics["allocated_bytes.all.current"],
        "mem-max-allocated-bytes": statistics["allocated_bytes.all.peak"],
        "mem-allocated-count": statistics["allocation.all.current"],
    }
