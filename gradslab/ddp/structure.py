"""Notices parameters that were replaced, added, cast or moved after wrapping."""

from itertools import chain
from operator import attrgetter

import torch
from torch import nn

from gradslab import _torch
from gradslab.tensors import dtype_name, memory_order

SMALLEST_TABLE = 1 << 18
"""Elements. A smaller table has too little to save for the extra exchange about its rows."""


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that can have gradients, tied ones once."""
    return {
        _torch.plain_name(name): parameter
        for name, parameter in module.named_parameters()
        if parameter.is_floating_point() or parameter.is_complex()
    }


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
    return f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}{order} on {tensor.device.type}"


class Structure:
    """The usual check compares identities and addresses only; names and types are read when those differ."""

    def __init__(self, module: nn.Module, named: dict[str, nn.Parameter], sharded: bool = False) -> None:
        """A `sharded` parameter's address changes with each gather."""
        self._module, self._named = module, named
        self._mark = attrgetter("dtype", "shape", "device") if sharded else torch.Tensor.data_ptr
        self._parameters = list(named.values())
        self._kinds = [(describe(p), p.device) for p in self._parameters]
        self._remember()

    def _remember(self) -> None:
        modules = list(self._module.modules())
        tables = (table for module in modules for table in _torch.member_tables(module))
        self._tables = [table for table in tables if isinstance(table, dict)]  # TorchScript's are fixed
        self._members = list(chain.from_iterable(map(dict.values, self._tables)))  # keeps their ids taken
        self._state = self._current_state()
        self._buffer_places = [(m, name) for m in modules for name in _torch.persistent_buffer_names(m)]

    def _current_state(self) -> tuple[list[int], list[object]]:
        members = chain.from_iterable(map(dict.values, self._tables))
        with _torch.without_subclass_hooks():
            return list(map(id, members)), list(map(self._mark, self._parameters))

    def buffers(self) -> list[torch.Tensor]:
        """The persistent buffers, such as BatchNorm's statistics. The others are caches."""
        found = (getattr(module, name, None) for module, name in self._buffer_places)
        return [buffer for buffer in found if buffer is not None]

    def change(self) -> str | None:
        """What has been done to the parameters, as the start of a sentence."""
        if self._current_state() == self._state:
            return None
        if (change := self._find_change()) is None:
            self._remember()
        return change

    def _find_change(self) -> str | None:
        now = named_parameters(self._module)
        old_ids, new_ids = set(map(id, self._parameters)), set(map(id, now.values()))
        for (name, parameter), (kind, device) in zip(self._named.items(), self._kinds, strict=True):
            if id(parameter) not in new_ids:
                return f"Parameter {name} was replaced or removed"
            if (describe(parameter), parameter.device) != (kind, device):
                return f"Parameter {name} was cast or moved, from {kind} to {describe(parameter)},"
        return next((f"Parameter {name} was added" for name, p in now.items() if id(p) not in old_ids), None)
