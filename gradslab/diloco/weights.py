"""A replica's own weights, wherever its wrapper and its optimizers keep them."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor
from gradslab.ddp.handle import Reducer
from gradslab.ddp.structure import (
    averaged_parameters,
    ignored_names,
    rank_local_parameters,
    replicated_parameters,
)
from gradslab.errors import UsageError
from gradslab.optim.distributed import DistributedOptimizer
from gradslab.shards import Extent, Shard
from gradslab.tensors import flat_view

Visit = Callable[[int, Shard, bool], object]
"""Gets a parameter's index, this rank's elements of it, and whether no earlier rank has the same ones."""


def check_model(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model is a {type(module).__name__}. Pass one torch.nn.Module.")
    own = rank_local_parameters(module)
    for name, parameter in module.named_parameters():
        if is_dtensor(parameter) or parameter.is_complex() or _torch.plain_name(name) in own:
            raise UsageError(
                f"DiLoCo cannot share {name}, which is a DTensor, complex, or on DDP's ignore list. Use "
                "LocalDDP for such a model."
            )
    if not any(p.requires_grad and (nn.parameter.is_lazy(p) or p.numel()) for p in module.parameters()):
        raise UsageError("The model has no weights to train, so DiLoCo has nothing to share. Unfreeze some.")


class OwnWeights:
    """Parameters go by their index among those that were trained when the model was wrapped."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._rank = reducer, reducer.control.rank
        named = {name: p for name, p in averaged_parameters(reducer.module).items() if p.requires_grad}
        self.names, self.parameters = list(named), list(named.values())
        self.extents = [Extent.whole(parameter) for parameter in self.parameters]
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        everything = replicated_parameters(reducer.module)
        self.frozen = {name: p for name, p in everything.items() if id(p) not in self.index_of}
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in named.values()) else torch.float32
        self._optimizers: list[weakref.ref[DistributedOptimizer]] = []
        """The latest to step comes first."""

    def note(self, optimizer: torch.optim.Optimizer) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            others = (each for each in self._optimizers if each() not in (None, optimizer))
            self._optimizers = [weakref.ref(optimizer), *others]

    def check_still_frozen(self) -> None:
        if name := next((name for name, p in self.frozen.items() if p.requires_grad), None):
            raise UsageError(
                f"{name} was frozen when DiLoCo wrapped the model, so the replicas do not share its changes. "
                "Wrap the model with it unfrozen, and freeze it afterwards for as long as it is to rest."
            )

    def buffers(self) -> list[torch.Tensor]:
        """The persistent ones. The others are caches."""
        module = self._reducer.module
        ignored = ignored_names(module)
        found = (
            getattr(owner, name, None)
            for prefix, owner in module.named_modules()
            for name in _torch.persistent_buffer_names(owner)
            if _torch.plain_name(f"{prefix}.{name}").lstrip(".") not in ignored
        )
        return list({id(buffer): buffer for buffer in found if buffer is not None}.values())

    def is_first_holder(self, sharded: bool) -> bool:
        reducer = self._reducer
        return self._rank < ((reducer.collective.group_size or reducer.control.size) if sharded else 1)

    def is_sharded(self, parameter: torch.Tensor) -> bool:
        return self._reducer.weight_shard(parameter) is not None

    @contextmanager
    def held(self, parameter: torch.Tensor, writes: bool = False) -> Iterator[Shard]:
        """This rank's elements as the model has them. After writing, all ranks call `written`."""
        if (shard := self._reducer.weight_shard(parameter)) is not None:
            yield shard
        else:
            with flat_view(parameter, writes) as flat:
                yield Shard(flat, Extent.whole(parameter))

    def written(self) -> None:
        self._reducer.weights_written()

    def visit_rounded(self, indices: Collection[int], visit: Visit, writes: bool) -> None:
        """The model's weights. A master outlives such a write if the weight is put back before a step."""
        for index in indices:
            with self.held(parameter := self.parameters[index], writes) as shard:
                visit(index, shard, self.is_first_holder(self.is_sharded(parameter)))

    def visit_exact(self, indices: Collection[int], visit: Visit, writes: bool) -> None:
        """Masters where there are any. Called by all ranks of the replica."""

        def visit_updated(parameter: torch.Tensor, shard: Shard, sharded: bool) -> None:
            visit(self.index_of[id(parameter)], shard, self.is_first_holder(sharded))

        rest = [self.parameters[index] for index in indices]
        for optimizer in filter(None, (each() for each in self._optimizers)):
            rest = optimizer.visit_weights(rest, visit_updated, writes) if rest else rest
        self.visit_rounded([self.index_of[id(parameter)] for parameter in rest], visit, writes)
        if rest and writes:
            self.written()
