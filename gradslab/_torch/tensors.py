"""Tensors' insides, and operations on many at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange data and device. Each object keeps its class and attributes, and the first its hooks."""
    torch._C._swap_tensor_impl(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The very object, where `to_local()` would give a view."""
    return dtensor._local_tensor


def dtensor_over(local: torch.Tensor, like: Any) -> torch.Tensor:
    """With `like`'s mesh, shape and placements, and `local` itself as its local tensor."""
    spec = like._spec
    if local.dtype != like.dtype:
        spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return type(like)(local, spec, requires_grad=False)


def tensors_in(value: Any) -> Iterable[torch.Tensor]:
    leaves = (value,) if isinstance(value, torch.Tensor) else torch.utils._pytree.tree_leaves(value)
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def move_tensors(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def write_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place operation on the tensor or any of its views."""
    return tensor._version


def unseen_by_autograd(tensors: Sequence[torch.Tensor]) -> Any:
    """A context in which writes to them do not count."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def total_write_count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(attrgetter("_version"), tensors))


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Give a slice of another storage a copy of its bytes, which all its tensors follow, if torch can."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(former := storage.clone())
    vars(storage)["former"] = former  # a NumPy array may still point there
    return True


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage, offset, shape, strides and type say all about its values."""
    special = tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and torch._C._has_storage(tensor)


def runs_on_the_cpu_instead(operator: str, device: torch.device) -> bool:
    """Whether a back end has kernels, but not this one. torch_npu then copies to the CPU and back."""
    key = torch._C._dispatch_key_for_device(device.type)

    def has_kernel(name: str) -> bool:
        try:
            return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
        except RuntimeError:  # no such operator
            return False

    return hasattr(torch, operator) and has_kernel("mm") and not has_kernel(operator)


def is_pointwise(name: str) -> bool:
    """Whether the operator of that name computes each element from the same element of its operands."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = () if packet is None else packet.overloads()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_each(tensors: Sequence[torch.Tensor]) -> None:
    if filled := [tensor for tensor in tensors if tensor.numel()]:
        torch._foreach_zero_(filled)


def _by_dtype(tensors: Sequence[torch.Tensor]) -> dict[torch.dtype, list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups


def multiply_each(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """By a 0-dim tensor on their device, in one launch for each type of 32 bits or more."""
    if factor.is_cpu:
        for tensor in tensors if (number := factor.item()) != 1 else ():
            tensor.mul_(number)
        return
    for dtype, alike in _by_dtype(tensors).items():
        if dtype.itemsize >= 4:
            torch._foreach_mul_(alike, factor.to(dtype))
            continue
        for tensor in alike:  # a factor with no dimension would be rounded to 16 bits, perhaps to zero
            torch.atleast_1d(tensor).mul_(factor.view(1))


def norm_of_each(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """In fp32 or wider, in one launch for each type, and so in no particular order."""
    norms: list[torch.Tensor] = []
    for dtype, alike in _by_dtype(tensors).items():
        norms += torch._foreach_norm(alike, order, dtype=torch.float32 if dtype.itemsize < 4 else None)
    return norms
