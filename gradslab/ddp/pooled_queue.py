"""Launches a pooled store's buckets, whose results go to its shards."""

from functools import partial

import torch

from gradslab.comm.protocol import Work
from gradslab.ddp.pooled_store import PooledStore
from gradslab.ddp.queue import BucketQueue, BucketWork, as_real
from gradslab.ddp.store import Bucket, GradStore
from gradslab.device import Timestamp


class _ToShard(Work):
    """Moves this rank's part of the result out of the buffer."""

    def __init__(self, work: Work, result: torch.Tensor, shard: torch.Tensor, adds: bool) -> None:
        self._pending: tuple[Work, torch.Tensor, torch.Tensor] | None = work, result, shard
        self._adds = adds

    def wait(self) -> None:
        if self._pending is not None:
            work, result, shard = self._pending
            work.wait()
            self._pending, self.finished_at = None, work.finished_at
            shard.add_(result) if self._adds else shard.copy_(result)


class PooledQueue(BucketQueue):
    _carries_on = False
    _stream: torch.Stream | None = None

    def note_stream(self) -> None:
        """The pool's memory passes from bucket to bucket, so each stream that uses it follows the last."""
        if not self._on_cpu:
            last, self._stream = self._stream, torch.accelerator.current_stream(self._device)
            if self._writing and last is not None and last != self._stream:
                self._stream.wait_stream(last)
            self._writing.add(self._stream)

    def keeps_local_values(self, store: GradStore) -> bool:
        return False

    def wait_launched(self, store: PooledStore) -> None:
        if self.works:
            self.note_stream()
            store.pool.reclaim()

    def wait(self, store: PooledStore, present: bytes) -> list[tuple[BucketWork, Timestamp]]:  # type: ignore[override]
        self.wait_launched(store)
        return super().wait(store, present)

    def _wait_for(self, work: Work) -> Timestamp:
        """The pool has waited for it, to get its buffer back."""
        return Timestamp(self._device, work.finished_at)

    def _start(self, store: PooledStore, bucket: Bucket, flat: torch.Tensor) -> Work:  # type: ignore[override]
        shard, adds = store.target(bucket)
        work = None
        if not self.comm_hooks:
            arguments = as_real(flat), 1 / self._control.size, as_real(shard), adds, self.nonfinite.blame
            work = self._control.wait(partial(self.collective.reduce_into, *arguments))
        if work is None:
            result = flat[store.ownership.of_span(bucket.span)]
            work = _ToShard(super()._start(store, bucket, flat), result, shard, adds)
        store.sent(bucket, shard, partial(self._control.wait, work.wait))
        return work
