"""A model's sharded weights, as its reducer, its optimizers and checkpoints see them.

They are gathered over shm too. That keeps one mechanism, and `optim_grads` stores a host's weights once.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

import torch
from torch import nn

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.comm.control import Control
from gradslab.comm.shm.snapshot import Snapshot
from gradslab.ddp import consistency, layout
from gradslab.ddp.checksums import checksums
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.params import check_no_aliases, return_freed_memory
from gradslab.ddp.plans import Entry
from gradslab.ddp.sharded.buffers import FlatWeights
from gradslab.ddp.sharded.forward import ForwardHooks
from gradslab.ddp.sharded.gathers import UnitGathers
from gradslab.ddp.sharded.schedule import SequencedSchedule
from gradslab.ddp.sharded.units import Division, find_units
from gradslab.ddp.sharded.weight import Weight, WeightState, keep_edits
from gradslab.ddp.sharding_reducer import ShardingReducer
from gradslab.ddp.store import Bucket
from gradslab.ddp.structure import replicated_parameters
from gradslab.errors import ReplicaError, UsageError
from gradslab.shards import Shard


def agree_on_units(
    module: nn.Module,
    named: dict[str, nn.Parameter],
    trains: bytes,
    bucket_bytes: int,
    split_blocks: bool,
    control: Control,
) -> Division:
    """Called by all ranks together, before anything about the model changes."""
    for name, each in module.named_modules():
        if isinstance(each, torch.jit.ScriptModule) and next(each.parameters(), None) is not None:
            raise UsageError(
                f"{name or 'The model'} is TorchScript, which takes no hooks, so its weights cannot be "
                'gathered. Use torch.compile, or sharding_strategy="optim_grads".'
            )
    names, parameters = list(named), list(named.values())
    run_on_all_ranks(control.gather_json, partial(check_no_aliases, names, parameters))
    division = find_units(module, parameters, bucket_bytes, split_blocks, trains)
    lines = [f"{len(group)} parameters from {names[group[0]]} on" for group in division.groups]
    if difference := consistency.first_difference(control, lines):
        raise ReplicaError(
            f"The ranks' models divide into different units ({difference}). Build and compile the model in "
            "the same way on every rank."
        )
    return division


class ShardedParams:
    """Built by all ranks together. It has the methods of `ParamBuffer`."""

    shared = False

    def __init__(
        self,
        module: nn.Module,
        division: Division,
        reducer: ShardingReducer,
        coordinator: Coordinator,
        fill: Callable[[list[nn.Parameter]], None],
        timeout: timedelta,
        handle: object,
    ) -> None:
        """`fill` gives parameters their first values."""
        self._reducer, self._module = reducer, module
        self.division, self.ownership = division, reducer.store.ownership
        units = [[self._shard(members, fill) for members in unit.groups] for unit in division.units]
        self.gathers = UnitGathers(units, division.pack_bytes // 2 + 1, reducer, coordinator, timeout, handle)
        self.hooks = ForwardHooks(module, division.needs, self.gathers)
        self.gathers.release_held()
        return_freed_memory()
        self._weights = {id(weight.parameter): weight for weight in self.gathers.homes}
        self._flats = {index: flat for flats in units for flat in flats for index in flat.weights}
        entries = {
            index: Entry(reducer.serial, unit, part)
            for unit, flats in enumerate(units)
            for part, flat in enumerate(flats, 1)
            for index in flat.weights
        }
        self._updated: list[FlatWeights] = []
        reducer.keep_params(self)  # type: ignore[arg-type]
        reducer.use_schedule(SequencedSchedule(reducer, coordinator, entries, timeout))
        reducer.replicas.watch_shards(self, reducer.store.names)

    def _shard(self, members: list[int], fill: Callable[[list[nn.Parameter]], None]) -> FlatWeights:
        store = self._reducer.store
        fill([store.parameters[index] for index in members])
        sizes = [(index, store.parameters[index].numel()) for index in members]
        (span,) = layout.plan(sizes, sys.maxsize, sys.maxsize, self.ownership.ranks)
        with _torch.raw_tensors():
            flat = FlatWeights(span, self.ownership, store.parameters, store.names)
            keep_edits(flat.weights.values())
            for weight in flat.weights.values():
                weight.release(store.parameters)
        return flat

    # The optimizer's side

    def holds(self, bucket: Bucket | None) -> bool:
        return bucket is not None

    def part(self, bucket: Bucket, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        part = self._flats[bucket.members[0]].part(start, stop)
        return part, part

    def is_gathered(self, bucket: Bucket) -> bool:
        return False

    def extend(self, buckets: list[Bucket]) -> None:
        """Frozen weights have their places already."""

    def synchronize(self) -> None:
        """No gather follows a step."""

    def _in_memory(self) -> list[Weight]:
        return [weight for weight in self._weights.values() if weight.state is not WeightState.RELEASED]

    def edited(self) -> bool:
        """Whether this rank may have changed a weight since the ranks last compared their edits."""
        with self.gathers.lock, _torch.raw_tensors():
            for weight in self._in_memory():
                weight.count_edits()
        return any(weight.edits is not None for weight in self._weights.values())

    def refresh(self) -> None:
        with self.gathers.lock, _torch.raw_tensors():
            keep_edits(self._in_memory())

    def begin_update(self) -> None:
        self.hooks.unwind()
        self.gathers.release_all()

    def gather(self, bucket: Bucket) -> None:
        """This rank's shard of the bucket has been updated."""
        self._updated.append(self._flats[bucket.members[0]])

    def end_update(self) -> None:
        updated, self._updated = self._updated, []
        self._show([weight for flat in updated for weight in flat.weights.values()])

    def _show(self, weights: Sequence[Weight]) -> None:
        """The shards have changed past autograd, and past any views that the program holds."""
        with _torch.without_subclass_hooks():
            torch.autograd.graph.increment_version([weight.parameter for weight in weights])
        for weight in weights:
            weight.outdate()
        stale = {self.gathers.homes[weight][0] for weight in weights if weight.state is WeightState.STALE}
        self.gathers.for_each_whole(sorted(stale), Weight.refresh)

    # The checks' side

    def tensors(self) -> list[torch.Tensor]:
        return [flat.shard for unit in self.gathers.units for flat in unit]

    def take_edits(self) -> torch.Tensor:
        """For each parameter, a number that is equal on ranks that have edited it alike."""
        self.edited()
        store = self._reducer.store
        none = torch.zeros((), dtype=torch.int32, device=self._reducer.device)
        taken = (self._weights[id(parameter)].take_edits() for parameter in store.parameters)
        return torch.stack([none if edits is None else edits for edits in taken])

    def difference(self) -> str | None:
        """Called by all ranks. Compares what several hold: integer weights, and shards across groups."""
        control, store = self._reducer.control, self._reducer.store
        whole = {
            name: p for name, p in replicated_parameters(self._module).items() if id(p) not in self._weights
        }
        sums = list(zip(whole, checksums(list(whole.values())), strict=True))
        if (error := consistency.weight_difference(control, sums)) or self.ownership.ranks == control.size:
            return error
        self.refresh()
        shards = [self._weights[id(parameter)].shard.data for parameter in store.parameters]
        sums = list(zip(store.names, checksums(shards), strict=True))
        errors = (
            consistency.weight_difference(control, sums if position == self.ownership.rank else None)
            for position in range(self.ownership.ranks)
        )
        return next(filter(None, errors), None)

    # The checkpoints' side

    def shard_of(self, parameter: torch.Tensor) -> Shard | None:
        if (weight := self._weights.get(id(parameter))) is None:
            return None
        with self.gathers.lock, _torch.raw_tensors():
            weight.keep_new_edits()
        return weight.shard

    def shards_written(self) -> None:
        """Called by all ranks together."""
        self.hooks.unwind()
        with self.gathers.lock:
            with _torch.raw_tensors():
                for weight in self._in_memory():
                    weight.keep_new_edits()
                    weight.outdate()
            self.gathers.release_all()
            self._show(list(self._weights.values()))
            self.gathers.release_all()

    # The handle's side

    def make_whole(self) -> None:
        """Called by all ranks together, before a detach."""
        self.hooks.unwind()
        with self.gathers.lock:
            self.gathers.close()

    def release(self, copy: bool) -> None:
        """`make_whole` has left nothing to do."""

    def snapshots_for_child(self) -> list[Snapshot]:
        return []

    def describe(self) -> str:
        return "sharded too"

    def describe_units(self) -> str:
        units, ranks = self.division.units, self.ownership.ranks
        weights, largest = sum(shard.nbytes for shard in self.tensors()), sorted(u.nbytes for u in units)[-2:]
        store = self._reducer.store
        gradients = sum(bucket.numel * bucket.dtype.itemsize for bucket in store.buckets) // ranks
        lines = [
            f"weights sharded over {ranks} ranks in {len(units)} unit{'s' * (len(units) != 1)}: each rank "
            f"holds {_size(weights)} of weights and {_size(gradients)} of gradients, and gathers about "
            f"{_size(sum(largest))} at a time"
        ]
        lines += [f"  {unit.name}: {_size(unit.nbytes)}" for unit in units]
        self.gathers.release_held()
        if held := [weight.name for weight in self._weights.values() if weight.state is WeightState.HELD]:
            lines.append(f"  whole on this rank, since the program holds their data: {', '.join(held)}")
        return "\n".join(lines)


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
