"""Process groups and their collectives."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

DEFAULT_TIMEOUT = timedelta(minutes=30)


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def process_groups() -> list[dist.ProcessGroup]:
    """All that this rank belongs to."""
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []


def store_from_environment(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """As `init_process_group` finds it. torch_npu_run patches this name, not `dist.rendezvous`."""
    return next(dist.distributed_c10d.rendezvous("env://", rank, size, timeout=timeout))[0]


def abort_process_groups() -> None:
    """Like `destroy_process_group`, without finishing their work or waiting for other ranks."""
    getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)()


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return DEFAULT_TIMEOUT


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def collectives_started_anywhere() -> int | None:
    """Over all process groups; None if a back end does not count them."""
    try:
        return sum(map(collectives_started, dist.distributed_c10d._world.pg_map))
    except (AttributeError, RuntimeError):
        return None


def new_gloo(group: dist.ProcessGroup, name: str, timeout: timedelta) -> Any:
    """gloo connections among `group`'s ranks. Unlike `new_group`, other ranks need not take part."""
    store = dist.PrefixStore(f"gradslab/{name}", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def reduce_scatter(output: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, whole, group=group, async_op=True)


def all_gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup | None) -> Any:
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(whole, part, group=group, async_op=True)
