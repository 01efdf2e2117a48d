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

from gradslab.ddp import layout
from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.norms import is_reliable
from gradslab.ddp.owners import Owners
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.protocol import Gradients, OwnedRun, Replayable, Request, WholeParameter
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.shard_store import ShardStore
from gradslab.ddp.status import Operation, RankStatus, SyncPoint
from gradslab.ddp.step import StepState
from gradslab.ddp.store import LOCAL, REDUCED, SHARDED, Bucket, fingerprint
from gradslab.ddp.structure import rank_local_parameters
from gradslab.errors import ReplicaError, UsageError
from gradslab.shards import Extent
from gradslab.tensors import round_up
from gradslab.weak import weakly

_AT_ONCE = -1
_EDITED_IN_JOIN = (
    "optimizer.state was edited, or a group was given a new class, after some ranks had joined, and those "
    "cannot repeat the edit. Make it outside the Join context, on every rank."
)


class ReducedGradients(Gradients):
    """Every rank holds the whole mean, and updates everything."""

    def __init__(
        self,
        module: nn.Module,
        reducer: BucketReducer,
        optimizers: "weakref.WeakValueDictionary[int, Replayable]",
        check_attached: Callable[[], None],
        inside_no_sync: Callable[[], bool],
    ) -> None:
        store = reducer.store
        named = dict(zip(store.names, store.parameters, strict=True)) | rank_local_parameters(module)
        super().__init__(named, reducer.device, len(store.names))
        self._uneven |= reducer.structure.any_rank_local
        self.rank, self._ranks = reducer.control.rank, reducer.control.size
        self._ownership = layout.EvenSlices.in_groups(
            self.rank, self._ranks, reducer.queue.collective.group_size
        )
        self._counted = self._ownership.ranks if self.sharded else self._ranks
        """The first that many ranks count in a norm. The others hold replicas of their shards."""
        if self._uneven:
            self._counted = self._ranks  # and each weighs its elements
        self._module, self._reducer, self.lock = module, reducer, reducer.lock
        self._optimizers, self._check_attached = optimizers, check_attached
        self._inside_no_sync = inside_no_sync
        self._scores, self._unscaled = self.one.view(1), store.unscaled
        self._local = False
        """Whether the running call is this rank's alone."""

    def register(self, optimizer: Replayable, skips_nonfinite: bool) -> int:
        if skips_nonfinite:
            self._reducer.queue.nonfinite.enable()
        self._optimizers[serial := self._reducer.control.next_serial()] = optimizer
        return serial

    def alone(self) -> bool:
        return not self.sharded and self._ranks > 1 and self._inside_no_sync()

    @property
    def _gathers(self) -> bool:
        """Whether another optimizer has sharded the gradients that this one needs whole."""
        return self._reducer.store.sharded and not self.sharded

    def _check_usable(self) -> None:
        self._check_attached()
        self._reducer.check_usable()
        if self._gathers and (self._reducer.join or self._inside_no_sync()):
            raise UsageError(
                "Another DistributedOptimizer has sharded this model's gradients, and inside Join or "
                "no_sync() they cannot be gathered. Pass the same `shard` to all its optimizers."
            )
        self.synchronize()

    def finish(self, request: Request, operation: Operation, flag: bool) -> bool:
        """Over shared weights, this is also the barrier before they are written."""
        reducer, optimizer = self._reducer, self._optimizers[request.optimizer]
        self._check_usable()
        self._local = self.alone() and operation is not Operation.gather_gradients
        if self._local or self._ranks == 1:
            super().finish(request, operation, flag)
        if self._local:
            if operation is Operation.step:
                reducer.replicas.note_local_step(optimizer)
            return flag
        problem = request.problem or self._find_problem(operation)
        compares = problem is None and (self.sharded or reducer.replicas.enabled)
        if compares and (operation is Operation.step or request.arguments):
            reducer.replicas.note_call(optimizer, request.arguments or None)
        if compares and self.sharded and operation is Operation.step and request.state_changed:
            # An edit on some ranks only would reach some of each parameter's elements.
            reducer.replicas.note_call(optimizer, {"optimizer.state": "edited or loaded"})
        status = RankStatus(
            point=SyncPoint.OPTIMIZER, operation=operation, optimizer=request.optimizer, value=flag
        )
        # A rank with fewer backward passes than the others takes part in theirs from here.
        while (summary := reducer.finalize(status, problem)).low.point < SyncPoint.JOINED:
            pass
        self._announce(request, {"operation": operation})
        if reducer.params is not None:
            reducer.params.extend(reducer.store.buckets)
        if self._gathers and SHARDED in reducer.store.states:
            self._gather_shards()
        return bool(summary.high.value)

    def _gather_shards(self) -> None:
        reducer = self._reducer
        store: ShardStore = reducer.store  # type: ignore[assignment]
        reducer.before_gradients_change()
        store.apply_owed()
        flats = store.to_gather()
        for work in [reducer.queue.collective.all_gather(flat) for flat in flats.values()]:
            reducer.control.wait(work.wait)
        store.show_whole(flats)

    def _find_problem(self, operation: Operation) -> str | None:
        if not (self.sharded and operation <= Operation.clip_grad_norm_ and self._inside_no_sync()):
            return None
        store = self._reducer.store
        store.observe()
        if LOCAL not in store.states and not (store.pooled and self._reducer.state is StepState.ACCUMULATED):
            return None
        return (
            f"Inside no_sync(), optimizer.{operation.name}() uses this rank's own gradients, and a sharded "
            "optimizer has only a part of the state. Call it outside no_sync(); for local steps, pass "
            "shard=False and no sharding_strategy."
        )

    def _announce(self, request: Request, more: dict[str, Any]) -> None:
        if join := self._reducer.join:
            refusal = {"refusal": _EDITED_IN_JOIN} if request.state_edited else {}
            active = join.announce({"optimizer": request.optimizer} | more | refusal | request.as_json())
            if refusal and len(active) < self._ranks:
                raise ReplicaError(_EDITED_IN_JOIN)

    def begin_edit(self, request: Request | None) -> None:
        self._check_attached()
        super().begin_edit(request)

    def copies(self, index: int) -> int:
        replicas = self._ranks // self._ownership.ranks if self.sharded else self._ranks
        return super().copies(index) * (1 if self._local or index >= self.averaged else replicas)

    def _sum_over_replicas(self, own: float) -> float:
        return own if self._local else self._reducer.exchange(SyncPoint.NORM, own).total.value

    def _norm_over_replicas(self, own: torch.Tensor, order: float) -> torch.Tensor:
        reducer = self._reducer
        if (channel := reducer.channel) is None or self._local:
            return own
        # Whole gradients are the same everywhere. Their maximum makes sure that all ranks decide alike.
        order = order if self.sharded or self._uneven else math.inf
        if own.is_cpu:
            norm = self._combined(own, order)
            lost = order < math.inf and (norm == math.inf or norm < 1e-280 ** (1 / order))  # in the powers
            if lost and 0 < (peak := self._combined(own, math.inf)) < math.inf:
                norm = peak * self._combined(own / peak, order)
            return norm
        row = torch.stack([own, reducer.queue.nonfinite.own_score(own)])
        rows = row.new_empty(self._ranks, 2)
        reducer.control.wait(lambda: channel.all_gather(rows.view(-1), row).wait())
        self._scores = rows[:, 1]
        return torch.linalg.vector_norm(rows[: self._counted, 0], order)

    def _combined(self, own: torch.Tensor, order: float) -> torch.Tensor:
        power = 1 if order == math.inf else order
        part = (own**power).item() if self.rank < self._counted else 0
        _, high, total = self._reducer.exchange(SyncPoint.NORM, part)
        value = high.value if power != order and total.value >= 0 else total.value
        return torch.full_like(own, value) ** (1 / power)

    def _multiply(self, indices: Collection[int], factor: torch.Tensor) -> None:
        store = self._reducer.store
        narrow = not factor.is_cpu and any(bucket.dtype.itemsize < 4 for bucket in store.buckets)
        in_buffers = isinstance(store, FlatStore) and not (
            store.sharded or store.shows_copies or store.sparse
        )
        if narrow and in_buffers and not self._uneven and self._holds_all(indices):
            store.multiply(factor)  # type: ignore[attr-defined]  # 16-bit gradients would take a launch each
        else:
            super()._multiply(indices, factor)

    def _holds_all(self, indices: Collection[int]) -> bool:
        present = b"" if len(indices) == len(self.parameters) else self.present()
        return not present or sum(map(present.__getitem__, indices)) == sum(present)

    def _key(self, indices: Collection[int]) -> Any:
        own = fingerprint(self.parameters[self.averaged :])
        return indices, self._reducer.queue.nonfinite.reductions, self._reducer.store.fingerprint(), own

    def nonfinite_scores(self) -> torch.Tensor:
        if self._local:
            return (torch.arange(self._ranks, device=self.one.device) == self.rank).to(self.one.dtype)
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
        self._reducer.free_cleared()


@dataclass
class _Slice:
    members: dict[int, slice]
    stage: int
    weight: torch.Tensor
    seen: torch.Tensor
    find_gradient: Callable[[], torch.Tensor]

    @property
    def gradient(self) -> torch.Tensor:
        """A shard's memory may be freed between steps."""
        return self.find_gradient()


class ShardedGradients(ReducedGradients):
    """Each rank holds and updates the elements that it owns. Built by all ranks together."""

    sharded = True

    def __init__(self, *parts: Any, share_weights: bool | None, overlap: bool) -> None:
        super().__init__(*parts)
        reducer = self._reducer
        if reducer.params is None:
            reducer.check_usable()
            barrier = partial(weakly(reducer.exchange), SyncPoint.UPDATE)
            params = ParamBuffer(
                self._module,
                reducer.store,
                reducer.queue,
                reducer.control,
                barrier,
                self._ownership,
                share_weights,
                overlap,
            )
            reducer.keep_params(params)
        self._store: ShardStore = reducer.store  # type: ignore[assignment]
        self.params: ParamBuffer = reducer.params  # type: ignore[assignment]

    def describe(self) -> str:
        return f"sharded over {self._ownership.ranks} ranks, weights {self.params.describe()}"

    def begin_edit(self, request: Request | None) -> None:
        self._check_usable()
        super().begin_edit(request)
        if request is not None:
            self._announce(request, {})
        # No rank is reading the weights after this. Slices of edits that differ must not be spliced.
        if self._reducer.exchange(SyncPoint.UPDATE, self.params.edited()).high.value:
            self._reducer.check_replicas(weights=True)
        self.params.extend(self._store.buckets)
        self.params.edited()

    def note_shard_taken(self) -> None:
        self._reducer.replicas.note_shard_taken()

    def extent(self, index: int) -> Extent:
        whole = super().extent(index)
        if index >= self.averaged or (bucket := self._store.bucket_of[index]) is None:
            return whole
        owned = self._store.owned(index)
        offset = bucket.span.start + owned.start - self._store.slots[index].start
        return Extent(offset, owned.stop - owned.start, whole.shape, whole.dim_order)

    def can_update(self, index: int) -> bool:
        return index >= self.averaged or self.params.holds(self._store.bucket_of[index])

    def _in_forward_order(self) -> list[Bucket]:
        return sorted(filter(self.params.holds, self._store.buckets), key=lambda bucket: bucket.members[-1])

    def runs(self, likeness: Mapping[int, Any]) -> Iterable[OwnedRun]:
        store, own = self._store, [index for index in likeness if index >= self.averaged]
        wanted = {store.bucket_of[index] for index in likeness if index < self.averaged}
        if self._uneven:
            likeness = {index: (kind, self.copies(index)) for index, kind in likeness.items()}
        for bucket in filter(wanted.__contains__, self._in_forward_order()):
            # What needs neither a gather nor temporaries is updated in one call.
            alone = self.params.is_gathered(bucket) or self.parameters[bucket.members[0]].itemsize < 4
            stage = bucket.index if alone else _AT_ONCE
            owned = {i: part for i in bucket.members if (part := store.owned(i)).stop > part.start}
            for kind, neighbours in groupby(owned, key=likeness.get):
                if kind is not None:
                    run = list(neighbours)
                    start, stop = owned[run[0]].start, round_up(owned[run[-1]].stop, layout.ALIGNMENT)
                    members = {i: slice(owned[i].start - start, owned[i].stop - start) for i in run}
                    weights = self.params.part(bucket, start, stop)
                    yield _Slice(members, stage, *weights, store.finder(bucket, start, stop))
        yield from (WholeParameter(index, self.parameters[index], _AT_ONCE) for index in own)

    def scale(self, indices: Collection[int], factor: torch.Tensor) -> None:
        if self._reducer.structure.any_rank_local:  # on all ranks, so that they round alike
            super().scale([index for index in indices if index >= self.averaged], factor)
            indices = [index for index in indices if index < self.averaged]  # a list is never owed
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
            norm = sum(filter(None, squares)) ** 0.5
            if is_reliable(norm, order):
                return torch.full_like(self.one, norm)
        return super()._local_norm(indices, runs, order)

    def total(self, count: int) -> int:
        return int(self._sum_over_replicas(count * (self.rank < self._ownership.ranks)))

    def gather(self) -> None:
        self._gather_shards()

    def update_weights(self, changed: Callable[[int], bool], update: Callable[[int], None]) -> None:
        self.params.begin_update()
        update(_AT_ONCE)
        # Each bucket is on its way while the next is updated.
        for bucket in self._in_forward_order():
            update(bucket.index)
            if any(map(changed, bucket.members)):
                self.params.gather(bucket)
        self.params.end_update()

    def refresh(self) -> None:
        self.params.refresh()

    def synchronize(self) -> None:
        self.params.synchronize()

    def end_step(self, skipped: torch.Tensor | None, growth: torch.Tensor | None) -> None:
        self._store.updated()
        super().end_step(skipped, growth)

    def owners(self) -> Owners:
        return Owners(self._store, self.params, self._reducer.channel, self._reducer.control)  # type: ignore[arg-type]

    def check_receiver(self, rank: object) -> None:
        asked = self.gather_json(repr(rank))
        if len(set(asked)) > 1 or rank not in range(self._ranks):
            raise UsageError(
                f"The state cannot be gathered to {' and '.join(dict.fromkeys(asked))}. Name the same rank, "
                f"from 0 to {self._ranks - 1}, on all."
            )

    def gather_json(self, value: Any) -> list[Any]:
        self.synchronize()
        self._reducer.exchange(SyncPoint.GATHER)
        return self._reducer.control.gather_json(value)

    def gather_whole(
        self, parts: Mapping[int, torch.Tensor], wanted: Collection[int], dtype: torch.dtype, keep: bool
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
            whole |= {
                index: place.to("cpu", copy=True) for index, place in places if keep and index in wanted
            }
        return whole
