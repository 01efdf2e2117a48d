"""The tensor-parallel ranks: who else holds each element, and the few messages along that axis."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import LocalPart, is_split, ranks_of, replicas
from gradslab.errors import UsageError
from gradslab.runtime import wait_for_peers


def group_of(device_mesh: Any, process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The data-parallel ranks, from whichever was given."""
    if device_mesh is None:
        return process_group
    if process_group is not None:
        raise UsageError("Both process_group and device_mesh name the ranks. Give one of them.")
    if getattr(device_mesh, "ndim", None) != 1:
        raise UsageError(
            f'device_mesh is {device_mesh}. Give the one axis to average over, as in mesh["dp"].'
        )
    return device_mesh.get_group()


class TensorParallel:
    """Built from the parameters that data parallelism keeps equal. With no DTensor, it is one rank."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.mesh: Any = next((p.owner.device_mesh for p in parameters if type(p) is LocalPart), None)
        self.size = 1 if self.mesh is None else self.mesh.size()
        self.groups = [] if self.mesh is None else [g for g in self.mesh.get_all_groups() if g.size() > 1]

    def check(self, named: Mapping[str, nn.Parameter], data_parallel: dist.ProcessGroup | None) -> None:
        peers = set(dist.get_process_group_ranks(data_parallel)) if data_parallel else set()
        for name, part in named.items():
            if type(part) is not LocalPart:
                continue
            if len(peers & ranks_of(part.owner.device_mesh)) > 1:
                raise UsageError(
                    f"Parameter {name} is a DTensor over ranks that would also average it. For tensor "
                    'parallelism, name the other axis, as in device_mesh=mesh["dp"]. Do not wrap a model '
                    "that FSDP has sharded; put experts on DDP's ignore list."
                )
            if part.owner.device_mesh != self.mesh or any(p.is_partial() for p in part.owner.placements):
                raise UsageError(
                    f"Parameter {name} is on another mesh than the first DTensor, or is a partial sum. Shard "
                    "or replicate all of them on one mesh."
                )

    def copies(self, parameter: nn.Parameter) -> int:
        """How often the axis repeats an element. A plain parameter is taken to be replicated."""
        if type(parameter) is not LocalPart:
            return self.size
        own = parameter.owner.device_mesh
        spans = self.mesh is None or own == self.mesh or ranks_of(self.mesh) <= ranks_of(own)
        return replicas(parameter) * (1 if spans else self.size)

    def is_first_copy(self, parameter: nn.Parameter) -> bool:
        """Whether this is the first of the ranks that `copies` counts."""
        place = () if self.mesh is None else self.mesh.get_coordinate()
        if type(parameter) is not LocalPart:
            return not any(place)
        return not any(
            at for at, how in zip(place, parameter.owner.placements, strict=True) if how.is_replicate()
        )

    def gather(self, value: torch.Tensor) -> torch.Tensor:
        """All ranks' values, in a row. A device is not waited for."""
        row = value.view(1)
        for group in self.groups:
            part, row = row, row.new_empty(group.size() * len(row))
            wait_for_peers(group, partial(_gather, row, part, group))
        return row

    def broadcast(self, parameters: Iterable[nn.Parameter]) -> None:
        """Give the ranks the first one's values of all that is not split."""
        for parameter in parameters if self.groups else ():
            if not is_split(parameter):
                values = parameter.data.contiguous()
                for group in self.groups:
                    wait_for_peers(group, partial(dist.broadcast, values, group=group, group_src=0))
                parameter.data.copy_(values)


def _gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> None:
    _torch.all_gather(whole, part, group).wait()
