"""The optimizer's state on its way out and in: as a `state_dict`, or by name for a checkpoint."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.ddp import by_rank
from gradslab.ddp.dtensors import is_split, leaf
from gradslab.ddp.gradients import ShardedGradients
from gradslab.ddp.mesh import TensorParallel
from gradslab.ddp.protocol import Gradients
from gradslab.errors import UsageError
from gradslab.optim import extras
from gradslab.optim import state as conversions
from gradslab.optim.batches import State
from gradslab.optim.groups import Groups, settings_of, without_class
from gradslab.optim.loss_scale import Scaler
from gradslab.optim.membership import Membership
from gradslab.optim.part import local
from gradslab.optim.placed import PlacedTensor, Whereabouts
from gradslab.optim.segments import Segments
from gradslab.optim.view import StateView
from gradslab.shards import CLASS_NAME, MASTER, TORN, TORN_MESSAGE, Extent, NamedState, Shard
from gradslab.windows import Window

_KERNEL_CHOICES = "fused", "foreach", "capturable"
_KEYS = "state", "param_groups", "gradslab"
Unpacked = tuple[dict[int, State], Groups, dict[str, Any]]
"""State by parameter, the groups, and what all parameters share."""


class Saving:
    """`face` is the optimizer that users hold, with their groups and hooks."""

    def __init__(
        self,
        gradients: Gradients,
        membership: Membership,
        segments: Segments,
        view: StateView,
        scaler: Scaler,
    ) -> None:
        self._gradients, self._membership, self._segments, self._view = gradients, membership, segments, view
        self._scaler, self._mesh = scaler, TensorParallel(gradients.parameters[: gradients.averaged])
        self._consolidated: tuple[int, dict[int, dict[str, Any]]] | None = None
        """The rank that has the whole state, and there that state."""
        self._torn = False
        self.edited = False
        """Whether the program has edited the state, or loaded a `state_dict`, since the last step."""

    def note_change(self) -> None:
        self._consolidated = None

    def note_edit(self) -> None:
        self._consolidated, self.edited = None, True

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around an update. An exception leaves the state marked as torn."""
        self._torn, self.edited = True, False
        yield
        self._torn = False

    @contextmanager
    def _settled(self) -> Iterator[None]:
        self._segments.follow_groups()
        with self._view.taken_over() as edited:
            if edited:
                self.note_edit()
            yield

    def states(self) -> dict[int, State]:
        """Also of parameters that are in no group."""
        with self._settled():
            return self._segments.state()

    def _own(self, states: dict[int, State]) -> dict[int, State]:
        trained = self._membership.indices & states.keys()
        return {
            i: conversions.narrowed(states[i], partial(self._segments.extent, i)) for i in sorted(trained)
        }

    def _classes(self) -> dict[str, Any]:
        """By the key of what each saves of its own."""
        default = self._membership.classes.default
        others = (inner for inner in self._membership.in_use() if inner is not default)
        return {"inner": default} | {f"inner {number}": inner for number, inner in enumerate(others, 1)}

    def _shared(self) -> dict[str, Any]:
        own = {key: state for key, inner in self._classes().items() if (state := inner.own_state())}
        return self._scaler.state() | own

    def _saved(self, groups: Groups) -> Groups:
        """With the name of a group's own class in its place, so that loading them runs no code."""
        default = self._membership.classes.default
        return [
            without_class(group) | ({} if inner is default else {CLASS_NAME: inner.name})
            for group, inner in zip(groups, self._membership.inners, strict=True)
        ]

    def _pack_own(self, states: dict[int, State], groups: Groups, shared: dict[str, Any]) -> dict[str, Any]:
        gradients, members = self._gradients, self._membership.members
        tensors = {}
        for index, state in self._own(states).items():
            if gradients.sharded:  # neighbours share one step count
                state = {
                    key: value.clone() if torch.is_tensor(value) and not value.dim() else value
                    for key, value in state.items()
                }
            tensors[index] = conversions.to_tensors(state, gradients.parameters[index])
            if gradients.is_sharded(index):
                tensors[index] |= self._placed(index, state, tensors[index])
            else:
                tensors[index] = conversions.spread(tensors[index], gradients.parameters[index])
            for key in self._left_out(index):
                tensors[index].pop(key, None)
        extents = {
            "extents": {i: self._segments.extent(i) for each in members for i in each if gradients.sharded}
        }
        if masters := {
            i: gradients.extent(i) for i in self._segments.wholes if i in self._membership.indices
        }:
            extents["master_extents"] = masters
        packed = conversions.pack(self._saved(groups), members, tensors, extents, shared)
        for number, index in enumerate(self._order() if gradients.sharded else ()):
            packed["gradslab"]["extents"][number] += self._origin(index)
        return packed

    def _order(self) -> list[int]:
        """The parameters as a `state_dict` numbers them."""
        return [index for members in self._membership.members for index in members]

    def _origin(self, index: int) -> list[int]:
        """Where this rank's part of a split DTensor begins. It follows the extent."""
        parameter = self._gradients.parameters[index]
        return list(Window.of(leaf(parameter)).offset) if is_split(parameter) else []

    def _rank_local(self) -> dict[int, str]:
        """Those parameters' names by their number."""
        names, first = self._membership.names, self._gradients.averaged
        return {number: names[index] for number, index in enumerate(self._order()) if index >= first}

    def _left_out(self, index: int) -> list[Any]:
        """A stand-in for what is no tensor would pass for a replica of the owner's value."""
        return self._segments.wholes.plain_keys(index) if index in self._segments.wholes else []

    def _note_keys(self, packed: dict[str, Any]) -> None:
        order = self._order()
        shared = [(number, index) for number, index in enumerate(order) if index < self._gradients.averaged]
        entries = (packed["state"].get(number, {}) for number, _ in shared)
        held = [[str(key) for key, value in entry.items() if torch.is_tensor(value)] for entry in entries]
        extras.note_keys(packed, held, [self._left_out(index) for _, index in shared])

    def _placed(self, index: int, state: State, tensors: dict[str, Any]) -> dict[str, Any]:
        """The values of which other ranks hold the rest, or all."""
        parameter, wholes = self._gradients.parameters[index], self._segments.wholes
        window, placed = Window.of(leaf(parameter), self._membership.names[index]), dict[str, Any]()
        elsewhere = index in wholes and wholes.extent(index).length < parameter.numel()
        for key, value in state.items():
            if isinstance(value, Shard) and (
                value.extent.length < parameter.numel() or self._mesh.mesh is not None
            ):
                where = Whereabouts(value.extent, window, self._mesh.is_first_copy(parameter))
                placed[key] = PlacedTensor.of(tensors[key], where)
            elif elsewhere and torch.is_tensor(value) and value.shape[:1] == (0,):
                like = value.new_empty(value.shape[1:], device="meta")
                none = replace(Extent.whole(like), length=0)
                placed[key] = PlacedTensor.of(value, Whereabouts(none, Window.of(like)))
        return placed

    def _gathered(self, keep: bool) -> dict[int, dict[str, Any]]:
        states = {index: state for index, state in self.states().items() if index in self._membership.indices}
        whole = sorted(filter(self._segments.wholes.__contains__, states))
        states |= {index: {k: v for k, v in states[index].items() if k == MASTER} for index in whole}
        with torch.no_grad():
            gathered = conversions.gather_states(self._gradients, states, keep)  # type: ignore[arg-type]
            owned = self._segments.wholes.gathered(whole, keep)
        gathered |= {index: state | gathered.get(index, {}) for index, state in owned.items()}
        return {i: conversions.spread(state, self._gradients.parameters[i]) for i, state in gathered.items()}

    def consolidate(self, to: int) -> None:
        if isinstance(self._gradients, ShardedGradients):
            self._gradients.check_receiver(to)
            self._consolidated = to, self._gathered(keep=to == self._gradients.rank)

    def whole_on(self, face: torch.optim.Optimizer, to: int) -> dict[str, Any]:
        """Unlike `consolidate`, it keeps no copy."""
        self.consolidate(to)
        try:
            elsewhere = isinstance(self._gradients, ShardedGradients) and to != self._gradients.rank
            return {} if elsewhere else self.state_dict(face, whole=False)
        finally:
            self._consolidated = None

    def state_dict(self, face: torch.optim.Optimizer, whole: bool, warns: bool = True) -> dict[str, Any]:
        before, after = _torch.state_dict_hooks(face, loading=False)
        options, keep = _torch.checkpoint_options("get_optim"), True
        if options is None:
            _torch.prime_for_checkpoint(face)
        elif options.full_state_dict:  # torch gathers only DTensors
            dropped = options.cpu_offload and dist.is_initialized() and dist.get_rank()
            whole, keep = True, not dropped or self._mesh.mesh is not None
        for hook in before:
            hook(face)
        if self._torn and warns:
            warnings.warn(TORN_MESSAGE, stacklevel=3)
        with self._settled():
            to, states = (options is None and self._consolidated) or (None, {})
        if self._gradients.sharded and (whole or (warns and to == self._gradients.rank)):
            states = self._gathered(keep) if whole else {i: dict(state) for i, state in states.items()}
            packed = conversions.pack(
                self._saved(face.param_groups), self._membership.members, states, {}, self._shared()
            )
        else:
            packed = self._pack_own(self.states(), face.param_groups, self._shared())
            if warns and to is None:
                self._gradients.note_shard_taken()
        if options is not None or (self._gradients.sharded and packed["gradslab"]["extents"]):
            self._note_keys(packed)
        packed = _through(after, face, packed)
        if options is not None:
            extras.stow(packed, face.param_groups, options)
        return by_rank.mark_optimizer_state(packed, face, self._rank_local()) if warns else packed

    def named_state(self, face: torch.optim.Optimizer, hooks: bool) -> NamedState:
        if hooks and any(_torch.state_dict_hooks(face, loading=False)):
            packed = self.state_dict(face, whole=False, warns=False)
            states, groups, shared = self._unpack(packed)
            added = {key: value for key, value in packed.items() if key not in _KEYS}
            shared = {key: value for key, value in shared.items() if key not in extras.LAYOUT}
            shared |= {"stock": added} if added else {}
        else:
            states, groups, shared = self._own(self.states()), self._saved(face.param_groups), self._shared()
        names, shared = self._membership.names, shared | ({TORN: True} if self._torn else {})
        groups = [
            settings_of(group) | {"params": [names[index] for index in members]}
            for group, members in zip(groups, self._membership.members, strict=True)
        ]
        return NamedState({names[index]: state for index, state in states.items() if state}, groups, shared)

    def _unpack(self, state_dict: dict[str, Any]) -> Unpacked:
        saved, shared = conversions.unpack(state_dict)
        self._check_groups(state_dict["param_groups"])
        numbers, states = count(), {}  # of the parameters that all ranks have
        for index, (values, ranges) in zip(self._order(), saved, strict=True):
            wanted, parameter = self._segments.extent(index), self._gradients.parameters[index]
            held, master = (each and replace(wanted, offset=each[0], length=each[1]) for each in ranges)
            held = held or replace(wanted, offset=0, length=parameter.numel())
            if not conversions.covers(held, wanted) or (
                ranges[0] and [*ranges[0][2:]] != self._origin(index)
            ):
                raise conversions.other_shard_error(self._membership.names[index])
            if not isinstance(values, Mapping) or any(
                t.is_meta or t.is_sparse for t in _torch.tensors_in(values)
            ):
                raise UsageError(
                    f"The saved state of {self._membership.names[index]} is no dict of dense values."
                )
            if index < self._gradients.averaged:
                values = extras.completed(values, shared, next(numbers), self._membership.names[index])
            values = {key: local(by_rank.plain(value)) for key, value in values.items()}
            values = conversions.unspread(values, parameter, self._membership.names[index], bool(ranges[0]))
            states[index] = conversions.from_tensors(values, parameter, held, master)
        return self._as_kept(states), state_dict["param_groups"], shared

    def _by_index(self, state: NamedState) -> Unpacked:
        self._segments.follow_groups()
        index_of = {self._membership.names[index]: index for index in self._membership.indices}
        states = {index_of[name]: values for name, values in state.parameters.items() if name in index_of}
        return self._as_kept(states), state.groups, state.shared

    def _check_groups(self, groups: Groups) -> None:
        saved, own = [len(group["params"]) for group in groups], list(map(len, self._membership.members))
        if saved != own:
            raise UsageError(
                f"The saved parameter groups have sizes {saved}, and this optimizer's {own}. "
                "Build the optimizer with the same groups."
            )
        for number, (group, inner) in enumerate(zip(groups, self._membership.inners, strict=True)):
            if group.get(CLASS_NAME, inner.name) != inner.name:
                raise UsageError(
                    f"The saved group {number} is {group[CLASS_NAME]}'s, and this optimizer's is "
                    f"{inner.name}'s. Build the optimizer with the same groups."
                )

    def _as_kept(self, states: dict[int, State]) -> dict[int, State]:
        """In the form that each class works on, where a stock one of it has saved another."""
        kept = dict(states)
        for index, state in states.items():
            inner = self._membership.inners[self._membership.group_of[index]]
            if (unpacked := inner.unpacked(state)) is not None:
                parameter, extent = self._gradients.parameters[index], self._segments.extent(index)
                kept[index] = conversions.from_tensors(unpacked, parameter, Extent.whole(parameter))
                # A checkpoint gives only the shape to a rank that holds none of the parameter.
                kept[index] |= {
                    key: Shard(value.view(-1), extent)
                    for key, value in unpacked.items()
                    if not extent.length and torch.is_tensor(value) and value.shape == (0, *parameter.shape)
                }
        return kept

    def _check(self, states: dict[int, State], groups: Groups, shared: dict[str, Any]) -> None:
        self._check_groups(groups)
        for index, values in states.items():
            extents, elementwise = partial(self._segments.extent, index), self._segments.is_elementwise(index)
            conversions.check_fits(self._membership.names[index], values, extents, elementwise)
        self._scaler.check(shared)

    def check_named_state(self, state: NamedState) -> None:
        self._check(*self._by_index(state))

    def load_named_state(
        self, face: torch.optim.Optimizer, state: NamedState, hooks: bool, consume: bool
    ) -> None:
        unpacked = self._by_index(state)
        if hooks and any(_torch.state_dict_hooks(face, loading=True)):
            self._check(*unpacked)
            self.load_state_dict(face, state.shared.get("stock", {}) | self._pack_own(*unpacked))
        else:
            self.load(face.param_groups, *unpacked, consume=consume)

    def load_state_dict(self, face: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        before, after = _torch.state_dict_hooks(face, loading=True)
        self._segments.follow_groups()
        state_dict = extras.unstowed(by_rank.own_optimizer_state(state_dict, self._rank_local()))
        state_dict = _through(before, face, copy.copy(state_dict))
        self._segments.follow_groups()
        self.load(face.param_groups, *self._unpack(state_dict))
        self.note_edit()
        for hook in after:
            hook(face)

    def load(
        self,
        live: Groups,
        states: dict[int, State],
        groups: Groups,
        shared: dict[str, Any],
        consume: bool = False,
    ) -> None:
        """All that can be refused comes first."""
        self._check(states, groups, shared)
        settings = copy.deepcopy(
            [{k: v for k, v in settings_of(g).items() if k != CLASS_NAME} for g in groups]
        )
        given, states = states, {i: {key: _own(value) for key, value in s.items()} for i, s in states.items()}
        for state in given.values() if consume else ():
            state.clear()
        self._gradients.synchronize()
        for key, inner in self._classes().items():
            if key in shared:
                inner.load_own_state(shared[key])
        self._consolidated, self.edited = None, False
        self._view.forget()
        for group, saved in zip(live, settings, strict=True):
            group.update(saved | {key: group[key] for key in _KERNEL_CHOICES if key in group})
        self._segments.load(states)
        self._scaler.load(shared)
        self._torn = bool(shared.get(TORN))


def _own(value: Any) -> Any:
    """Tensors are copied as they are placed."""
    return value if isinstance(value, Shard | torch.Tensor) else copy.deepcopy(value)


def _through(hooks: list[Any], face: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for hook in hooks:
        if (result := hook(face, state_dict)) is not None:
            state_dict = result
    return state_dict
