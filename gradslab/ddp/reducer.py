"""One step's reduction: follow backward, launch full buckets, agree with the ranks, and show the mean."""

import weakref
import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.ddp import status as rules
from gradslab.ddp.consistency import sparse_message
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.flat_store import FlatStore, ShardedStore
from gradslab.ddp.options import Options
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.queue import BucketQueue, BucketWork
from gradslab.ddp.stats import BusyTime, Timings, encode_busy
from gradslab.ddp.status import ABSTAIN, Call, Decision, Details, Interleaving, RankStatus, Summary, SyncPoint
from gradslab.ddp.store import IN_FLIGHT, Bucket, GradStore
from gradslab.ddp.structure import Structure, describe
from gradslab.device import Timestamp, is_capturing
from gradslab.errors import ReplicaError
from gradslab.runtime import note_device_progress

_requires_grad = attrgetter("requires_grad")


class StepState(Enum):
    IDLE = "No backward has run since the last reduction."
    BACKWARD = "A backward is running, and buckets may be in flight."
    ACCUMULATED = "A backward has added gradients, and has sent nothing."
    REDUCING = "`finalize` is running."
    INTERRUPTED = "An exception has ended one of those two, and buckets may still be in flight."
    FAILED = "The ranks have refused a reduction. The gradients are undefined until they are cleared."
    NEEDS_RESET = (
        "The ranks parted ways over an exception in backward. Nothing but zero_grad_buffer() ends this."
    )


class Join(Protocol):
    """A running Join context, which brings the ranks that have joined into each reduction."""

    @property
    def enabled(self) -> bool: ...
    def before_backward(self) -> None: ...
    def around(self, finalize: Callable[[], Summary]) -> Summary: ...
    def announce(self, call: dict[str, Any]) -> list[int]: ...


@dataclass(eq=False)
class BackwardPass:
    """One backward, with those nested in it."""

    syncs: bool
    reports: bool
    """Whether other ranks wait for this one at its end."""
    overlaps: bool
    epoch: int
    started: Timestamp
    problem: str | None
    collectives_before: int | None = None
    own_collectives: int = 0
    awaited: set[int] = field(default_factory=set)
    missing: list[int] = field(default_factory=list)
    """How many gradients each bucket still waits for."""
    arrivals: list[int] = field(default_factory=list)
    raised: bool = False


class BucketReducer:
    def __init__(
        self,
        store: GradStore,
        queue: BucketQueue,
        coordinator: Coordinator,
        structure: Structure,
        channel: Channel | None,
        options: Options,
        device: torch.device,
        cap_bytes: int,
        timeout: timedelta,
    ) -> None:
        self.store, self.queue, self.structure, self.channel = store, queue, structure, channel
        self.control, self.device, self.serial = coordinator.control, device, coordinator.register(self)
        self.state = StepState.IDLE
        self.backward: BackwardPass | None = None
        self.params: ParamBuffer | None = None
        self.count = 0
        """Of the calls of `finalize`."""
        self.stepped = False
        """Whether an optimizer has stepped since the last of them."""
        self.shard_squares: dict[Bucket, float | None] = {}
        self.timings: Timings | None = None
        self._coordinator, self._options = coordinator, options
        self._cap_bytes, self._timeout, self._on_cpu = cap_bytes, timeout, device.type == "cpu"
        self._error = ""
        self._interleaved = False
        """Whether buckets must wait for the end of backward, which holds other collectives."""
        self._unused: set[int] = set()
        self._set_aside: dict[int, torch.Tensor] = {}
        self._join: Callable[[], Join | None] = lambda: None
        self._busy, self._bytes_before = BusyTime(device), queue.collective.bytes_sent

    @property
    def join(self) -> Join | None:
        return join if (join := self._join()) is not None and join.enabled else None

    def set_join(self, join: Join | None) -> None:
        """Held weakly: an exception skips the end of a Join context."""
        self._join = (lambda: None) if join is None else weakref.ref(join)

    def shard(self, flat: FlatStore, params: ParamBuffer) -> None:
        self.store, self.params = ShardedStore(flat, params.ownership), params

    def begin_backward(self, syncs: bool) -> BackwardPass:
        self.check_usable()
        self.before_gradients_change()
        if join := self.join:
            join.before_backward()
        reports = syncs and self.control.size > 1 and join is None
        overlaps = reports and self._options.overlap_grad_reduce and self._may_launch_first()
        current = self.backward = BackwardPass(
            syncs, reports, overlaps, self._coordinator.epoch, Timestamp(self.device), self.find_problem()
        )
        self.state = StepState.BACKWARD
        if reports and not self._on_cpu:
            current.collectives_before = _torch.collectives_started_anywhere()
        if overlaps:
            parameters = self.store.parameters
            # One unused parameter would hold back its bucket and all after it. Autograd cannot see into a
            # re-entrant checkpoint, so it is asked only about parameters that were unused last time.
            current.awaited = {i for i, parameter in enumerate(parameters) if parameter.requires_grad}
            current.awaited -= {
                i for i in self._unused & current.awaited if not _torch.backward_will_reach(parameters[i])
            }
            current.missing = [len(current.awaited.intersection(b.members)) for b in self.store.buckets]
        return current

    def _may_launch_first(self) -> bool:
        """Whether buckets may leave before the ranks have agreed. Accelerators need one order on all."""
        predicted = self._coordinator.may_go_ahead(Call(self.serial, SyncPoint.BACKWARD))
        return self.join is None and (self._on_cpu or (predicted and not self._interleaved))

    def before_gradients_change(self) -> None:
        if self.params is not None and isinstance(store := self.store, FlatStore):
            self.params.synchronize()
            if self.queue.keeps_local_values(store):
                self.queue.nonfinite.look_at_shards(store.buckets_with_gradients())

    def gradient_arrived(self, current: BackwardPass, index: int) -> bool:
        """Autograd has added to `.grad`. Returns whether that now shows this rank's own gradient."""
        store, gradient = self.store, self.store.parameters[index].grad
        if current.problem is None and (
            torch.is_grad_enabled() or (gradient is not None and gradient.is_sparse)
        ):
            current.problem = _refusal(store.names[index])
        if current.problem is not None:
            return False
        current.arrivals.append(index)
        if not self._on_cpu:
            self.queue.note_stream()
        store.after_accumulate(index)
        return gradient is not None and (store.states[index] != IN_FLIGHT or index in store.late)

    def gradient_ready(self, current: BackwardPass, index: int) -> None:
        """Nothing else will look at this gradient: launch the buckets that are full."""
        store, bucket = self.store, self.store.bucket_of[index]
        if index not in current.awaited or bucket is None or current.problem is not None:
            return
        current.awaited.remove(index)
        current.missing[bucket.index] -= 1
        if current.missing[bucket.index]:
            return
        if bucket.index > len(self.queue.works):
            self.queue.note_ready(bucket)
        before = None if current.collectives_before is None else _torch.collectives_started_anywhere()
        for candidate in store.buckets[len(self.queue.works) :]:
            if current.missing[candidate.index]:
                break
            if store.has_unsent(candidate):
                self.queue.launch_until(store, candidate.index + 1, exposed=True)
        if before is not None:
            current.own_collectives += (_torch.collectives_started_anywhere() or 0) - before

    def end_backward(self, current: BackwardPass, interleaving: Interleaving) -> None:
        if current is not self.backward:
            return
        self.backward, self.state = None, StepState.ACCUMULATED
        trains = current.syncs and any(map(_requires_grad, self.store.parameters))
        if current.syncs:
            self._unused = set(range(len(self.store.parameters))).difference(current.arrivals)
        if not (trains or current.problem or self.queue.works):
            return
        arrivals = ABSTAIN if self._on_cpu else zlib.crc32(array("i", current.arrivals))
        edited = ABSTAIN if self._on_cpu or self.params is None or current.problem else self.params.edited()
        status = RankStatus(
            point=SyncPoint.BACKWARD, arrivals=arrivals, interleaving=interleaving, weights_edited=edited
        )
        summary = self.finalize(status, current.problem, started=current.started)
        # A rank that skips a layer would launch its bucket on the other side of such a collective.
        risk = summary.high.interleaving + summary.differ("arrivals")
        self._interleaved |= risk >= Interleaving.YES and not self._options.static_graph

    def finalize(
        self,
        status: RankStatus,
        problem: str | None = None,
        everything: bool = False,
        started: Timestamp | None = None,
    ) -> Summary:
        """Finish the reduction with the other ranks, or raise on all. `status` says where this one is."""
        run, join = partial(self._finalize, status, problem, everything, started), self.join
        try:
            with torch.no_grad():
                return join.around(run) if join and status.point != SyncPoint.JOINED else run()
        finally:
            self.count, self.stepped = self.count + 1, False
            if self.state is StepState.REDUCING:
                self.state = StepState.INTERRUPTED

    def _finalize(
        self, status: RankStatus, problem: str | None, everything: bool, started: Timestamp | None
    ) -> Summary:
        store, queue, point, self.state = self.store, self.queue, status.point, StepState.REDUCING
        problem = problem or (None if point == SyncPoint.BACKWARD else self.find_problem())
        needed, changed = len(queue.works), True
        if problem is None:
            changed = store.observe()
            # With no backward since the last step, what is in `.grad` was written by hand.
            if point > SyncPoint.JOINED and (self.stepped or not self.count):
                everything = store.edited()
            first = (self._on_cpu or point <= SyncPoint.ALLREDUCE) and self._may_launch_first()
            everything |= first and queue.may_block and point <= SyncPoint.ALLREDUCE
            needed = max(needed, len(store.buckets) if everything else store.buckets_needed())
        ended = Timestamp(self.device) if needed or point == SyncPoint.BACKWARD else None
        if problem is None and first:
            queue.launch_until(store, needed)

        present = store.present()
        buffers = self.structure.buffers() if self.channel and self._options.broadcast_buffers else []
        unchanged = not (changed or needed or any(present[index] for index in store.unbucketed))
        status = self._complete(status, present, buffers, ended)._replace(
            buckets=needed,
            unchanged=unchanged,
            unusual=bool(problem or store.late or any(present[index] for index in store.unbucketed)),
        )
        may_post = unchanged and point == SyncPoint.OPTIMIZER and not self._on_cpu and self.join is None
        summary = self._coordinator.exchange(status, self._timeout, may_post)
        late: list[int] = []
        if rules.decide(summary) is Decision.NEEDS_DETAILS:
            mine = Details(
                present.hex(),
                store.averaged(present).hex(),
                list(store.late),
                problem,
                list(map(describe, buffers)),
            )
            present, late = self._compare(summary, status, mine)

        if summary.high.buckets and self.channel:
            note_device_progress(self.control.group, self.device, self._timeout)
        works = self._wait(int(summary.high.buckets), present)
        again = sorted({bucket.index for index in late if (bucket := store.bucket_of[index])})
        unfrozen = [index for index in store.unbucketed if present[index]]
        for bucket in [store.buckets[index] for index in again] + store.add_buckets(
            unfrozen, self._cap_bytes
        ):
            queue.launch(store, bucket)
        works += queue.wait(store, present)
        reduced = bool(works) or point == SyncPoint.BACKWARD
        if reduced:
            if self.channel and buffers:
                self.channel.broadcast(buffers, int(summary.low.active_rank))
            self._record(works, summary, started, ended)
        store.end_reduction(present, stamp=reduced)
        self.state = StepState.IDLE
        return summary

    def _complete(
        self, status: RankStatus, present: bytes, buffers: list[torch.Tensor], ended: Timestamp | None
    ) -> RankStatus:
        rank = self.control.rank
        status = status._replace(
            model=self.serial,
            mode=self.store.sharded + 2 * len(self.queue.comm_hooks),
            present=zlib.crc32(present),
            buffers=zlib.crc32(str([(b.shape, b.dtype) for b in buffers]).encode()),
        )
        if status.point == SyncPoint.JOINED:
            return status
        timed = ended is not None and self.control.size > 1 and not is_capturing(self.device)
        return status._replace(
            averaged=zlib.crc32(self.store.averaged(present)),
            stepped=self.stepped,
            active_rank=rank,
            busy=encode_busy(self._busy.latest(ended), rank) if timed and ended else ABSTAIN,
        )

    def _compare(self, summary: Summary, status: RankStatus, mine: Details) -> tuple[bytes, list[int]]:
        """The parameters that any rank has a gradient for, and those that came late on any."""
        rows = self.control.gather_json([status, mine])
        statuses, details = [RankStatus(*row[0]) for row in rows], [Details(*row[1]) for row in rows]
        if refusal := rules.find_refusal(statuses, details, self.store.names):
            if summary.differ("mode") and summary.high.buckets:
                self._coordinator.fail_for_good(refusal)
            self._coordinator.fail(refusal)
        return rules.union([each.present for each in details]), [i for each in details for i in each.late]

    def _wait(self, buckets: int, present: bytes) -> list[tuple[BucketWork, Timestamp]]:
        """Match the buckets that other ranks have launched, and take them all back."""
        self.queue.launch_until(self.store, buckets)
        late = self.store.take_late()
        works = self.queue.wait(self.store, present)
        self.store.add(late)
        return works

    def _record(
        self,
        works: list[tuple[BucketWork, Timestamp]],
        summary: Summary,
        started: Timestamp | None,
        ended: Timestamp | None,
    ) -> None:
        now, before, self._bytes_before = (
            Timestamp(self.device),
            self._bytes_before,
            self.queue.collective.bytes_sent,
        )
        ended = ended or (works[0][0].sent if works else now)
        buckets = [(each.bucket.index, each.flat.nbytes, each.ready, each.sent, done) for each, done in works]
        busy = summary.low.busy, summary.high.busy
        self.timings = Timings(buckets, self._bytes_before - before, started or ended, ended, now, busy)
        self.shard_squares = {each.bucket: each.work.sum_of_squares for each, _ in works}
        self._busy.restart(now)

    def exchange(self, point: SyncPoint, value: float = ABSTAIN) -> Summary:
        """Wait for all ranks at a point that is no reduction."""
        self._coordinator.recover()
        return self._coordinator.exchange(RankStatus(self.serial, point, value=value), self._timeout)

    def note_step(self, stepped: bool = True) -> None:
        self.stepped, self.shard_squares = stepped, {}

    def find_problem(self) -> str | None:
        change = self.structure.change() or self.store.repair()
        return change and (
            f"{change} after the model was wrapped. Make such changes before wrapping, or call detach(), "
            "make them, and wrap the module and build the optimizer again."
        )

    def check_usable(self) -> None:
        self._coordinator.recover()
        if self.state is StepState.FAILED and not any(self.store.present()):
            self.state = StepState.IDLE
        if self.state in (StepState.FAILED, StepState.NEEDS_RESET):
            raise ReplicaError(
                f"An earlier error left the gradients undefined. {rules.RECOVER} It was: {self._error}"
            )

    def zero(self) -> None:
        self._coordinator.recover()
        self.store.zero()
        if self.state is not StepState.BACKWARD:
            self.state = StepState.IDLE

    def close(self) -> None:
        self._coordinator.unregister(self.serial)
        self.store.release()
        self.backward = None

    def backward_raised(self, current: BackwardPass) -> None:
        """Called on any thread, perhaps while the user's handler runs, so it touches no gradient."""
        current.raised = True
        if current.reports and current is self.backward:
            self._coordinator.report_interruption(current.epoch)

    def notice_interruption(self) -> bool:
        if (current := self.backward) is not None and (current.raised or _torch.backward_id() == -1):
            self.backward = None
            self.state = StepState.INTERRUPTED if current.reports else StepState.ACCUMULATED
        return self.state is StepState.INTERRUPTED

    def unblock(self) -> None:
        if self._options.overlap_grad_reduce and self.queue.may_block and self._may_launch_first():
            self._launch_empty(len(self.store.buckets))

    @torch.no_grad()
    def _launch_empty(self, count: int, keep: bool = True) -> None:
        """The other ranks may have cleared what they launched, so this one's gradients stay out of it."""
        self._set_aside |= self.store.take(self.store.buckets[len(self.queue.works) : count], keep)
        self.queue.launch_until(self.store, count)

    def unfinished(self) -> dict[str, Any] | None:
        syncing = self.backward is not None and self.backward.syncs
        if not (syncing or self.state in (StepState.REDUCING, StepState.INTERRUPTED)):
            return None
        return {"launched": len(self.queue.works), "kept": list(self.store.kept_in_flight().items())}

    @torch.no_grad()
    def unwind(self, unfinished: list[dict[str, Any]], error: str | None, needs_reset: bool) -> None:
        store, launched = self.store, max(each["launched"] for each in unfinished)
        kept, cleared = ({i for each in unfinished for i, k in each["kept"] if k == want} for want in (1, 0))
        if error is None and (mixed := kept & cleared):
            needs_reset = True
            error = (
                f"After backward() had raised, the gradient of {store.names[min(mixed)]} was cleared on "
                "some ranks only. Call zero_grad() in the same way on every rank."
            )
        self._launch_empty(launched, keep=error is None)
        self._wait(launched, bytes(error is None and index in kept for index in range(len(store.names))))
        store.add(self._set_aside)
        self._set_aside = {}
        store.end_reduction(bytes(len(store.names)), stamp=False)
        if error is not None and launched:
            store.zero()
        failed = StepState.NEEDS_RESET if needs_reset else StepState.FAILED
        self.state, self.backward, self._error = failed if error else StepState.IDLE, None, error or ""


def _refusal(name: str) -> str:
    if not torch.is_grad_enabled():
        return sparse_message(name)
    return (
        f"backward(create_graph=True) reached parameter {name}, but a mean over ranks cannot carry a graph. "
        "Use torch.autograd.grad(..., create_graph=True) for the inner gradient, then a plain backward()."
    )
