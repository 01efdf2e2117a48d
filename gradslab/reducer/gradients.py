"""Where gradients live between backward and the optimizer.

One rule holds throughout: the true gradient is the mean over the ranks of their `.grad`, None counting
as zero. A local gradient meets it, and so does a reduced one, so reducing again is always safe. Only a
ShardedGradient does not, and it is converted back before anything is added to it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_not

import torch
from torch import nn

from gradslab import _torch, layout
from gradslab.buffer import MemoryBuffer, shaped_like
from gradslab.comm.protocol import Collective
from gradslab.reducer.guard import ShardedGradient
from gradslab.weak import weakly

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


class Gradients:
    """Per-parameter gradients, coalesced for each transfer. Parameters are known by their index."""

    def __init__(
        self, named: dict[str, nn.Parameter], collective: Collective, ranks: int, widen: bool
    ) -> None:
        self.names, self.parameters = list(named), list(named.values())
        self.buckets: list[Bucket] = []
        self.bucket_of: list[Bucket | None] = [None] * len(named)
        self.homeless = list(range(len(named)))
        """Parameters with no bucket: they have been frozen since wrapping."""
        self.carried = bytearray(len(named))
        """1 where the last reduction's result has not been seen cleared."""
        self.sharded = False
        self._collective, self._ranks, self._widen = collective, ranks, widen
        self._stamp: object = None

    def dtype_of(self, index: int) -> torch.dtype:
        dtype = self.parameters[index].dtype
        return torch.float32 if self._widen and dtype.itemsize < 4 else dtype

    def adopt(self, indices: Sequence[int], cap_bytes: int) -> list[Bucket]:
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
        self.homeless = [i for i in self.homeless if self.bucket_of[i] is None]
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

    def add(self, index: int, gradient: torch.Tensor) -> None:
        """Add a local gradient by hand."""
        self.before_write(index)
        parameter = self.parameters[index]
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self.after_write(index)

    def find_assigned(self) -> None:
        """Note gradients that were assigned, rather than computed."""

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
        for bucket in self.buckets:
            bucket.dirty = True  # `main_grad` may now be written by hand

    def release(self) -> None:
        """Leave the parameters with ordinary gradients."""


class BufferedGradients(Gradients):
    """Gradients that are views of one flat buffer for each dtype."""

    def __init__(
        self, named: dict[str, nn.Parameter], collective: Collective, ranks: int, widen: bool
    ) -> None:
        super().__init__(named, collective, ranks, widen)
        self.buffers: list[MemoryBuffer] = []
        self.views: list[torch.Tensor | None] = [None] * len(named)
        self.guards: list[ShardedGradient | None] = [None] * len(named)
        self.slots: dict[int, layout.Slot] = {}
        self._flats: dict[Bucket, torch.Tensor] = {}
        self._padding: dict[Bucket, torch.Tensor] = {}
        self._addresses: dict[int, int] = {}
        self._zeroed = bytearray(len(named))
        """1 where `zero` has cleared the slot, so that what is written through `main_grad` counts."""
        self._rank = 0
        self._widened = [p for i, p in enumerate(self.parameters) if self.dtype_of(i) != p.dtype]
        for parameter in self._widened:
            parameter.grad_dtype = None

    def _allocate(self, numel: int, dtype: torch.dtype) -> MemoryBuffer:
        self.buffers.append(
            MemoryBuffer.over(self._collective.allocate(numel, dtype, self.parameters[0].device))
        )
        return self.buffers[-1]

    def flat(self, bucket: Bucket) -> torch.Tensor:
        if bucket not in self._flats and bucket.buffer is not None:
            self._flats[bucket] = bucket.buffer.get((bucket.numel,), bucket.span.start)
        return self._flats[bucket]

    def _settle_in(self, bucket: Bucket, slot: layout.Slot) -> None:
        index, parameter = slot.parameter, self.parameters[slot.parameter]
        view = shaped_like(self.flat(bucket)[slot.start - bucket.span.start :], parameter)
        self.slots[index], self.views[index], self._addresses[index] = slot, view, view.data_ptr()
        if self.sharded:
            clear = partial(weakly(self._clear_sharded), index)
            self.guards[index] = ShardedGradient.standing_for(view, self.names[index], clear)
        parameter.main_grad = self.guards[index] if self.sharded else view  # type: ignore[attr-defined]

    def shard(self, rank: int) -> None:
        """From now on a reduction leaves this rank with its shard alone."""
        if not self.sharded:
            self.sharded, self._rank = True, rank
            for bucket in self.buckets:
                for slot in bucket.span.slots:
                    self._settle_in(bucket, slot)

    def _clear_sharded(self, index: int) -> None:
        view = self.views[index]
        if view is not None:
            view.zero_()
            if self.parameters[index].grad is self.guards[index]:
                self.parameters[index].grad = view

    def _reopen(self, index: int) -> None:
        """The owner of each element holds the whole mean, so it alone contributes it."""
        bucket, slot = self.bucket_of[index], self.slots[index]
        if bucket is not None and bucket.buffer is not None:
            start, stop = layout.overlap(slot, bucket.span.shard(self._rank, self._ranks))
            data = bucket.buffer.data
            data[slot.start : start].zero_()
            data[start:stop].mul_(self._ranks)
            data[stop : slot.stop].zero_()
            self.parameters[index].grad = self.views[index]
            bucket.dirty = True

    def before_write(self, index: int) -> None:
        gradient = self.parameters[index].grad
        if gradient is None:
            self.carried[index] = 0
        elif gradient is self.guards[index]:
            self._reopen(index)

    def after_write(self, index: int) -> None:
        parameter, view = self.parameters[index], self.views[index]
        gradient = parameter.grad
        if gradient is view or gradient is None:
            return
        if view is None:
            parameter.grad = gradient.to(self.dtype_of(index))
            return
        # Copying the first gradient in is one pass less than clearing and adding.
        parameter.grad = view.add_(gradient) if self._zeroed[index] else view.copy_(gradient)
        self._zeroed[index] = 0

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        self.before_write(index)
        self.after_write(index)
        parameter, view = self.parameters[index], self.views[index]
        if view is None or view.dtype != parameter.dtype:
            return None
        adds = parameter.grad is not None or bool(self._zeroed[index])
        parameter.grad, self._zeroed[index] = view, 0
        return view, adds

    def pack(self, bucket: Bucket) -> torch.Tensor:
        for index in bucket.members:
            gradient, view = self.parameters[index].grad, self.views[index]
            if gradient is view or view is None:
                continue
            if gradient is not None:
                self.before_write(index)
                self.after_write(index)
            elif not self._zeroed[index]:
                view.zero_()
            self._zeroed[index] = 0
        return self.flat(bucket)

    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        shown = self.guards if self.sharded else self.views
        for index in bucket.members:
            if present[index]:
                self.parameters[index].grad = shown[index]
            elif lossy and (view := self.views[index]) is not None:
                view.zero_()
        if lossy:  # no later gradient would overwrite what the reduction left in the padding
            if bucket not in self._padding:
                self._padding[bucket] = torch.tensor(
                    bucket.span.padding(), dtype=torch.long, device=flat.device
                )
            flat.index_fill_(0, self._padding[bucket], 0)

    def show_whole(self) -> None:
        """After the shards have been gathered."""
        for parameter, guard, view in zip(self.parameters, self.guards, self.views, strict=True):
            if guard is not None and parameter.grad is guard:
                parameter.grad = view

    def repair_views(self) -> None:
        """`p.grad.data = x` moves a view out of the buffer. It then counts as an assigned gradient."""
        for index, address in self._addresses.items():
            view, bucket = self.views[index], self.bucket_of[index]
            if view is not None and view.data_ptr() != address and bucket is not None:
                self._settle_in(bucket, self.slots[index])

    def find_assigned(self) -> None:
        for gradient, view, guard, bucket in zip(
            map(_grad, self.parameters), self.views, self.guards, self.bucket_of, strict=True
        ):
            if gradient is not view and gradient is not None and gradient is not guard and bucket is not None:
                bucket.dirty = True

    def fingerprint(self) -> object:
        writes = [_torch.write_count(buffer.data) for buffer in self.buffers]
        return writes, list(map(id, map(_grad, self.parameters)))

    def zero(self) -> None:
        super().zero()
        for buffer in self.buffers:
            buffer.zero()
        self._zeroed = bytearray(view is not None for view in self.views)

    def release(self) -> None:
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if isinstance(gradient, ShardedGradient):
                parameter.grad = None
            elif gradient is not None and (gradient is view or gradient.dtype != parameter.dtype):
                parameter.grad = gradient.detach().to(parameter.dtype, copy=True)
            parameter.__dict__.pop("main_grad", None)
        for parameter in self._widened:
            _torch.unset_grad_dtype(parameter)


def indices_of(flags: Iterable[int]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
