"""GradStore that are views of one flat buffer for each dtype."""

from functools import partial

import torch
from torch import nn

from gradslab import _torch
from gradslab.buffer import MemoryBuffer
from gradslab.comm.protocol import Collective
from gradslab.ddp import layout
from gradslab.ddp.stand_in import ShardedGradient
from gradslab.ddp.store import Bucket, GradStore
from gradslab.tensors import shaped_like
from gradslab.weak import weakly


class FlatStore(GradStore):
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
        self._buffer_addresses: list[int] = []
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
        self._buffer_addresses.append(self.buffers[-1].data.data_ptr())
        return self.buffers[-1]

    def buffer_moved(self) -> bool:
        return [buffer.data.data_ptr() for buffer in self.buffers] != self._buffer_addresses

    def note_direct_write(self, index: int) -> None:
        view = self.views[index]
        if self._zeroed[index] and view is not None and self.parameters[index].grad is None and view.any():
            self.parameters[index].grad, self._zeroed[index] = view, 0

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

    def is_assigned(self, index: int) -> bool:
        gradient = self.parameters[index].grad
        return (
            gradient is not self.guards[index] and gradient is not self.views[index] and gradient is not None
        )

    def fingerprint(self) -> object:
        writes = [_torch.write_count(buffer.data) for buffer in self.buffers]
        return writes, [id(parameter.grad) for parameter in self.parameters]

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
