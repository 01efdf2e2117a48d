"""The ranks that save or load together."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab.agreement import run_on_all_ranks
from gradslab.ddp.coordinator import begin_call
from gradslab.errors import CheckpointError
from gradslab.groups import backend_name, group_device
from gradslab.runtime import all_gather_json, resolve_group, wait_for_peers


def _device_of(model: Any) -> torch.device:
    """The first accelerator that holds a part of the model, else the CPU."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    devices = (tensor.device for tensor in tensors)
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


class Team:
    """The ranks of a process group; a single process where there is none."""

    def __init__(self, group: dist.ProcessGroup | None, context: str, model: Any = None) -> None:
        """`context` begins the message of an unexpected error. Messages that need a device use `model`'s."""
        self.group = resolve_group(group)
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        self.device = _device_of(model)
        self._run = partial(run_on_all_ranks, catch=(Exception,), raise_as=CheckpointError, context=context)
        begin_call(self.group, context, self.device)

    def gather(self, value: Any) -> list[Any]:
        return all_gather_json(value, self.group, self.device)

    @property
    def bulk_device(self) -> torch.device:
        """Where `broadcast` takes its tensor."""
        if self.group is None or backend_name(self.group, self.device):
            return self.device
        return group_device(self.group, self.device)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        wait_for_peers(self.group, lambda: dist.broadcast(tensor, group=self.group, group_src=source))

    def run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        return self._run(self.gather, step)

    def run_on_first(self, step: Callable[[], Any]) -> Any:
        return self._run(lambda value: self.gather(value)[:1], step if self.rank == 0 else lambda: None)[0]
