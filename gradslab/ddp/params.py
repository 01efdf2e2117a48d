"""A sharded model's weights: flat, in the gradients' layout, so that each rank updates a slice in place."""

import ctypes
import mmap
import sys
import warnings
from collections.abc import Callable

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.shm.collective import ShmCollective
from gradslab.comm.shm.memory import CommonBlock, mapping_of
from gradslab.comm.shm.snapshot import Snapshot
from gradslab.comm.shm.sockets import SharedMemoryUnavailable
from gradslab.ddp import pending
from gradslab.ddp.homes import Homes
from gradslab.ddp.layout import Ownership
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.store import Bucket, GradStore
from gradslab.errors import UsageError
from gradslab.tensors import shaped_like


def return_freed_memory() -> None:
    """glibc would keep the pages of the parameters' old storage."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def check_no_aliases(names: list[str], parameters: list[nn.Parameter]) -> None:
    first: dict[int, str] = {}
    for name, parameter in zip(names, parameters, strict=True):
        if (
            parameter.numel()
            and (address := parameter.data_ptr())
            and first.setdefault(address, name) != name
        ):
            raise UsageError(
                f"Parameters {first[address]} and {name} share memory, which sharding would undo. Tie them "
                "by assigning one Parameter to both modules, or pass shard=False."
            )


class ParamBuffer:
    """One for each model, whatever the number of its optimizers. Built by all ranks together."""

    def __init__(
        self,
        module: nn.Module,
        store: GradStore,
        queue: BucketQueue,
        control: Control,
        barrier: Callable[[], object],
        ownership: Ownership,
        share: bool | None,
        overlap: bool,
    ) -> None:
        collective = queue.collective.within_group
        if share and not isinstance(collective, ShmCollective):
            raise UsageError(
                f"share_weights=True needs the shm collective, not {collective.name}. Leave it None."
            )
        self._parameters, self._device = store.parameters, store.parameters[0].device
        self._collective, self._barrier, self.ownership = collective, barrier, ownership
        self._names = store.names
        check_no_aliases(self._names, self._parameters)
        self.shared = share is not False and isinstance(collective, ShmCollective)
        self.written: dict[Bucket, torch.Tensor] = {}
        """Where the optimizer writes each bucket's weights."""
        self.seen: dict[Bucket, torch.Tensor] = {}
        """Where the parameters read them."""
        self._blocks: list[CommonBlock] = []
        self._edited_blocks: list[CommonBlock] = []
        self._gathered: set[Bucket] = set()
        self._homes = Homes(store.parameters, store.names)
        self._moved: list[int] = []
        self._snapshots: dict[mmap.mmap, Snapshot] = {}
        self._writes = self._write_counts()
        self.gathers = pending.WeightGathers(module, store, queue, control, overlap)
        self.extend(store.buckets)

    def extend(self, buckets: list[Bucket]) -> None:
        """Move the weights of buckets that are new, as after a layer was unfrozen."""
        new = buckets[len(self.seen) :]
        if not new:
            return
        self.synchronize()
        for dtype in dict.fromkeys(self._parameters[bucket.members[0]].dtype for bucket in new):
            alike = [bucket for bucket in new if self._parameters[bucket.members[0]].dtype == dtype]
            sizes = [bucket.numel for bucket in alike]
            written, seen = self._allocate(sum(sizes), dtype)
            self.written.update(zip(alike, written.split(sizes), strict=True))
            self.seen.update(zip(alike, seen.split(sizes), strict=True))
            self._gathered.update(alike if written is seen else ())
        for bucket in new:
            self._move_in(bucket)
        return_freed_memory()
        self._barrier()
        if self._gathered:
            self.gathers.hook_modules()
        self._writes = self._write_counts()

    def _allocate(self, numel: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        collective = self._collective
        if self.shared and isinstance(collective, ShmCollective):
            try:
                block = collective.common_block(numel * dtype.itemsize)
            except SharedMemoryUnavailable as reason:
                warnings.warn(f"Each rank keeps its own weights (no shared memory: {reason}).", stacklevel=2)
                self.shared = False
            else:
                self._blocks.append(block)
                return block.shared.view(dtype), block.private.view(dtype)
        flat = collective.allocate(numel, dtype, self._device)
        return flat, flat

    def _move_in(self, bucket: Bucket) -> None:
        shared = bucket not in self._gathered
        whole = torch.zeros_like(self.written[bucket]) if shared else self.written[bucket]
        starts = {slot.parameter: slot.start - bucket.span.start for slot in bucket.span.slots}
        for index, start in starts.items():
            shaped_like(whole[start:], self._parameters[index]).copy_(self._parameters[index].data)
        self._homes.add({index: self.seen[bucket][start:] for index, start in starts.items()})
        if shared:
            owned = self.ownership.of_span(bucket.span)
            self.written[bucket][owned] = whole[owned]

    def _write_counts(self) -> int:
        return _torch.total_write_count(self._parameters)

    def edited(self) -> bool:
        """Whether this rank may have changed a weight since the last update."""
        self._moved, self._edited_blocks = self._homes.moved(), [b for b in self._blocks if b.edited()]
        return bool(self._moved or self._edited_blocks) or self._writes != self._write_counts()

    def begin_update(self) -> None:
        """Publish the edits of its own shard that `edited` has found. No rank may be reading the weights."""
        if self._moved:
            check_no_aliases(self._names, self._parameters)
        if self._homes.copy_in(self._moved):
            self._edited_blocks = self._blocks
        if self._edited_blocks:
            for bucket in self.seen.keys() - self._gathered:
                owned = self.ownership.of_span(bucket.span)
                self.written[bucket][owned] = self.seen[bucket][owned]
            for block in self._edited_blocks:
                block.discard_edits()

    def describe(self) -> str:
        gather = "gathered during forward" if self.overlaps else "gathered after each step"
        return "stored once" if self.shared else gather

    def holds(self, bucket: Bucket | None) -> bool:
        return bucket in self.seen

    def part(self, bucket: Bucket, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where these of the bucket's elements are written, and where the parameters read them."""
        return self.written[bucket][start:stop], self.seen[bucket][start:stop]

    def is_gathered(self, bucket: Bucket) -> bool:
        return bucket in self._gathered

    def gather(self, bucket: Bucket) -> None:
        """This rank's shard of the bucket has been updated."""
        if bucket in self._gathered:
            self.gathers.start(bucket, self.written[bucket])

    def end_update(self) -> None:
        # The writes went past autograd, which must still notice a graph that holds the old weights.
        torch.autograd.graph.increment_version(self._homes.parameters())
        self._writes = self._write_counts()
        if self._blocks:
            self._barrier()
        if self._homes.away:
            self.synchronize()
            self._homes.copy_out()
        self._snapshots = {}
        self.gathers.leave_in_flight()

    @property
    def overlaps(self) -> bool:
        return self.gathers.overlap and bool(self._gathered)

    def synchronize(self) -> None:
        self.gathers.synchronize()

    def refresh(self) -> None:
        """Make `seen` show what this rank's 16-bit parameters hold now. Needs no other rank's call."""
        self.synchronize()
        self._homes.show_data()

    def release(self, copy: bool) -> None:
        """With `copy`, each parameter gets a storage of its own again."""
        self.gathers.close()
        if copy:
            self._homes.release()

    def snapshots_for_child(self) -> list[Snapshot]:
        """Before a fork: the child must get finished weights that stay as they are.

        Children that are forked between two steps share one copy, as they would in plain PyTorch.
        """
        if self._device.type == "cpu":
            self.synchronize()
        snapshots = self._snapshots
        for mapping in filter(None, set(map(mapping_of, self.seen.values()))):
            if mapping not in snapshots or not snapshots[mapping].is_current():
                snapshots[mapping] = Snapshot(mapping)
        return list(snapshots.values())
