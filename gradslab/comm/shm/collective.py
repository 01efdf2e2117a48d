"""CPU ranks on one host, reducing each other's buffers where they lie.

torch's own kernels sum at about the speed of a copy, so a compiled one would gain little.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

import torch

from gradslab.comm.control import Control
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.comm.shm.memory import CommonBlock, share_one_each
from gradslab.comm.shm.scheduler import ShmScheduler
from gradslab.comm.shm.sockets import SharedMemoryUnavailable
from gradslab.comm.worker import Worker

Copies = list[torch.Tensor]
"""The same tensor in each local rank's memory, in rank order."""

Chunks = list[tuple[torch.Tensor, ...]]
"""Copies, cut into cache-sized chunks."""

Action = Callable[[list[Copies], int], float | None]
"""Gets the copies of a slice of each rank's shard, and where in the shards those slices start."""

_CHUNK_BYTES = 1 << 20
_STAGING_BYTES = 8 << 20


def in_chunks(copies: Copies) -> Chunks:
    return list(zip(*(copy.split(_CHUNK_BYTES // copy.itemsize) for copy in copies), strict=True))


def sum_into(chunks: Chunks, targets: Sequence[int], scale: float, measure: bool = False) -> float | None:
    """Write the scaled sum of each chunk's copies over those at the `targets` positions.

    With `measure`, returns the result's sum of squares, taken while each chunk is in the cache.
    """
    first, narrow = targets[0], chunks[0][0].itemsize < 4
    others = [k for k in range(len(chunks[0])) if k != first]
    squares = 0.0
    for copies in chunks:
        total = copies[first].float() if narrow else copies[first]
        for k in others:
            total.add_(copies[k])
        if scale != 1:
            total.mul_(scale)
        for k in targets if narrow else targets[1:]:
            copies[k].copy_(total)
        if measure and not narrow:
            squares += torch.dot(total, total).item()
    return squares if measure and not narrow else None


def sum_to_shard(
    chunks: Chunks, me: int, scale: float, shard: torch.Tensor, adds: bool, blame: Callable[[int], None]
) -> float | None:
    """As `sum_into`, with the result in `shard`, and always measured."""
    narrow, squares = shard.itemsize < 4, 0.0
    targets = shard.split(_CHUNK_BYTES // shard.itemsize)
    # The mean is rounded before it is added, so that a launch of zeros changes no bit.
    scratch = (
        torch.empty_like(targets[0], dtype=torch.float32 if narrow else None) if narrow or adds else None
    )
    for copies, target in zip(chunks, targets, strict=True):
        first, *others = copies[me], *copies[:me], *copies[me + 1 :]
        total = target if scratch is None else scratch[: len(target)]
        total.copy_(first) if narrow else torch.add(first, others.pop(0), out=total)
        for copy in others:
            total.add_(copy)
        total.mul_(scale)
        if scratch is not None:
            target.add_(total) if adds else target.copy_(total)
        total = total if narrow else target
        squares += (square := torch.dot(total, total).item())
        for position, copy in () if math.isfinite(square) else enumerate(copies):
            if not copy.isfinite().all():
                blame(position)
    return None if narrow else squares


class HostMemory:
    """Tensors that a host's ranks can all reach. Built by all ranks together, or refused on all."""

    def __init__(self, control: Control, timeout: timedelta, members: Sequence[int] = ()) -> None:
        """With `members`, only they share memory, and a tensor has a shard for each of them."""
        self._control = control
        self.sockets = control.new_sockets(timeout, members)
        self.rank, self.size = (
            (self.sockets.position, len(members)) if members else (control.rank, control.size)
        )
        self._staging = share_one_each(control.gather_json, self.sockets, _STAGING_BYTES)
        self._regions: list[Copies] = []

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        try:
            region = share_one_each(self._control.gather_json, self.sockets, max(numel, 1) * dtype.itemsize)
        except SharedMemoryUnavailable as reason:
            warnings.warn(f"No shared memory for a buffer ({reason}): copying it in and out.", stacklevel=2)
            return torch.zeros(numel, dtype=dtype, device="cpu")
        self._regions.append(region)
        return region[self.sockets.position].view(dtype)[:numel]

    def copies_of(self, tensor: torch.Tensor) -> Copies | None:
        for region in self._regions:
            start = tensor.data_ptr() - region[self.sockets.position].data_ptr()
            if 0 <= start <= region[0].numel() - tensor.nbytes:
                return [block[start : start + tensor.nbytes].view(tensor.dtype) for block in region]
        return None

    def between_barriers(self, tensor: torch.Tensor, action: Action, share_own: bool = True) -> float | None:
        """Run `action` while each local rank shares its `tensor`: with `share_own`, its own shard too."""
        ranks, me = self.size, self.sockets.position

        def guarded(shards: list[Copies], start: int) -> float | None:
            self.sockets.barrier()
            result = action(shards, start)
            self.sockets.barrier()
            return result

        if (copies := self.copies_of(tensor)) is not None:
            return guarded(
                [list(row) for row in zip(*(c.tensor_split(ranks) for c in copies), strict=True)], 0
            )
        # A tensor from elsewhere passes through the staging area, a slice of every shard at a time.
        own, width = tensor.tensor_split(ranks), _STAGING_BYTES // tensor.itemsize // ranks
        areas = [block.view(tensor.dtype) for block in self._staging]
        for start in range(0, own[0].numel(), width):
            slices = [shard[start : start + width] for shard in own]
            shards = [[area[r * width :][: len(part)] for area in areas] for r, part in enumerate(slices)]
            if not share_own:
                shards[self.rank][me] = slices[self.rank]  # copying onto itself is free
            for part, staged in zip(slices, shards, strict=True):
                staged[me].copy_(part)
            guarded(shards, start)
            for part, staged in zip(slices, shards, strict=True):
                part.copy_(staged[me])
        return None

    def close(self) -> None:
        self.sockets.close()
        self._regions, self._staging = [], []


class ShmCollective(TwoPhaseCollective):
    name = "shm"
    keeps_foreign_shards = True
    sums_in_place = True

    def __init__(self, control: Control, timeout: timedelta, members: Sequence[int] = ()) -> None:
        self._memory = HostMemory(control, timeout, members)
        self._control, self.position, self._size = control, self._memory.rank, self._memory.size
        self._scheduler_sockets = control.new_sockets(timeout, members)
        self._scheduler = ShmScheduler(self._scheduler_sockets)
        self._own_chunks: dict[tuple[int, int, torch.dtype], Chunks] = {}
        self._worker = Worker()

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._memory.allocate(numel, dtype)

    def common_block(self, size: int) -> CommonBlock:
        """Memory that the host holds once. No operation may be in flight."""
        return CommonBlock(self._control.gather_json, self._memory.sockets, size)

    def _count(self, tensor: torch.Tensor, passes: int) -> None:
        self.bytes_sent += passes * tensor.nbytes * (self._size - 1) // self._size

    def _submit(self, tensor: torch.Tensor, action: Action, gathers: bool = False) -> Work:
        """On a thread, for what must progress with no call from this rank: one rank alone may wait for it."""
        return self._worker.submit(
            lambda: self._memory.between_barriers(tensor, action, gathers), before_exit=gathers
        )

    def _reduce(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        me, ranks = self.position, self._size
        targets = [me, *(k for k in range(ranks) if gather and k != me)]
        self._count(tensor, 1 + gather)
        if (chunks := self._chunks_of(tensor)) is None:
            return self._submit(tensor, lambda shards, _: sum_into(in_chunks(shards[me]), targets, scale))
        return self._scheduler.submit(partial(sum_into, chunks, targets, scale, not gather))

    def _chunks_of(self, tensor: torch.Tensor) -> Chunks | None:
        """Every rank's copy of this rank's shard, if the tensor lies in shared memory."""
        key = tensor.data_ptr(), tensor.numel(), tensor.dtype
        if key not in self._own_chunks and (copies := self._memory.copies_of(tensor)) is not None:
            self._own_chunks[key] = in_chunks(
                [copy.tensor_split(len(copies))[self.position] for copy in copies]
            )
        return self._own_chunks.get(key)

    def reduce_into(
        self,
        tensor: torch.Tensor,
        scale: float,
        shard: torch.Tensor,
        adds: bool,
        blame: Callable[[int], None],
    ) -> Work | None:
        if (chunks := self._chunks_of(tensor)) is None:
            return None
        self._count(tensor, 1)
        return self._scheduler.submit(partial(sum_to_shard, chunks, self.position, scale, shard, adds, blame))

    def all_gather(self, tensor: torch.Tensor) -> Work:
        def fetch(shards: list[Copies], start: int) -> None:
            for owner, copies in enumerate(shards):
                if owner != self.position:
                    copies[self.position].copy_(copies[owner])

        self._count(tensor, 1)
        self._control.gathers.count()
        return self._submit(tensor, fetch, gathers=True)

    def close(self) -> None:
        self._worker.close()
        self._scheduler_sockets.close()
        self._own_chunks.clear()
        self._memory.close()
