"""Which of a module's tensors the ranks keep equal, and whether any was replaced, added, cast or moved."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import LocalPart, leaf, local_part
from gradslab.tensors import dtype_name, memory_order

SMALLEST_TABLE = 1 << 18
"""Elements. A smaller table has too little to save for the extra exchange about its rows."""


def ignored_names(module: nn.Module) -> set[str]:
    """Of the parameters and buffers on torch's ignore list, which are each rank's own."""
    return {_torch.plain_name(name).lstrip(".") for name in _torch.names_that_ddp_ignores(module)}


def ignored_tensors(module: nn.Module) -> list[torch.Tensor]:
    """As the module has them, so a DTensor as itself."""
    names = ignored_names(module)
    named = chain(module.named_parameters(), module.named_buffers()) if names else ()
    return [tensor for name, tensor in named if _torch.plain_name(name) in names]


def _listed(module: nn.Module, named: Iterable[tuple[str, Any]], ignored: bool) -> dict[str, Any]:
    names, plain = ignored_names(module), ((_torch.plain_name(name), each) for name, each in named)
    return {name: local_part(each) for name, each in plain if (name in names) == ignored}


def _with_gradients(named: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {name: p for name, p in named.items() if p.is_floating_point() or p.is_complex()}


def replicated_parameters(module: nn.Module, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
    """Those that the ranks keep equal. Here and below, a DTensor is its `LocalPart`."""
    return _listed(module, module.named_parameters(remove_duplicate=remove_duplicate), ignored=False)


def replicated_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return _listed(module, module.named_buffers(), ignored=False)


def averaged_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The replicated parameters that can have gradients, tied ones once."""
    return _with_gradients(replicated_parameters(module))


def rank_local_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return _with_gradients(_listed(module, module.named_parameters(), ignored=True))


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """All that can have gradients. The rank-local ones come last, so the others' indices are the store's."""
    return averaged_parameters(module) | rank_local_parameters(module)


def sparse_tables(module: nn.Module, parameters: list[nn.Parameter]) -> list[int]:
    """The weights of embeddings that make sparse gradients."""
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    weights = {id(p) for layer in layers if layer.sparse for p in layer.parameters(recurse=False)}
    return [index for index, parameter in enumerate(parameters) if id(leaf(parameter)) in weights]


def lookup_tables(module: nn.Module, parameters: list[nn.Parameter]) -> list[int]:
    """The large parameters that only embeddings hold, so that a step touches few of their rows."""
    elsewhere = {
        id(parameter)
        for layer in module.modules()
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        for parameter in layer.parameters(recurse=False)
    }
    return [i for i, p in enumerate(parameters) if id(p) not in elsewhere and p.numel() >= SMALLEST_TABLE]


def describe(tensor: torch.Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" in memory order {memory_order(tensor)}"
    part = f" placed as {tensor.owner.placements}" if type(tensor) is LocalPart else ""
    return f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}{order} on {tensor.device.type}{part}"


def _address(parameter: nn.Parameter) -> int:
    return (parameter.data if type(parameter) is LocalPart else parameter).data_ptr()


class Structure:
    """The usual check compares identities and addresses only; names and types are read when those differ."""

    def __init__(
        self, module: nn.Module, named: dict[str, nn.Parameter], sharded: bool, any_rank_local: bool
    ) -> None:
        """A `sharded` parameter's address changes with each gather."""
        self._module, self._named = module, named
        self.any_rank_local = any_rank_local
        """Whether any rank has parameters of its own."""
        self._parameters = list(named.values())
        address: Any = _address if LocalPart in map(type, self._parameters) else torch.Tensor.data_ptr
        self._mark = attrgetter("dtype", "shape", "device") if sharded else address
        self._kinds = [(describe(p), p.device) for p in self._parameters]
        self._remember()

    def _remember(self) -> None:
        modules = list(self._module.modules())
        tables = (table for module in modules for table in _torch.member_tables(module))
        self._tables = [table for table in tables if isinstance(table, dict)]  # TorchScript's are fixed
        self._members = list(chain.from_iterable(map(dict.values, self._tables)))  # keeps their ids taken
        self._state = self._current_state()
        ignored = ignored_names(self._module)
        self._buffer_places = [
            (module, name)
            for prefix, module in self._module.named_modules()
            for name in _torch.persistent_buffer_names(module)
            if not ignored or _torch.plain_name(f"{prefix}.{name}").lstrip(".") not in ignored
        ]

    def _current_state(self) -> tuple[list[int], list[object]]:
        members = chain.from_iterable(map(dict.values, self._tables))
        with _torch.without_subclass_hooks():
            return list(map(id, members)), list(map(self._mark, self._parameters))

    def buffers(self) -> list[torch.Tensor]:
        """The persistent buffers, such as BatchNorm's statistics. The others are caches."""
        found = (getattr(module, name, None) for module, name in self._buffer_places)
        return [local_part(buffer) for buffer in found if buffer is not None]

    def change(self) -> str | None:
        """What has been done to the parameters, as the start of a sentence."""
        if self._current_state() == self._state:
            return None
        if (change := self._find_change()) is None:
            self._remember()
        return change

    def _find_change(self) -> str | None:
        now = averaged_parameters(self._module)
        old_ids, new_ids = set(map(id, self._parameters)), set(map(id, now.values()))
        for (name, parameter), (kind, device) in zip(self._named.items(), self._kinds, strict=True):
            if id(parameter) not in new_ids:
                return f"Parameter {name} was replaced or removed"
            if (describe(parameter), parameter.device) != (kind, device):
                return f"Parameter {name} was cast or moved, from {kind} to {describe(parameter)},"
        return next((f"Parameter {name} was added" for name, p in now.items() if id(p) not in old_ids), None)
