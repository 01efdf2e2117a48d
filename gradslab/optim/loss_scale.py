"""Megatron's loss scale."""

import math
from dataclasses import dataclass
from typing import Any

from gradslab.errors import UsageError


@dataclass(frozen=True)
class LossScale:
    """A dynamic scale: it doubles after `window` clean steps, and halves on overflow down to `minimum`.

    After each doubling, and at the start, it takes `hysteresis` overflows to halve it the first time.
    """

    initial: float = 2.0**32
    minimum: float = 1.0
    window: int = 1000
    hysteresis: int = 2

    def __post_init__(self) -> None:
        if not (0 < self.minimum <= self.initial < math.inf and self.window >= 1 and self.hysteresis >= 1):
            raise UsageError(
                f"{self} is invalid. Use 0 < minimum <= initial, window >= 1 and hysteresis >= 1."
            )


class Scaler:
    def __init__(self, rule: float | LossScale | None) -> None:
        if not (
            rule is None
            or isinstance(rule, LossScale)
            or (isinstance(rule, int | float) and 0 < rule < math.inf)
        ):
            raise UsageError(f"loss_scale is {rule!r}. Give a positive number, gradslab.LossScale() or None.")
        self._rule = rule if isinstance(rule, LossScale) else None
        self.scale = float(rule.initial if isinstance(rule, LossScale) else rule or 1.0)
        self.enabled = rule is not None
        self._clean_steps, self._credit = 0, self._rule.hysteresis if self._rule else 0

    def update(self, overflowed: bool) -> None:
        if self._rule is None:
            return
        if overflowed:
            self._clean_steps, self._credit = 0, self._credit - 1
            if self._credit <= 0:
                self.scale = max(self.scale / 2, self._rule.minimum)
            return
        self._clean_steps += 1
        if self._clean_steps >= self._rule.window:
            self._clean_steps, self._credit, self.scale = 0, self._rule.hysteresis, self.scale * 2

    def state(self) -> dict[str, Any]:
        if self._rule is None:
            return {}
        return {"loss_scale": self.scale, "clean_steps": self._clean_steps, "overflow_credit": self._credit}

    def load(self, state: dict[str, Any]) -> None:
        if self._rule is not None and "loss_scale" in state:
            self.scale = float(state["loss_scale"])
            self._clean_steps, self._credit = int(state["clean_steps"]), int(state["overflow_credit"])
