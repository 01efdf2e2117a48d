"""Checksums of tensors' bits. The passes over the data run on the tensors' device."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any

import torch

from gradslab.device import Readback
from gradslab.tensors import as_bytes

_ROW = 1021
"""Words. With an even count, the changed sign bits of a negated tensor would cancel."""
_BATCH_BYTES = {True: 1 << 20, False: 64 << 20}
"""By `is_cpu`: how much is copied together, to stay in the cache or to save launches."""
_MOST_READ = 1 << 16
_SCATTER = 0x2545F491


def _fold(data: torch.Tensor) -> list[torch.Tensor]:
    """Bytes in, fewer bytes out. Sums by row and by column notice a permutation too."""
    whole = len(data) - len(data) % (4 * _ROW)
    if not whole:
        return [data]
    aligned = data[:whole] if data.storage_offset() % 4 == 0 else data[:whole].clone()
    grid = aligned.view(torch.int32).view(-1, _ROW)
    return [data[whole:], *(as_bytes(grid.sum(dim, dtype=torch.int32)) for dim in (0, 1))]


@cache
def _multipliers(bits: int, device: torch.device) -> torch.Tensor:
    places = torch.arange(1, 1 + (1 << bits), dtype=torch.int32, device=device).mul_(_SCATTER)
    return places * places + places + 1


def additive_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """One int32 on the tensor's device. The difference of two is a checksum of what has changed."""
    parts = _fold(as_bytes(tensor))
    folded = parts[0] if len(parts) == 1 else torch.cat(parts)
    multipliers = _multipliers(len(folded).bit_length(), tensor.device)
    return (folded * multipliers[: len(folded)]).sum(dtype=torch.int32)


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    batch: list[torch.Tensor] = []
    size = 0
    for data in map(as_bytes, tensors):
        if len(data) >= (limit := _BATCH_BYTES[data.is_cpu]) // 2:
            yield data
            continue
        if size + len(data) > limit:
            yield torch.cat(batch)
            batch, size = [], 0
        batch.append(data)
        size += len(data)
    if batch:
        yield torch.cat(batch)


def _crcs(data: Any, sizes: Iterable[int]) -> list[int]:
    return [zlib.crc32(data[start:stop]) for start, stop in pairwise(accumulate(sizes, initial=0))]


class LateChecksums:
    """To be read once the device has got that far."""

    def __init__(self, folded: list[list[torch.Tensor]]) -> None:
        self._sizes = [sum(map(len, parts)) for parts in folded]
        self._readback = Readback(torch.cat(list(chain(*folded))))

    @classmethod
    def of_each(cls, tensors: Iterable[torch.Tensor]) -> "LateChecksums":
        return cls([_fold(as_bytes(tensor)) for tensor in tensors])

    @classmethod
    def of_all(cls, tensors: Iterable[torch.Tensor]) -> "LateChecksums":
        """A single one, in a few launches however many the tensors are."""
        parts = [part for batch in _batches(tensors) for part in _fold(batch)]
        return cls([parts if sum(map(len, parts)) < _MOST_READ else _fold(torch.cat(parts))])

    def ready(self) -> bool:
        return self._readback.ready()

    def get(self) -> list[int]:
        return _crcs(bytes(self._readback.get()), self._sizes)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """One for each tensor. Waits once for each device."""
    found: dict[int, int] = {}
    for device in {tensor.device for tensor in tensors}:
        here = {index: tensor for index, tensor in enumerate(tensors) if tensor.device == device}
        folded = [_fold(as_bytes(tensor)) for tensor in here.values()]
        data = torch.cat(list(chain(*folded))).cpu().numpy()
        found.update(zip(here, _crcs(data, (sum(map(len, parts)) for parts in folded)), strict=True))
    return [found[index] for index in range(len(tensors))]
