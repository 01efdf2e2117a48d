"""The tensors that this rank's inner optimizer updates, and their state by parameter.

Unsharded weights stay where they are, so that earlier views follow them. Only their masters are flat.
"""

from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any

import torch

from gradslab.ddp.layout import ALIGNMENT
from gradslab.ddp.protocol import Gradients, OwnedRun
from gradslab.optim.batches import (
    DEVICE_BATCH,
    Active,
    Batch,
    Elsewhere,
    ParamSegment,
    Scalar,
    State,
    is_dense,
    is_per_element,
    plain_attributes,
    working_type,
)
from gradslab.optim.groups import Groups
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.masters import Master, Remainder
from gradslab.optim.membership import Membership
from gradslab.optim.wholes import Wholes
from gradslab.shards import MASTER, Extent, Shard
from gradslab.tensors import flatten, memory_order, round_up, shaped_like


class Segments:
    def __init__(
        self,
        gradients: Gradients,
        membership: Membership,
        needs_wholes: Callable[[InnerOptimizer], bool],
        groups: Callable[[], Groups],
        reuse_fp32_param: bool,
    ) -> None:
        self._gradients, self._membership, self._groups = gradients, membership, groups
        self._needs_wholes, self._reuse = needs_wholes, reuse_fp32_param
        trained = {index for index in self._whole_now() if gradients.parameters[index].requires_grad}
        self.wholes = Wholes(gradients, trained)  # type: ignore[arg-type]
        self._class_of: dict[int, InnerOptimizer] = {}
        """Whose each parameter's state is, also while it is in no group."""
        self._group_of: dict[int, int] = {}
        self._batches: list[Batch] = []
        self._homes: dict[int, tuple[Batch, ParamSegment]] = {}
        self._handles: dict[int, torch.Tensor] = {}
        """Unsharded, a parameter keeps its handle, under which a class may have filed something."""
        self._active: tuple[bytes, Active] | None = None
        self._waiting: dict[int, State] = {}
        """The state of parameters that have no segment, as when they are in no group."""

    def _whole_now(self) -> set[int]:
        pairs = zip(self._membership.inners, self._membership.members, strict=True)
        return {
            i
            for inner, members in pairs
            if self._gradients.sharded and self._needs_wholes(inner)
            for i in filter(self._gradients.is_sharded, members)
        }

    def follow_groups(self) -> None:
        """A parameter takes its state along to another group of its class, and keeps it while in none."""
        self._membership.follow(self._groups())
        if (now := self._membership.group_of) is not self._group_of:
            whole, inners = self._whole_now(), self._membership.inners
            new = {
                i: inners[number] for i, number in now.items() if self._class_of.get(i) is not inners[number]
            }
            moved = [
                index for index in self._homes if now.get(index) != self._group_of[index] or index in new
            ]
            self._group_of, self._active = now, None
            dissolved = self._dissolve(moved)
            for index, inner in new.items():
                self._change_class(index, inner, index in whole)
            self._place_again(dissolved, may_read=False)

    def _change_class(self, index: int, inner: InnerOptimizer, whole: bool) -> None:
        """Another class's state means nothing to this one. The master stays."""
        state = self._waiting.pop(index, {})
        if index in self._class_of:
            state = {key: value for key, value in state.items() if key == MASTER}
        self._class_of[index] = inner
        self.wholes.remove(index)
        if whole:
            self.wholes.add(index, inner)
            state = self._give_to_owner(index, state)
        if state:
            self._waiting[index] = state

    def _give_to_owner(self, index: int, state: State) -> State:
        """Returns what stays with the slice."""
        group = self._groups()[self._group_of[index]] if index in self._group_of else {}
        self.wholes.put(index, {key: value for key, value in state.items() if key != MASTER}, group)
        return {key: value for key, value in state.items() if key == MASTER}

    def extent(self, index: int, key: str | None = None) -> Extent:
        """The elements for which this rank holds a parameter's state, or that key of it."""
        return (
            self.wholes.extent(index)
            if index in self.wholes and key != MASTER
            else self._gradients.extent(index)
        )

    def is_elementwise(self, index: int) -> bool:
        """Whether each tensor of the parameter's state must be a single number, or have its shape."""
        if self._gradients.is_sharded(index):
            return index not in self.wholes
        return self._class_of.get(index, self._membership.classes.default).is_elementwise

    def active(self) -> Active:
        """The segments of the parameters that have gradients. The same object for as long as that holds."""
        present = self._gradients.present()
        if self._active is None or self._active[0] != present:
            self._active = present, self._find_active(present)
        return self._active[1]

    def present(self) -> bytes:
        """As `active` has just found it."""
        return self._gradients.present() if self._active is None else self._active[0]

    def _find_active(self, present: bytes) -> Active:
        def count(segment: ParamSegment) -> int:
            return sum(map(present.__getitem__, segment.run.members))

        new = [index for index in self._group_of.keys() - self._homes.keys() if present[index]]
        # Where only some members have a gradient, their step counts differ from now on.
        mixed = (s for batch in self._batches for s in batch.segments if 0 < count(s) < len(s.run.members))
        new += self._dissolve([next(iter(segment.run.members)) for segment in mixed])
        self._place(sorted(new), present, may_read=False)
        found = {batch: [s for s in batch.segments if count(s)] for batch in self._batches}
        return {batch: segments for batch, segments in found.items() if segments}

    def everything(self) -> Active:
        """The segments of all parameters that are trained, with or without gradients."""
        gradients = self._gradients
        new = self._group_of.keys() - self._homes.keys()
        self._place_again(
            [i for i in new if gradients.is_sharded(i) or gradients.parameters[i].requires_grad], False
        )
        return {batch: batch.segments for batch in self._batches}

    def _dissolve(self, indices: Iterable[int]) -> list[int]:
        """Take apart the batches that hold these parameters. Returns all their parameters, which now wait."""
        batches = {self._homes[index][0] for index in indices if index in self._homes}
        states = {index: state for batch in batches for index, state in self._state_of(batch).items()}
        for index in states:
            segment = self._homes.pop(index)[1]
            segment.inner.state.pop(segment.handle, None)
        if batches:
            self._batches = [batch for batch in self._batches if batch not in batches]
        self._waiting.update(states)
        return list(states)

    def _place_again(self, indices: Iterable[int], may_read: bool) -> None:
        wanted = (index for index in indices if index in self._group_of and self._gradients.can_update(index))
        self._place(sorted(wanted), bytes(len(self._gradients.names)), may_read)

    def _place(self, indices: list[int], present: bytes, may_read: bool) -> None:
        if not indices:
            return
        states = {index: self._waiting.pop(index, {}) for index in indices}
        likeness = {
            i: (i,) if i in self.wholes else (self._group_of[i], present[i], _scalars(state, may_read))
            for i, state in states.items()
        }
        filling: dict[torch.dtype, Batch] = {}
        first_new, self._active = len(self._batches), None
        for run in self._gradients.runs(likeness):
            weight = run.seen
            batch = filling.get(weight.dtype)
            if next(iter(run.members)) in self.wholes:
                self._batches.append(batch := Batch([], whole=True))
            elif batch is None or weight.is_cpu or batch.numel >= DEVICE_BATCH:
                self._batches.append(batch := Batch([]))
                filling[weight.dtype] = batch
            self._add(batch, run)
        elsewhere: dict[tuple[torch.dtype, str], list[int]] = {}
        for index in (index for index in indices if index not in self._homes):
            dtype = working_type(self._gradients.parameters[index].dtype)
            elsewhere.setdefault((dtype, repr(likeness[index])), []).append(index)
        for (dtype, _), alike in elsewhere.items():
            self._batches.append(batch := Batch([], owned=False, whole=alike[0] in self.wholes))
            self._add(batch, Elsewhere(alike, dtype, self._gradients.one.device))
        for batch in self._batches[first_new:]:
            self._fill(batch, {i: states.pop(i) for segment in batch.segments for i in segment.run.members})

    def _add(self, batch: Batch, run: OwnedRun) -> None:
        index, weight = next(iter(run.members)), run.seen
        handle = weight.new_empty(0, dtype=working_type(weight.dtype))
        if not (inner := self._class_of[index]).is_stock:
            handle.requires_grad_(handle.is_floating_point() or handle.is_complex())
            if not self._gradients.is_sharded(index):
                handle = self._handles.setdefault(index, handle)
                vars(handle).update(plain_attributes(self._gradients.parameters[index]))
        if not (
            self._gradients.is_sharded(index)
            or inner.is_elementwise
            or self._gradients.parameters[index].dim()
        ):
            run = Scalar(run)
        batch.segments.append(segment := ParamSegment(run, self._group_of[index], inner, handle, batch.numel))
        batch.numel += round_up(weight.numel(), ALIGNMENT)
        self._homes.update(dict.fromkeys(run.members, (batch, segment)))

    def _fill(self, batch: Batch, states: dict[int, State]) -> None:
        def join(segment: ParamSegment, key: str, flat: torch.Tensor) -> torch.Tensor:
            for index, place in segment.run.members.items() if batch.owned else ():
                if (shard := states[index].get(key)) is not None:
                    offset = self._gradients.extent(index).offset - shard.extent.offset
                    flat[place] = shard.data[offset : offset + place.stop - place.start]
            return flat

        dtype = batch.segments[0].run.seen.dtype
        if (working := working_type(dtype)) != dtype:
            value = batch.weights().to(working)
            for segment in batch.segments:
                join(segment, MASTER, value[segment.start :])
            batch.master = (Remainder if self._reuse and dtype == torch.bfloat16 else Master)(value)
        groups = self._groups()
        for segment in batch.segments:
            weight, state = segment.run.seen, {}
            for key, value in states[next(iter(segment.run.members))].items():
                if isinstance(value, Shard) and key != MASTER:
                    kind = working if value.data.is_floating_point() else value.data.dtype
                    state[key] = shaped_like(
                        join(segment, key, weight.new_zeros(weight.numel(), dtype=kind)), weight
                    )
                elif key != MASTER:
                    state[key] = segment.inner.placed(key, value, groups[segment.group], dtype)
            if state:
                segment.inner.state[segment.handle] = state

    def _state_of(self, batch: Batch, wanted: Collection[int] | None = None) -> dict[int, State]:
        masters, states = None if batch.master is None else batch.master.read(batch.weights()), {}
        for segment in batch.segments:
            weight, held = segment.run.seen, dict(self.inner_state(segment))
            flats = {
                key: flatten(value, memory_order(weight))
                for key, value in held.items()
                if is_dense(value) and is_per_element(key, value.shape, weight.shape)
            }
            if masters is not None:
                held[MASTER] = flats[MASTER] = masters[segment.start :]
            for index, place in segment.run.members.items():
                if wanted is not None and index not in wanted:
                    continue
                extent = self._gradients.extent(index)
                states[index] = {
                    k: Shard(flats[k][place], extent) if k in flats else v for k, v in held.items()
                }
                if not batch.owned and self._gradients.parameters[index].itemsize < 4:
                    states[index][MASTER] = Shard(weight[place], extent)
        return states

    @torch.no_grad()
    def state(self, wanted: Collection[int] | None = None) -> dict[int, State]:
        """By parameter, of all or of those `wanted`. Tensors may alias the live state."""
        batches, states = self._batches, dict(self._waiting)
        if wanted is not None:
            batches = list({self._homes[index][0] for index in wanted if index in self._homes})
            states = {index: states[index] for index in wanted if index in states}
        if any(batch.master for batch in batches):
            self._gradients.refresh()
        states |= {i: state for b in batches for i, state in self._state_of(b, wanted).items()}
        whole = (index for index in self.wholes if wanted is None or index in wanted)
        return states | {index: self.wholes.state(index) | states.get(index, {}) for index in whole}

    def version(self, index: int) -> object:
        """Another object whenever the parameter's state has moved to new tensors."""
        return self.wholes.version(index) if index in self.wholes else self.segment_of(index)

    def counters(self, index: int) -> dict[str, Any] | None:
        """What every rank's host can read of a parameter's state without waiting. None if it has none."""
        if index in self.wholes:
            return self.wholes.counters(index)
        state = self.state_with_dimensions(self.segment_of(index))
        readable = {k: v for k, v in state.items() if not torch.is_tensor(v) or (v.is_cpu and not v.dim())}
        return readable if state else None

    def on_device(self, index: int) -> bool:
        """Whether the parameter has its state, and the host has no part of that."""
        if index in self.wholes:
            return self.wholes.on_device(index)
        state = self.inner_state(self.segment_of(index))
        return bool(state) and all(is_dense(value) and not value.is_cpu for value in state.values())

    def segment_of(self, index: int) -> ParamSegment | None:
        return self._homes[index][1] if index in self._homes else None

    def inner_state(self, segment: ParamSegment | None) -> dict[str, Any]:
        return {} if segment is None else segment.inner.state.get(segment.handle, {})

    def state_with_dimensions(self, segment: ParamSegment | None) -> dict[str, Any]:
        """As `inner_state`, but a scalar parameter's elements do not look like counters."""
        state = self.inner_state(segment)
        if segment is None or not isinstance(segment.run, Scalar):
            return state
        return {
            k: v.view(1) if is_dense(v) and is_per_element(k, v.shape, ()) else v for k, v in state.items()
        }

    @torch.inference_mode(False)
    @torch.no_grad()
    def replace(self, states: dict[int, State], keep_masters: bool) -> None:
        """Each Shard must cover this rank's extent. The given tensors are copied and let go, one by one."""
        affected = {*self._dissolve(states), *states}
        for index, state in states.items():
            master = self._waiting.pop(index, {}).get(MASTER) if keep_masters else None
            kept = {} if master is None else {MASTER: master}
            kept |= self._give_to_owner(index, state) if index in self.wholes else state
            state.clear()
            if kept:
                self._waiting[index] = kept
        self._active = None
        self._place_again(affected & self._waiting.keys(), may_read=True)
        for index in states.keys() & self._waiting.keys():
            self._waiting[index] = {key: _own(value) for key, value in self._waiting[index].items()}

    def load(self, states: dict[int, State]) -> None:
        """As `replace`, for all parameters."""
        for _, segment in self._homes.values():
            segment.inner.state.pop(segment.handle, None)
        for index in self.wholes:
            self.wholes.put(index, {}, {})
        self._batches, self._homes, self._waiting, self._active = [], {}, {}, None
        self.replace(states, keep_masters=False)


def _own(value: Any) -> Any:
    if isinstance(value, Shard):
        return Shard(value.data.clone(), value.extent)
    return value.clone() if torch.is_tensor(value) else value


def _scalars(state: State, may_read: bool) -> list[tuple[str, Any]]:
    """What must be equal for two parameters to be updated as one. In a step, the device is not read."""

    def kind(value: Any) -> Any:
        if torch.is_tensor(value):
            return value.tolist() if (may_read or value.is_cpu) and not value.dim() else id(value)
        return (
            (Shard, value.data.is_floating_point() or value.data.dtype) if isinstance(value, Shard) else value
        )

    return [(key, kind(value)) for key, value in sorted(state.items(), key=itemgetter(0)) if key != MASTER]
