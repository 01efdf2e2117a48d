"""Tensors as flat runs of elements: the only thing that a checkpoint's data files hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradslab.errors import UsageError
from gradslab.tensors import dtype_name, flatten, memory_order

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
            f"{what} is sparse, quantized or a DTensor. Checkpoints hold plain dense tensors only."
        )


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
