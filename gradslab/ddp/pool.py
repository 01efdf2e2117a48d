"""Whole buckets' buffers that overlap in one small arena, so that they take turns."""

from collections.abc import Callable, Mapping, Sequence

import torch

from gradslab.comm.protocol import Collective
from gradslab.ddp import layout
from gradslab.ddp.store import Bucket


class BufferPool:
    """A bucket's place is the same on all ranks and in each step, which shared memory and graphs need."""

    def __init__(self, collective: Collective, lean: bool) -> None:
        self._collective, self._lean = collective, lean
        self.flats: dict[Bucket, torch.Tensor] = {}
        self.nbytes = 0
        self._arenas: dict[torch.dtype, torch.Tensor] = {}
        self._addresses: dict[Bucket, range] = {}
        self._in_flight: dict[Bucket, Callable[[], None]] = {}

    def add(self, buckets: Sequence[Bucket], device: torch.device) -> None:
        """Called by all ranks together."""
        for dtype in dict.fromkeys(bucket.dtype for bucket in buckets):
            wanted = layout.pool_size([each.numel for each in buckets if each.dtype == dtype], self._lean)
            if len(self._arenas.get(dtype, ())) < wanted:
                self._arenas[dtype] = self._collective.allocate(wanted, dtype, device)
        self.nbytes = sum(arena.nbytes for arena in self._arenas.values())
        self.place({bucket: range(0) for bucket in buckets})

    def place(self, lives: Mapping[Bucket, range]) -> None:
        """Given when each is being filled. None of them may be in use."""
        for dtype, arena in self._arenas.items():
            alike = [bucket for bucket in lives if bucket.dtype == dtype]
            starts = layout.pool_places(
                [each.numel for each in alike], [lives[each] for each in alike], len(arena)
            )
            for bucket, start in zip(alike, starts, strict=True):
                flat = self.flats[bucket] = arena[start : start + bucket.numel]
                self._addresses[bucket] = range(flat.data_ptr(), flat.data_ptr() + flat.nbytes)

    def overlap(self, one: Bucket, other: Bucket) -> bool:
        first, second = self._addresses[one], self._addresses[other]
        return first.start < second.stop and second.start < first.stop

    def lend(self, bucket: Bucket, wait: Callable[[], None]) -> None:
        """The bucket's buffer is the collective's until `wait` has returned."""
        self._in_flight[bucket] = wait

    def reclaim(self, bucket: Bucket | None = None) -> None:
        """Wait until the collective is done with the bucket's memory, or with all."""
        for other in list(self._in_flight):
            if bucket is None or self.overlap(bucket, other):
                self._in_flight[other]()
                del self._in_flight[other]
