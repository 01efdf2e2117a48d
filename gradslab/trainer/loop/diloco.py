"""What the loop does differently under DiLoCo, where nothing may cross between replicas in each step."""

from typing import Any

import torch
import torch.distributed as dist

from gradslab import DiLoCo, World
from gradslab.agreement import name_ranks
from gradslab.trainer.config.schema import DiLoCoConfig
from gradslab.trainer.logs.lines import Step
from gradslab.trainer.model.gpt import GPT

_MOST_UNREPORTED = 32
"""Iterations. It bounds how late a log line, a failure or Ctrl-C is noticed."""


def wrap(module: GPT, config: DiLoCoConfig, **options: Any) -> DiLoCo:
    schedule, rule = config.schedule, config.rule
    return DiLoCo(
        module,
        schedule.interval,
        replica_size=config.replica_size,
        compression=config.compression,
        fragments=schedule.fragments,
        delay=schedule.delay,
        outer_lr=rule.lr,
        outer_momentum=rule.momentum,
        mixing=rule.mixing,
        **options,
    )


def sum_in_replica(model: DiLoCo, tensor: torch.Tensor) -> torch.Tensor:
    if model.process_group is not None and model.process_group.size() > 1:
        dist.all_reduce(tensor, group=model.process_group)
    return tensor


class Meetings:
    """The iterations at which all ranks sum their losses, and hear of each other's skipped steps."""

    def __init__(self, config: DiLoCoConfig, world: World) -> None:
        self._world, self._size = world, config.replica_size
        self._period = min(config.schedule.interval, _MOST_UNREPORTED)
        self._skips: list[tuple[int, str, bool]] = []

    def is_due(self, iteration: int) -> bool:
        return iteration % self._period == 0

    def note_skip(self, step: Step, rescaled: bool) -> None:
        """`rescaled`: a lower loss scale may be all that it needs."""
        replica, position = divmod(self._world.rank, self._size)
        ranks = [replica * self._size + each for each in step.nonfinite_ranks]
        text = (
            f"Iteration {step.iteration} is skipped in replica {replica}: the gradients are not finite on"
            f" {name_ranks(ranks) if ranks else 'the sum over its ranks'}."
        )
        if position == 0:
            scale = f" Its loss scale is now {step.loss_scale:.0f}." * rescaled
            self._skips.append((step.iteration, text + scale, rescaled))

    def skips(self) -> list[tuple[str, bool]]:
        """Collective. All replicas' since the last meeting, in order."""
        own, self._skips = self._skips, []
        every = sorted(skip for rank in self._world.all_gather_json(own) for skip in rank)
        return [(text, rescaled) for _, text, rescaled in every]
