"""How contenders are timed."""

import time
from collections.abc import Callable
from typing import Any

import torch

from gradslab import World

WARM_UP_STEPS = 3


def seconds(world: World, work: Callable[[], Any]) -> float:
    """From a common start until the slowest rank is done."""
    finish = torch.accelerator.synchronize if world.device.type != "cpu" else lambda: None
    finish()
    world.barrier()
    start = time.perf_counter()
    work()
    finish()
    return max(world.all_gather_json(time.perf_counter() - start))


def in_turns(names: list[str], turn: int) -> list[str]:
    """Each round starts with the next contender."""
    return names[turn % len(names) :] + names[: turn % len(names)]
