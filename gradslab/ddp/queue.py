"""Sends buckets, strictly by index, and takes them back."""

import time
from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.protocol import Collective, Work
from gradslab.ddp.hooks import CommHook, GradBucket
from gradslab.ddp.store import Bucket, GradStore
from gradslab.errors import UsageError


class _HookWork(Work):
    """What a communication hook returned: the mean, a future of it, or None if it worked in place."""

    def __init__(self, result: Any, flat: torch.Tensor) -> None:
        self._result, self._flat = result, flat

    def wait(self) -> None:
        mean = self._result.wait() if hasattr(self._result, "wait") else self._result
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


@dataclass
class BucketWork:
    bucket: Bucket
    flat: torch.Tensor
    work: Work
    ready_at: float
    sent_at: float
    done_at: float = 0.0


class BucketQueue:
    def __init__(
        self,
        gradients: GradStore,
        collective: Collective,
        control: Control,
        device: torch.device,
        tables: set[int],
    ) -> None:
        """`tables` are the parameters whose gradients are mostly zero. All ranks give the same."""
        self._tables = tables
        self._accelerator = None if device.type == "cpu" else device
        self._streams: set[torch.Stream] = set()
        self._gradients, self._collective, self._control = gradients, collective, control
        self.flights: list[BucketWork] = []
        self.ready_at: dict[int, float] = {}
        self.comm_hooks: OrderedDict[int, CommHook] = OrderedDict()
        self.residuals: dict[int, torch.Tensor] = {}
        """What compression has dropped from each bucket, to be sent with the next step."""
        self.local_sums: list[tuple[int, torch.Tensor]] | None = None
        """When a list: each bucket's sum before reduction, to tell whose gradient was not finite."""
        self.landings = 0

    def note_stream(self) -> None:
        """A model may write one bucket's gradients on several streams."""
        if self._accelerator is not None:
            self._streams.add(torch.accelerator.current_stream(self._accelerator))

    @property
    def may_block(self) -> bool:
        """Whether sending can wait for the other ranks to send: in users' code, or as a back end connects."""
        own = type(self._collective).__module__.startswith("gradslab.")
        return bool(self.comm_hooks) or self._accelerator is not None or not own

    def send_until(self, count: int) -> None:
        """Equal-sized buckets sent in different orders would be summed with each other, with no error."""
        for bucket in self._gradients.buckets[len(self.flights) : count]:
            self.send(bucket)

    def send(self, bucket: Bucket) -> None:
        if len(self._streams) > 1:
            for stream in self._streams:
                torch.accelerator.current_stream(self._accelerator).wait_stream(stream)
        profiling = _torch.profiler_running()
        label = (
            torch.profiler.record_function(f"gradslab bucket {bucket.index}") if profiling else nullcontext()
        )
        with torch.no_grad(), label:
            flat = self._gradients.pack(bucket)
            now = time.perf_counter()
            work = self._start(bucket, flat)
        self.flights.append(BucketWork(bucket, flat, work, self.ready_at.pop(bucket.index, now), now))

    @property
    def keeps_local_values(self) -> bool:
        """Whether the shards of other ranks still hold this rank's own gradients after a reduction."""
        return self._gradients.sharded and self._collective.keeps_foreign_shards and not self.comm_hooks

    def _start(self, bucket: Bucket, flat: torch.Tensor) -> Work:
        real = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        if self.local_sums is not None and not self.keeps_local_values:
            self.local_sums.append(
                (self.landings, real.sum(dtype=torch.float32 if real.itemsize < 4 else None))
            )
        for hook in self.comm_hooks.values():
            return _HookWork(hook(GradBucket(self._gradients, bucket, flat)), flat)
        if self._collective.wants_residual and bucket.index not in self.residuals:
            self.residuals[bucket.index] = torch.zeros_like(real, dtype=torch.float32)
        collective, gather = self._collective, not self._gradients.sharded
        reduce = collective.all_reduce if gather else collective.reduce_scatter
        if not self._tables.isdisjoint(bucket.members) and self._is_mostly_tables(bucket):
            reduce = partial(collective.reduce_sparse, gather=gather)
        return self._control.wait(
            partial(reduce, real, 1 / self._control.size, self.residuals.get(bucket.index))
        )

    def _is_mostly_tables(self, bucket: Bucket) -> bool:
        sizes = (slot.stop - slot.start for slot in bucket.span.slots if slot.parameter in self._tables)
        return 2 * sum(sizes) > bucket.numel

    def land(self, present: bytes) -> list[BucketWork]:
        """Wait for everything in flight, and show the results."""
        flights, self.flights = self.flights, []
        self.landings += bool(flights)
        undefined = self._gradients.sharded and not self._collective.keeps_foreign_shards
        lossy = undefined or self._collective.lossy or bool(self.comm_hooks)
        for flight in flights:
            self._control.wait(flight.work.wait)
            flight.done_at = flight.work.finished_at or time.perf_counter()
            self._gradients.unpack(flight.bucket, flight.flat, present, lossy)
            flight.bucket.dirty = False
        return flights
