"""Which back end and which device a process group uses on this rank."""

import os
import weakref

import torch
import torch.distributed as dist

from gradslab import _torch

_chosen: "weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device]" = weakref.WeakKeyDictionary()


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """The back end that serves `device` in `group`; empty if none does."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((name for kind, _, name in pairs if kind == device.type), "")


def set_rank_device(default_group: dist.ProcessGroup, device: torch.device) -> None:
    _chosen[default_group] = device


def group_device(group: dist.ProcessGroup, hint: torch.device | None = None) -> torch.device:
    """Where small messages must live to travel through `group`. `hint` is a device that this rank uses."""
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator()
    if accelerator is None or backend_name(group, cpu):
        return cpu
    for device in (hint, _known_device()):
        if device is not None and device.type == accelerator.type:
            return device
    return torch.device(accelerator.type, _likely_index(accelerator))


def rank_device(group: dist.ProcessGroup) -> torch.device:
    """Where this rank computes, as far as can be told without a model."""
    return _known_device() or group_device(group)


def _known_device() -> torch.device | None:
    default = _torch.default_group()
    return None if default is None else _chosen.get(default, default.bound_device_id)


def _likely_index(accelerator: torch.device) -> int:
    """A script that never sets its device has 0 as the current one on every rank, and nothing there."""
    current, local_rank = torch.accelerator.current_device_index(), int(os.environ.get("LOCAL_RANK", 0))
    if current or not 0 < local_rank < torch.accelerator.device_count():
        return current
    module = torch.get_device_module(accelerator)
    return 0 if module.max_memory_allocated(0) > module.max_memory_allocated(local_rank) else local_rank
