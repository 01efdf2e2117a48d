"""One parameter of a sharded model: this rank's slice of it, and what its data is at the moment.

No storage is ever freed under a tensor. A release only points the parameter elsewhere, and a view that
somebody still holds keeps its memory, stays the parameter's data, and so follows the training.
"""

import math
from collections.abc import Collection, Sequence
from enum import Enum

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.checksums import additive_checksum
from gradslab.shards import Extent, Shard
from gradslab.tensors import dense_strides, flatten, memory_order, unflatten


class WeightState(Enum):
    RELEASED = "The data is one NaN, expanded to the parameter's shape."
    GATHERED = "The data lies in its unit's gathered buffer."
    HELD = "The data is a whole tensor that the program can see, and may edit at any time."
    STALE = "It is such a tensor, and the slices have changed since."
    WHOLE = "The data is the parameter's own for good: it is empty, or the model is being detached."


class Former:
    """Shared with autograd, which goes on seeing a weight's old values after `.data` has been assigned."""

    values: torch.Tensor | None = None


class Weight:
    """Its methods need `_torch.raw_tensors()`."""

    def __init__(
        self, parameter: nn.Parameter, name: str, start: int, offset: int, shard: torch.Tensor
    ) -> None:
        """It begins at `start` in its flat buffer. `shard` is for its elements from `offset` on."""
        self.parameter, self.name, self.start = parameter, name, start
        self.shard = Shard(shard, Extent(offset, len(shard), tuple(parameter.shape), memory_order(parameter)))
        self.like = torch.empty_strided(
            parameter.shape, dense_strides(parameter), dtype=parameter.dtype, device="meta"
        )
        self.state = WeightState.HELD if parameter.numel() else WeightState.WHOLE
        self.storage: torch.UntypedStorage | None = None
        """While it is GATHERED. It has just the parameter's size, so saving sees an ordinary tensor."""
        self.former = Former()
        self.edits: torch.Tensor | None = None
        """By how much the program has changed the checksum. Ranks that edit alike get the same."""
        self._checksum: torch.Tensor | None = None
        self._kept: torch.Tensor | None = None
        """The checksum when the shard last had all edits, if known. Counting an edit does not keep it."""
        self._write_count = _torch.write_count(parameter)
        self._placeholder = shard.new_full((), math.nan).expand(parameter.shape)

    @property
    def is_changed(self) -> bool:
        """Whether it has been cast, moved or reshaped, which the next step refuses."""
        parameter, shard = self.parameter, self.shard.data
        return (parameter.shape, parameter.dtype, parameter.device) != (
            self.like.shape,
            shard.dtype,
            shard.device,
        )

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.like.shape, self.like.stride(), self.start)

    def value(self, flat: torch.Tensor) -> torch.Tensor:
        """Given the gathered buffer. The result does not count as a view that the program holds."""
        if self.is_current and not self.is_in_place:
            return unflatten(self._flat(), self.shard.extent.shape, self.shard.extent.dim_order)
        return self.view_in(flat)

    @property
    def is_in_place(self) -> bool:
        """Whether its data lies in the gathered buffer."""
        return self.parameter.untyped_storage() is self.storage

    def install(self, flat: torch.Tensor) -> None:
        if self.state is WeightState.RELEASED:
            like, first = self.like, self.start * flat.itemsize
            self.storage = flat.untyped_storage()[first : first + like.nbytes]
            self.parameter.data = flat.new_empty(0).set_(self.storage, 0, like.shape, like.stride())
            self.state, self._write_count = WeightState.GATHERED, _torch.write_count(self.parameter)

    def _flat(self) -> torch.Tensor:
        return flatten(self.parameter, self.shard.extent.dim_order)

    @property
    def is_current(self) -> bool:
        return self.state in (WeightState.GATHERED, WeightState.HELD) and not self.is_changed

    def checksum(self) -> torch.Tensor:
        return additive_checksum(self._flat())

    def watch(self, kept: bool) -> None:
        """Before code that may edit it through `.data`, which leaves no trace.

        `kept` says that the shard has all edits so far.
        """
        if self._checksum is None and self.is_current:
            self._checksum = self.checksum()
            self._kept = self._checksum if kept else None

    def own_slice(self) -> torch.Tensor | None:
        """This rank's part of the data, if that may be newer than the shard."""
        extent = self.shard.extent
        return self._flat()[extent.offset :][: extent.length] if extent.length and self.is_current else None

    def count_edits(self) -> None:
        before, self._write_count = self._write_count, _torch.write_count(self.parameter)
        if not self.is_current or (self._checksum is None and before == self._write_count):
            return
        now = self.checksum()
        change, self._checksum = now if self._checksum is None else now - self._checksum, now
        self.edits = change if self.edits is None else self.edits + change

    def mark_kept(self) -> None:
        if self.state in (WeightState.GATHERED, WeightState.HELD):
            self.count_edits()
            self._kept = self._checksum

    def take_edits(self) -> torch.Tensor | None:
        edits, self.edits = self.edits, None
        return edits

    def keep_new_edits(self) -> None:
        """Leaves a shard that has been written since, unless the data has too. Waits for the device."""
        self.count_edits()
        if self._kept is None or bool(self._kept != self._checksum):
            keep_edits([self])
        self.watch(kept=True)

    def release(self, parameters: Sequence[nn.Parameter] = (), hold: bool = False) -> None:
        """After `keep_edits`, unless it is to `hold`. Others of `parameters` may lie in its storage."""
        if self.state not in (WeightState.GATHERED, WeightState.HELD):
            return
        if self.storage is not None and not self.is_in_place:
            values = self.shard.data.new_empty(0).set_(self.storage, 0, self.like.shape, self.like.stride())
            self.former.values, self.former = values, Former()
        storage, self.storage = self.parameter.untyped_storage(), None
        users = _torch.storage_users(storage) - 1
        if users and storage.nbytes() > self.like.nbytes:  # as when they come from one file or one vector
            users -= sum(
                each is not self.parameter and each.untyped_storage() is storage for each in parameters
            )
        if hold or users > 0 or (storage.device.type == "cpu" and storage.is_shared()) or self.is_changed:
            self.state = WeightState.HELD
            self.watch(kept=True)
        else:
            self.parameter.data, self.state = self._placeholder, WeightState.RELEASED
            self._checksum = self._kept = None

    def outdate(self) -> None:
        if self.state in (WeightState.GATHERED, WeightState.HELD):
            self.state, self.storage = WeightState.STALE, None
            self._checksum = self._kept = None

    def refresh(self, flat: torch.Tensor) -> None:
        if self.state is WeightState.STALE:
            if not self.is_changed:
                self.parameter.data.copy_(self.view_in(flat))
            self.state, self._write_count = WeightState.HELD, _torch.write_count(self.parameter)
            self.watch(kept=True)

    def make_whole(self, flat: torch.Tensor) -> None:
        """For good, in memory of its own unless somebody holds its data."""
        self.release()
        if self.state is WeightState.RELEASED:
            self.parameter.data = torch.empty_like(self.like, device=flat.device).copy_(self.view_in(flat))
        self.state = WeightState.WHOLE


def keep_edits(weights: Collection[Weight]) -> None:
    """Copy this rank's slices of the data to the shards, in one launch if they have one type."""
    slices = {weight: part for weight in weights if (part := weight.own_slice()) is not None}
    _torch.copy_each([weight.shard.data for weight in slices], list(slices.values()))
    for weight in weights:
        weight.mark_kept()
