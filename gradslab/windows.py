"""Where a rank's elements lie in a whole tensor: a DTensor's local part, and a flat run as boxes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradslab.errors import UsageError
from gradslab.shards import Extent


class Box(NamedTuple):
    """A view of elements, and the index of its first in the whole tensor."""

    offset: tuple[int, ...]
    view: torch.Tensor


class Window(NamedTuple):
    """The box of a tensor of `shape` that a rank's local tensor is."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any, what: str = "A parameter") -> "Window":
        shape = tuple(tensor.shape)
        if not hasattr(tensor, "device_mesh"):
            return cls(shape, (0,) * len(shape), shape)
        if any(type(each).__name__ not in ("Shard", "Replicate") for each in tensor.placements):
            raise UsageError(
                f"{what} is a DTensor with the placements {tensor.placements}. Only Shard and Replicate can "
                "be saved: redistribute it."
            )
        (chunk,) = tensor.__create_chunk_list__()
        return cls(shape, tuple(chunk.offsets), tuple(chunk.sizes))

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(self.offset, self.sizes, strict=True))]


def _runs(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and sizes of the boxes that make up a row-major run, in its order."""
    if not shape and start < stop:
        yield [], []
    row_length = math.prod(shape[1:])
    while shape and start < stop:
        row, inside = divmod(start, row_length)
        if rows := 0 if inside else (stop - start) // row_length:
            yield [row] + [0] * (len(shape) - 1), [rows, *shape[1:]]
            start += rows * row_length
        else:
            end = min(row_length, inside + stop - start)
            yield from (([row, *at], [1, *sizes]) for at, sizes in _runs(shape[1:], inside, end))
            start += end - inside


def boxes(flat: torch.Tensor, extent: Extent, origin: Sequence[int]) -> list[Box]:
    """Views of `flat`, which holds that extent of a local tensor whose first element is at `origin`."""
    order, found, used = extent.dim_order, [], 0
    back = [order.index(dim) for dim in range(len(order))]
    for at, sizes in _runs(
        [extent.shape[dim] for dim in order], extent.offset, extent.offset + extent.length
    ):
        view = flat[used : (used := used + math.prod(sizes))].view(sizes).permute(back)
        found.append(Box(tuple(at[place] + origin[dim] for dim, place in enumerate(back)), view))
    return found


def clipped(box: Box, offset: Sequence[int], sizes: Sequence[int]) -> Box | None:
    """What of `box` lies inside another, if anything."""
    view, first = box.view, tuple(map(max, box.offset, offset))
    for dim, start in enumerate(first):
        length = min(box.offset[dim] + box.view.shape[dim], offset[dim] + sizes[dim]) - start
        if length <= 0:
            return None
        view = view.narrow(dim, start - box.offset[dim], length)
    return Box(first, view)


def copy_overlap(target: Box, source: Box) -> None:
    inside = clipped(target, source.offset, source.view.shape)
    given = clipped(source, target.offset, target.view.shape)
    if inside is not None and given is not None:
        inside.view.copy_(given.view)
