"""Host memory for an asynchronous save's copy of the state."""

import mmap
from contextlib import suppress

import torch

from gradslab.checkpoint.chunks import Chunk
from gradslab.tensors import round_up

BLOCK_BYTES = 64 << 20
"""A power of two, since torch rounds every pinned allocation up to one."""
_ALIGNMENT = 64


def _host_bytes(count: int, pinned: bool) -> torch.Tensor:
    if pinned or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    memory = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Small pages' faults would cost more than the first copy.
    return torch.frombuffer(memory, dtype=torch.uint8)


class Staging:
    """It is reused: fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []

    @torch.no_grad()
    def copy(self, chunks: list[Chunk]) -> list[Chunk]:
        """The same elements in host memory. A chunk that crosses the end of a block is cut there."""
        devices = {chunk.data.device for chunk in chunks if not chunk.data.is_cpu}
        self._reserve(sum(round_up(chunk.data.nbytes, _ALIGNMENT) for chunk in chunks), pinned=bool(devices))
        copies, position = [], 0
        for chunk in chunks:
            start, data = chunk.start, chunk.data
            if not len(data):
                copies.append(chunk._replace(data=data.cpu()))
            while len(data):
                block, offset = divmod(position, BLOCK_BYTES)
                slot = self._blocks[block][offset : offset + data.nbytes].view(data.dtype)
                count = len(slot)
                copies.append(chunk._replace(start=start, data=slot.copy_(data[:count], non_blocking=True)))
                start, data, position = (
                    start + count,
                    data[count:],
                    position + round_up(slot.nbytes, _ALIGNMENT),
                )
        for device in devices:
            torch.accelerator.synchronize(device)
        return copies

    def _reserve(self, size: int, pinned: bool) -> None:
        held = sum(map(len, self._blocks))
        if held >= size:
            return
        del self._blocks[held // BLOCK_BYTES :]  # Only the last block may be a short one.
        for start in range(len(self._blocks) * BLOCK_BYTES, size, BLOCK_BYTES):
            self._blocks.append(_host_bytes(min(BLOCK_BYTES, 1 << (size - start - 1).bit_length()), pinned))
