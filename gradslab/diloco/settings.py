"""DiLoCo's own arguments, checked, and when each fragment travels. No torch here."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gradslab.errors import UsageError

MOST_FRAGMENTS = 16
"""By default. More would hide a slower link, and make the replicas wait for each other more often."""
OUTER_LR, OUTER_MOMENTUM, MIXING = 0.7, 0.9, 0.0


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. The fragments leave evenly spaced, the last at each multiple of the interval."""

    interval: int
    fragments: int
    delay: int

    @classmethod
    def checked(cls, interval: Any, fragments: Any = None, delay: Any = None) -> "Schedule":
        interval = _whole("interval", interval, 1, math.inf)
        fragments = min(interval, MOST_FRAGMENTS) if fragments is None else fragments
        delay = min(1, interval - 1) if delay is None else delay
        return cls(
            interval, _whole("fragments", fragments, 1, interval), _whole("delay", delay, 0, interval - 1)
        )

    def leaving(self, step: int) -> int | None:
        """The fragment that is sent after this step."""
        phase = (step - 1) % self.interval + 1
        count = -(-phase * self.fragments // self.interval)
        return count - 1 if step > 0 and count * self.interval // self.fragments == phase else None

    def arriving(self, step: int) -> int | None:
        return self.leaving(step - self.delay)


@dataclass(frozen=True)
class OuterRule:
    """Nesterov SGD on the replicas' mean change, and how a replica takes the result."""

    lr: float
    momentum: float
    mixing: float

    @classmethod
    def checked(cls, lr: Any, momentum: Any, mixing: Any) -> "OuterRule":
        if not (_is_number(lr) and 0 < lr < math.inf):
            raise UsageError(f"outer_lr is {lr!r}. Give a positive number.")
        for name, value in (("outer_momentum", momentum), ("mixing", mixing)):
            if not (_is_number(value) and 0 <= value < 1):
                raise UsageError(f"{name} is {value!r}. Give a number that is at least 0 and below 1.")
        return cls(float(lr), float(momentum), float(mixing))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _whole(name: str, value: Any, least: int, most: float) -> int:
    if not (_is_number(value) and isinstance(value, Integral) and least <= int(value) <= most):
        limit = "or more" if most == math.inf else f"to {most}, which is the most that the interval allows"
        raise UsageError(f"DiLoCo's {name} is {value!r}. Give a whole number from {least} {limit}.")
    return int(value)
