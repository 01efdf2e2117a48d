"""The tensors that this rank's stock optimizer updates, and their state by parameter."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import nn

from gradslab.ddp import layout
from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.store import Bucket
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.masters import Master, Remainder
from gradslab.shards import MASTER, Extent, Shard
from gradslab.tensors import dense_strides, flatten, memory_order

State = dict[str, Any]
"""One parameter's: a Shard or a plain value for each key."""


@dataclass(eq=False)
class ParamSegment:
    """One whole parameter; or this rank's part of neighbours in a bucket that are updated alike."""

    members: dict[int, slice]
    """Each parameter's place among the piece's elements, in memory order."""
    group: int
    weight: torch.Tensor
    seen: torch.Tensor
    """The weight as the model sees it, with this rank's edits."""
    bucket: Bucket | None = None
    gradient: torch.Tensor | None = None
    master: Master | None = None

    def __post_init__(self) -> None:
        self.handle = self.weight.new_empty(0)
        """The stock optimizer's parameter. It holds data only during a step."""


def _at_least_1d(tensor: torch.Tensor) -> torch.Tensor:
    """So that a scalar's state can be told from its step count."""
    return tensor if tensor.dim() else tensor.view(1)


class Segments:
    """Whole parameters: nothing is sharded."""

    def __init__(
        self, parameters: list[nn.Parameter], kernel: InnerOptimizer, reuse_fp32_param: bool
    ) -> None:
        self._parameters, self._kernel, self._reuse = parameters, kernel, reuse_fp32_param
        self.group_of: dict[int, int] = {}
        """Every parameter of the optimizer."""
        self.pieces: list[ParamSegment] = []
        self._placed: set[int] = set()
        self._waiting: dict[int, State] = {}
        """Loaded state of parameters that have no piece yet."""

    def extent(self, index: int) -> Extent:
        return Extent.whole(self._parameters[index])

    def gradient(self, piece: ParamSegment) -> torch.Tensor:
        return _at_least_1d(self._parameters[next(iter(piece.members))].grad)  # type: ignore[arg-type]

    def active(self, present: bytes) -> list[ParamSegment]:
        """The pieces of the parameters that have gradients."""
        if len(self._placed) < len(self.group_of):
            self._place([i for i in self.group_of if present[i] and i not in self._placed], present)
        found = []
        for piece in list(self.pieces):
            count = sum(map(present.__getitem__, piece.members))
            if count == len(piece.members):
                found.append(piece)
            elif count:  # from now on their step counts differ
                self._waiting.update(self._state_of(piece))
                self.pieces.remove(piece)
                self._kernel.state.pop(piece.handle, None)
                found += [
                    p for p in self._place(list(piece.members), present) if present[next(iter(p.members))]
                ]
        return found

    def refresh(self, piece: ParamSegment) -> None:
        """Follow `parameter.data = ...`."""
        piece.weight = piece.seen = _at_least_1d(self._parameters[next(iter(piece.members))].detach())

    def _cut(self, indices: list[int], likeness: Mapping[int, Any]) -> Iterable[ParamSegment]:
        for index in indices:
            weight = _at_least_1d(self._parameters[index].detach())
            yield ParamSegment({index: slice(0, weight.numel())}, self.group_of[index], weight, weight)

    def _place(self, indices: list[int], present: bytes) -> list[ParamSegment]:
        states = {index: self._waiting.pop(index, {}) for index in indices}
        likeness = {i: (self.group_of[i], present[i], _scalars(state)) for i, state in states.items()}
        pieces = list(self._cut(indices, likeness))
        for piece in pieces:
            self._fill(piece, states)
        self._placed.update(indices)
        self.pieces += pieces
        return pieces

    def _fill(self, piece: ParamSegment, states: dict[int, State]) -> None:
        weight = piece.seen
        working = torch.float32 if weight.itemsize < 4 else weight.dtype

        def join(key: str, start: torch.Tensor) -> torch.Tensor:
            flat = start.as_strided((start.numel(),), (1,))
            for index, place in piece.members.items():
                if (shard := states[index].get(key)) is not None:
                    offset = self.extent(index).offset - shard.extent.offset
                    flat[place] = shard.data[offset : offset + place.stop - place.start]
            return start

        def blank(dtype: torch.dtype) -> torch.Tensor:
            return weight.new_empty_strided(weight.shape, dense_strides(weight), dtype=dtype)

        if working != weight.dtype:
            kind = Remainder if self._reuse and weight.dtype == torch.bfloat16 else Master
            piece.master = kind(join(MASTER, blank(working).copy_(weight)))
        state = {}
        for key, value in states[next(iter(piece.members))].items():
            if isinstance(value, Shard) and key != MASTER:
                dtype = working if value.data.is_floating_point() else value.data.dtype
                state[key] = join(key, blank(dtype).zero_())
            elif key != MASTER:
                state[key] = self._kernel.placed(key, value) if torch.is_tensor(value) else value
        if state:
            self._kernel.state[piece.handle] = state

    def _state_of(self, piece: ParamSegment) -> dict[int, State]:
        self.refresh(piece)
        held = dict(self._kernel.state.get(piece.handle, {}))
        if piece.master is not None:
            held[MASTER] = piece.master.value(piece.seen)
        flats = {
            k: flatten(v, memory_order(piece.weight))
            for k, v in held.items()
            if torch.is_tensor(v) and v.shape == piece.weight.shape
        }
        return {
            index: {
                k: Shard(flats[k][place], self.extent(index)) if k in flats else v for k, v in held.items()
            }
            for index, place in piece.members.items()
        }

    def state(self) -> dict[int, State]:
        """By parameter. Tensors may alias the live state."""
        states = dict(self._waiting)
        for piece in self.pieces:
            states.update(self._state_of(piece))
        return states

    def load(self, states: dict[int, State]) -> None:
        """Each Shard must cover this rank's extent. Nothing keeps a reference to the given tensors."""
        self._kernel.state.clear()
        self.pieces, self._placed = [], set()
        self._waiting = {index: state for index, state in states.items() if state}
        self._place(
            [index for index in self._waiting if self._can_place(index)], bytes(len(self._parameters))
        )
        self._waiting = copy.deepcopy(self._waiting)

    def _can_place(self, index: int) -> bool:
        return True


class ShardedSegments(Segments):
    def __init__(
        self, gradients: FlatStore, weights: ParamBuffer, kernel: InnerOptimizer, reuse_fp32_param: bool
    ) -> None:
        super().__init__(gradients.parameters, kernel, reuse_fp32_param)
        self._gradients, self._weights = gradients, weights

    def _can_place(self, index: int) -> bool:
        return self._gradients.bucket_of[index] in self._weights.seen

    def _range(self, bucket: Bucket, index: int) -> slice:
        """This rank's part of a parameter, counted from the start of its bucket."""
        shard, origin = self._weights.shard_of(bucket), bucket.span.start
        start, stop = layout.overlap(
            self._gradients.slots[index], (origin + shard.start, origin + shard.stop)
        )
        return slice(start - origin, stop - origin)

    def extent(self, index: int) -> Extent:
        whole, bucket = super().extent(index), self._gradients.bucket_of[index]
        if bucket is None:
            return whole
        part = self._range(bucket, index)
        offset = bucket.span.start + part.start - self._gradients.slots[index].start
        return Extent(offset, part.stop - part.start, whole.shape, whole.dim_order)

    def gradient(self, piece: ParamSegment) -> torch.Tensor:
        return piece.gradient  # type: ignore[return-value]

    def refresh(self, piece: ParamSegment) -> None:
        pass

    def _cut(self, indices: list[int], likeness: Mapping[int, Any]) -> Iterable[ParamSegment]:
        for bucket in dict.fromkeys(filter(None, map(self._gradients.bucket_of.__getitem__, indices))):
            parts = {index: self._range(bucket, index) for index in bucket.members}
            held = [index for index, part in parts.items() if part.stop > part.start]
            for kind, run in groupby(held, key=likeness.get):
                if kind is not None:
                    yield self._piece(bucket, {index: parts[index] for index in run})

    def _piece(self, bucket: Bucket, parts: dict[int, slice]) -> ParamSegment:
        first, *_ = parts
        start, stop = (
            parts[first].start,
            layout.round_up(max(p.stop for p in parts.values()), layout.ALIGNMENT),
        )
        flats = self._weights.written[bucket], self._weights.seen[bucket], self._gradients.flat(bucket)
        weight, seen, gradient = (flat[start:stop] for flat in flats)
        members = {index: slice(part.start - start, part.stop - start) for index, part in parts.items()}
        return ParamSegment(members, self.group_of[first], weight, seen, bucket, gradient)


def _scalars(state: State) -> list[tuple[str, Any]]:
    """What must be equal for two parameters to be updated as one."""
    return [
        (key, None if isinstance(value, Shard) else value.tolist() if torch.is_tensor(value) else value)
        for key, value in sorted(state.items())
        if key != MASTER
    ]
