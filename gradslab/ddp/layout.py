"""Slots, buckets, padding and shards, as integer arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradslab.tensors import round_up

ALIGNMENT = 16
"""Slots and shards start at multiples of this many elements.

Kernels need aligned weights, and they round their vector and scalar paths differently: with no scalar
tails, an update does not depend on where a shard is cut.
"""


@dataclass(frozen=True)
class Slot:
    """Where one parameter's elements lie in a flat buffer."""

    parameter: int
    start: int
    stop: int


@dataclass(frozen=True)
class Span:
    """Consecutive slots that travel together, padded so that the ranks' shards are equal."""

    start: int
    stop: int
    slots: tuple[Slot, ...]

    def shard(self, rank: int, ranks: int) -> tuple[int, int]:
        length = (self.stop - self.start) // ranks
        return self.start + rank * length, self.start + (rank + 1) * length

    def padding(self) -> list[int]:
        """The positions that belong to no slot, counted from the span's start."""
        ends = [slot.start for slot in self.slots[1:]] + [self.stop]
        gaps = (range(slot.stop, end) for slot, end in zip(self.slots, ends, strict=True))
        return [position - self.start for gap in gaps for position in gap]


def overlap(slot: Slot, shard: tuple[int, int]) -> tuple[int, int]:
    """The part of `slot` inside `shard`; an empty range at the slot's start if there is none."""
    start, stop = max(slot.start, shard[0]), min(slot.stop, shard[1])
    return (start, stop) if start < stop else (slot.start, slot.start)


def plan(
    sizes: Sequence[tuple[int, int]], cap: int, last_cap: int, ranks: int, origin: int = 0
) -> list[Span]:
    """Lay out (parameter, element count) pairs, given in model order, in the reverse of that order.

    Nothing can hide the last span's transfer, so it has its own, smaller cap. A parameter is never split.
    """
    groups: list[list[tuple[int, int]]] = []
    room = 0
    for parameter, size in sizes:
        if not groups or size > room:
            room = cap if groups else min(cap, last_cap)
            groups.append([])
        groups[-1].append((parameter, size))
        room -= size
    spans: list[Span] = []
    for group in reversed(groups):
        start = position = spans[-1].stop if spans else origin
        slots = []
        for parameter, size in reversed(group):
            slots.append(Slot(parameter, position, position + size))
            position += round_up(size, ALIGNMENT)
        spans.append(Span(start, start + round_up(max(position - start, 1), ALIGNMENT * ranks), tuple(slots)))
    return spans
