"""Slots, buckets, padding and ownership, as integer arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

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

    def gaps(self) -> list[slice]:
        """What belongs to no slot, counted from the span's start."""
        ends = [slot.start for slot in self.slots[1:]] + [self.stop]
        pairs = zip(self.slots, ends, strict=True)
        return [slice(slot.stop - self.start, end - self.start) for slot, end in pairs if slot.stop < end]

    def padding(self) -> list[int]:
        """The same, as positions in the buffer."""
        return [self.start + position for gap in self.gaps() for position in range(gap.start, gap.stop)]


class Ownership(ABC):
    """The policy that says whose the elements of a span are, to reduce and to update."""

    @abstractmethod
    def of_span(self, span: Span) -> slice:
        """This rank's elements, counted from the span's start."""

    def of_slot(self, span: Span, slot: Slot) -> slice:
        """Those of them that are in `slot`; an empty range at the slot's start if there are none."""
        owned, first = self.of_span(span), slot.start - span.start
        start, stop = max(first, owned.start), min(slot.stop - span.start, owned.stop)
        return slice(start, stop) if start < stop else slice(first, first)


@dataclass(frozen=True)
class EvenSlices(Ownership):
    """Each rank owns an equal part of every span, wherever that cuts the parameters."""

    rank: int
    ranks: int

    @classmethod
    def in_groups(cls, rank: int, ranks: int, group_size: int | None) -> "EvenSlices":
        """Each group of consecutive ranks owns everything once. None makes one group of all."""
        return cls(rank % (group_size or ranks), group_size or ranks)

    def of_span(self, span: Span) -> slice:
        length = (span.stop - span.start) // self.ranks
        return slice(self.rank * length, (self.rank + 1) * length)


def plan(
    sizes: Sequence[tuple[int, int]], cap: int, last_cap: int, ranks: int, origin: int = 0
) -> list[Span]:
    """Lay out (parameter, element count) pairs, given in model order, in the reverse of that order.

    Nothing can hide the last span's transfer, so it has its own, smaller cap. A parameter is never split:
    its gradient arrives all at once, so its parts could not leave sooner.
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


def pool_size(sizes: Sequence[int], lean: bool) -> int:
    """Elements for buckets of these sizes to take turns in: two of the usual size, beside the largest.

    A `lean` pool holds the largest alone. That costs no time where the ranks themselves do the summing.
    """
    usual = 2 * median_high(sizes)
    return min(sum(sizes), max(*sizes, usual) if lean else max(sizes) + usual)


def lifetimes(trace: Sequence[int], count: int) -> list[range]:
    """When each bucket is being filled, given the bucket of each gradient that a backward has made.

    One that got none follows the bucket before it.
    """
    last = {bucket: moment for moment, bucket in enumerate(trace)}
    first = {bucket: moment for moment, bucket in reversed(list(enumerate(trace)))}
    found: list[range] = []
    for bucket in range(count):
        after = found[-1].stop if found else 0
        found.append(range(first.get(bucket, after), last.get(bucket, after - 1) + 1))
    return found


def pool_places(sizes: Sequence[int], lives: Sequence[range], capacity: int) -> list[int]:
    """Where each bucket starts in the pool.

    They follow each other round it, so that the memory which is taken was sent longest ago. Where there is
    room, they keep clear of those that are still being filled.
    """
    starts, position = [0] * len(sizes), 0
    filling: list[int] = []
    for bucket in sorted(range(len(sizes)), key=lambda each: lives[each].start):
        size, filling = sizes[bucket], [each for each in filling if lives[each].stop > lives[bucket].start]
        taken = [range(starts[each], starts[each] + sizes[each]) for each in filling]
        edges = {position, 0, *(each.stop for each in taken)}
        starts[bucket] = min(
            (sum(start < each.stop and each.start < start + size for each in taken), start < position, start)
            for start in edges
            if start + size <= capacity
        )[-1]
        position = starts[bucket] + size
        filling.append(bucket)
    return starts
