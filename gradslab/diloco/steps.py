"""Tells each outer loop of the steps of any optimizer that holds its weights."""

import warnings
import weakref
from functools import cache
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradslab import _torch
from gradslab.device import is_capturing
from gradslab.diloco.loop import OuterLoop
from gradslab.diloco.start import held_checksums

_watches: "weakref.WeakSet[StepWatch]" = weakref.WeakSet()
_SAMPLED_FORWARDS = 4, 8, 16
"""Before the first step. Weights that differ at all of these are being trained."""


class StepWatch:
    """A step ends once optimizers have covered all weights, or else when the next one visibly begins."""

    def __init__(self, loop: OuterLoop, counts: bool) -> None:
        """Without `counts`, the program says when a step ends."""
        self.loop, self.counts = loop, counts
        self._covered: set[int] = set()
        self._forwards = 0
        self._samples: set[tuple[int, ...]] = set()
        _install_hooks()
        _watches.add(self)

    def held_by(self, optimizer: Optimizer) -> set[int]:
        if not self.loop.reducer.attached:
            return set()
        ids = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
        return self.loop.weights.index_of.keys() & ids

    def before_forward(self) -> None:
        """For one that trains."""
        self.loop.finish_step()
        if self.loop.place.begun:
            self._forwards = _SAMPLED_FORWARDS[-1]
        elif self.counts:
            self._look_for_unseen_steps()
        else:  # an update by hand gives no warning
            self.loop.before_step()

    def _look_for_unseen_steps(self) -> None:
        self._forwards, weights = self._forwards + 1, self.loop.weights
        if self._forwards in _SAMPLED_FORWARDS and not is_capturing(self.loop.replicas.device):
            self._samples.add(tuple(held_checksums(weights, weights.parameters)))
            if len(self._samples) == len(_SAMPLED_FORWARDS):
                warnings.warn(
                    "The weights change, but no torch optimizer that holds them has stepped, so DiLoCo's "
                    "replicas share nothing. Pass auto_step=False, and call model.step() after each update.",
                    stacklevel=2,
                )

    def before(self, optimizer: Optimizer, held: set[int]) -> None:
        if not held.isdisjoint(self._covered):
            self.loop.finish_step()
        self.loop.before_step()
        self.loop.weights.note(optimizer)

    def after(self, optimizer: Optimizer, held: set[int]) -> None:
        if self.counts:
            self._covered = held | self._covered if self.loop.place.in_step else held
            if len(self._covered) == len(self.loop.weights.parameters):
                self.loop.step()
            else:
                self.loop.note_partial_step()


def _concerned(optimizer: Optimizer) -> list[tuple[StepWatch, set[int]]]:
    watches = sorted(_watches, key=lambda watch: watch.loop.replicas.serial)
    found = [(watch, held) for watch in watches if (held := watch.held_by(optimizer))]
    # An optimizer may wrap another, and torch's checkpoints step one to give it a state.
    return (
        [] if not found or _torch.optimizer_steps_running() > 1 or _torch.checkpoint_is_priming() else found
    )


@_torch.never_compiled
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    for watch, held in _concerned(optimizer):
        watch.before(optimizer, held)


@_torch.never_compiled
def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    for watch, held in _concerned(optimizer):
        watch.after(optimizer, held)


@cache
def _install_hooks() -> None:
    # Plain functions first, so that other models' compiled steps are not cut once no DiLoCo is left.
    register_optimizer_step_pre_hook(lambda *args: _before_step(*args) if _watches else None)
    register_optimizer_step_post_hook(lambda *args: _after_step(*args) if _watches else None)
