"""Gradients of which a rank keeps only its shard, at all times (ZeRO 2).

The true gradient is what the owners' shards hold, plus the mean over the ranks of what is unsent. That lies
in the bucket's buffer if the pool has room for it, and until then in autograd's own tensor. A bucket can be
launched at any moment: the result is added to the shards, and what comes later goes again.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.protocol import Collective
from gradslab.ddp import layout
from gradslab.ddp.pool import BufferPool
from gradslab.ddp.shard_store import ShardStore
from gradslab.ddp.stand_in import GradientStandIn, NoMainGrad, release_gradient
from gradslab.ddp.store import LOCAL, NONE, REDUCED, SHARDED, Bucket, WeakTensors
from gradslab.tensors import flatten, memory_order
from gradslab.weak import weakly


class PooledStore(ShardStore):
    """LOCAL is a tensor in `.grad` that has not been taken in, and REDUCED one that was gathered."""

    pooled = True

    def __init__(
        self,
        named: dict[str, nn.Parameter],
        ownership: layout.EvenSlices,
        widen: bool,
        sparse: Collection[int],
        collective: Collective,
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(named, ownership.ranks, widen, sparse, groups)
        self.ownership, self._shown = ownership, WeakTensors()
        self.pool = BufferPool(collective, lean=groups is not None or collective.sums_in_place)
        self.order: list[Bucket] = []
        """In which the buckets are expected to fill."""
        self.trace: list[int] | None = None
        """Until it has been learnt: the bucket of each gradient that has come."""
        self._shards: dict[Bucket, torch.Tensor] = {}
        """Those that hold values, with zeros for missing gradients."""
        self._reserved: dict[Bucket, torch.Tensor] = {}
        """Memory for shards that is kept while they are empty. The others' is lent to the activations."""
        self._reserves = collective.sums_in_place
        self._views: dict[int, torch.Tensor] = {}
        self._gaps: dict[Bucket, list[torch.Tensor]] = {}
        self._stand_ins: dict[int, GradientStandIn] = {}
        self._open: dict[Bucket, set[int]] = {}
        """The buckets that hold their buffers, with the members that have been written there."""
        self._loose: dict[int, torch.Tensor] = {}
        """Unsent gradients whose buffer another bucket holds."""
        self._aside: set[int] = set()
        """Whose stand-in has made way for autograd."""
        self._zeroed: set[int] = set()
        self._changed = False
        """Whether `free_cleared` has seen a change that `observe` has yet to report."""
        self._allow_wide_gradients()

    def add_buckets(self, indices: Sequence[int], cap_bytes: int) -> list[Bucket]:
        added = super().add_buckets(indices, cap_bytes)
        if added:
            self.pool.add(added, self.parameters[0].device)
            self.order, self.trace = self.order + added, []
        for bucket in added:
            self._make_views(bucket)
            zero = self.pool.flats[bucket].new_zeros(())
            for index in bucket.members:
                parameter, name = self.parameters[index], self.names[index]
                clear = partial(weakly(self._note_zeroed), index)
                self._stand_ins[index] = GradientStandIn.of(
                    zero.expand(parameter.shape), name, lambda: SHARDED, clear
                )
                parameter.main_grad = NoMainGrad(name)  # type: ignore[attr-defined]
        if added and self._reserves:
            self._reserve()
        return added

    def _make_views(self, bucket: Bucket) -> None:
        flat = self.pool.flats[bucket]
        self._views.update(zip(bucket.members, self.places(bucket, flat), strict=True))
        self._gaps[bucket] = [flat[gap] for gap in bucket.span.gaps()]

    def follow(self, trace: Sequence[int]) -> None:
        """Arrange the buckets for a backward like that one. Nothing may be unsent or in flight."""
        lives = dict(zip(self.buckets, layout.lifetimes(trace, len(self.buckets)), strict=True))
        self.order, self.trace = sorted(lives, key=lambda bucket: lives[bucket].stop), None
        self.pool.place(lives)
        for bucket in self.buckets:
            self._make_views(bucket)

    def _reserve(self) -> None:
        """Where a step is all computing, fresh pages would slow it. Only the pool's worth is not kept.

        That is the shards which backward fills last, when the activations are gone.
        """
        lent, reserved = 0, {}
        for bucket in reversed(self.buckets):
            if (lent := lent + self.pool.flats[bucket].nbytes // self.ownership.ranks) > self.pool.nbytes:
                reserved[bucket] = self._new_shard(bucket)
        self._reserved = reserved

    def _new_shard(self, bucket: Bucket) -> torch.Tensor:
        if bucket in self._reserved:
            return self._reserved[bucket]
        with torch.inference_mode(False):
            return self.pool.flats[bucket].new_empty(bucket.numel // self.ownership.ranks)

    def part(self, bucket: Bucket, start: int, stop: int) -> torch.Tensor:
        first = self.ownership.of_span(bucket.span).start
        return self._filled_shard(bucket)[max(start - first, 0) : max(stop - first, 0)]

    def _filled_shard(self, bucket: Bucket) -> torch.Tensor:
        if bucket not in self._shards:
            self._shards[bucket] = self._new_shard(bucket).zero_()
        return self._shards[bucket]

    def finder(self, bucket: Bucket, start: int, stop: int) -> Callable[[], torch.Tensor]:
        return partial(self.part, bucket, start, stop)

    def _show(self, index: int) -> None:
        self._set(index, SHARDED, self._stand_ins[index])
        self._aside.discard(index)

    def _note_zeroed(self, index: int) -> None:
        if self.parameters[index].grad is self._stand_ins[index]:
            self._zeroed.add(index)

    def observe(self, indices: Iterable[int] | None = None) -> bool:
        """Nothing may be in flight."""
        before, zeroed, self._zeroed = bytes(self.states), self._zeroed, set()
        changed, self._changed = self._changed, False
        if zeroed:
            self.apply_owed()  # the factor may be a NaN
        if not super().observe() and not zeroed:
            return changed
        self._erase([i for i, was in enumerate(before) if was >= REDUCED > self.states[i] or i in zeroed])
        return True

    def free_cleared(self) -> None:
        if any(self.parameters[bucket.members[0]].grad is None for bucket in self._shards):
            self._changed = self.observe()

    def _erase(self, indices: Iterable[int]) -> None:
        by_bucket: dict[Bucket, list[int]] = {}
        for index in indices:
            self._averaged[index] = 0
            self._loose.pop(index, None)
            if bucket := self.bucket_of[index]:
                by_bucket.setdefault(bucket, []).append(index)
        for bucket, erased in by_bucket.items():
            if written := self._open.pop(bucket, set()).difference(erased):
                self._open[bucket] = written
            if all(self.states[index] < REDUCED for index in bucket.members):
                self._shards.pop(bucket, None)
            elif bucket in self._shards:
                _torch.zero_each(list(map(self.part_of, erased)))

    def before_accumulate(self, index: int) -> None:
        parameter = self.parameters[index]
        if self.states[index] == SHARDED and parameter.requires_grad and self._is_kept(index):
            self._aside.add(index)
            parameter.grad = None

    def take_in(self, index: int) -> None:
        """Move a tensor in `.grad` towards its bucket, unless it has replaced what was summed before."""
        gradient, bucket = self.parameters[index].grad, self.bucket_of[index]
        replaces = self.states[index] == SHARDED and index not in self._aside
        if gradient is None or bucket is None or replaces:
            return
        if self._arrives(bucket):
            self._write(bucket, index, gradient)
        elif (earlier := self._loose.get(index)) is not None:
            self._loose[index] = earlier.to(bucket.dtype) + gradient
        else:
            self._loose[index] = gradient
        self._show(index)

    def disturbed(self) -> str | None:
        """In backward: a parameter whose sharded gradient something has cleared or replaced meanwhile."""
        found = (i for i, state in enumerate(self.states) if state == SHARDED and not self._is_kept(i))
        return next((self.names[index] for index in found), None)

    def _is_kept(self, index: int) -> bool:
        return self.parameters[index].grad is self._stand_ins[index] and index not in self._zeroed

    def _arrives(self, bucket: Bucket) -> bool:
        if self.trace is not None:
            self.trace.append(bucket.index)
        return self._try_to_open(bucket)

    def _try_to_open(self, bucket: Bucket) -> bool:
        if bucket not in self._open:
            if any(self.pool.overlap(bucket, other) for other in self._open):
                return False
            self.pool.reclaim(bucket)
            self._open[bucket] = set()
            for index in filter(self._loose.__contains__, bucket.members if self._loose else ()):
                self._write(bucket, index, gradient := self._loose.pop(index))
                if not gradient.is_cpu:  # it may have been made on another stream
                    gradient.record_stream(torch.accelerator.current_stream(gradient.device))
        return True

    def _write(self, bucket: Bucket, index: int, gradient: torch.Tensor) -> None:
        view, written = self._views[index], self._open[bucket]
        view.add_(gradient) if index in written else view.copy_(gradient)
        written.add(index)

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        bucket, gradient = self.bucket_of[index], self.parameters[index].grad
        expected = self._stand_ins[index] if self.states[index] == SHARDED else None
        if bucket is None or gradient is not expected or not self._arrives(bucket):
            return None
        adds = index in self._open[bucket]
        self._open[bucket].add(index)
        self._show(index)
        return self._views[index], adds

    def crowded(self) -> Bucket | None:
        """The bucket that has waited longest, if too much lies outside the pool.

        The largest gradient does not count: a tied embedding's may wait through all of backward.
        """
        sizes = [gradient.nbytes for gradient in self._loose.values()]
        if sum(sizes) - max(sizes, default=0) <= self.pool.nbytes:
            return None
        return self.bucket_of[next(iter(self._loose))]

    @property
    def late(self) -> Collection[int]:
        """All that is unsent."""
        assigned = [i for i, state in enumerate(self.states) if state == LOCAL and self.bucket_of[i]]
        return [*assigned, *self._loose, *(index for written in self._open.values() for index in written)]

    def unsent(self) -> list[Bucket]:
        late = set(self.late)
        return [bucket for bucket in self.buckets if not late.isdisjoint(bucket.members)]

    def pack(self, bucket: Bucket) -> torch.Tensor:
        """Until `sent`, an exception loses nothing: memory may run out here, or a hook may raise."""
        self.apply_owed()
        for other in [each for each in self._open if each is not bucket and self.pool.overlap(bucket, each)]:
            self._loose |= {index: self._views[index].clone() for index in self._open[other]}
            del self._open[other]
        self._try_to_open(bucket)
        for index in bucket.members:
            if self.states[index] == LOCAL and (assigned := self.parameters[index].grad) is not None:
                self._write(bucket, index, assigned)
                self._show(index)
        written = self._open[bucket]
        _torch.zero_each(self._gaps[bucket] + [self._views[i] for i in bucket.members if i not in written])
        return self.pool.flats[bucket]

    def target(self, bucket: Bucket) -> tuple[torch.Tensor, bool]:
        """The shard that a launch's result goes to, and whether it must be added to what is there."""
        return (self._shards[bucket], True) if bucket in self._shards else (self._new_shard(bucket), False)

    def sent(self, bucket: Bucket, shard: torch.Tensor, wait: Callable[[], None]) -> None:
        self._shards[bucket] = shard
        del self._open[bucket]
        self.pool.lend(bucket, wait)

    def mark_in_flight(self, bucket: Bucket, exposed: bool) -> None:
        """Users never see the buffer."""

    def unpack(self, bucket: Bucket, flat: torch.Tensor, present: bytes, lossy: bool) -> None:
        for index in bucket.members:
            if present[index] and self.states[index] != SHARDED:
                self.take_in(index)
                self._show(index)
        if lossy:
            gaps = [self.part(bucket, gap.start, gap.stop) for gap in bucket.span.gaps()]
            _torch.zero_each(gaps + [self.part_of(index) for index in bucket.members if not present[index]])

    def kept_in_flight(self) -> dict[int, bool]:
        summed = [index for index, state in enumerate(self.states) if state == SHARDED]
        kept = {index: self._is_kept(index) for index in summed if index not in self._aside}
        # Where the exception came between the hooks, `.grad` cannot show a clearing. The others' do.
        others_kept = all(kept.values())
        for index in list(self._aside):
            kept[index] = others_kept
            if others_kept:
                self.take_in(index)
                self._show(index)
        self._aside.clear()
        return kept

    def keep_only(self, kept: bytes) -> None:
        """After an exception, once nothing is in flight."""
        self.observe()
        self._erase(index for index, keeps in enumerate(kept) if not keeps)

    def to_gather(self) -> dict[Bucket, torch.Tensor]:
        flats = {b: self.pool.flats[b].new_empty(b.numel) for b in self.buckets if self._has_shard(b)}
        for bucket, flat in flats.items():
            flat[self.ownership.of_span(bucket.span)] = self._filled_shard(bucket)
        return flats

    def _has_shard(self, bucket: Bucket) -> bool:
        return any(self.states[index] == SHARDED for index in bucket.members)

    def show_whole(self, flats: dict[Bucket, torch.Tensor]) -> None:
        for bucket, flat in flats.items():
            for index, place in zip(bucket.members, self.places(bucket, flat), strict=True):
                if self.states[index] == SHARDED:
                    self._set(index, REDUCED, place)

    def set_mean(self, index: int, mean: torch.Tensor | None) -> None:
        self._set(index, NONE if mean is None else REDUCED, mean)
        if mean is None:
            self._erase((index,))
        self._averaged[index] = mean is not None

    def scatter(self, average: bool) -> None:
        """Keep only the shards of gathered gradients, or with `average` send each rank's again."""
        if REDUCED not in self.states:
            return
        self.apply_owed()
        whole = [
            index for index, state in enumerate(self.states) if state == REDUCED and self.bucket_of[index]
        ]
        for index in whole:
            if average:
                self.states[index] = LOCAL
                continue
            bucket: Bucket = self.bucket_of[index]  # type: ignore[assignment]
            parameter, owned = self.parameters[index], self.owned(index)
            start = bucket.span.start + owned.start - self.slots[index].start
            values = flatten(parameter.grad, memory_order(parameter))  # type: ignore[arg-type]
            self.part_of(index).copy_(values[start : start + owned.stop - owned.start])
            self._show(index)
        self._erase(whole if average else ())

    def fingerprint(self) -> object:
        gradients = (parameter.grad for parameter in self.parameters)
        shown = [
            g is None if g is None or type(g) is GradientStandIn else (id(g), _torch.write_count(g))
            for g in gradients
        ]
        return shown, len(self._zeroed), _torch.total_write_count(self._shards.values())

    def zero(self) -> None:
        super().zero()
        self._owed = None
        for each in (self._shards, self._open, self._loose, self._aside, self._zeroed):
            each.clear()

    def release(self) -> None:
        for parameter in self.parameters:
            release_gradient(parameter, borrowed=False)
        super().release()
