"""What became of a step."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradslab.agreement import name_ranks
from gradslab.device import Readback

_log = logging.getLogger("gradslab")


@dataclass(frozen=True)
class StepOutcome:
    skipped: bool = False
    nonfinite_ranks: tuple[int, ...] = ()
    """Whose own gradients held a NaN or infinity. Empty if that cannot be known, as under torch's DDP."""

    @property
    def loss_scale(self) -> float:
        """After the step."""
        return 1.0

    @property
    def skipped_tensor(self) -> torch.Tensor | None:
        """`skipped` on the device, which is never waited for. None if the step could not be skipped."""
        return None

    def ready(self) -> bool:
        """Whether the other attributes can be read without waiting for the device."""
        return True


class LateOutcome(StepOutcome):
    """One that the device decides, and that is read when someone asks."""

    def __init__(self, skipped: torch.Tensor, scale: torch.Tensor, scores: torch.Tensor, logs: bool) -> None:
        self._skipped, self._logs = skipped, logs
        self._values = Readback(torch.cat([skipped.to(scale.dtype).view(1), scale.view(1), scores]))

    def read(self) -> StepOutcome:
        skipped, _, *scores = self._values.get()
        highest = max(scores, default=0) if skipped else 0
        ranks = tuple(rank for rank, score in enumerate(scores) if score == highest > 0)
        if skipped and self._logs:
            self._logs = False
            where = f" on {name_ranks(ranks)}" if ranks else ""
            if ranks and dist.is_initialized() and (first := dist.get_rank()):  # a group's first rank logs
                where += f" of the group that starts at rank {first}"
            _log.warning("Skipped the step: a gradient%s is NaN or infinite.", where)
        return StepOutcome(bool(skipped), ranks)

    @property
    def skipped(self) -> bool:  # type: ignore[override]
        return self.read().skipped

    @property
    def nonfinite_ranks(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.read().nonfinite_ranks

    @property
    def loss_scale(self) -> float:
        return self._values.get()[1]

    @property
    def skipped_tensor(self) -> torch.Tensor:
        return self._skipped

    def ready(self) -> bool:
        return self._values.ready()

    def __eq__(self, other: object) -> bool:
        return other == self.read()

    def __hash__(self) -> int:
        return hash(self.read())

    def __repr__(self) -> str:
        return repr(self.read())

    def __reduce__(self) -> Any:
        return StepOutcome, (self.skipped, self.nonfinite_ranks)
