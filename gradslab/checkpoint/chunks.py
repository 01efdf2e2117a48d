"""Tensors as flat runs of elements: the only thing that a checkpoint's data files hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor
from gradslab.errors import UsageError
from gradslab.tensors import dtype_name, flatten, memory_order
from gradslab.windows import Window

DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}


class Chunk(NamedTuple):
    """Elements `start` to `start + len(data)` of the tensor `key`, counted in `dim_order`."""

    key: str
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    start: int
    data: torch.Tensor
    part_of: tuple[str, Window] | None = None
    """If that tensor is a DTensor's local one: the key of the whole, and the place in it."""

    def within(self, window: Window | None) -> "Chunk":
        if window is None:
            return self
        key = f"{self.key}@{','.join(map(str, window.offset))}"
        return self._replace(key=key, part_of=(self.key, window))

    @classmethod
    def whole(cls, key: str, tensor: torch.Tensor) -> "Chunk":
        check_storable(key, tensor)
        order = memory_order(tensor)
        return cls(key, tuple(tensor.shape), order, 0, flatten(tensor, order))


def check_storable(what: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise UsageError(f"{what} is on the meta device and has no values. Materialise it first.")
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"{what} belongs to a lazy module and has no shape yet. Run one forward first.")
    if tensor.layout != torch.strided or tensor.is_quantized or hasattr(tensor, "device_mesh"):
        raise UsageError(
            f"{what} is sparse, quantized or a DTensor. Checkpoints hold dense tensors, and DTensors only as "
            "weights, buffers and optimizer state that is placed as its parameter is."
        )


def own_elements(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local tensor, not a copy. Any other as it is."""
    return _torch.local_tensor(tensor) if is_dtensor(tensor) else tensor


def split_window(what: str, tensor: torch.Tensor) -> Window | None:
    """None unless it is a DTensor that is split. The answer is the same on all ranks of its mesh."""
    if not is_dtensor(tensor):
        return None
    window, mesh = Window.of(tensor, what), tensor.device_mesh  # type: ignore[attr-defined]
    sizes = zip(mesh.shape, tensor.placements, strict=True)  # type: ignore[attr-defined]
    return window if tensor.numel() and any(size > 1 and each.is_shard() for size, each in sizes) else None


def same_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return [dim for dim in first if shape[dim] > 1] == [dim for dim in second if shape[dim] > 1]


def raw_bytes(flat: torch.Tensor) -> memoryview:
    """The memory of a flat CPU tensor, not a copy."""
    if not flat.numel():
        return memoryview(bytearray())
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def share_out(replicated: list[Chunk], rank: int, size: int) -> list[Chunk]:
    """This rank's equal part, by bytes, of whole tensors that every rank holds."""
    total = sum(chunk.data.nbytes for chunk in replicated)
    low, high = total * rank // size, total * (rank + 1) // size
    mine, position = [], 0
    for chunk in replicated:
        count, width = math.prod(chunk.shape), chunk.data.element_size()
        first, last = max(0, (low - position) // width), min(count, (high - position) // width)
        if last - first == count > 0 or count == rank == 0:
            mine.append(chunk)
        elif last > first:
            mine.append(chunk._replace(start=first, data=chunk.data[first:last]))
        position += count * width
    return mine
