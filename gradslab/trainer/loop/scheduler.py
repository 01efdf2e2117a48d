"""Sets each update's rate and weight decay.

A skipped step does not advance Megatron's schedule, and on an accelerator the host hears of a skip late. It
then works out the rate for every way in which the unread steps may have ended, and the device picks one.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from gradslab import DistributedOptimizer, StepOutcome
from gradslab.trainer.config.schedule import Schedule
from gradslab.trainer.loop.upload import upload
from gradslab.trainer.record import Progress


class _Clock(NamedTuple):
    """The arguments of `Schedule.rate`."""

    samples: int
    lagged_samples: int

    def after(self, update: "_Clock") -> "_Clock":
        return _Clock(self.samples + update.samples, update.lagged_samples)


class Scheduler:
    def __init__(
        self,
        optimizer: DistributedOptimizer,
        schedules: list[Schedule],
        start: Progress,
        device: torch.device,
        survives_skips: bool,
    ) -> None:
        """`schedules` has one for each of the optimizer's groups."""
        self._optimizer, self._schedules, self._device = optimizer, schedules, device
        self._survives_skips = survives_skips
        # Left at 0 where it is not read, which keeps the possible clocks few.
        self._lags = any(each.warmup_by_tokens or each.decay_by_tokens for each in schedules)
        self._clock = _Clock(start.schedule_samples, start.lagged_samples * self._lags)
        """Before the unread steps."""
        self._unread: deque[tuple[StepOutcome, _Clock]] = deque()
        # Only fused kernels take the rate as a tensor, and none takes the decay so. Given one, Ascend's
        # AdamW silently runs on the CPU.
        ascend = torch.distributed.Backend.default_device_backend_map.get(device.type) == "hccl"
        self._device_can_pick = (
            bool(optimizer.defaults.get("fused"))
            and not ascend
            and all(each.weight_decay_style == "constant" for each in schedules)
        )

    def count(self, outcome: StepOutcome, batch_size: int, consumed_before: int) -> None:
        update = _Clock(batch_size, consumed_before * self._lags)
        if self._survives_skips:
            self._unread.append((outcome, update))
        else:  # after a skip, nothing is reported or saved
            self._clock = self._clock.after(update)

    def set_rates(self) -> None:
        while self._unread and (not self._device_can_pick or self._unread[0][0].ready()):
            outcome, update = self._unread.popleft()
            if not outcome.skipped:
                self._clock = self._clock.after(update)
        rates: Any = self._pick_on_device() if self._unread else self._rates(self._clock)
        for group, schedule, rate in zip(self._optimizer.param_groups, self._schedules, rates, strict=True):
            group["lr"], group["weight_decay"] = rate, schedule.weight_decay(self._clock.samples)

    def read_rates(self) -> None:
        """Leaves floats in the optimizer's groups, as a checkpoint needs. Waits for the device."""
        for group in self._optimizer.param_groups:
            group["lr"] = float(group["lr"])

    def _rates(self, clock: _Clock) -> list[float]:
        rates = [schedule.rate(*clock) for schedule in self._schedules]
        # Rounded as the device's pick is, since timing decides which of the two a rank uses.
        return rates if self._device.type == "cpu" else np.array(rates, np.float32).tolist()

    def _pick_on_device(self) -> tuple[torch.Tensor, ...]:
        outcomes, updates = zip(*self._unread, strict=True)
        possible = {self._clock}
        for update in updates:
            possible |= {clock.after(update) for clock in possible}
        clocks = list(possible)

        skipped = torch.stack([outcome.skipped_tensor for outcome in outcomes])
        made = upload(updates, torch.int64, self._device).masked_fill(skipped[:, None], 0)
        samples = made[:, 0].sum() + self._clock.samples
        lagged_samples = made[:, 1].max().clamp(min=self._clock.lagged_samples)
        wrong = upload(clocks, torch.int64, self._device) != torch.stack([samples, lagged_samples])
        rates = upload([self._rates(clock) for clock in clocks], torch.float32, self._device)
        return rates.masked_fill(wrong.any(1, keepdim=True), 0).sum(0).unbind()
