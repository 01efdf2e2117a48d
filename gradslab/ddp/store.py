"""Where gradients live between backward and the optimizer, and the state that each is in.

One rule holds throughout: the true gradient is the mean over the ranks of their `.grad`, None counting
as zero. A local gradient meets it, and so does a reduced one, so reducing again is always safe. Only a
sharded one does not, and it is converted back before anything is added to it.
"""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import repeat
from operator import and_, attrgetter, is_not
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.buffer import MemoryBuffer
from gradslab.ddp import layout
from gradslab.ddp.dtensors import leaf
from gradslab.tensors import shaped_like

_LAST_BUCKET_BYTES = 1 << 20
_grad = attrgetter("grad")


class GradState(IntEnum):
    NONE = 0
    """`.grad` is None."""
    ZEROED = 1
    """`.grad` is None and the slot has been cleared, so what a kernel adds to `main_grad` counts."""
    LOCAL = 2
    """`.grad` holds something that the other ranks have not seen."""
    IN_FLIGHT = 3
    """Its bucket belongs to the collective."""
    REDUCED = 4
    """`.grad` is the mean."""
    SHARDED = 5
    """This rank holds its part of the mean, and `.grad` is a stand-in."""


NONE, ZEROED, LOCAL, IN_FLIGHT, REDUCED, SHARDED = GradState


@dataclass(frozen=True, eq=False)
class Bucket:
    index: int
    span: layout.Span
    dtype: torch.dtype
    members: list[int]
    buffer: MemoryBuffer | None

    @property
    def numel(self) -> int:
        return self.span.stop - self.span.start


def have_gradients(parameters: Iterable[nn.Parameter]) -> bytes:
    return bytes(map(is_not, map(_grad, parameters), repeat(None)))


def fingerprint(parameters: Iterable[nn.Parameter]) -> object:
    """Changes when a gradient is cleared, replaced or written."""
    return [g if g is None else (id(g), _torch.write_count(g)) for g in map(_grad, parameters)]


class Unscaled:
    """Remembers that a step has divided gradients by the loss scale, in case they are used again."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self._noted: tuple[Any, object, list[Any]] | None = None

    def note(self, factors: Any, fingerprint: object) -> None:
        gradients = [g if g is None else weakref.ref(g) for g in map(_grad, self._parameters)]
        self._noted = factors, fingerprint, gradients

    def take(self, fingerprint: Callable[[], object]) -> Any:
        """What was noted, if the gradients are still the same."""
        noted, self._noted = self._noted, None
        if noted is None or noted[1] != fingerprint():
            return None
        pairs = zip(map(_grad, self._parameters), noted[2], strict=True)
        return noted[0] if all(now is (then and then()) for now, then in pairs) else None


class GradStore(ABC):
    """Parameters are known by their index. Users may clear or assign `.grad`, which `observe` finds."""

    sharded = False
    pooled = False
    """Whether a rank never holds more than its shard, and a few buckets on their way."""

    def __init__(
        self,
        named: dict[str, nn.Parameter],
        ranks: int,
        widen: bool,
        sparse: Collection[int],
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Each of `groups`, parameters of one type in the model's order, becomes one bucket."""
        self.names, self.parameters = list(named), list(named.values())
        self.buckets: list[Bucket] = []
        self.bucket_of: list[Bucket | None] = [None] * len(named)
        self.slots: dict[int, layout.Slot] = {}
        self.unbucketed = [index for index in range(len(named)) if index not in sparse]
        """Parameters that have been frozen since wrapping."""
        self.sparse = sparse
        """Tables with sparse gradients, which never get a bucket."""
        self.states = bytearray(len(named))
        self.unscaled = Unscaled(self.parameters)
        self._ranks, self._widen, self._groups = ranks, widen, groups
        self._widened: list[nn.Parameter] = []
        self._shown: Any = [None] * len(named)
        """What `.grad` was when its state was set."""
        self._averaged = bytearray(len(named))
        self._before_late: dict[int, torch.Tensor | None] = {}
        self._stamp: object = None

    def dtype_of(self, index: int) -> torch.dtype:
        dtype = self.parameters[index].dtype
        return torch.float32 if self._widen and dtype.itemsize < 4 and index not in self.sparse else dtype

    def _allow_wide_gradients(self) -> None:
        self._widened = [leaf(p) for i, p in enumerate(self.parameters) if self.dtype_of(i) != p.dtype]
        for parameter in self._widened:
            parameter.grad_dtype = None

    def _plan(self, indices: Sequence[int], cap_bytes: int) -> list[layout.Span]:
        """For parameters whose gradients have one type."""
        if self._groups is None:
            itemsize = self.dtype_of(indices[0]).itemsize
            caps = cap_bytes // itemsize, _LAST_BUCKET_BYTES // itemsize
            # A bucket's weights are gathered as one tensor, so they have one type.
            dtypes = dict.fromkeys(self.parameters[index].dtype for index in reversed(indices))
            groups: Any = [[i for i in indices if self.parameters[i].dtype == dtype] for dtype in dtypes]
        else:
            caps, wanted = (sys.maxsize, sys.maxsize), set(indices)
            groups = [group for group in self._groups if not wanted.isdisjoint(group)]
        spans: list[layout.Span] = []
        for group in groups:
            sizes = [(index, self.parameters[index].numel()) for index in group]
            spans += layout.plan(sizes, *caps, self._ranks, spans[-1].stop if spans else 0)
        return spans

    def add_buckets(self, indices: Sequence[int], cap_bytes: int) -> list[Bucket]:
        """Give parameters buckets, after the existing ones. Called by all ranks together."""
        planned, indices = [], [index for index in indices if index not in self.sparse]
        for dtype in dict.fromkeys(map(self.dtype_of, indices)):
            spans = self._plan([i for i in indices if self.dtype_of(i) == dtype], cap_bytes)
            buffer = self._allocate(spans[-1].stop, dtype)
            planned += [(span, dtype, [slot.parameter for slot in span.slots], buffer) for span in spans]
        # Backward runs from the last parameter to the first, and a bucket is full when its first is done.
        planned.sort(key=lambda plan: -plan[2][-1])
        added = [Bucket(index, *plan) for index, plan in enumerate(planned, len(self.buckets))]
        self.buckets += added
        for bucket in added:
            for slot in bucket.span.slots:
                self.bucket_of[slot.parameter], self.slots[slot.parameter] = bucket, slot
        self.unbucketed = [i for i in self.unbucketed if self.bucket_of[i] is None]
        return added

    def _allocate(self, numel: int, dtype: torch.dtype) -> MemoryBuffer | None:
        return None

    def places(self, bucket: Bucket, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each member's part of the bucket's `flat` tensor."""
        start, slots = bucket.span.start, bucket.span.slots
        return [shaped_like(flat[slot.start - start :], self.parameters[slot.parameter]) for slot in slots]

    def _set(self, index: int, state: GradState, gradient: torch.Tensor | None) -> None:
        self.parameters[index].grad, self.states[index], self._shown[index] = gradient, state, gradient

    def observe(self, indices: Iterable[int] | None = None) -> bool:
        """Take note of gradients that were cleared or assigned. Returns whether there were any."""
        changed, states, shown, parameters = False, self.states, self._shown, self.parameters
        for index in range(len(states)) if indices is None else indices:
            gradient = parameters[index].grad
            if gradient is None:
                if states[index] > ZEROED and states[index] != IN_FLIGHT:
                    states[index], shown[index], self._averaged[index], changed = NONE, None, 0, True
            elif gradient is not shown[index] and states[index] != IN_FLIGHT:
                self._set(index, LOCAL, gradient)
                self._averaged[index], changed = 0, True
        return changed

    def before_accumulate(self, index: int) -> None:
        """Autograd is about to add to `.grad`."""
        if self.states[index] != IN_FLIGHT:
            self.observe((index,))
        elif index not in self._before_late:
            # Waiting for the bucket here could deadlock, so the late gradient is collected beside it.
            parameter = self.parameters[index]
            self._before_late[index], parameter.grad = parameter.grad, None

    def after_accumulate(self, index: int, gradient: torch.Tensor | None) -> None:
        """`gradient` is what `.grad` now holds."""
        if gradient is not None and self.states[index] != IN_FLIGHT:
            self._set(index, LOCAL, gradient)

    def add(self, gradients: dict[int, torch.Tensor]) -> None:
        for index, gradient in gradients.items():
            self.before_accumulate(index)
            parameter = self.parameters[index]
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            self.after_accumulate(index, parameter.grad)

    def set_mean(self, index: int, mean: torch.Tensor | None) -> None:
        """Show a result that the other ranks already hold."""
        self._set(index, NONE, None)
        if mean is not None:
            self.after_accumulate(index, mean)
            self.states[index] = REDUCED
        self._averaged[index] = mean is not None

    def show_copy(self, index: int, gradient: torch.Tensor) -> None:
        """Put a tensor with the same values in `.grad`."""
        self._set(index, GradState(self.states[index]), gradient)

    def free_kept(self) -> None:  # noqa: B027 - only a buffer is written again
        """Give memory of their own to cleared gradients that the program still holds."""

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        """The tensor for a kernel to write to, and whether it must add to it rather than overwrite it."""
        return None

    def note_direct_write(self, index: int) -> None:  # noqa: B027 - only a buffer has `main_grad`
        """Autograd brought no gradient, as when one of Megatron's kernels has added it to `main_grad`."""

    def repair(self) -> str | None:
        """Undo what users' code has done to the storage, or say why that cannot be done."""
        return None

    @property
    def late(self) -> Collection[int]:
        """Parameters whose gradient came again after their bucket had left."""
        return self._before_late.keys()

    def present(self) -> bytes:
        """1 for each parameter that has a gradient."""
        present = bytearray(have_gradients(self.parameters))
        for index, earlier in self._before_late.items():
            present[index] |= earlier is not None
        return bytes(present)

    def averaged(self, present: bytes) -> bytes:
        """1 where the gradient includes the result of an earlier reduction."""
        return bytes(map(and_, self._averaged, present))

    def has_unsent(self, bucket: Bucket) -> bool:
        return any(ZEROED <= self.states[index] <= LOCAL for index in bucket.members)

    def buckets_needed(self) -> int:
        """How many must travel, since they leave in order."""
        if LOCAL not in self.states and ZEROED not in self.states:
            return 0
        return next((bucket.index + 1 for bucket in reversed(self.buckets) if self.has_unsent(bucket)), 0)

    @abstractmethod
    def pack(self, bucket: Bucket) -> torch.Tensor:
        """The flat tensor to send, with zeros for missing gradients."""

    def mark_in_flight(self, bucket: Bucket, exposed: bool) -> None:
        """`exposed`: users' code will run before the bucket is back."""
        for index in bucket.members:
            self.states[index] = IN_FLIGHT

    @abstractmethod
    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        """Show the reduced bucket in `.grad`, for the parameters that any rank had a gradient for."""

    def clear_padding(self) -> None:  # noqa: B027 - only a buffer keeps its padding
        """No later gradient would overwrite what a lossy reduction has left there."""

    def take_late(self) -> dict[int, torch.Tensor]:
        """Remove the late gradients, to `add` them once their buckets are back."""
        late = {index: g for index in self._before_late if (g := self.parameters[index].grad) is not None}
        for index, earlier in self._before_late.items():
            self.parameters[index].grad = earlier
        self._before_late = {}
        return late

    def take(self, buckets: Sequence[Bucket], copy: bool) -> dict[int, torch.Tensor]:
        """Remove these buckets' gradients, so that the buckets can travel without them."""
        taken = {}
        for index in (index for bucket in buckets for index in bucket.members):
            self.before_accumulate(index)
            if copy and (gradient := self.parameters[index].grad) is not None:
                taken[index] = gradient.clone()
            self._set(index, NONE, None)
        return taken

    def kept_in_flight(self) -> dict[int, bool]:
        """After an exception, for each gradient that exists only in flight: has the handler left it be?"""
        for index in self._before_late:
            if (late := self.parameters[index].grad) is None or not late.any():
                self._before_late[index] = None  # clearing the late part was meant for all of it
        return {}

    def end_reduction(self, averaged: bytes, stamp: bool) -> None:
        self._averaged = bytearray(averaged)
        if stamp:
            self.stamp()

    def fingerprint(self) -> object:
        return fingerprint(self.parameters)

    def stamp(self) -> None:
        self._stamp = self.fingerprint()

    def edited(self) -> bool:
        """Whether anything has cleared, replaced or written a gradient since `stamp`."""
        return self._stamp != self.fingerprint()

    def zero(self) -> None:
        self._stamp, self._averaged = None, bytearray(len(self.states))
        for index in range(len(self.states)):
            self._set(index, NONE, None)

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""
        for parameter in self._widened:
            _torch.unset_grad_dtype(parameter)


class WeakTensors(dict[int, Any]):
    """So that clearing a gradient frees it."""

    def __setitem__(self, index: int, tensor: torch.Tensor | None) -> None:
        super().__setitem__(index, None if tensor is None else weakref.ref(tensor))

    def __getitem__(self, index: int) -> torch.Tensor | None:
        return (reference := self.get(index)) and reference()


class PerParameterStore(GradStore):
    """Autograd's own tensors, coalesced for each transfer."""

    def __init__(
        self, named: dict[str, nn.Parameter], ranks: int, widen: bool, sparse: Collection[int]
    ) -> None:
        super().__init__(named, ranks, widen, sparse)
        self._shown = WeakTensors()

    def pack(self, bucket: Bucket) -> torch.Tensor:
        flat = torch.zeros(bucket.numel, dtype=bucket.dtype, device=self.parameters[0].device)
        for index, place in zip(bucket.members, self.places(bucket, flat), strict=True):
            if (gradient := self.parameters[index].grad) is not None:
                place.copy_(gradient)
        return flat

    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        for index, place in zip(bucket.members, self.places(bucket, flat), strict=True):
            gradient = self.parameters[index].grad
            if present[index]:
                in_place = gradient is not None and not gradient.requires_grad  # a graph may have saved it
                self._set(index, REDUCED, gradient.copy_(place) if in_place else place.clone())  # type: ignore[union-attr]
            else:
                self._set(index, NONE if gradient is None else LOCAL, gradient)
