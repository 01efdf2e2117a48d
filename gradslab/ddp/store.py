"""Where gradients live between backward and the optimizer.

One rule holds throughout: the true gradient is the mean over the ranks of their `.grad`, None counting
as zero. A local gradient meets it, and so does a reduced one, so reducing again is always safe. Only a
ShardedGradient does not, and it is converted back before anything is added to it.
"""

import weakref
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_not

import torch
from torch import nn

from gradslab import _torch
from gradslab.buffer import MemoryBuffer
from gradslab.comm.protocol import Collective
from gradslab.ddp import layout
from gradslab.tensors import shaped_like

_LAST_BUCKET_BYTES = 1 << 20
_grad = attrgetter("grad")


@dataclass(eq=False)
class Bucket:
    index: int
    span: layout.Span
    dtype: torch.dtype
    buffer: MemoryBuffer | None
    members: list[int]
    dirty: bool = False
    """Whether this rank has added something that the others have not seen."""

    @property
    def numel(self) -> int:
        return self.span.stop - self.span.start


class GradStore:
    """Per-parameter gradients, coalesced for each transfer. Parameters are known by their index."""

    def __init__(
        self, named: dict[str, nn.Parameter], collective: Collective, ranks: int, widen: bool
    ) -> None:
        self.names, self.parameters = list(named), list(named.values())
        self.buckets: list[Bucket] = []
        self.bucket_of: list[Bucket | None] = [None] * len(named)
        self.unbucketed = list(range(len(named)))
        """Parameters with no bucket: they have been frozen since wrapping."""
        self.carried = bytearray(len(named))
        """1 where the last reduction's result has not been seen cleared."""
        self.sharded = False
        self._collective, self._ranks, self._widen = collective, ranks, widen
        self._stamp: object = None
        self._reduced: dict[int, weakref.ref[torch.Tensor]] = {}

    def dtype_of(self, index: int) -> torch.dtype:
        dtype = self.parameters[index].dtype
        return torch.float32 if self._widen and dtype.itemsize < 4 else dtype

    def add_buckets(self, indices: Sequence[int], cap_bytes: int) -> list[Bucket]:
        """Give parameters buckets, after the existing ones. Called by all ranks together."""
        added = []
        for dtype in dict.fromkeys(map(self.dtype_of, indices)):
            sharing = [(i, self.parameters[i]) for i in indices if self.dtype_of(i) == dtype]
            caps = cap_bytes // dtype.itemsize, _LAST_BUCKET_BYTES // dtype.itemsize
            spans: list[layout.Span] = []
            # A bucket's weights are gathered as one tensor, so they have one type.
            for weight_dtype in dict.fromkeys(p.dtype for _, p in reversed(sharing)):
                sizes = [(i, p.numel()) for i, p in sharing if p.dtype == weight_dtype]
                spans += layout.plan(sizes, *caps, self._ranks, spans[-1].stop if spans else 0)
            buffer = self._allocate(spans[-1].stop, dtype)
            added += [
                Bucket(0, span, dtype, buffer, [slot.parameter for slot in span.slots]) for span in spans
            ]
        # Backward runs from the last parameter to the first, and a bucket is full when its first is done.
        added.sort(key=lambda bucket: -bucket.members[-1])
        for bucket in added:
            bucket.index = len(self.buckets)
            self.buckets.append(bucket)
            for slot in bucket.span.slots:
                self.bucket_of[slot.parameter] = bucket
                self._settle_in(bucket, slot)
        self.unbucketed = [i for i in self.unbucketed if self.bucket_of[i] is None]
        return added

    def _allocate(self, numel: int, dtype: torch.dtype) -> MemoryBuffer | None:
        return None

    def _settle_in(self, bucket: Bucket, slot: layout.Slot) -> None:
        pass

    def present(self) -> bytes:
        """1 for each parameter that has a gradient."""
        return bytes(map(partial(is_not, None), map(_grad, self.parameters)))

    def note_if_cleared(self, index: int) -> None:
        if self.parameters[index].grad is None:
            self.carried[index] = 0

    def before_write(self, index: int) -> None:
        self.note_if_cleared(index)

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        """The tensor for a kernel to write to, and whether it must add to it rather than overwrite it."""
        return None

    def repair_views(self) -> None:
        pass

    def after_write(self, index: int) -> None:
        pass

    def places(self, bucket: Bucket, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each member's part of the bucket's `flat` tensor."""
        start, slots = bucket.span.start, bucket.span.slots
        return [shaped_like(flat[slot.start - start :], self.parameters[slot.parameter]) for slot in slots]

    def pack(self, bucket: Bucket) -> torch.Tensor:
        """The flat tensor to send, with zeros for missing gradients."""
        flat = torch.zeros(bucket.numel, dtype=bucket.dtype, device=self.parameters[0].device)
        for index, place in zip(bucket.members, self.places(bucket, flat), strict=True):
            if (gradient := self.parameters[index].grad) is not None:
                place.copy_(gradient)
        return flat

    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        """Show the reduced bucket in `.grad`, for the parameters that any rank had a gradient for."""
        for index, place in zip(bucket.members, self.places(bucket, flat), strict=True):
            if present[index]:
                parameter = self.parameters[index]
                if parameter.grad is None:
                    parameter.grad = place.clone()
                else:
                    parameter.grad.copy_(place)
                self._reduced[index] = weakref.ref(parameter.grad)

    def add(self, index: int, gradient: torch.Tensor) -> None:
        """Add a local gradient by hand."""
        self.before_write(index)
        parameter = self.parameters[index]
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self.after_write(index)

    def find_assigned(self, except_for: Container[int]) -> None:
        """Note gradients that were assigned, rather than computed."""
        for index, bucket in enumerate(self.bucket_of):
            if bucket is not None and self.is_assigned(index) and index not in except_for:
                bucket.dirty, self.carried[index] = True, 0

    def is_assigned(self, index: int) -> bool:
        """Whether `.grad` is a tensor that no reduction has seen."""
        gradient, reduced = self.parameters[index].grad, self._reduced.get(index)
        return gradient is not None and (reduced is None or reduced() is not gradient)

    def mark_all_dirty(self) -> None:
        for bucket in self.buckets:
            bucket.dirty = True

    def buffer_moved(self) -> bool:
        return False

    def note_direct_write(self, index: int) -> None:
        """Autograd brought no gradient, as when one of Megatron's kernels has added it to `main_grad`."""

    def fingerprint(self) -> object:
        return [g if g is None else (id(g), _torch.write_count(g)) for g in map(_grad, self.parameters)]

    def stamp(self) -> None:
        self._stamp = self.fingerprint()

    def edited(self) -> bool:
        """Whether anything has cleared, replaced or written a gradient since `stamp`."""
        return self._stamp != self.fingerprint()

    def zero(self) -> None:
        self._stamp = None
        for parameter in self.parameters:
            parameter.grad = None
        self.mark_all_dirty()  # `main_grad` may now be written by hand

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""


def indices_of(flags: Iterable[int]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
