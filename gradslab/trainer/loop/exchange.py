"""Sums the ranks' losses and their wishes to stop, without making the host wait for the device.

Hosts learn of a sum at different iterations, yet must stop at the same one. So a rank that wants to stop, or
learns that another does, waits for every sum from then on, and says so in the sum. The first sum for which
all ranks wait is read by all in the same iteration, and only there do they act.
"""

from collections import deque
from typing import NamedTuple

import torch

from gradslab import World
from gradslab.device import Readback
from gradslab.trainer.loop.replica import mean_loss
from gradslab.trainer.loop.stopping import REASONS
from gradslab.trainer.loop.upload import upload

CPU_INTERVAL_MS = 250
"""A sum blocks a CPU, and one in every iteration would cost a small model a tenth of its time."""


class Totals(NamedTuple):
    """An iteration, over all ranks."""

    loss: float
    reason: str | None
    """Why some rank wants to stop."""
    all_wait: bool


class Exchange:
    def __init__(self, world: World, only_at_pauses: bool = False) -> None:
        self._only_at_pauses = only_at_pauses
        self._world, self._on_cpu = world, world.device.type == "cpu"
        self._unsent: list[torch.Tensor] = []
        self._sent: deque[Readback] = deque()
        self._received: deque[Totals] = deque()
        self._interval = 1
        """Iterations to a sum. On a CPU rank 0 chooses it, by its speed."""
        self._heard_stop = False

    def send(self, loss: torch.Tensor, votes: list[bool], failed: bool, pause: bool, step_ms: float) -> bool:
        """Returns whether this rank must receive everything before its next iteration.

        `pause`, which must be the same on all ranks, makes them all do so.
        """
        world = self._world
        self._unsent.append(loss)
        if not pause and (self._only_at_pauses or len(self._unsent) < self._interval):
            return False
        waits = self._on_cpu or pause or failed or self._heard_stop or any(votes)
        interval = int(CPU_INTERVAL_MS / step_ms) if self._on_cpu and world.rank == 0 else 0
        control = upload([interval, waits, *votes], torch.float32, world.device)
        rows = torch.cat([control, *self._unsent])[None]
        self._unsent.clear()
        if self._on_cpu:
            # A row each: the back end's order of summing varies with the length, which depends on timing.
            rows = torch.nn.functional.pad(rows, (0, 0, world.rank, world.size - 1 - world.rank))
        self._sent.append(Readback(world.all_sum(rows)))
        return waits

    def has_sent(self) -> bool:
        """Whether there is an iteration to `receive`."""
        return bool(self._sent or self._received)

    def receive(self) -> Totals:
        """The oldest iteration's. Waits for the device unless it has got that far."""
        if not self._received:
            interval, waiting, *rest = map(sum, zip(*self._sent.popleft().get(), strict=True))
            votes, losses = rest[: len(REASONS)], rest[len(REASONS) :]
            reason = next((reason for reason, vote in zip(REASONS, votes, strict=True) if vote), None)
            self._interval, self._heard_stop = max(1, int(interval)), reason is not None
            self._received.extend(
                Totals(loss, reason, waiting == self._world.size)
                for loss in map(mean_loss, losses[::2], losses[1::2])
            )
        return self._received.popleft()
