"""CPU ranks on one host, reducing each other's buffers where they lie."""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch

from gradslab.comm.control import Control
from gradslab.comm.memory import CommonBlock, share_one_each
from gradslab.comm.mesh import SharedMemoryUnavailable
from gradslab.comm.protocol import Collective, Work
from gradslab.comm.worker import Worker

Copies = list[torch.Tensor]
"""The same tensor in each local rank's memory, in rank order."""

Action = Callable[[list[Copies], int], float | None]
"""Gets the copies of a slice of each rank's shard, and where in the shards those slices start."""

_CHUNK_BYTES = 256 << 10
_STAGING_BYTES = 8 << 20


def sum_into(sources: Copies, targets: Sequence[int], scale: float, measure: bool = False) -> float | None:
    """Write the scaled sum of `sources` over those at the `targets` positions, one cached chunk at a time.

    With `measure`, returns the result's sum of squares.
    """
    first, narrow = targets[0], sources[0].itemsize < 4
    others = [k for k in range(len(sources)) if k != first]
    squares = 0.0
    for chunks in zip(*(source.split(_CHUNK_BYTES // source.itemsize) for source in sources), strict=True):
        total = chunks[first].float() if narrow else chunks[first]
        for k in others:
            total.add_(chunks[k])
        if scale != 1:
            total.mul_(scale)
        for k in targets if narrow else targets[1:]:
            chunks[k].copy_(total)
        if measure and not narrow:
            squares += torch.dot(total, total).item()
    return squares if measure and not narrow else None


class HostMemory:
    """Tensors that a host's ranks can all reach. Built by all ranks together, or refused on all."""

    def __init__(self, control: Control, timeout: timedelta) -> None:
        self._control = control
        self.mesh = control.new_mesh(timeout)
        self._staging = share_one_each(control.gather_json, self.mesh, _STAGING_BYTES)
        self._regions: list[Copies] = []

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        try:
            region = share_one_each(self._control.gather_json, self.mesh, max(numel, 1) * dtype.itemsize)
        except SharedMemoryUnavailable as reason:
            warnings.warn(f"No shared memory for a buffer ({reason}): copying it in and out.", stacklevel=2)
            return torch.zeros(numel, dtype=dtype, device="cpu")
        self._regions.append(region)
        return region[self.mesh.position].view(dtype)[:numel]

    def _copies(self, tensor: torch.Tensor) -> Copies | None:
        for region in self._regions:
            start = tensor.data_ptr() - region[self.mesh.position].data_ptr()
            if 0 <= start <= region[0].numel() - tensor.nbytes:
                return [block[start : start + tensor.nbytes].view(tensor.dtype) for block in region]
        return None

    def between_barriers(self, tensor: torch.Tensor, action: Action) -> float | None:
        """Run `action` while every local rank lends its copy of `tensor`."""
        ranks, me = self._control.size, self.mesh.position

        def guarded(shards: list[Copies], start: int) -> float | None:
            self.mesh.barrier()
            result = action(shards, start)
            self.mesh.barrier()
            return result

        if (copies := self._copies(tensor)) is not None:
            return guarded(
                [list(row) for row in zip(*(c.tensor_split(ranks) for c in copies), strict=True)], 0
            )
        # A tensor from elsewhere passes through the staging area, a slice of every shard at a time.
        own, width = tensor.tensor_split(ranks), _STAGING_BYTES // tensor.itemsize // ranks
        areas = [block.view(tensor.dtype) for block in self._staging]
        for start in range(0, own[0].numel(), width):
            pieces = [shard[start : start + width] for shard in own]
            shards = [[area[r * width :][: len(piece)] for area in areas] for r, piece in enumerate(pieces)]
            for piece, staged in zip(pieces, shards, strict=True):
                staged[me].copy_(piece)
            guarded(shards, start)
            for piece, staged in zip(pieces, shards, strict=True):
                piece.copy_(staged[me])
        return None

    def close(self) -> None:
        self.mesh.close()
        self._regions, self._staging = [], []


class ShmCollective(Collective):
    name = "shm"
    keeps_foreign_shards = True

    def __init__(self, control: Control, timeout: timedelta) -> None:
        self._control, self._rank = control, control.rank
        self._memory = HostMemory(control, timeout)
        self._worker = Worker(torch.device("cpu"))

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._memory.allocate(numel, dtype)

    def common_block(self, size: int) -> CommonBlock:
        """Memory that the host holds once. No operation may be in flight."""
        return CommonBlock(self._control.gather_json, self._memory.mesh, size)

    def _submit(self, tensor: torch.Tensor, passes: int, action: Action) -> Work:
        self.bytes_sent += passes * tensor.nbytes * (self._control.size - 1) // self._control.size
        return self._worker.submit(lambda: self._memory.between_barriers(tensor, action))

    def all_reduce(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        me = self._rank
        targets = [me, *(k for k in range(self._control.size) if k != me)]
        return self._submit(tensor, 2, lambda shards, _: sum_into(shards[me], targets, scale))

    def reduce_scatter(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        me = self._rank
        return self._submit(tensor, 1, lambda shards, _: sum_into(shards[me], [me], scale, measure=True))

    def all_gather(self, tensor: torch.Tensor) -> Work:
        def fetch(shards: list[Copies], start: int) -> None:
            for owner, copies in enumerate(shards):
                if owner != self._rank:
                    copies[self._rank].copy_(copies[owner])

        return self._submit(tensor, 1, fetch)

    def close(self) -> None:
        self._worker.close()
        self._memory.close()
