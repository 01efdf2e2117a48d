"""Plans: the gathers and reductions that a pass is expected to need. No tensors, processes or clocks."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import IntEnum
from typing import NamedTuple

REVIEW_PASSES = 16
"""A step of a plan that no rank has used in that many passes is dropped."""
_MOST_REPEATS = 4
_UNITS, _PARTS, _MODELS = 1 << 20, 1 << 6, 1 << 22


class Level(IntEnum):
    """What a rank is doing when it needs the others. The lowest is served first, so late ranks catch up.

    A rank at an end serves all below it. None of those reduces: a rank that has not reached its backward
    may be about to clear its gradients, and would lose what the others had added.
    """

    READ = 0
    """A weight is used outside forward and backward."""
    FORWARD = 1
    FORWARD_END = 2
    GRAD = 3
    """A backward that has reached no parameter, such as `autograd.grad`."""
    GRAD_END = 4
    CALL_END = 5
    """The end of a call that holds any number of passes, such as `generate()`."""
    BACKWARD = 6
    """It ends with an exchange of statuses."""

    @property
    def is_end(self) -> bool:
        return self in (Level.FORWARD_END, Level.GRAD_END, Level.CALL_END)


class Entry(NamedTuple):
    model: int = 0
    unit: int = 0
    part: int = 0
    """0 gathers the unit's weights. From 1 on, it reduces one of the unit's buckets."""


def encode(level: Level, entry: Entry) -> int:
    """A number that a float holds exactly. Within a level, the need that probably comes first is least."""
    unit = entry.unit if level < Level.GRAD else _UNITS - 1 - entry.unit
    return ((level * _MODELS + entry.model) * _UNITS + unit) * _PARTS + entry.part


def decode(need: float) -> tuple[Level, Entry]:
    rest, part = divmod(int(need), _PARTS)
    rest, unit = divmod(rest, _UNITS)
    level, model = divmod(rest, _MODELS)
    return Level(level), Entry(model, unit if level < Level.GRAD else _UNITS - 1 - unit, part)


def merge(level: Level, sequences: Iterable[Sequence[Entry]]) -> list[Entry]:
    """A short sequence that holds each of the given ones in its order."""
    merged: list[Entry] = []
    for other in dict.fromkeys(map(tuple, sequences)):
        old, merged = merged, []
        for kind, start, stop, first, last in SequenceMatcher(None, old, other, autojunk=False).get_opcodes():
            added = () if kind == "equal" else other[first:last]
            merged += heapq.merge(old[start:stop], added, key=lambda entry: encode(level, entry))
    return merged


def look_ahead(
    steps: Sequence[Entry], position: int, share: Callable[[Entry], float]
) -> tuple[list[Entry], int]:
    """The gather at `position` and those to launch ahead of use, and the position after the last of them.

    They are at least one, and as many as make their shares add up to 1.
    """
    wanted, ahead = [steps[position]], 0.0
    while ahead < 1 and (position := position + 1) < len(steps):
        if not (entry := steps[position]).part and entry not in wanted:
            wanted.append(entry)
            ahead += share(entry)
    return wanted, position + 1


@dataclass
class Plan:
    """For the passes that begin with one need. All but `taken` is the same on every rank."""

    level: Level
    steps: list[Entry]
    passes: int = 0
    """Since the steps last changed or were reviewed."""
    taken: set[int] = field(default_factory=set)
    """The positions that this rank has used in those passes."""

    def learn(self, used: Sequence[Sequence[Entry]]) -> None:
        """Add what the ranks have used in a pass that left the plan."""
        steps = merge(self.level, [self.steps, *used])
        bloated = len(steps) > _MOST_REPEATS * len(set(steps))  # as when layers run in a new order each time
        self._restart(merge(self.level, used) if bloated else steps)

    def unused(self) -> list[int]:
        return [position for position in range(len(self.steps)) if position not in self.taken]

    def prune(self, unused: Sequence[Sequence[int]]) -> None:
        """Given `unused()` of every rank."""
        dropped = set(unused[0]).intersection(*unused)
        self._restart([entry for position, entry in enumerate(self.steps) if position not in dropped])

    def _restart(self, steps: list[Entry]) -> None:
        self.steps, self.passes, self.taken = steps, 0, set()
