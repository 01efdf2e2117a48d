"""Which units are whole on this rank: those that the sequencer has gathered, and those in use."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial

import torch

from gradslab import _torch
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.plans import Entry, Level
from gradslab.ddp.sharded import saved
from gradslab.ddp.sharded.buffers import FlatWeights, Spare
from gradslab.ddp.sharded.edits import PendingEdits
from gradslab.ddp.sharded.guard import Guard
from gradslab.ddp.sharded.weight import Weight, WeightState
from gradslab.ddp.sharding_reducer import ShardingReducer
from gradslab.ddp.step import StepState
from gradslab.device import is_capturing
from gradslab.errors import CommunicationError, ReplicaError, UsageError

_ALONE = (
    "This rank was waiting for sharded weights, which every rank must send. With "
    'sharding_strategy="optim_grads_params", no rank may run a forward, call state_dict() or read a weight '
    "alone while the others are in a collective of yours or have ended. Make the call on every rank, and put "
    "only the use of its result under `if rank == 0`. For unequal numbers of batches, use model.join()."
)


class UnitGathers:
    def __init__(
        self,
        units: list[list[FlatWeights]],
        ahead_bytes: int,
        reducer: ShardingReducer,
        coordinator: Coordinator,
        timeout: timedelta,
        handle: object,
    ) -> None:
        """A parameter that outlives its model keeps `handle` alive, and so the connections."""
        self.units, self._reducer, self._coordinator, self._handle = units, reducer, coordinator, handle
        self._sequencer, self.lock, self.device = coordinator.sequencer, coordinator.lock, reducer.device
        self._shares = [sum(f.numel * f.shard.itemsize for f in flats) / ahead_bytes for flats in units]
        self.homes = {
            weight: (unit, flat)
            for unit, flats in enumerate(units)
            for flat in flats
            for weight in flat.weights.values()
        }
        self._guards = {weight: Guard(self, weight) for weight in self.homes}
        self._by_id = {id(weight.parameter): weight for weight in self.homes}
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Weight] = (
            weakref.WeakKeyDictionary()
        )
        self._gathered: set[int] = set()
        self._users = [0] * len(units)
        self._with_held = set(range(len(units)))
        self._spare, self._tasks = Spare(), set[int]()
        self._edits = PendingEdits()
        self._addressed: list[torch.Tensor] = []
        """Views that keep the addresses which the program has asked for, until a forward or a step."""
        self._uneven: str | None = None
        """A weight that only some ranks have edited, to be named at the next use."""
        self._refusal: str | None = None
        self._failed = False
        """Whether the last exchange raised, so that the pass cannot end with another."""
        for guard in self._guards.values():
            guard.lower()
        saved.sources.add(self)
        self._sequencer.add(reducer.serial, self, timeout)

    # What the sequencer asks

    @property
    def in_backward(self) -> bool:
        return (current := self._reducer.backward) is not None and current.reports

    def share(self, unit: int) -> float:
        return self._shares[unit]

    def gather(self, unit: int) -> None:
        control, start = self._reducer.control, self._reducer.queue.collective.all_gather
        with _torch.raw_tensors():
            for flat, buffer in zip(self.units[unit], self._spare.take(self.units[unit]), strict=True):
                flat.gather(buffer, lambda whole: control.wait(partial(start, whole)), self._edits.withheld)
        self._gathered.add(unit)

    def evict(self, unit: int, reusable: bool) -> None:
        self._gathered.discard(unit)
        self._release(unit)
        if not reusable:
            self._spare.clear()

    def reduce(self, unit: int, part: int) -> None:
        reducer = self._reducer
        if (bucket := reducer.store.bucket_of[next(iter(self.units[unit][part - 1].weights))]) is None:
            return
        # In a backward that has not reached this model, its gradients may have been cleared unnoticed.
        if idle := reducer.state in (StepState.IDLE, StepState.ACCUMULATED):
            reducer.wait_launched()
            reducer.store.observe()
        reducer.launch(bucket)
        if idle:
            reducer.wait_launched()

    def before_waiting(self) -> None:
        """Over shared memory, another rank's wait for a reduction needs this rank's share of the sum."""
        if self._reducer.queue.collective.sums_in_place:
            self._reducer.wait_launched()

    def trace_reads(self) -> tuple[int, ...]:
        if not self._edits:
            return ()
        with _torch.raw_tensors():
            return self._edits.trace()

    def count_edits(self) -> int:
        with _torch.raw_tensors():
            return self._edits.count()

    def compare_edits(self) -> None:
        """Where there is an optimizer, its step does this, and more closely."""
        with _torch.raw_tensors():
            rows = self._reducer.control.gather_json(self._edits.names())
        uneven = set().union(*rows) - set(rows[0]).intersection(*rows)
        if uneven and not self._reducer.replicas.optimizer_seen:
            self._uneven = min(uneven)

    def settle_edits(self, publish: bool) -> None:
        with _torch.raw_tensors():
            free = self._edits.settle(publish)
        for unit in sorted({self.homes[weight][0] for weight in free}):
            self._release(unit)

    def _weights_of(self, unit: int) -> list[Weight]:
        return [weight for flat in self.units[unit] for weight in flat.weights.values()]

    # What the program asks

    def _level(self) -> Level:
        task = _torch.backward_id()
        if task != -1 and self._sequencer.in_backward:
            return Level.BACKWARD
        if self._sequencer.in_forward:
            return Level.FORWARD
        if task == -1:
            return Level.READ
        if task not in self._tasks:
            self._tasks.add(task)
            _torch.after_backward(self._end_grad)
        return Level.GRAD

    @_torch.never_compiled
    def _end_grad(self) -> None:
        if _torch.enclosing_node() is None:
            self._tasks.clear()
            if not self._sequencer.in_backward:
                self.end(Level.GRAD_END)

    def _with_others(self, call: Callable[[], None]) -> None:
        self._failed = True
        try:
            with _torch.outside_modes():  # a selective checkpoint would count the operations
                call()
        except (CommunicationError, ReplicaError) as error:
            if _ALONE in str(error) or _torch.backward_id() != -1:
                raise
            raise type(error)(f"{error}\n{_ALONE}") from None
        self._failed = False

    def _need(self, unit: int, level: Level) -> None:
        """Afterwards the current stream may read the unit's buffers."""
        entry = Entry(self._reducer.serial, unit)
        if not (self._users[unit] or self._sequencer.is_last_used(level, entry)):
            if _torch.backward_id() == -1 and not self._sequencer.has(level, entry):
                self._coordinator.recover()
            self._with_others(partial(self._sequencer.use, level, entry))
        if any(flat.in_flight for flat in self.units[unit]):
            self._with_others(partial(self._wait, unit))

    def _wait(self, unit: int) -> None:
        for flat in self.units[unit]:
            if flat.in_flight:
                self._sequencer.before_waiting()
                self._reducer.control.wait(flat.wait)

    def _check_usable(self) -> None:
        if self._refusal is not None:
            raise UsageError(self._refusal)
        if self._uneven is not None and not self._sequencer.in_forward and _torch.backward_id() == -1:
            name, self._uneven = self._uneven, None
            raise ReplicaError(
                f"Only some ranks have edited {name}, which is sharded, and is now a mix of old and new "
                "values. Load the weights again, and make each edit on every rank."
            )
        if is_capturing(self.device):
            raise UsageError(
                "A graph cannot be captured over sharded weights, whose memory changes with each gather. Use "
                'sharding_strategy="optim_grads".'
            )
        if _torch.in_function_transform():
            raise UsageError(
                "torch.func's transforms cannot use sharded weights. Use torch.autograd.grad, or "
                'sharding_strategy="optim_grads".'
            )

    @contextmanager
    def using(self, units: Sequence[int], only: Weight | None = None, operation: str = "") -> Iterator[None]:
        """In this context the units' parameters, or `only` one for an `operation`, are ordinary and whole."""
        self._check_usable()
        with ExitStack() as stack:
            for unit in units:
                weights = [only] if only else self._weights_of(unit)
                with self.lock:
                    self._need(unit, level := self._level())
                    self._install(weights, level, operation)
                    self._users[unit] += 1
                    stack.callback(self._done_with, unit, weights, level)
            stack.enter_context(saved.saving_places(self.device))
            yield

    def reading(self, weight: Weight, operation: str = "") -> AbstractContextManager[None]:
        return self.using([self.homes[weight][0]], weight, operation)

    def _install(self, weights: list[Weight], level: Level, operation: str) -> None:
        watch = level is Level.READ or self._reducer.replicas.is_watchful
        with _torch.raw_tensors():
            for weight in weights:
                fresh = weight.state is WeightState.RELEASED
                weight.install(self.homes[weight][1].whole)
                if weight.storage is not None:
                    self._by_storage[weight.storage] = weight
                if watch:
                    weight.watch(kept=fresh)
                if level is Level.READ:
                    self._edits.expose(weight, operation, kept=fresh)
                    if operation == "data_ptr":
                        self._addressed.append(weight.parameter.data)
        for weight in weights:
            self._guards[weight].lift()

    def _done_with(self, unit: int, weights: list[Weight], level: Level) -> None:
        with self.lock:
            if self._edits and level is not Level.READ:
                with _torch.raw_tensors():
                    self._edits.after_pass(weights)
            for weight in weights:
                self._guards[weight].lower()
            self._users[unit] -= 1
            self._release(unit)

    def _release(self, unit: int) -> None:
        if self._users[unit] or unit in self._gathered:
            return
        with _torch.outside_modes():
            self._wait(unit)
        with _torch.raw_tensors():
            for flat in self.units[unit]:
                flat.release(self._spare, self._edits.withheld)
            if self._edits:
                self._edits.forget_released(self._weights_of(unit))
        held = any(flat.holding(WeightState.HELD) for flat in self.units[unit])
        (self._with_held.add if held else self._with_held.discard)(unit)

    def weight_of(self, tensor: torch.Tensor) -> Weight | None:
        if (weight := self._by_id.get(id(tensor))) is None:
            weight = self._by_storage.get(storage := tensor.untyped_storage())
            return weight if weight is not None and weight.storage is storage else None
        return weight

    def whole_buffer(self, weight: Weight) -> torch.Tensor:
        self._check_usable()
        unit, flat = self.homes[weight]
        with self.lock:
            self._need(unit, self._level())
            return flat.whole

    def enter(self, end: Level) -> None:
        """A call begins, at whose `end` this rank will serve the others."""
        self._check_usable()
        with self.lock:
            if not self._sequencer.in_forward:
                self._addressed = []
                self._edits.withhold_all()
                self.release_held()
            self._sequencer.enter(end)

    def leave(self, end: Level, serves: bool = True) -> None:
        with self.lock:
            if self._sequencer.leave(end) and serves and not self._failed:
                self.end(end)

    def end(self, level: Level) -> None:
        with self.lock:
            if _torch.backward_id() == -1:
                self._coordinator.recover()
            self._with_others(partial(self._sequencer.end, level))
            self._spare.clear()

    def release_held(self) -> None:
        """The program may have dropped its views since."""
        for unit in sorted(self._with_held):
            self._release(unit)

    def release_all(self) -> None:
        """Called by all ranks together, before the shards change."""
        if any(self._users):
            raise UsageError(
                "The sharded weights cannot be stepped, loaded or detached during a forward of their model. "
                "Wait until it has returned."
            )
        self._edits, self._addressed = PendingEdits(), []
        self._sequencer.evict_all(self._reducer.serial)
        self.release_held()
        self._spare.clear()

    def for_each_whole(self, units: Sequence[int], action: Callable[[Weight, torch.Tensor], None]) -> None:
        """Called by all ranks together, each with any units."""
        with self._sequencer.together():
            for unit in units:
                self._need(unit, Level.READ)
                with _torch.raw_tensors():
                    for flat in self.units[unit]:
                        for weight in flat.weights.values():
                            action(weight, flat.whole)
            self.end(Level.CALL_END)

    def close(self) -> None:
        """Called by all ranks together. Leaves whole, ordinary parameters."""
        self._coordinator.recover()
        self.release_all()
        self._reducer.control.meet("detach")
        self.for_each_whole(range(len(self.units)), Weight.make_whole)
        self._sequencer.remove(self._reducer.serial)
        for guard in self._guards.values():
            guard.lift()
        saved.sources.discard(self)
        self._refusal = "The model was detached after this forward. Run backward before detach()."

    def abandon(self) -> None:
        self._refusal = (
            "This process was forked, and has only one rank's slice of the sharded weights. Before the fork, "
            "take copy.deepcopy(model) on every rank, and use that here."
        )
