"""Where each trained element lies. The weights, end to end and in memory order, are cut into equal fragments.

A fragment moves within a replica a block at a time, and each rank keeps the outer state of one shard of each
block. So nothing here depends on how the model or its optimizer is sharded.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gradslab.tensors import round_up

BLOCK_ELEMENTS = 1 << 26
"""Bounds the temporaries of a model whose weights are sharded."""
_ALIGNMENT = 8


class Piece(NamedTuple):
    """A parameter's elements from `start` to `stop`, which begin at `at` in a flat tensor."""

    index: int  # type: ignore[assignment]
    start: int
    stop: int
    at: int

    @property
    def place(self) -> slice:
        return slice(self.at, self.at + self.stop - self.start)

    def within(self, start: int, stop: int) -> "Piece":
        """The part that has those of the parameter's elements. It may be empty."""
        first = max(self.start, start)
        return Piece(self.index, first, max(first, min(self.stop, stop)), self.at + first - self.start)


class Block(NamedTuple):
    pieces: list[Piece]
    numel: int
    """With padding, so that its shards are equal."""
    state: slice
    """Where a rank's shard lies in that rank's state of the fragment."""

    def shard_pieces(self, position: int) -> Iterator[Piece]:
        """What is in that rank's shard, with places in its state."""
        length = self.state.stop - self.state.start
        for piece in self.pieces:
            start = piece.start + position * length - piece.at
            if (part := piece.within(start, start + length)).stop > part.start:
                yield part._replace(at=part.at - position * length + self.state.start)


def plan(sizes: Sequence[int], fragments: int, ranks: int) -> list[list[Block]]:
    """Each fragment's blocks, for replicas of `ranks` ranks. A tiny model leaves some fragments none."""
    starts = list(accumulate(sizes, initial=0))
    planned = []
    for first, end in pairwise(starts[-1] * number // fragments for number in range(fragments + 1)):
        blocks: list[Block] = []
        for low, high in pairwise([*range(first, end, BLOCK_ELEMENTS), end]):
            pieces = [
                Piece(index, 0, sizes[index], starts[index] - low).within(
                    low - starts[index], high - starts[index]
                )
                for index in range(bisect(starts, low) - 1, bisect(starts, high - 1))
                if sizes[index]
            ]
            numel, used = round_up(high - low, _ALIGNMENT * ranks), blocks[-1].state.stop if blocks else 0
            blocks.append(Block(pieces, numel, slice(used, used + numel // ranks)))
        planned.append(blocks)
    return planned
