"""The reduction of a pooled store. Every backward is one, inside no_sync() too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.pooled_queue import PooledQueue
from gradslab.ddp.pooled_store import PooledStore
from gradslab.ddp.queue import BucketWork
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.rounds import Rounds, Schedule
from gradslab.ddp.status import Call, Interleaving, RankStatus, Summary, SyncPoint, Unfinished, union
from gradslab.ddp.step import BackwardPass, StepState
from gradslab.ddp.store import Bucket
from gradslab.device import Timestamp
from gradslab.errors import ReplicaError

_TWO_THREADS = (
    "Two threads ran backward through this model at once. With sharded gradients every backward reduces, "
    "and the ranks cannot pair such reductions. Run one backward at a time."
)


class ShardingReducer(BucketReducer):
    store: PooledStore
    queue: PooledQueue

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._schedule: Schedule = Rounds(self, self._coordinator, self._timeout, self._options.static_graph)
        self._hidden: set[int] = set()
        """Parameters that autograd cannot know it will reach, as in a re-entrant checkpoint."""
        self._shown: int | None = None
        """The parameter whose new gradient is still in `.grad`, for users' hooks."""
        self._accumulates = False

    def use_schedule(self, schedule: Schedule) -> None:
        self._schedule = schedule

    @property
    def buckets(self) -> list[Bucket]:
        """In the order of a round. A communication hook may count on that of their indices."""
        return self.store.buckets if self.queue.comm_hooks else self.store.order

    def launch(self, bucket: Bucket) -> None:
        """With what it has, at any moment. All ranks must launch the same sequence."""
        current = self.backward
        counts = current is not None and current.collectives_before is not None
        before = _torch.collectives_started_anywhere() or 0 if counts else 0
        self.queue.note_stream()
        self.queue.launch(self.store, bucket)
        if current is not None and counts:
            current.own_collectives += (_torch.collectives_started_anywhere() or 0) - before

    def wait_launched(self) -> None:
        self.queue.wait_launched(self.store)

    def has_unfrozen(self) -> bool:
        return any(self.store.parameters[index].requires_grad for index in self.store.unbucketed)

    def add_unfrozen(self) -> None:
        """Called by all ranks together, so that those layers' gradients are never whole either."""
        store = self.store
        trains = union(self.control.gather_json(bytes(p.requires_grad for p in store.parameters).hex()))
        added = store.add_buckets([index for index in store.unbucketed if trains[index]], self._cap_bytes)
        if (current := self.backward) is not None:
            current.missing += [len(current.awaited.intersection(bucket.members)) for bucket in added]

    @torch.no_grad()
    def begin_backward(self, syncs: bool) -> BackwardPass:
        self.check_usable()
        self.before_gradients_change()
        store, problem = self.store, self.find_problem()
        trainable = [index for index, parameter in enumerate(store.parameters) if parameter.requires_grad]
        reduces = bool(trainable)
        if problem is None:
            store.observe()
        if reduces and (join := self.join):
            join.begin_reduction()
        if problem is None:
            store.apply_owed()
            store.scatter(average=False)
        current = BackwardPass(reduces, reduces, True, self._coordinator.epoch, problem)
        self.timer.begin_backward(reduces)
        self.backward, self.state = current, StepState.BACKWARD
        self._accumulates, self._shown = not syncs, None
        if reduces:
            with self._noting_failure(current):
                self._begin_reduction(current, trainable)
        return current

    @contextmanager
    def _noting_failure(self, current: BackwardPass) -> Iterator[None]:
        """Autograd does not know of this pass yet, and so would give no sign."""
        try:
            yield
        except BaseException:
            self.backward_raised(current)
            raise

    def _begin_reduction(self, current: BackwardPass, trainable: list[int]) -> None:
        parameters = self.store.parameters
        if not self._on_cpu:
            current.collectives_before = _torch.collectives_started_anywhere()
        # A bucket that waited for a layer which this rank skips would keep the other ranks waiting.
        if current.problem is None:
            current.awaited = {
                i for i in trainable if i in self._hidden or _torch.backward_will_reach(leaf(parameters[i]))
            }
        current.missing = [len(current.awaited.intersection(bucket.members)) for bucket in self.store.buckets]
        idle = {bucket for bucket in self.buckets if not current.missing[bucket.index]}
        self._schedule.begin(self._is_predicted(), idle)

    def _is_predicted(self) -> bool:
        """Only where no wait holds up the host may a rank go ahead: the others may be at another call."""
        if self._on_cpu or self.join or self.queue.comm_hooks or not self.queue.is_built_in:
            return False
        asynchronous = self.channel is not None and not self.channel.is_gloo
        return asynchronous and self._coordinator.may_go_ahead(Call(self.serial, SyncPoint.BACKWARD))

    def before_gradient(self, current: BackwardPass, index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.store.before_accumulate(index)

    def gradient_arrived(self, current: BackwardPass, index: int, gradient: torch.Tensor | None) -> bool:
        if not self._accepts(current, index, gradient):
            return False
        if index in self.store.sparse:
            self.store.after_accumulate(index, gradient)
        if self._shown not in (None, index):
            self.gradient_ready(current, self._shown)  # type: ignore[arg-type]
        if index not in current.awaited:
            self._hidden.add(index)
        self._shown = index
        return gradient is not None

    def gradient_ready(self, current: BackwardPass, index: int) -> None:
        store, bucket, self._shown = self.store, self.store.bucket_of[index], None
        if current.problem is not None:
            return
        store.take_in(index)
        if bucket is None or not current.reports:
            return
        if index in current.awaited:
            current.awaited.remove(index)
            current.missing[bucket.index] -= 1
            if not current.missing[bucket.index]:
                self.queue.note_ready(bucket)
                self._schedule.full(bucket)
        while (waiting := store.crowded()) is not None:
            self._schedule.make_room(waiting)

    def note_second_thread(self, current: BackwardPass) -> None:
        current.two_threads, current.problem = True, _TWO_THREADS

    def end_beside_another(self, current: BackwardPass, syncs: bool) -> None:
        current.problem = _TWO_THREADS
        raise ReplicaError(_TWO_THREADS)

    @torch.no_grad()
    def before_end(self, current: BackwardPass) -> None:
        if self._shown is not None:
            self.queue.note_stream()
            self.gradient_ready(current, self._shown)
        if current.problem is None and (name := self.store.disturbed()):
            current.problem = (
                f"The gradient of {name} was cleared or replaced during backward, when a part of it was "
                "already in other ranks' shards. Clear gradients before backward, or after the step."
            )
        self._schedule.run_out()

    def end_backward(self, current: BackwardPass, interleaving: Interleaving) -> None:
        if current is not self.backward:
            return
        self.backward, self.state = None, StepState.ACCUMULATED
        if current.reports or current.problem:
            status, accumulates = self._status_at_end(current, interleaving), self._accumulates
            if accumulates:
                status = status._replace(value=Unfinished.ACCUMULATES)
            self.finalize(status, current.problem, announced=current.reports)
            if accumulates:
                self.state = StepState.ACCUMULATED

    def finalize(
        self,
        status: RankStatus,
        problem: str | None = None,
        everything: bool = False,
        announced: bool = False,
    ) -> Summary:
        summary = self._finalize_once(status, problem, everything, announced)
        # The ranks may differ in their counts of backward passes inside no_sync().
        while (
            status.point <= SyncPoint.ALLREDUCE
            and summary.low.value == Unfinished.ACCUMULATES != status.value
        ):
            summary = self._finalize_once(RankStatus(point=status.point))
        return summary

    def _finalize_once(self, status: RankStatus, *more: Any) -> Summary:
        """A model's parameters need not be in the order of their use, so the first backward shows that."""
        with self.lock:
            summary = super().finalize(status, *more)
            if self.store.trace is not None and summary.low.point == SyncPoint.BACKWARD:
                traces = self.control.gather_json(self.store.trace)
                if fullest := max(traces, key=lambda trace: len(set(trace))):
                    self.store.follow(fullest)
        return summary

    def _launch_early(self, point: float, everything: bool, problem: str | None) -> int:
        if problem is None:
            self.store.scatter(average=everything)
        if point <= SyncPoint.ALLREDUCE:
            self.timer.end_backward()
        self._schedule.run_out()
        return self._schedule.position

    def _exchange_status(self, status: RankStatus, may_post: bool) -> Summary:
        return self._schedule.exchange(status, may_post)

    def _wait(self, buckets: int, present: bytes) -> list[tuple[BucketWork, Timestamp]]:
        self._schedule.catch_up(buckets)
        return self.queue.wait(self.store, present)

    def free_cleared(self) -> None:
        if self.lock.acquire(blocking=False):  # a forward on another thread need not wait for a step
            try:
                if self.state in (StepState.IDLE, StepState.ACCUMULATED) and not self.queue.works:
                    self.store.free_cleared()
            finally:
                self.lock.release()

    def unblock(self) -> None:
        self._schedule.interrupted()

    def _launched(self) -> int:
        return self._schedule.position

    def _take_back(self, launched: int, kept: bytes, usable: bool) -> None:
        self._wait(launched, kept)
        if usable:
            self.store.keep_only(kept)
        else:
            self.store.zero()
