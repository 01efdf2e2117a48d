"""Megatron's loss scale."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from gradslab.errors import UsageError

_LARGEST = 2.0**127
"""An infinite scale would never come down again."""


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


def check_rule(rule: object) -> None:
    if not (
        rule is None or isinstance(rule, LossScale) or (isinstance(rule, int | float) and 0 < rule < math.inf)
    ):
        raise UsageError(f"loss_scale is {rule!r}. Give a positive number, gradslab.LossScale() or None.")


class Scaler:
    """A dynamic scale lives on the device and changes in place, so that a captured graph follows it."""

    def __init__(self, rule: float | LossScale | None, one: torch.Tensor) -> None:
        self._rule = rule if isinstance(rule, LossScale) else None
        self.enabled = rule is not None
        self.dynamic = self._rule is not None
        self._initial = float(rule.initial if isinstance(rule, LossScale) else rule or 1.0)
        self.scale = one * self._initial
        self.applied = self._initial == 1 and self._rule is None
        """False while nobody can have multiplied the loss by it."""
        self._clean_steps = torch.zeros_like(one, dtype=torch.int32)
        self._credit = torch.full_like(self._clean_steps, self._rule.hysteresis if self._rule else 0)

    def note_applied(self) -> None:
        """On any rank."""
        self.applied = True

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        if not self.enabled:
            return loss
        self.applied = True
        # A copy, since autograd keeps it.
        return loss * (self.read() if self._rule is None or self.scale.is_cpu else self.scale.clone())

    def read(self) -> float:
        self.applied = True
        return self._initial if self._rule is None else self.scale.item()

    def update(self, overflowed: torch.Tensor) -> torch.Tensor | None:
        """Returns the factor by which the scale has changed, if it can."""
        if (rule := self._rule) is None:
            return None
        before = self.scale.clone()
        grows = self._clean_steps.add_(1).masked_fill_(overflowed, 0) >= rule.window
        shrinks = (self._credit.add_(overflowed, alpha=-1) <= 0) & overflowed
        self._clean_steps.masked_fill_(grows, 0)
        self._credit.masked_fill_(grows, rule.hysteresis)
        self.scale.addcmul_(before, grows).addcmul_(before, shrinks, value=-0.5).clamp_(
            rule.minimum, _LARGEST
        )
        return self.scale / before

    def state(self) -> dict[str, Any]:
        if self._rule is None:
            return {}
        return {key: value.item() for key, value in self._tensors().items()}

    def check(self, state: dict[str, Any]) -> None:
        if self._rule is not None and "loss_scale" in state:
            numbers = all(isinstance(state.get(key), int | float) for key in self._tensors())
            if not (numbers and 0 < state["loss_scale"] < math.inf):
                raise UsageError(f"The saved loss scale needs numbers for {', '.join(self._tensors())}.")

    def load(self, state: dict[str, Any]) -> None:
        for key, value in self._tensors().items() if self._rule is not None and "loss_scale" in state else ():
            value.fill_(state[key])

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {"loss_scale": self.scale, "clean_steps": self._clean_steps, "overflow_credit": self._credit}
