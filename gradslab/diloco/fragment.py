"""One fragment's outer state on one rank, and its arithmetic. No host waits for a device here."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from gradslab.comm.protocol import Work
from gradslab.diloco.layout import Block, Piece
from gradslab.diloco.replicas import Replicas
from gradslab.diloco.settings import OuterRule
from gradslab.diloco.weights import OwnWeights, Visit
from gradslab.shards import Shard

_CACHED_ELEMENTS = 1 << 16
"""A CPU takes several operations on a tensor in parts that stay in its cache."""

_Visitor = Callable[[list[int], Visit, bool], None]


class _Flight(NamedTuple):
    announced: Future[Any]
    works: tuple[Work, Work]
    change: torch.Tensor
    finite: torch.Tensor
    """A row for each replica."""


def _overlap(piece: Piece, shard: Shard) -> tuple[torch.Tensor, slice]:
    """The shard's elements that are in the piece, and their place in its block."""
    offset = shard.extent.offset
    part = piece.within(offset, offset + shard.extent.length)
    return shard.data[part.start - offset : part.stop - offset], part.place


def _cached_parts(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    length = _CACHED_ELEMENTS if tensors[0].is_cpu else len(tensors[0])
    return zip(*(each.split(length) for each in tensors), strict=True)


class Fragment:
    """All ranks call its methods together."""

    def __init__(self, blocks: list[Block], weights: OwnWeights, replicas: Replicas) -> None:
        self._blocks, self._weights, self._replicas = blocks, weights, replicas
        length = blocks[-1].state.stop if blocks else 0
        self.shared = torch.zeros(length, dtype=weights.dtype, device=replicas.device)
        self.momentum = torch.zeros_like(self.shared)
        self.residual = torch.zeros_like(self.shared) if replicas.across.wants_residual else None
        self.was_finite = self.shared.new_ones(())
        """0 if this replica's last change was left out."""
        self._flight: _Flight | None = None

    def pieces(self) -> Iterator[Piece]:
        """What this rank's state tensors hold."""
        for block in self._blocks:
            yield from block.shard_pieces(self._replicas.position)

    def _own_shard(self, block: Block, visitor: _Visitor) -> torch.Tensor:
        """This rank's shard of the replica's weights. Each element comes from one rank, so sums are exact."""
        replicas, pieces = self._replicas, {piece.index: piece for piece in block.pieces}
        flat = self.shared.new_zeros(block.numel)

        def add(index: int, shard: Shard, first: bool) -> None:
            own, place = _overlap(pieces[index], shard)
            if first and len(own):
                flat[place].copy_(own)

        visitor(list(pieces), add, False)
        replicas.wait(replicas.within.reduce_scatter(flat))
        return flat.view(replicas.size, -1)[replicas.position]

    def _subtract_own(self, block: Block, change: torch.Tensor) -> None:
        """Sets `change` to this rank's shard of the shared weights, less the replica's."""
        shared, pieces = self.shared[block.state], {piece.index: piece for piece in block.pieces}
        if self._replicas.size > 1:
            torch.sub(shared, self._own_shard(block, self._weights.visit_exact), out=change)
            return

        def subtract(index: int, shard: Shard, first: bool) -> None:  # a lone rank needs no copy to sum
            own, place = _overlap(pieces[index], shard)
            torch.sub(shared[place], own, out=change[place])

        self._weights.visit_exact(list(pieces), subtract, False)
        change[block.pieces[-1].place.stop :].zero_()

    def whole_blocks(self, state: torch.Tensor) -> Iterator[tuple[Block, torch.Tensor]]:
        """One of its state tensors, gathered from the replica's ranks."""
        replicas = self._replicas
        for block in self._blocks:
            flat = state[block.state]
            if replicas.size > 1:
                flat = flat.repeat(replicas.size)
                replicas.wait(replicas.within.all_gather(flat))
            yield block, flat

    def _write(self, visitor: _Visitor, combine: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
        """Calls `combine(own, shared)` on all that this rank holds of the replica's weights."""
        for block, flat in self.whole_blocks(self.shared):
            pieces = {piece.index: piece for piece in block.pieces}

            def write(index: int, shard: Shard, first: bool) -> None:
                own, place = _overlap(pieces[index], shard)  # noqa: B023
                if len(own):
                    combine(own, flat[place])  # noqa: B023

            visitor(list(pieces), write, True)

    def begin(self) -> None:
        """Takes the replica's weights as the shared ones, with no history."""
        for block in self._blocks:
            self.shared[block.state] = self._own_shard(block, self._weights.visit_rounded)
        for history in filter(torch.is_tensor, (self.momentum, self.residual)):
            history.zero_()
        self.was_finite = self.shared.new_ones(())

    def send(self, step: int) -> None:
        if not self._blocks:
            return
        replicas, change = self._replicas, torch.empty_like(self.shared)
        sums = []
        for block in self._blocks:
            self._subtract_own(block, part := change[block.state])
            sums.append(torch.dot(part, part))  # cuBLAS takes fewer than 2**31 elements
        # A change whose square overflows is left out too, so that no sum of the others can.
        squares = sum(sums[1:], sums[0]).repeat(2 * replicas.size)
        replicas.wait(replicas.within.all_reduce(squares))
        is_finite = squares[0].isfinite()
        if not (change.is_cpu and is_finite):
            change.masked_fill_(~is_finite, 0)
        self.was_finite = is_finite.to(change.dtype)
        finite, announced = is_finite.float().repeat(replicas.count, 2), replicas.announce(step)
        works = (
            replicas.across.all_gather(finite.view(-1)),
            replicas.across.all_reduce(change, 1.0, self.residual),
        )
        self._flight = _Flight(announced, works, change, finite)

    def receive(self, rule: OuterRule) -> torch.Tensor | None:
        """Takes the outer step, if the change is still in flight. Returns whether each replica's counted.

        The step does not depend on the replica's later weights, so taking it early changes nothing.
        """
        if self._flight is None:
            return None
        self._replicas.confirm(self._flight.announced)
        for work in self._flight.works:
            self._replicas.wait(work)
        (*_, change, finite), self._flight = self._flight, None
        count = finite[:, 0].sum(dtype=change.dtype)
        moves = count.clamp(max=1)
        # One rounding to an operation: a fused multiply-add would part replicas on unlike hardware.
        share, decay, rate = moves / count.clamp(min=1), moves * rule.momentum + (1 - moves), moves * rule.lr
        for mean, momentum, shared in _cached_parts(change, self.momentum, self.shared):
            momentum.mul_(decay).add_(mean.mul_(share))
            shared.sub_(mean.add_(momentum * rule.momentum).mul_(rate))
        return finite[:, 0]

    def merge(self, rule: OuterRule) -> None:
        """Moves the replica towards the shared weights; all the way, where its own are not finite."""
        kept = self.was_finite * rule.mixing

        def mix(*pair: torch.Tensor) -> None:
            for own, shared in _cached_parts(*pair):
                torch.add(torch.sub(own, shared).nan_to_num_(0, 0, 0).mul_(kept), shared, out=own)

        self._write(self._weights.visit_exact, mix if rule.mixing else torch.Tensor.copy_)

    def show(self) -> None:
        """Writes the shared weights over the model's."""
        self._write(self._weights.visit_rounded, torch.Tensor.copy_)

    def abandon(self) -> None:
        """Lets the transfers end, since peers may need them, and drops the result."""
        flight, self._flight = self._flight, None
        if flight is not None and flight.change.is_cpu and not self._replicas.job.failed:
            for work in flight.works:
                work.wait()
