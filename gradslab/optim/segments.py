"""The tensors that this rank's inner optimizer updates, and their state by parameter."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.layout import ALIGNMENT
from gradslab.ddp.protocol import Gradients, OwnedRun
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.masters import Master, Remainder
from gradslab.shards import MASTER, Shard
from gradslab.tensors import flatten, memory_order, round_up, shaped_like

State = dict[str, Any]
"""One parameter's: a Shard or a plain value for each key."""

DEVICE_BATCH = 1 << 25
"""Elements. On an accelerator a larger batch needs fewer launches, and more temporary memory."""


@dataclass(eq=False)
class ParamSegment:
    """Elements that have one group and one step count."""

    run: OwnedRun
    group: int
    handle: torch.Tensor
    """The inner optimizer's parameter. It holds data only during a step."""
    start: int = 0
    """In its batch."""


@dataclass(eq=False)
class Batch:
    """Segments of one type that are updated together. If that is 16 bits, their masters are one tensor."""

    segments: list[ParamSegment]
    numel: int = 0
    master: Master | None = None

    def weights(self) -> torch.Tensor:
        """Flat, with each segment at its `start`."""
        flats = [flatten(seen := each.run.seen, memory_order(seen)) for each in self.segments]
        if any(len(flat) % ALIGNMENT for flat in flats):
            zeros = flats[0].new_zeros(ALIGNMENT)
            flats = [part for flat in flats for part in (flat, zeros[: -len(flat) % ALIGNMENT])]
        return flats[0] if len(flats) == 1 else torch.cat(flats)

    @contextmanager
    def opened(self, active: list[ParamSegment]) -> Iterator[None]:
        """Give the handles their values and gradients, and write the result to the weights."""
        weights, gradients = [each.run.weight for each in active], [each.run.gradient for each in active]
        values = weights
        if self.master is not None:
            flat = self.master.value(self.weights())
            values = [shaped_like(flat[each.start :], w) for each, w in zip(active, weights, strict=True)]
        # Fused kernels pair elements by address.
        odd = [k for k, (g, v) in enumerate(zip(gradients, values, strict=True)) if not _alike(g, v)]
        copies = {k: torch.empty_like(values[k]) for k in odd}
        _torch.copy_each(list(copies.values()), [gradients[k] for k in odd])
        for k, each in enumerate(active):
            each.handle.data = values[k]
            each.handle.grad = copies.get(k, gradients[k])
        try:
            yield
        finally:
            empty = values[0].new_empty(0)
            for each in active:
                each.handle.grad, each.handle.data = None, empty
        if self.master is not None:
            self.master.store(flat)
            _torch.copy_each(weights, values)
        torch.autograd.graph.increment_version(weights)


def _alike(gradient: torch.Tensor, value: torch.Tensor) -> bool:
    return gradient.dtype == value.dtype and gradient.stride() == value.stride()


class Segments:
    def __init__(
        self, gradients: Gradients, inner: InnerOptimizer, group_of: Mapping[int, int], reuse_fp32_param: bool
    ) -> None:
        """`group_of` has every parameter of the optimizer, and may grow."""
        self._gradients, self._inner, self.group_of = gradients, inner, group_of
        self._reuse = reuse_fp32_param
        self._batches: list[Batch] = []
        self._placed: set[int] = set()
        self._active: tuple[object, dict[Batch, list[ParamSegment]]] | None = None
        self._waiting: dict[int, State] = {}
        """The state of parameters that have no segment yet."""

    def active(self) -> dict[Batch, list[ParamSegment]]:
        """The segments of the parameters that have gradients."""
        present = self._gradients.present()
        if self._active is None or self._active[0] != (present, len(self.group_of)):
            self._active = (present, len(self.group_of)), self._find_active(present)
        return self._active[1]

    def _find_active(self, present: bytes) -> dict[Batch, list[ParamSegment]]:
        def count(segment: ParamSegment) -> int:
            return sum(map(present.__getitem__, segment.run.members))

        new = [index for index in self.group_of.keys() - self._placed if present[index]]
        # Where only some members have a gradient, their step counts differ from now on.
        for batch in [b for b in self._batches if any(0 < count(s) < len(s.run.members) for s in b.segments)]:
            self._waiting.update(states := self._state_of(batch))
            self._batches.remove(batch)
            new += states
            for segment in batch.segments:
                self._inner.state.pop(segment.handle, None)
        if new:
            self._place(sorted(new), present, may_read=False)
        found = {batch: [s for s in batch.segments if count(s)] for batch in self._batches}
        return {batch: segments for batch, segments in found.items() if segments}

    def _place(self, indices: list[int], present: bytes, may_read: bool = True) -> None:
        states = {index: self._waiting.pop(index, {}) for index in indices}
        likeness = {
            i: (self.group_of[i], present[i], _scalars(state, may_read)) for i, state in states.items()
        }
        filling: dict[torch.dtype, Batch] = {}
        first_new = len(self._batches)
        for run in self._gradients.runs(likeness):
            weight = run.seen
            batch = filling.get(weight.dtype)
            if batch is None or weight.is_cpu or batch.numel >= DEVICE_BATCH:
                self._batches.append(batch := Batch([]))
                filling[weight.dtype] = batch
            group = self.group_of[next(iter(run.members))]
            batch.segments.append(ParamSegment(run, group, weight.new_empty(0), batch.numel))
            batch.numel += round_up(weight.numel(), ALIGNMENT)
        for batch in self._batches[first_new:]:
            self._fill(batch, states)
        self._placed.update(indices)

    def _fill(self, batch: Batch, states: dict[int, State]) -> None:
        def join(segment: ParamSegment, key: str, flat: torch.Tensor) -> torch.Tensor:
            for index, place in segment.run.members.items():
                if (shard := states[index].get(key)) is not None:
                    offset = self._gradients.extent(index).offset - shard.extent.offset
                    flat[place] = shard.data[offset : offset + place.stop - place.start]
            return flat

        dtype = batch.segments[0].run.seen.dtype
        working = torch.float32 if dtype.itemsize < 4 else dtype
        if working != dtype:
            value = batch.weights().to(working)
            for segment in batch.segments:
                join(segment, MASTER, value[segment.start :])
            batch.master = (Remainder if self._reuse and dtype == torch.bfloat16 else Master)(value)
        for segment in batch.segments:
            weight, state = segment.run.seen, {}
            for key, value in states[next(iter(segment.run.members))].items():
                if isinstance(value, Shard) and key != MASTER:
                    kind = working if value.data.is_floating_point() else value.data.dtype
                    state[key] = shaped_like(
                        join(segment, key, weight.new_zeros(weight.numel(), dtype=kind)), weight
                    )
                elif key != MASTER:
                    state[key] = self._inner.placed(key, value) if torch.is_tensor(value) else value
            if state:
                self._inner.state[segment.handle] = state

    def _state_of(self, batch: Batch) -> dict[int, State]:
        masters, states = None if batch.master is None else batch.master.value(batch.weights()), {}
        for segment in batch.segments:
            weight, held = segment.run.seen, dict(self._inner.state.get(segment.handle, {}))
            flats = {
                key: flatten(value, memory_order(weight))
                for key, value in held.items()
                if torch.is_tensor(value) and value.shape == weight.shape
            }
            if masters is not None:
                held[MASTER] = flats[MASTER] = masters[segment.start :]
            for index, place in segment.run.members.items():
                extent = self._gradients.extent(index)
                states[index] = {
                    k: Shard(flats[k][place], extent) if k in flats else v for k, v in held.items()
                }
        return states

    def state(self) -> dict[int, State]:
        """By parameter. Tensors may alias the live state."""
        return self._waiting | {
            i: state for batch in self._batches for i, state in self._state_of(batch).items()
        }

    def load(self, states: dict[int, State]) -> None:
        """Each Shard must cover this rank's extent. Nothing keeps a reference to the given tensors."""
        self._inner.state.clear()
        self._batches, self._placed, self._active = [], set(), None
        self._waiting = {index: state for index, state in states.items() if state}
        self._place(
            sorted(filter(self._gradients.can_update, self._waiting)), bytes(len(self._gradients.names))
        )
        self._waiting = copy.deepcopy(self._waiting)


def _scalars(state: State, may_read: bool) -> list[tuple[str, Any]]:
    """What must be equal for two parameters to be updated as one. In a step, the device is not read."""

    def kind(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.tolist() if may_read or value.is_cpu else id(value)
        return None if isinstance(value, Shard) else value

    return [(key, kind(value)) for key, value in sorted(state.items()) if key != MASTER]
