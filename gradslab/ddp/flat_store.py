"""Gradients that are views of one flat buffer for each dtype: whole, or sharded over the ranks."""

import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch import nn

from gradslab import _torch
from gradslab.buffer import MemoryBuffer
from gradslab.comm.protocol import Collective
from gradslab.ddp import layout
from gradslab.ddp.shard_store import ShardStore
from gradslab.ddp.stand_in import GradientStandIn, release_gradient
from gradslab.ddp.store import (
    IN_FLIGHT,
    LOCAL,
    NONE,
    REDUCED,
    SHARDED,
    ZEROED,
    Bucket,
    GradState,
    GradStore,
)
from gradslab.tensors import shaped_like, with_own_storage
from gradslab.weak import weakly


class FlatStore(GradStore):
    def __init__(
        self,
        named: dict[str, nn.Parameter],
        ranks: int,
        widen: bool,
        sparse: Collection[int],
        collective: Collective,
    ) -> None:
        super().__init__(named, ranks, widen, sparse)
        self.flats: dict[Bucket, torch.Tensor] = {}
        self._collective = collective
        self._buffers: dict[int, MemoryBuffer] = {}
        """By address."""
        self._views: dict[int, torch.Tensor] = {}
        self._addresses: dict[int, int] = {}
        self._stand_ins: dict[int, GradientStandIn] = {}
        self._padding: dict[MemoryBuffer, tuple[torch.Tensor, torch.Tensor]] = {}
        self._zeroed_in_flight: set[int] = set()
        self._own_storages: dict[int, tuple[torch.UntypedStorage, tuple[int, int]]] | None = None
        """For `free_kept`: each view's, with what `_holders` gave when only the store had it."""
        self.shows_copies = False
        """Whether `.grad` has ever held a mean outside the buffer."""
        self._allow_wide_gradients()

    def _allocate(self, numel: int, dtype: torch.dtype) -> MemoryBuffer:
        buffer = MemoryBuffer.over(self._collective.allocate(numel, dtype, self.parameters[0].device))
        self._buffers[buffer.data.data_ptr()] = buffer
        return buffer

    def add_buckets(self, indices: Sequence[int], cap_bytes: int) -> list[Bucket]:
        added = super().add_buckets(indices, cap_bytes)
        for bucket in added:
            self.flats[bucket] = bucket.buffer.get((bucket.numel,), bucket.span.start)  # type: ignore[union-attr]
            for index in bucket.members:
                self._make_view(index)
        return added

    def _make_view(self, index: int) -> None:
        self._place_view(index)
        if self._own_storages is not None:
            self._own_storages[index] = (
                (storage := self._views[index].untyped_storage()),
                self._holders(index, storage),
            )

    def _place_view(self, index: int) -> None:
        parameter, buffer = self.parameters[index], self.bucket_of[index].buffer  # type: ignore[union-attr]
        view = self._views[index] = shaped_like(buffer.data[self.slots[index].start :], parameter)  # type: ignore[union-attr]
        if self._own_storages is not None:
            view.data = with_own_storage(view)
        self._addresses[index] = view.data_ptr()
        self._stand_ins[index] = GradientStandIn.of(
            view, self.names[index], partial(weakly(self._state), index), partial(weakly(self._clear), index)
        )
        parameter.main_grad = self._stand_ins[index] if self.sharded else view  # type: ignore[attr-defined]

    def watch_kept(self) -> None:
        """Before any bucket is added."""
        self._own_storages = {}

    def _holders(self, index: int, storage: torch.UntypedStorage) -> tuple[int, int]:
        return sys.getrefcount(self._views[index]), _torch.storage_users(storage)

    def free_kept(self) -> None:
        for index, (storage, holders) in (self._own_storages or {}).items():
            if self.states[index] == NONE and not self.sharded and self._holders(index, storage) != holders:
                if not _torch.move_to_own_memory(storage):
                    if _torch.storage_users(storage) > holders[1]:
                        warnings.warn(
                            "A view of a gradient, such as .grad.detach(), is still held, and this backward "
                            "overwrites it. To keep it, keep a clone(), or use torch 2.13 or later.",
                            stacklevel=1,
                        )
                    self._views[index].data = self._views[index].clone()
                self._make_view(index)

    def show_copy(self, index: int, gradient: torch.Tensor) -> None:
        super().show_copy(index, gradient)
        self.shows_copies = True

    def _state(self, index: int) -> GradState:
        """For a stand-in, which a hook may have kept or `main_grad` may be."""
        return IN_FLIGHT if self.states[index] == IN_FLIGHT else SHARDED if self.sharded else REDUCED

    def _clear(self, index: int) -> None:
        """`zero_()` of a stand-in."""
        if self.states[index] == IN_FLIGHT:
            self._zeroed_in_flight.add(index)
            return
        self._views[index].zero_()
        if self.parameters[index].grad is self._stand_ins[index]:
            self._set(index, REDUCED, self._views[index])

    def repair(self) -> str | None:
        if any(buffer.data.data_ptr() != address for address, buffer in self._buffers.items()):
            return "The gradients were moved, as share_memory() does,"
        # `p.grad.data = x` moves a view out of the buffer. It then counts as an assigned gradient.
        moved = list(map(torch.Tensor.data_ptr, self._views.values())) != list(self._addresses.values())
        for index, address in self._addresses.items() if moved else ():
            if self._views[index].data_ptr() != address:
                self._shown[index] = None
                self._make_view(index)
        return None

    def after_accumulate(self, index: int, gradient: torch.Tensor | None) -> None:
        state, view = self.states[index], self._views.get(index)
        if gradient is None or state == IN_FLIGHT:
            return
        if view is None:
            view = gradient.to(self.dtype_of(index))
        elif gradient is not view:  # copying the first gradient in is one pass less than clearing and adding
            view.add_(gradient) if state == ZEROED else view.copy_(gradient)
        self.parameters[index].grad, self.states[index], self._shown[index] = view, LOCAL, view

    def note_direct_write(self, index: int) -> None:
        if self.states[index] == ZEROED and self._views[index].any():
            self._set(index, LOCAL, self._views[index])

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        if index not in self._views or self.states[index] == IN_FLIGHT:
            return None
        self.before_accumulate(index)
        self.after_accumulate(index, self.parameters[index].grad)
        adds = self.states[index] != NONE
        self._set(index, LOCAL, self._views[index])
        return self._views[index], adds

    def pack(self, bucket: Bucket) -> torch.Tensor:
        states, parameters, views = self.states, self.parameters, self._views
        for index in bucket.members:
            if states[index] != LOCAL or parameters[index].grad is not views[index]:
                self.before_accumulate(index)
                self.after_accumulate(index, self.parameters[index].grad)
                if self.states[index] == NONE:
                    self._views[index].zero_()
        return self.flats[bucket]

    def mark_in_flight(self, bucket: Bucket, exposed: bool) -> None:
        # Should backward raise, its handler must not write to memory that the collective is using.
        for index in bucket.members:
            if exposed and self._shown[index] is not None:
                self.parameters[index].grad = self._shown[index] = self._stand_ins[index]
            self.states[index] = IN_FLIGHT

    def kept_in_flight(self) -> dict[int, bool]:
        super().kept_in_flight()
        return {
            index: index not in self._zeroed_in_flight
            and self._before_late.get(index, self.parameters[index].grad) is self._shown[index]
            for index, state in enumerate(self.states)
            if state == IN_FLIGHT and self._shown[index] is not None
        }

    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        state, shown = (SHARDED, self._stand_ins) if self.sharded else (REDUCED, self._views)
        for index in bucket.members:
            if present[index]:
                self._set(index, state, shown[index])  # type: ignore[index]
                continue
            gradient, view = self.parameters[index].grad, self._views[index]
            if lossy or self._shown[index] is not None:
                view.zero_()
            if gradient is self._stand_ins[index]:
                gradient = view
            self._set(index, NONE if gradient is None else LOCAL, gradient)
        self._zeroed_in_flight.clear()

    def clear_padding(self) -> None:
        for buffer in self._buffers.values():
            if buffer not in self._padding:
                spans = (bucket.span for bucket in self.buckets if bucket.buffer is buffer)
                positions = [position for span in spans for position in span.padding()]
                index = torch.tensor(positions, dtype=torch.long, device=buffer.data.device)
                self._padding[buffer] = index, buffer.data.new_zeros(len(index))
            buffer.data.index_copy_(0, *self._padding[buffer])  # on older Ascend stacks index_fill_ waits

    def multiply(self, factor: torch.Tensor) -> None:
        _torch.multiply_each([buffer.data for buffer in self._buffers.values()], factor)
        self.clear_padding()  # the factor may be a NaN

    def buckets_with_gradients(self) -> Iterator[tuple[int, torch.Tensor]]:
        for bucket, flat in self.flats.items():
            if any(self.parameters[index].grad is not None for index in bucket.members):
                yield bucket.index, flat

    def fingerprint(self) -> object:
        shown = list(map(id, map(attrgetter("grad"), self.parameters)))  # first: see `LocalPart.grad`
        writes = [_torch.write_count(buffer.data) for buffer in self._buffers.values()]
        return writes, shown, self.shows_copies and super().fingerprint()

    def zero(self) -> None:
        super().zero()
        for buffer in self._buffers.values():
            buffer.zero()
        for index in self._views:
            self.states[index] = ZEROED

    def release(self) -> None:
        for index, parameter in enumerate(self.parameters):
            release_gradient(parameter, borrowed=parameter.grad is self._views.get(index))
        super().release()


class ShardedStore(FlatStore, ShardStore):
    """A reduction leaves each rank with the elements that it owns."""

    def __init__(self, whole: FlatStore, ownership: layout.EvenSlices) -> None:
        """Takes over the buffers and gradients of `whole`, which is not used again."""
        whole.observe()
        vars(self).update(vars(whole))
        self.ownership = ownership
        for index, view in list(self._views.items()):
            self._make_view(index)
            if self.parameters[index].grad is view:
                self._set(index, GradState(self.states[index]), self._views[index])

    def part(self, bucket: Bucket, start: int, stop: int) -> torch.Tensor:
        return self.flats[bucket][start:stop]

    def before_accumulate(self, index: int) -> None:
        super().before_accumulate(index)
        if self.states[index] == SHARDED and (bucket := self.bucket_of[index]):
            # The owner of each element holds the whole mean, so it alone contributes it.
            self.apply_owed()
            flat, slot, owned = self.flats[bucket], self.slots[index], self.owned(index)
            flat[slot.start - bucket.span.start : owned.start].zero_()
            flat[owned].mul_(self.ownership.ranks)
            flat[owned.stop : slot.stop - bucket.span.start].zero_()
            self._set(index, LOCAL, self._views[index])

    def pack(self, bucket: Bucket) -> torch.Tensor:
        self.apply_owed()
        return super().pack(bucket)

    def to_gather(self) -> dict[Bucket, torch.Tensor]:
        return self.flats

    def show_whole(self, flats: dict[Bucket, torch.Tensor]) -> None:
        for index, view in self._views.items():
            if self.states[index] == SHARDED:
                self._set(index, REDUCED, view)
