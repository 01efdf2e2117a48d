"""The optimizer's protocol for a model that gradslab reduces, with whole or sharded gradients."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from gradslab.ddp import consistency, layout
from gradslab.ddp.flat_store import FlatStore, ShardedStore
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.protocol import Gradients, OwnedRun, Replayable
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.status import ABSTAIN, Operation, RankStatus, SyncPoint
from gradslab.ddp.store import REDUCED, Bucket
from gradslab.errors import UsageError
from gradslab.shards import Extent
from gradslab.tensors import round_up
from gradslab.weak import weakly

_AT_ONCE = -1


class ReducedGradients(Gradients):
    """Every rank holds the whole mean, and updates everything."""

    def __init__(
        self,
        module: nn.Module,
        reducer: BucketReducer,
        optimizers: "weakref.WeakValueDictionary[int, Replayable]",
        check_attached: Callable[[], None],
        inside_no_sync: Callable[[], bool] = lambda: False,
    ) -> None:
        store = reducer.store
        super().__init__(dict(zip(store.names, store.parameters, strict=True)), reducer.device)
        self.rank, self._ranks = reducer.control.rank, reducer.control.size
        self._module, self._reducer = module, reducer
        self._optimizers, self._check_attached = optimizers, check_attached
        self._inside_no_sync = inside_no_sync
        self._scores = self.one.view(1)

    def register(self, optimizer: Replayable, skips_nonfinite: bool) -> int:
        if skips_nonfinite:
            self._reducer.queue.nonfinite.enable()
        self._optimizers[serial := self._reducer.control.next_serial()] = optimizer
        return serial

    def finish(self, optimizer: int, operation: Operation, flag: bool, call: Callable[[], Any]) -> bool:
        """Over shared weights, this is also the barrier before they are written."""
        reducer, params = self._reducer, self._reducer.params
        self._check_attached()
        reducer.check_usable()
        if reducer.store.sharded != self.sharded:
            raise UsageError(
                "Another DistributedOptimizer has sharded this model's gradients. Pass the same `shard` to "
                "all its optimizers: False, if one of them is not elementwise."
            )
        self.synchronize()
        status = RankStatus(
            point=SyncPoint.OPTIMIZER,
            operation=operation,
            optimizer=optimizer,
            weights_edited=params.edited() if params and operation is Operation.step else ABSTAIN,
            value=flag,
        )
        # A rank with fewer backward passes than the others takes part in theirs from here.
        while (summary := reducer.finalize(status)).low.point < SyncPoint.JOINED:
            pass
        if summary.differ("weights_edited") and not summary.differ("point"):
            consistency.check_same_weights(reducer.control, self._module)
        if join := reducer.join:
            join.announce({"optimizer": optimizer, "operation": operation} | call())
        if params is not None:
            params.extend(reducer.store.buckets)
        return bool(summary.high.value)

    def norm(
        self, indices: Collection[int], runs: Sequence[OwnedRun], order: float, again: bool
    ) -> torch.Tensor:
        reducer, own = self._reducer, super().norm(indices, runs, order, again)
        if (channel := reducer.channel) is None:
            return own
        # Whole gradients are the same everywhere. Their maximum makes sure that all ranks decide alike.
        order = order if self.sharded else math.inf
        if own.is_cpu:
            power = 1 if order == math.inf else order
            _, high, total = reducer.exchange(SyncPoint.NORM, (own**power).item())
            return torch.full_like(
                own, high.value if power != order and total.value >= 0 else total.value
            ) ** (1 / power)
        row = torch.stack([own, reducer.queue.nonfinite.own_score(own)])
        rows = row.new_empty(self._ranks, 2)
        reducer.control.wait(lambda: channel.all_gather(rows.view(-1), row).wait())
        self._scores = rows[:, 1]
        return torch.linalg.vector_norm(rows[:, 0], order)

    def _multiply(self, indices: Collection[int], factor: torch.Tensor) -> None:
        store = self._reducer.store
        narrow = not factor.is_cpu and any(bucket.dtype.itemsize < 4 for bucket in store.buckets)
        if narrow and isinstance(store, FlatStore) and not self.sharded and self._holds_all(indices):
            store.multiply(factor)  # 16-bit gradients would take a launch each
        else:
            super()._multiply(indices, factor)

    def _holds_all(self, indices: Collection[int]) -> bool:
        present = b"" if len(indices) == len(self.parameters) else self.present()
        return not present or sum(map(present.__getitem__, indices)) == sum(present)

    def _key(self, indices: Collection[int]) -> Any:
        return indices, self._reducer.queue.nonfinite.reductions, self._reducer.store.fingerprint()

    def nonfinite_scores(self) -> torch.Tensor:
        if not self.one.is_cpu or self._ranks == 1:
            return self._scores
        self._reducer.before_gradients_change()
        return torch.tensor(self._reducer.queue.nonfinite.scores(), dtype=self.one.dtype, device="cpu")

    def end_step(self, skipped: torch.Tensor | None, growth: torch.Tensor | None) -> None:
        reducer = self._reducer
        self.cleared()
        reducer.note_step()
        reducer.store.stamp()
        if reducer.queue.residuals and skipped is not None:
            # What compression still owes is in units of the loss scale, and void after an overflow.
            reducer.queue.scale_residuals((self.one if growth is None else growth) * ~skipped)

    def cleared(self) -> None:
        super().cleared()
        self._reducer.queue.nonfinite.forget()


@dataclass
class _Slice:
    members: dict[int, slice]
    stage: int
    weight: torch.Tensor
    seen: torch.Tensor
    gradient: torch.Tensor


class ShardedGradients(ReducedGradients):
    """Each rank holds and updates the elements that it owns. Built by all ranks together."""

    sharded = True

    def __init__(self, *parts: Any, share_weights: bool | None, overlap: bool) -> None:
        super().__init__(*parts)
        reducer = self._reducer
        if reducer.params is None and isinstance(reducer.store, FlatStore):
            reducer.check_usable()
            barrier = partial(weakly(reducer.exchange), SyncPoint.UPDATE)
            ownership = layout.EvenSlices(self.rank, self._ranks)
            params = ParamBuffer(
                self._module,
                reducer.store,
                reducer.queue,
                reducer.control,
                barrier,
                ownership,
                share_weights,
                overlap,
            )
            reducer.shard(reducer.store, params)
        self._store: ShardedStore = reducer.store  # type: ignore[assignment]
        self.params: ParamBuffer = reducer.params  # type: ignore[assignment]

    def describe(self) -> str:
        gather = "gathered during forward" if self.params.overlaps else "gathered after each step"
        return f"sharded over {self._ranks} ranks, weights {'stored once' if self.params.shared else gather}"

    def extent(self, index: int) -> Extent:
        whole, bucket = super().extent(index), self._store.bucket_of[index]
        if bucket is None:
            return whole
        owned = self._store.owned(index)
        offset = bucket.span.start + owned.start - self._store.slots[index].start
        return Extent(offset, owned.stop - owned.start, whole.shape, whole.dim_order)

    def can_update(self, index: int) -> bool:
        return self._store.bucket_of[index] in self.params.seen

    def _in_forward_order(self) -> list[Bucket]:
        return sorted(self.params.seen, key=lambda bucket: bucket.members[-1])

    def runs(self, likeness: Mapping[int, Any]) -> Iterable[OwnedRun]:
        store, wanted = self._store, set(map(self._store.bucket_of.__getitem__, likeness))
        for bucket in filter(wanted.__contains__, self._in_forward_order()):
            # What needs neither a gather nor temporaries is updated in one call.
            alone = self.params.is_gathered(bucket) or self.params.seen[bucket].itemsize < 4
            stage = bucket.index if alone else _AT_ONCE
            owned = {i: part for i in bucket.members if (part := store.owned(i)).stop > part.start}
            for kind, neighbours in groupby(owned, key=likeness.get):
                if kind is not None:
                    run = list(neighbours)
                    start, stop = owned[run[0]].start, round_up(owned[run[-1]].stop, layout.ALIGNMENT)
                    members = {i: slice(owned[i].start - start, owned[i].stop - start) for i in run}
                    flats = self.params.written[bucket], self.params.seen[bucket], store.flats[bucket]
                    yield _Slice(members, stage, *(flat[start:stop] for flat in flats))

    def scale(self, indices: Collection[int], factor: torch.Tensor) -> None:
        self._store.scale_later(indices, factor)
        if REDUCED in self._store.states:  # users can read those
            super().scale([index for index in indices if self._store.states[index] == REDUCED], factor)

    def owed(self, indices: Collection[int]) -> torch.Tensor | None:
        return self._store.owed(indices)

    def norm(
        self, indices: Collection[int], runs: Sequence[OwnedRun], order: float, again: bool
    ) -> torch.Tensor:
        owed = self.owed(indices)
        norm = super().norm(indices, runs, order, again)
        return norm if owed is None else norm * owed.abs()

    def _local_norm(self, indices: Collection[int], runs: Sequence[OwnedRun], order: float) -> torch.Tensor:
        """The collective may have measured the shards as it summed them."""
        squares = [self._reducer.shard_squares.get(bucket) for bucket in self._store.buckets]
        if order == 2 and None not in squares and not self._store.edited() and self._holds_all(indices):
            return torch.full_like(self.one, sum(filter(None, squares)) ** 0.5)
        return super()._local_norm(indices, runs, order)

    def total(self, count: int) -> int:
        return int(self._reducer.exchange(SyncPoint.NORM, count).total.value)

    def gather(self) -> None:
        reducer, store = self._reducer, self._store
        reducer.before_gradients_change()
        store.apply_owed()
        for work in [reducer.queue.collective.all_gather(flat) for flat in store.flats.values()]:
            reducer.control.wait(work.wait)
        store.show_whole()

    def update_weights(self, indices: Collection[int], update: Callable[[int], None]) -> None:
        self.params.begin_update()
        update(_AT_ONCE)
        # Each bucket is on its way while the next is updated.
        for bucket in self._in_forward_order():
            update(bucket.index)
            if any(index in indices and self.parameters[index].grad is not None for index in bucket.members):
                self.params.gather(bucket)
        self.params.end_update()

    def synchronize(self) -> None:
        self.params.synchronize()

    def end_step(self, skipped: torch.Tensor | None, growth: torch.Tensor | None) -> None:
        self._store.updated()
        super().end_step(skipped, growth)

    def gather_json(self, value: Any) -> list[Any]:
        self.synchronize()
        self._reducer.exchange(SyncPoint.GATHER)
        return self._reducer.control.gather_json(value)

    def gather_whole(
        self, parts: Mapping[int, torch.Tensor], wanted: Collection[int], dtype: torch.dtype
    ) -> dict[int, torch.Tensor]:
        """CPU tensors in the `wanted` parameters' shapes, from each rank's parts, a bucket at a time."""
        store = self._store
        whole: dict[int, torch.Tensor] = {}
        for bucket in (each for each in store.buckets if not set(each.members).isdisjoint(wanted)):
            with torch.inference_mode(False):  # another thread writes to it
                flat = torch.zeros(bucket.numel, dtype=dtype, device=self.one.device)
            for index in filter(parts.__contains__, bucket.members):
                flat[store.owned(index)] = parts[index]
            self._reducer.control.wait(self._reducer.queue.collective.all_gather(flat).wait)
            places = zip(bucket.members, store.places(bucket, flat), strict=True)
            whole |= {index: place.to("cpu", copy=True) for index, place in places if index in wanted}
        return whole
