"""One step's reduction: follow backward, launch full buckets, agree with the ranks, and show the mean."""

import weakref
import zlib
from array import array
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import Any, Protocol

import torch

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.ddp import graphs
from gradslab.ddp import status as rules
from gradslab.ddp.consistency import align_weights
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.flat_store import FlatStore, ShardedStore
from gradslab.ddp.options import Options
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.queue import BucketQueue, BucketWork
from gradslab.ddp.replicas import ReplicaWatch
from gradslab.ddp.sparse import sparse_means
from gradslab.ddp.stats import StepTimer
from gradslab.ddp.status import (
    ABSTAIN,
    Call,
    Decision,
    Details,
    Interleaving,
    Operation,
    RankStatus,
    Summary,
    SyncPoint,
)
from gradslab.ddp.step import BackwardPass, StepState, backward_is_running
from gradslab.ddp.store import IN_FLIGHT, LOCAL, Bucket, GradStore
from gradslab.ddp.structure import Structure, describe
from gradslab.device import Timestamp
from gradslab.errors import ReplicaError, UsageError
from gradslab.health.interrupts import interrupts
from gradslab.runtime import note_device_progress

_requires_grad = attrgetter("requires_grad")
_TWO_THREADS = (
    "Two threads ran backward through this model at once, and the ranks cannot pair such reductions. Run "
    "them inside no_sync(), and call allreduce_gradients() once both threads have ended."
)


class Join(Protocol):
    """A running Join context, which brings the ranks that have joined into each reduction."""

    @property
    def enabled(self) -> bool: ...
    @property
    def joined(self) -> bool: ...
    def before_backward(self) -> None: ...
    def before_stock_step(self, optimizer: torch.optim.Optimizer) -> None: ...
    def begin_reduction(self) -> object: ...
    def around(self, finalize: Callable[[], Summary]) -> Summary: ...
    def announce(self, call: dict[str, Any]) -> list[int]: ...


class BucketReducer:
    def __init__(
        self,
        store: GradStore,
        queue: BucketQueue,
        coordinator: Coordinator,
        structure: Structure,
        replicas: ReplicaWatch,
        channel: Channel | None,
        options: Options,
        device: torch.device,
        cap_bytes: int,
        timeout: timedelta,
    ) -> None:
        self.store, self.queue, self.structure, self.channel = store, queue, structure, channel
        self.control, self.device, self.serial = coordinator.control, device, coordinator.register(self)
        self.replicas, self.lock = replicas, coordinator.lock
        self.state = StepState.IDLE
        self.backward: BackwardPass | None = None
        self.params: ParamBuffer | None = None
        self.count = 0
        """Of the calls of `finalize`."""
        self.stepped = False
        """Whether an optimizer has stepped since the last of them."""
        self.shard_squares: dict[Bucket, float | None] = {}
        self.timer = StepTimer(device, queue.collective.bytes_sent)
        self._coordinator, self._options = coordinator, options
        self._cap_bytes, self._timeout, self._on_cpu = cap_bytes, timeout, device.type == "cpu"
        self._error = ""
        self._interleaved = False
        """Whether buckets must wait for the end of backward, which holds other collectives."""
        self._unused: set[int] = set()
        self._unsent: object = None
        self._set_aside: dict[int, torch.Tensor] = {}
        self._join: Callable[[], Join | None] = lambda: None

    @property
    def join(self) -> Join | None:
        return join if (join := self._join()) is not None and join.enabled else None

    @property
    def mode(self) -> int:
        return self.store.sharded + 2 * len(self.queue.comm_hooks)

    def set_join(self, join: Join | None) -> None:
        """Held weakly: an exception skips the end of a Join context."""
        self._join = (lambda: None) if join is None else weakref.ref(join)

    def keep_params(self, params: ParamBuffer) -> None:
        """The weights are sharded, and from now on the gradients are too."""
        self.params = params
        if isinstance(self.store, FlatStore):
            self.store = ShardedStore(self.store, params.ownership)  # type: ignore[arg-type]

    def begin_backward(self, syncs: bool) -> BackwardPass:
        self.check_usable()
        self.before_gradients_change()
        if join := self.join:
            join.before_backward()
        reports = syncs and self.control.size > 1 and join is None
        overlaps = reports and self._options.overlap_grad_reduce and self._may_launch_first()
        current = BackwardPass(syncs, reports, overlaps, self._coordinator.epoch, self.find_problem())
        self.timer.begin_backward(syncs)
        self._notice_local_update()
        self.store.observe()
        self.store.free_kept()
        self.backward, self.state = current, StepState.BACKWARD
        if reports and not self._on_cpu:
            current.collectives_before = _torch.collectives_started_anywhere()
        if overlaps:
            parameters = self.store.parameters
            # One unused parameter would hold back its bucket and all after it. Autograd cannot see into a
            # re-entrant checkpoint, so it is asked only about parameters that were unused last time.
            current.awaited = set(compress(count(), map(_requires_grad, parameters)))
            current.awaited -= {
                i
                for i in self._unused & current.awaited
                if not _torch.backward_will_reach(leaf(parameters[i]))
            }
            current.missing = [len(current.awaited.intersection(b.members)) for b in self.store.buckets]
        return current

    def _notice_local_update(self) -> None:
        """Where updates are written by hand, the sign is gradients that were cleared without being sent."""
        unsent, self._unsent = self._unsent, None
        if unsent is not None and self.state is StepState.ACCUMULATED and unsent != self.store.fingerprint():
            self.replicas.note_local_step()

    def _may_launch_first(self) -> bool:
        """Whether buckets may leave before the ranks have agreed. Accelerators need one order on all."""
        predicted = self._coordinator.may_go_ahead(Call(self.serial, SyncPoint.BACKWARD))
        return self.join is None and (self._on_cpu or (predicted and not self._interleaved))

    def before_gradients_change(self) -> None:
        if self.params is not None:
            self.params.synchronize()
            if isinstance(store := self.store, FlatStore) and self.queue.keeps_local_values(store):
                self.queue.nonfinite.look_at_shards(store.buckets_with_gradients())

    def before_gradient(self, current: BackwardPass, index: int, gradient: torch.Tensor | None) -> None:
        """Autograd is about to add this to `.grad`."""
        if current.problem is None and gradient is None:
            self.store.note_direct_write(index)
        elif current.problem is None:
            self.store.before_accumulate(index)

    def _accepts(self, current: BackwardPass, index: int, gradient: torch.Tensor | None) -> bool:
        if current.problem is None and torch.is_grad_enabled():
            current.problem = graphs.refusal(self.store, index)
        elif gradient is not None and gradient.is_sparse and index not in self.store.sparse:
            current.problem = current.problem or _unexpected_sparse(self.store.names[index])
        if current.problem is not None:
            return False
        current.arrivals.append(index)
        if not self._on_cpu:
            self.queue.note_stream()
        return True

    def gradient_arrived(self, current: BackwardPass, index: int, gradient: torch.Tensor | None) -> bool:
        """Autograd has added to `.grad`. Returns whether that now shows this rank's own gradient."""
        if not self._accepts(current, index, gradient):
            return False
        store = self.store
        if gradient is not None and gradient.requires_grad and torch.is_grad_enabled():
            current.graphs[index], gradient = gradient, gradient.detach().clone()
        if not current.two_threads:
            store.after_accumulate(index, gradient)
        return gradient is not None and (store.states[index] != IN_FLIGHT or index in store.late)

    def gradient_ready(self, current: BackwardPass, index: int) -> None:
        """Nothing else will look at this gradient: launch the buckets that are full."""
        store, bucket = self.store, self.store.bucket_of[index]
        if index not in current.awaited or bucket is None or current.problem or current.two_threads:
            return
        current.awaited.remove(index)
        current.missing[bucket.index] -= 1
        if current.missing[bucket.index]:
            return
        if bucket.index > len(self.queue.works):
            self.queue.note_ready(bucket)
        before = None if current.collectives_before is None else _torch.collectives_started_anywhere()
        while current.full < len(current.missing) and not current.missing[current.full]:
            current.full += 1
            if store.has_unsent(store.buckets[current.full - 1]):
                self.queue.launch_until(store, current.full, exposed=True)
        if before is not None:
            current.own_collectives += (_torch.collectives_started_anywhere() or 0) - before

    def note_second_thread(self, current: BackwardPass) -> None:
        current.two_threads = True

    def end_beside_another(self, current: BackwardPass, syncs: bool) -> None:
        """One thread's backward has ended while another's goes on, and will end the pass."""
        if (syncs or current.syncs) and self.control.size > 1:
            current.refusal = _TWO_THREADS
            raise ReplicaError(_TWO_THREADS)

    def before_end(self, current: BackwardPass) -> None:
        """Before any of the models that share this backward waits for the other ranks."""

    def end_backward(self, current: BackwardPass, interleaving: Interleaving) -> None:
        if current is not self.backward:
            return
        self.backward, self.state = None, StepState.ACCUMULATED
        for index in current.arrivals if current.two_threads else ():
            self.store.after_accumulate(index, self.store.parameters[index].grad)
        trains = current.syncs and any(map(_requires_grad, self.store.parameters))
        if current.overlaps:
            self._unused = current.awaited | (self._unused and self._unused.difference(current.arrivals))
        problem = current.problem or current.refusal
        if reduces := trains or problem or self.queue.works:
            self.finalize(self._status_at_end(current, interleaving), problem)
        if current.graphs:
            graphs.attach(self.store, current.graphs, self.control.size)
            if reduces:
                self.store.stamp()
        if not reduces and self.replicas.enabled and not self.replicas.optimizer_seen:
            self._unsent = self.store.fingerprint()

    def _status_at_end(self, current: BackwardPass, interleaving: Interleaving) -> RankStatus:
        arrivals = ABSTAIN if self._on_cpu else zlib.crc32(array("i", current.arrivals))
        return RankStatus(point=SyncPoint.BACKWARD, arrivals=arrivals, interleaving=interleaving)

    def finalize(
        self,
        status: RankStatus,
        problem: str | None = None,
        everything: bool = False,
        announced: bool = False,
    ) -> Summary:
        """Finish the reduction with the other ranks, or raise on all. `status` says where this one is.

        `announced`: ranks that have joined know of it already.
        """
        interrupts.expect_backward(self.control.size)
        run, join = partial(self._finalize, status, problem, everything), None if announced else self.join
        with self.lock:
            try:
                with torch.no_grad():
                    return join.around(run) if join and status.point != SyncPoint.JOINED else run()
            finally:
                self.count, self.stepped = self.count + 1, False
                if self.state is StepState.REDUCING:
                    self.state = StepState.INTERRUPTED

    def _finalize(self, status: RankStatus, problem: str | None, everything: bool) -> Summary:
        store, point, self.state = self.store, status.point, StepState.REDUCING
        problem = problem or (None if point == SyncPoint.BACKWARD else self.find_problem())
        changed = problem is not None or store.observe()
        needed = self._launch_early(point, everything, problem)
        buffers = self.shared_buffers()
        sparse = any(everything or store.states[index] == LOCAL for index in store.sparse)
        status = status._replace(buckets=needed, sparse=sparse)
        summary, present, late = self._agree(status, problem, changed or sparse, buffers)
        if summary.high.buckets and self.channel:
            note_device_progress(self.control.group, self.device, self._timeout)
        works = self._wait(int(summary.high.buckets), present)
        # Buckets go again for late gradients, and for the first time for layers that were unfrozen.
        again = {store.bucket_of[index] for index in late}
        again.update(store.add_buckets([i for i in store.unbucketed if present[i]], self._cap_bytes))
        for bucket in filter(again.__contains__, store.buckets):
            self.queue.launch(store, bucket)
        works += self._wait(0, present) if again else []
        if summary.high.sparse:
            self._reduce_sparse([index for index in store.sparse if present[index]])
        joined = point == SyncPoint.JOINED
        if error := self.replicas.review_weights(summary, joined, partial(self.align_weights, joined)):
            self._coordinator.fail(error)
        reduced = bool(works) or point == SyncPoint.BACKWARD
        if self.queue.comm_hooks and not store.sharded:
            self.replicas.note_hook_results([each.flat for each, _ in works])
        if reduced:
            if self.channel and buffers:
                self.channel.broadcast(buffers, int(summary.low.active_rank))
            self.shard_squares = {each.bucket: each.work.sum_of_squares for each, _ in works}
            times = [(w.bucket.index, w.flat.nbytes, w.ready, w.sent, done) for w, done in works]
            self.timer.record(times, self.queue.collective.bytes_sent, (summary.low.busy, summary.high.busy))
        store.end_reduction(present, stamp=reduced)
        self.state = StepState.IDLE
        if summary.high.point <= SyncPoint.ALLREDUCE:
            interrupts.count_votes(summary.low.interrupt, summary.high.interrupt)
        return summary

    def _reduce_sparse(self, indices: list[int]) -> None:
        tables = [self.store.parameters[index] for index in indices]
        means = sparse_means(tables, self.control, self.channel) if self.channel else [p.grad for p in tables]
        for index, mean in zip(indices, means, strict=True):
            self.store.set_mean(index, mean)

    def shared_buffers(self) -> list[torch.Tensor]:
        return self.structure.buffers() if self.channel and self._options.broadcast_buffers else []

    def _launch_early(self, point: float, everything: bool, problem: str | None) -> int:
        """Returns how many buckets this rank needs, and launches them if it may before the exchange."""
        if problem:
            return self._launched()
        store, queue, reducing = self.store, self.queue, point <= SyncPoint.ALLREDUCE
        if point >= SyncPoint.OPTIMIZER and (self.stepped or not self.count):
            everything = store.edited()  # with no backward since the last step, it was written by hand
        first = (self._on_cpu or reducing) and self._may_launch_first()
        # Ranks that are blocked in a launch come to the exchange only once this one has matched it.
        everything |= first and reducing and queue.may_block
        needed = max(len(queue.works), len(store.buckets) if everything else store.buckets_needed())
        if needed or reducing:
            self.timer.end_backward()
        if first:
            queue.launch_until(store, needed)
        return needed

    def _agree(
        self, status: RankStatus, problem: str | None, changed: bool, buffers: list[torch.Tensor]
    ) -> tuple[Summary, bytes, list[int]]:
        """The statuses, the parameters that any rank has a gradient for, and those that came late."""
        store, present = self.store, self.store.present()
        averaged, shapes = store.averaged(present), [(buffer.shape, buffer.dtype) for buffer in buffers]
        unusual = bool(problem or store.late or any(present[index] for index in store.unbucketed))
        status = status._replace(
            model=self.serial,
            mode=self.mode,
            present=zlib.crc32(present),
            buffers=zlib.crc32(str(shapes).encode()),
            unusual=unusual,
            interrupt=interrupts.vote(),
            unchanged=not (changed or unusual or status.buckets),
        )
        if status.point != SyncPoint.JOINED:
            rank = self.control.rank
            status = status._replace(
                averaged=zlib.crc32(averaged),
                stepped=self.stepped,
                active_rank=rank,
                busy=self.timer.busy(rank),
            )
        # On a device the ranks also compare their edits in backward, in time for the step to wait.
        looks = status.operation == Operation.step or (
            status.point <= SyncPoint.ALLREDUCE and not self._on_cpu
        )
        if looks and self.params and not problem:
            status = status._replace(weights_edited=self.replicas.edits.find(self.params.edited()))
        status = self.replicas.annotate(status)
        waits = self._on_cpu or self.join or (status.operation == Operation.step and self.replicas.step_waits)
        summary = self._exchange_status(status, may_post=status.point == SyncPoint.OPTIMIZER and not waits)
        # A rank that skips a layer would launch its bucket on the other side of another collective.
        risk = summary.high.interleaving + summary.differ("arrivals")
        self._interleaved |= risk >= Interleaving.YES and not self._options.static_graph
        late: list[int] = []
        if rules.decide(summary) is not Decision.AGREED:
            kinds = list(map(describe, buffers))
            mine = Details(present.hex(), averaged.hex(), list(store.late), problem, kinds)
            present, late = self._swap_details(status, summary, mine)
        if error := self.replicas.review(status, summary, present):
            self._coordinator.fail(error)
        return summary, present, late

    def _exchange_status(self, status: RankStatus, may_post: bool) -> Summary:
        return self._coordinator.exchange(status, self._timeout, may_post)

    def _swap_details(self, status: RankStatus, summary: Summary, mine: Details) -> tuple[bytes, list[int]]:
        rows = self.control.gather_json([status, mine])
        statuses, details = [RankStatus(*row[0]) for row in rows], [Details(*row[1]) for row in rows]
        if refusal := rules.find_refusal(statuses, details, self.store.names):
            if summary.differ("mode") and summary.high.buckets:
                self._coordinator.fail_for_good(refusal)
            self._coordinator.fail(refusal)
        return rules.union([d.present for d in details]), [i for d in details for i in d.late]

    def _wait(self, buckets: int, present: bytes) -> list[tuple[BucketWork, Timestamp]]:
        """Match the buckets that other ranks have launched, and take them all back."""
        self.queue.launch_until(self.store, buckets)
        late = self.store.take_late()
        works = self.queue.wait(self.store, present)
        self.store.add(late)
        return works

    def exchange(self, point: SyncPoint, value: float = ABSTAIN) -> Summary:
        """Wait for all ranks at a point that is no reduction."""
        with self.lock:
            self._recover()
            return self._coordinator.exchange(RankStatus(self.serial, point, value=value), self._timeout)

    def note_step(self, stepped: bool = True) -> None:
        self.stepped, self.shard_squares = stepped, {}
        self.replicas.edits.after_update()

    def check_replicas(self, weights: bool) -> None:
        self.exchange(SyncPoint.CHECK)
        if error := self.replicas.verify(weights):
            raise ReplicaError(error)

    def align_weights(self, joined: bool) -> bool:
        channel, parameters = self.channel, self.store.parameters
        aligned = channel is not None and align_weights(self.control, channel, parameters, joined)
        if aligned and self.params is not None:
            self.params.edited()  # the update must know of the pages that were written
        return aligned

    def find_problem(self) -> str | None:
        change = self.structure.change() or self.store.repair()
        return change and (
            f"{change} after the model was wrapped. Make such changes before wrapping, or call detach(), "
            "make them, and wrap the module and build the optimizer again."
        )

    def _recover(self) -> None:
        self._coordinator.recover()
        if self.backward is not None and _torch.backward_id() == -1:
            raise UsageError(
                "Another thread is running backward through this model, and is still writing its gradients. "
                "Wait for that thread before you step, clip, clear or save."
            )

    def check_usable(self) -> None:
        with self.lock:
            self._recover()
        if self.state is StepState.FAILED and not any(self.store.present()):
            self.state = StepState.IDLE
        if self.state in (StepState.FAILED, StepState.NEEDS_RESET):
            raise ReplicaError(
                f"An earlier error left the gradients undefined. {rules.RECOVER} It was: {self._error}"
            )

    def free_cleared(self) -> None:
        """Give back the memory of gradients that have been cleared, if the store can."""

    def zero(self) -> None:
        with self.lock:
            self._recover()
            self.store.zero()
            self._notice_local_update()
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
        if (current := self.backward) is not None:
            with self.lock:
                if current is self.backward and (current.raised or not backward_is_running()):
                    self.backward = None
                    self.state = StepState.INTERRUPTED if current.reports else StepState.ACCUMULATED
        return self.state is StepState.INTERRUPTED

    def unblock(self) -> None:
        if self._options.overlap_grad_reduce and self.queue.may_block and self._may_launch_first():
            self._launch_empty(len(self.store.buckets))

    @torch.no_grad()
    def _launch_empty(self, until: int, keep: bool = True) -> None:
        """The other ranks may have cleared what they launched, so this one's gradients stay out of it."""
        self._set_aside |= self.store.take(self.store.buckets[len(self.queue.works) : until], keep)
        self.queue.launch_until(self.store, until)

    def _launched(self) -> int:
        return len(self.queue.works)

    def unfinished(self) -> dict[str, Any] | None:
        syncing = self.backward is not None and self.backward.syncs
        if not (syncing or self.state in (StepState.REDUCING, StepState.INTERRUPTED)):
            return None
        return {"launched": self._launched(), "kept": list(self.store.kept_in_flight().items())}

    @torch.no_grad()
    def unwind(self, unfinished: list[dict[str, Any]], error: str | None, needs_reset: bool) -> None:
        store = self.store
        launched, kept, mixed = rules.left_in_flight(unfinished, store.names)
        if error is None and mixed:
            error, needs_reset = mixed, True
        usable = error is None
        self._take_back(launched, kept if usable else bytes(len(kept)), usable)
        store.end_reduction(bytes(len(store.names)), stamp=False)
        failed = StepState.NEEDS_RESET if needs_reset else StepState.FAILED
        self.stepped &= usable  # after an error, as on the ranks that reached `finalize`
        self.state, self.backward, self._error = failed if error else StepState.IDLE, None, error or ""

    def _take_back(self, launched: int, kept: bytes, usable: bool) -> None:
        self._launch_empty(launched, keep=usable)
        self._wait(launched, kept)
        self.store.add(self._set_aside)
        self._set_aside = {}
        if launched and not usable:
            self.store.zero()


def _unexpected_sparse(name: str) -> str:
    return (
        f"Parameter {name} gets sparse gradients, but has a place in a flat buffer. Use sparse=False, or "
        "make it the weight of an nn.Embedding(sparse=True) that is trainable when the model is wrapped."
    )
