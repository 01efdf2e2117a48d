"""The state of parameters whose class needs them whole. Each has one owner, which updates it.

Gradients, weights and masters stay in their slices, and visit the owner for the update. The other ranks keep
an outline of the state, so that `optimizer.state` has the same keys, and takes the same edits, on all.
"""

import heapq
import io
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.ddp.gradients import ShardedGradients
from gradslab.ddp.owners import Owners
from gradslab.errors import UsageError
from gradslab.optim.batches import (
    DEVICE_BATCH,
    State,
    is_dense,
    is_per_element,
    plain_attributes,
    working_type,
)
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.state import to_tensors
from gradslab.shards import Extent, Shard
from gradslab.tensors import dtype_name, flatten, round_up, unflatten

_CPU_ROUND = 1 << 23
"""Elements that an owner holds whole at a time, beside one parameter that is larger."""


def cost(shape: tuple[int, ...]) -> int:
    """That of multiplying a matrix by its transpose, which is what Muon and Shampoo spend their time on."""
    numel = torch.Size(shape).numel()
    return numel * min(shape[0], numel // shape[0]) if numel and shape else numel


def deal(costs: list[int], first: Collection[int], ranks: int) -> list[int]:
    """Each item's rank: the costliest goes to the least loaded. Those in `first` come before the rest."""
    owners, loads = [0] * len(costs), [(0, rank) for rank in range(ranks)]
    for index in sorted(
        filter(costs.__getitem__, range(len(costs))), key=lambda i: (i not in first, -costs[i])
    ):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + costs[index], owners[index]))
    return owners


class _Outline(NamedTuple):
    """One value of a parameter's state."""

    shape: list[int] | None = None
    """None if it is no tensor."""
    dtype: str = "float32"
    steps: float | None = None
    """A step count that the host can read, which every rank keeps up."""
    on_host: bool = True
    """Whether it is, or may be, a number that the host keeps."""


@dataclass(eq=False)
class _Entry:
    inner: InnerOptimizer
    handle: torch.Tensor
    """The inner optimizer's parameter on the owner. It holds data only during a call."""
    outline: dict[Any, _Outline] = field(default_factory=dict)
    told: bool = False
    """Whether the outline is what the owner found after a step."""


class Wholes:
    """Parameters are known by their index."""

    def __init__(self, gradients: ShardedGradients, first: Collection[int]) -> None:
        """Owners never change, so those of the parameters that are trained `first` are the best balanced."""
        self._gradients, self._first, self._device = gradients, first, gradients.one.device
        self._entries: dict[int, _Entry] = {}

    @cached_property
    def _owners(self) -> Owners:
        return self._gradients.owners()

    @cached_property
    def _costs(self) -> list[int]:
        return [cost(tuple(parameter.shape)) for parameter in self._gradients.parameters]

    @cached_property
    def _owner_of(self) -> list[int]:
        return deal(self._costs, self._first, self._owners.size)

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._entries))

    def _owns(self, index: int) -> bool:
        return self._owner_of[index] == self._owners.position

    def extent(self, index: int) -> Extent:
        whole = Extent.whole(self._gradients.parameters[index])
        return whole if self._owns(index) else replace(whole, length=0)

    def _shape(self, index: int) -> list[int]:
        return list(self._gradients.parameters[index].shape)

    def _shaped(self, index: int, flat: torch.Tensor) -> torch.Tensor:
        return unflatten(flat, self._shape(index), self.extent(index).dim_order)

    def add(self, index: int, inner: InnerOptimizer) -> None:
        parameter = self._gradients.parameters[index]
        handle = torch.empty(0, dtype=working_type(parameter.dtype), device=self._device)
        vars(handle.requires_grad_(not inner.is_stock)).update(plain_attributes(parameter))
        self._entries[index] = _Entry(inner, handle)

    def remove(self, index: int) -> None:
        if (entry := self._entries.pop(index, None)) is not None:
            entry.inner.state.pop(entry.handle, None)

    def version(self, index: int) -> object:
        """Another object whenever `put` has given the parameter new tensors."""
        return self._entries[index]

    def state(self, index: int) -> State:
        """Away from the owner a tensor is an empty Shard, or has a further, first dimension of size 0."""
        entry, extent = self._entries[index], self.extent(index)
        if not self._owns(index):
            return {key: self._stand_in(key, each, extent) for key, each in entry.outline.items()}
        state = dict(live := entry.inner.state.get(entry.handle, {}))
        for key, value in state.items():
            if is_dense(value) and is_per_element(key, value.shape, extent.shape):
                state[key] = Shard(flat := flatten(value, extent.dim_order), extent)
                if flat.data_ptr() != value.data_ptr():  # edits must reach the live tensor
                    live[key] = self._shaped(index, flat)
        return state

    def plain_keys(self, index: int) -> list[Any]:
        """Those of the state whose values are no tensors, and known to the owner alone."""
        outline = {} if self._owns(index) else self._entries[index].outline
        return [key for key, each in outline.items() if each.shape is None and each.steps is None]

    def _stand_in(self, key: Any, outline: _Outline, extent: Extent) -> Any:
        dtype = getattr(torch, outline.dtype)
        if (steps := outline.steps) is not None:
            return steps if outline.shape is None else torch.tensor(steps, dtype=dtype, device="cpu")
        if is_per_element(key, outline.shape, extent.shape):
            return Shard(torch.empty(0, dtype=dtype, device=self._device), extent)
        return torch.empty(0, *outline.shape or (), dtype=dtype, device=self._device)

    def _outline(self, index: int, key: Any, value: Any) -> _Outline:
        if isinstance(value, Shard):
            on_host = value.data.is_cpu and not value.extent.shape
            return _Outline(self._shape(index), dtype_name(value.data.dtype), on_host=on_host)
        if not torch.is_tensor(value):
            return _Outline(steps=value if key == "step" and isinstance(value, int | float) else None)
        counts = key == "step" and value.is_cpu and not value.dim()
        shape = value.shape[1:] if value.shape[:1] == (0,) else value.shape
        return _Outline(list(shape), dtype_name(value.dtype), value.item() if counts else None, not shape)

    def put(self, index: int, state: State, group: dict[str, Any]) -> None:
        """Replaces the parameter's state by a copy of this one."""
        inner, handle = self._entries[index].inner, self._entries[index].handle
        narrow, kept = self._gradients.parameters[index].dtype, {}
        for key, value in state.items():
            if isinstance(value, Shard) and self._owns(index):
                kept[key] = self._shaped(index, inner.placed(key, value.data, group, narrow))
            elif self._owns(index) or key == "step":
                kept[key] = inner.placed(key, value, group, narrow)
        outline = {key: self._outline(index, key, value) for key, value in (state | kept).items()}
        self.remove(index)
        self._entries[index] = _Entry(inner, handle, outline)
        if kept and self._owns(index):
            inner.state[handle] = kept

    def counters(self, index: int) -> dict[str, Any] | None:
        """The same on all ranks. None if the parameter has no state."""
        outline, extent = self._entries[index].outline, self.extent(index)
        counters = {
            key: self._stand_in(key, each, extent) for key, each in outline.items() if each.steps is not None
        }
        return counters if outline else None

    def on_device(self, index: int) -> bool:
        """Whether the parameter has its state, and the host has no part of that."""
        entry = self._entries[index]
        return entry.told and not any(each.on_host for each in entry.outline.values())

    def rounds(
        self, indices: Iterable[int], at_once: Collection[int] = (), share: int = 1
    ) -> list[list[int]]:
        """Parameters that are whole at the same time. The owners have about equal work in each round."""
        limit = (_CPU_ROUND if self._device.type == "cpu" else DEVICE_BATCH) // share
        rounds: dict[int, list[int]] = {}
        held = [0] * self._owners.size
        for index in sorted(indices, key=lambda i: (-self._costs[i], i)):
            rounds.setdefault(0 if index in at_once else held[self._owner_of[index]] // limit, []).append(
                index
            )
            held[self._owner_of[index]] += self._gradients.parameters[index].numel()
        return [rounds[number] for number in sorted(rounds)]

    @contextmanager
    def opened(
        self, indices: list[int], slices: dict[int, list[torch.Tensor]], with_gradients: bool
    ) -> Iterator[dict[int, torch.Tensor]]:
        """Yields the handles of the parameters that this rank owns. Entered by all ranks together.

        `slices` has this rank's part of each weight, which gets the result, and then of its gradient.
        """
        handles = {index: self._entries[index].handle for index in indices if self._owns(index)}
        owners = self._owners
        shared = {
            i: weight for i in indices if with_gradients and (weight := owners.shared_weight(i)) is not None
        }
        travelling = [index for index in indices if index not in shared]

        def allocated(some: Iterable[int]) -> dict[int, torch.Tensor]:
            return {i: handles[i].new_empty(self.extent(i).length) for i in some if i in handles}

        def stored(some: list[int], column: int) -> list[tuple[torch.Tensor, int]]:
            return [(slices[i][column], self._owner_of[i]) for i in some if i in slices]

        def pieces(flats: dict[int, torch.Tensor]) -> list[tuple[torch.Tensor, int]]:
            return [(flat[part], k) for i, flat in flats.items() for k, part in enumerate(owners.slices(i))]

        with_gradient = indices if with_gradients else []
        weights, gradients = allocated(travelling), allocated(with_gradient)
        owners.exchange(stored(travelling, 0) + stored(with_gradient, 1), pieces(weights) + pieces(gradients))
        for index, handle in handles.items():
            handle.data = self._shaped(index, shared[index] if index in shared else weights[index])
            handle.grad = self._shaped(index, gradients.pop(index)) if with_gradients else None
        try:
            yield handles
        finally:
            for handle in handles.values():
                handle.grad, handle.data = None, handle.new_empty(0)
        owners.exchange(pieces(weights), stored(travelling, 0))

    def after_call(
        self, indices: Collection[int], error: Exception | None, stepped: bool, usual: bool
    ) -> None:
        """Brings the outlines up to date, and raises an owner's `error`. Called by all ranks together.

        After a `usual` step the ranks of an accelerator do not wait for each other, so only the owner raises.
        """

        def tell() -> list[Any]:
            if error is not None:
                raise error
            return [
                (index, [(key, self._outline(index, key, value)) for key, value in self.state(index).items()])
                for index in filter(self._owns, indices)
            ]

        usual = usual and all(self._entries[index].told for index in indices)
        if not usual or (self._device.type == "cpu" and self._gradients.total(error is not None)):
            context = "The optimizer raised on a parameter's owner"
            for row in run_on_all_ranks(
                self._gradients.gather_json, tell, catch=(Exception,), context=context
            ):
                for index, outline in row:
                    entry = self._entries[index]
                    entry.outline, entry.told = {key: _Outline(*each) for key, each in outline}, stepped
        elif error is not None:
            raise error
        else:
            for outline in (self._entries[index].outline for index in indices):
                if (count := outline.get("step")) is not None and count.steps is not None:
                    outline["step"] = count._replace(steps=count.steps + 1)

    def gathered(self, indices: Iterable[int], keep: bool) -> dict[int, dict[str, Any]]:
        """The states, on the CPU of each rank that will `keep` them. Called by all ranks together."""
        if not (indices := list(indices)):
            return {}
        owners, keepers, states = self._owners, self._gradients.gather_json(keep), {}
        for some in self.rounds(indices, share=owners.size):
            packed = io.BytesIO()
            sizes = run_on_all_ranks(self._gradients.gather_json, lambda: self._pack(some, packed))  # noqa: B023
            packed.write(bytes(-packed.tell() % 4))
            own = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8).to(self._device)
            sizes = [sizes[rank] for rank in owners.members] if keep else []
            receives = [(own.new_empty(round_up(size, 4)), position) for position, size in enumerate(sizes)]
            owners.exchange([(own, k) for k, rank in enumerate(owners.members) if keepers[rank]], receives)
            for (arrived, _), size in zip(receives, sizes, strict=True):
                states.update(_unpack(arrived[:size].cpu().numpy().data))
        return states

    def _pack(self, indices: list[int], packed: io.BytesIO) -> int:
        parameters = self._gradients.parameters
        states = {
            index: to_tensors(self.state(index), parameters[index]) for index in filter(self._owns, indices)
        }
        try:
            torch.save(_torch.move_tensors(states, torch.device("cpu")), packed)
            _unpack(packed.getvalue())
        except Exception as error:
            raise UsageError(
                "The optimizer's state holds objects that cannot be sent to another rank without running "
                "code. Allow their classes with torch.serialization.add_safe_globals(), or save state_dict() "
                "on every rank."
            ) from error
        return packed.tell()


def _unpack(packed: Any) -> dict[int, dict[str, Any]]:
    return torch.load(io.BytesIO(packed), weights_only=True)
