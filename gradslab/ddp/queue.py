"""Launches buckets, strictly by index, and waits for them."""

from collections import OrderedDict
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.protocol import Collective, Work
from gradslab.ddp.hooks import CommHook, GradBucket, register
from gradslab.ddp.nonfinite import NonFiniteTracker
from gradslab.ddp.store import Bucket, GradStore
from gradslab.device import Timestamp
from gradslab.errors import UsageError


class _HookWork(Work):
    """What a communication hook returned: the mean, a future of it, or None if it worked in place."""

    def __init__(self, result: Any, flat: torch.Tensor) -> None:
        self._result, self._flat = result, flat

    def wait(self) -> None:
        result, self._result = self._result, None  # a failure is raised once, and not again in the recovery
        mean = result.wait() if hasattr(result, "wait") else result
        if isinstance(mean, list | tuple) and len(mean) == 1:
            mean = mean[0]
        if mean is None or isinstance(mean, bool) or mean is self._flat:
            return
        if not isinstance(mean, torch.Tensor) or mean.numel() != self._flat.numel():
            raise UsageError(
                "The communication hook must return the mean of bucket.buffer() as a tensor of the same "
                "length, or a future of one, or None after reducing it in place."
            )
        self._flat.copy_(mean.view(-1))


class BucketWork(NamedTuple):
    bucket: Bucket
    flat: torch.Tensor
    work: Work
    ready: Timestamp
    sent: Timestamp


def as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


class BucketQueue:
    _carries_on = True
    """Whether a mean that is not cleared travels again with the next reduction."""

    def __init__(
        self, collective: Collective, control: Control, device: torch.device, tables: set[int]
    ) -> None:
        """`tables` are the parameters whose gradients are mostly zero. All ranks give the same."""
        self.collective, self._control, self._device, self._tables = collective, control, device, tables
        self._on_cpu = device.type == "cpu"
        self.nonfinite = NonFiniteTracker(control)
        self.works: list[BucketWork] = []
        self.comm_hooks: OrderedDict[int, CommHook] = OrderedDict()
        self.residuals: dict[int, torch.Tensor] = {}
        """What compression has dropped from each bucket, to be sent with the next step."""
        self.streams: set[torch.Stream] = set()
        """Those on which the last reduction's gradients were written."""
        self._writing: set[torch.Stream] = set()
        self._ready: dict[int, Timestamp] = {}

    def register_comm_hook(self, hook: CommHook) -> RemovableHandle:
        if self.comm_hooks:
            raise UsageError("There is a communication hook already. Call remove() on its handle first.")
        return register(self.comm_hooks, hook)

    def load_residuals(self, residuals: dict[int, torch.Tensor]) -> None:
        self.residuals = {index: value.to(self._device, copy=True) for index, value in residuals.items()}

    def scale_residuals(self, factor: torch.Tensor) -> None:
        _torch.multiply_each(list(self.residuals.values()), factor)

    @property
    def is_built_in(self) -> bool:
        return type(self.collective).__module__.startswith("gradslab.")

    @property
    def may_block(self) -> bool:
        """Whether a launch can wait for the other ranks': in users' code, or as a back end connects."""
        return bool(self.comm_hooks) or not (self._on_cpu and self.is_built_in)

    def note_stream(self) -> None:
        """A model may write one bucket's gradients on several streams."""
        if not self._on_cpu:
            self._writing.add(torch.accelerator.current_stream(self._device))

    def note_ready(self, bucket: Bucket) -> None:
        self._ready[bucket.index] = Timestamp(self._device)

    def launch_until(self, store: GradStore, count: int, exposed: bool = False) -> None:
        """Equal-sized buckets launched in different orders would be summed with each other, with no error."""
        for bucket in store.buckets[len(self.works) : count]:
            self.launch(store, bucket, exposed)

    def launch(self, store: GradStore, bucket: Bucket, exposed: bool = False) -> None:
        if self._writing:
            current = torch.accelerator.current_stream(self._device)
            for stream in self._writing - {current}:
                current.wait_stream(stream)
        label = f"gradslab bucket {bucket.index}"
        with (
            torch.no_grad(),
            torch.profiler.record_function(label) if _torch.profiler_running() else nullcontext(),
        ):
            flat, now = store.pack(bucket), Timestamp(self._device)
            work = self._start(store, bucket, flat)
        store.mark_in_flight(bucket, exposed)
        self.works.append(BucketWork(bucket, flat, work, self._ready.pop(bucket.index, now), now))

    def keeps_local_values(self, store: GradStore) -> bool:
        """Whether the shards of other ranks still hold this rank's own gradients after a reduction."""
        return store.sharded and self.collective.keeps_foreign_shards and not self.comm_hooks

    def _start(self, store: GradStore, bucket: Bucket, flat: torch.Tensor) -> Work:
        collective, real = self.collective, as_real(flat)
        if not self.keeps_local_values(store):
            self.nonfinite.note_local(real)
        for hook in self.comm_hooks.values():
            return _HookWork(hook(GradBucket(store, bucket, flat)), flat)
        if collective.wants_residual and bucket.index not in self.residuals:
            self.residuals[bucket.index] = torch.zeros_like(real, dtype=torch.float32)
        reduce = collective.reduce_scatter if store.sharded else collective.all_reduce
        if not self._tables.isdisjoint(bucket.members) and self._is_mostly_tables(bucket):
            reduce = partial(collective.reduce_sparse, gather=not store.sharded)
        return self._control.wait(
            partial(reduce, real, 1 / self._control.size, self.residuals.get(bucket.index))
        )

    def _is_mostly_tables(self, bucket: Bucket) -> bool:
        sizes = (slot.stop - slot.start for slot in bucket.span.slots if slot.parameter in self._tables)
        return 2 * sum(sizes) > bucket.numel

    def _wait_for(self, work: Work) -> Timestamp:
        self._control.wait(work.wait)
        return Timestamp(self._device, work.finished_at)

    def wait(self, store: GradStore, present: bytes) -> list[tuple[BucketWork, Timestamp]]:
        """Wait for everything in flight, and show the results. Returns each with the moment that it ended."""
        ended: list[tuple[BucketWork, Timestamp]] = []
        undefined = store.sharded and not store.pooled and not self.collective.keeps_foreign_shards
        lossy = undefined or self.collective.lossy or bool(self.comm_hooks)
        with ExitStack() as waits:  # all of them, even if one fails, so that none can fail again later
            for each in reversed(self.works):
                waits.callback(lambda each=each: ended.append((each, self._wait_for(each.work))))  # type: ignore[misc]
        for each in self.works:
            store.unpack(each.bucket, each.flat, present, lossy)
        if self.works:
            if lossy:
                store.clear_padding()
            self.nonfinite.end_reduction(self._carries_on)
            # A later graph capture must not wait for a stream that only the warm-up used.
            self.works, self._ready, self.streams, self._writing = [], {}, self._writing, set()
        return ended
