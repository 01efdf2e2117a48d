"""Keeps each parameter's data at its place in the flat weights, as far as users' own tensors allow.

In plain PyTorch a step writes to whatever `parameter.data` is, and to nothing else. So a tensor that has
been swapped out must keep its values, and one that the user still holds must follow the training.
"""

import warnings
from collections import Counter
from collections.abc import Collection
from itertools import compress
from operator import ne

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import LocalPart, leaf
from gradslab.device import is_capturing
from gradslab.tensors import shaped_like, with_own_storage


class Homes:
    """Parameters are known by their index."""

    def __init__(self, parameters: list[nn.Parameter], names: list[str]) -> None:
        self._parameters, self._names, self._leaves = parameters, names, list(map(leaf, parameters))
        self._places: dict[int, torch.Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        """Those in use at each place. They have just its size, so saving sees an ordinary tensor."""
        self._addresses: dict[int, int] = {}
        self.away: set[int] = set()
        """Those whose data is a tensor that the user holds. Each update is copied in and out."""
        self._captured = False

    def parameters(self) -> list[nn.Parameter]:
        return [self._leaves[index] for index in self._places]

    def add(self, flats: dict[int, torch.Tensor]) -> None:
        """Each flat tensor starts with its parameter's place, which has or will get the values."""
        for index, flat in flats.items():
            self._places[index] = shaped_like(flat, self._parameters[index])
        self._settle(flats)

    def moved(self) -> list[int]:
        """Those whose data has been replaced, by `parameter.data = ...` or share_memory_().

        Their former tensors are moved out of the way here, before any other rank can write to shared weights.
        """
        now = map(torch.Tensor.data_ptr, map(self._parameters.__getitem__, self._addresses))
        moved = compress(self._addresses, map(ne, now, self._addresses.values()))
        indices = [index for index in moved if self._parameters[index].numel()]
        for index in indices:
            self._vacate(index)
        return indices

    def copy_in(self, moved: Collection[int]) -> bool:
        """Before an update. Returns whether any place was written."""
        if not (indices := self.away.union(moved)):
            return False
        for index in moved:
            if self._storages.pop(index, None) is not None:
                warnings.warn(
                    f"The tensor that was the data of {self._names[index]} lies in the sharded weights, and "
                    "this step overwrites it. To keep it, keep a clone(), or use torch 2.13 or later.",
                    stacklevel=2,
                )
        _torch.copy_each([self._places[i] for i in indices], [self._parameters[i].data for i in indices])
        self._settle(indices)
        return True

    def show_data(self) -> None:
        """Between updates: copy 16-bit data to its place, where masters are compared with it."""
        wanted = self.away.union(self.moved()).difference(self._storages)
        narrow = [index for index in wanted if self._places[index].itemsize < 4]
        _torch.copy_each([self._places[i] for i in narrow], [self._parameters[i].data for i in narrow])

    def copy_out(self) -> None:
        """Once the updated weights are in."""
        _torch.copy_each([self._parameters[i].data for i in self.away], [self._places[i] for i in self.away])

    def _vacate(self, index: int) -> None:
        storage = self._storages.get(index)
        if storage is not None and (
            storage.data_ptr() != self._places[index].data_ptr()
            or not _torch.storage_users(storage)
            or _torch.move_to_own_memory(storage)
        ):
            del self._storages[index]

    def _settle(self, indices: Collection[int]) -> None:
        """Bring home those whose data nobody else can see."""
        # A captured graph goes on using the tensors that it saw.
        self._captured = self._captured or is_capturing(self._parameters[0].device)
        storages = {index: self._parameters[index].untyped_storage() for index in indices}
        several = any(_torch.storage_users(storage) > 1 for storage in storages.values())
        counted = self._parameters if several else []
        parts = [p for p in counted if type(p) is LocalPart]  # each shares its storage with its DTensor
        ours = Counter(id(p.untyped_storage()) for p in counted + parts)
        held = {
            index
            for index, storage in storages.items()
            if _torch.storage_users(storage) > max(ours[id(storage)], 1) or _is_in_other_processes(storage)
        }
        for index in indices:
            parameter, place = self._parameters[index], self._places[index]
            if index in held or (self._captured and index in self.away):
                self.away.add(index)
            else:
                self.away.discard(index)
                parameter.data = with_own_storage(place)
                self._storages[index] = parameter.untyped_storage()
            self._addresses[index] = parameter.data_ptr()
            del storages[index]  # frees the old data as it goes

    def release(self) -> None:
        """Give each parameter memory of its own again."""
        for index, storage in self._storages.items():
            parameter = self._parameters[index]
            if parameter.data_ptr() == self._places[index].data_ptr() and not (
                _torch.storage_users(storage) > 1 and _torch.move_to_own_memory(storage)
            ):
                parameter.data = parameter.data.clone()


def _is_in_other_processes(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and storage.is_shared()
