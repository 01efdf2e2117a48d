"""How a tensor's elements lie in memory, flat forms of it, and products written into it."""

import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def operation_name(function: Any) -> str:
    """The method's or attribute's name, for a function seen by `__torch_function__`."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's strides, with any gaps closed."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def shaped_like(flat: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """The leading elements of `flat`, with `model`'s shape and memory order."""
    return flat.as_strided(model.shape, dense_strides(model))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Dimensions from outermost to innermost in memory."""
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    strides = dense_strides(tensor)
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))


def flatten(tensor: torch.Tensor, dim_order: Sequence[int]) -> torch.Tensor:
    """A view, when the tensor already lies in that order."""
    if list(dim_order) != sorted(dim_order):
        tensor = tensor.permute(tuple(dim_order))
    return tensor.detach().contiguous().view(-1)


@contextmanager
def flat_view(tensor: torch.Tensor, writes: bool) -> Iterator[torch.Tensor]:
    """The elements in memory order. A tensor with gaps gives a copy, which it takes back if that `writes`."""
    order = memory_order(tensor)
    yield (flat := flatten(tensor, order))
    if writes and flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(unflatten(flat, tensor.shape, order))


def unflatten(flat: torch.Tensor, shape: Sequence[int], dim_order: Sequence[int]) -> torch.Tensor:
    stored = flat.view([shape[dim] for dim in dim_order])
    return stored.permute([list(dim_order).index(dim) for dim in range(len(shape))])


def own_mapping(size: int, device: torch.device) -> mmap.mmap | None:
    """Host memory for a large tensor that will soon be freed; None where the usual allocator serves.

    In glibc's heap it would leave a hole that the process keeps.
    """
    wanted = device.type == "cpu" and size >= 1 << 20 and sys.platform == "linux"
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if wanted else None


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements' bytes in logical order; a view if the tensor is contiguous."""
    flat = tensor.detach().reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """As `copy_`, also into a cache that was made in inference mode, or an expanded tensor."""
    # An expanded tensor has one element for many positions, and cannot be written whole.
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach()[once].copy_(values[once])


def with_own_storage(place: torch.Tensor) -> torch.Tensor:
    """A dense view's memory, under a storage of just that size, whose users can be counted."""
    start = place.storage_offset() * place.itemsize
    storage = place.untyped_storage()[start : start + place.nbytes]
    return place.new_empty(0).set_(storage, 0, place.shape, place.stride())


@cache
def _multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device adds a product of 16-bit matrices to an fp32 one in one kernel, as CUDA does."""
    narrow, total = (
        torch.ones(8, 8, dtype=dtype, device=device),
        torch.ones(8, 8, dtype=torch.float32, device=device),
    )
    try:
        torch.addmm(total, narrow, narrow, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return bool((total == 9).all())


def add_product(left: torch.Tensor, right: torch.Tensor, target: torch.Tensor, adds: bool) -> None:
    """Writes or adds a matrix product to `target`, which may be of a wider type."""
    if target.dtype == left.dtype:
        target.addmm_(left, right, beta=int(adds))
    elif (
        target.dtype == torch.float32
        and target.is_contiguous()
        and _multiplies_into_fp32(target.device, left.dtype)
    ):
        torch.addmm(target, left, right, out_dtype=target.dtype, beta=int(adds), out=target)
    else:
        (target.add_ if adds else target.copy_)(left.mm(right))
