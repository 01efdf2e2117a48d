"""A shard in `state_dict()`: an ordinary flat tensor that can tell torch.distributed.checkpoint its place.

There it counts as some boxes of a tensor of the parameter's shape, so it loads at any rank count and into
a stock optimizer. Without that, torch takes equal keys for replicas, and keeps one rank's.
"""

import copy
from typing import Any, NamedTuple

import torch

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.shards import Extent
from gradslab.tensors import flatten, operation_name
from gradslab.windows import Box, Window, boxes


class Whereabouts(NamedTuple):
    extent: Extent
    window: Window
    writes: bool = True
    """False where a rank of another tensor-parallel position holds the same elements, in other shards."""


class PlacedTensor(torch.Tensor):
    """What is computed from it keeps the place if it keeps the shape, as a copy on the CPU does."""

    whereabouts: Whereabouts

    @classmethod
    def of(cls, data: torch.Tensor, where: Whereabouts) -> "PlacedTensor":
        placed = data.as_subclass(cls)
        placed.whereabouts = where
        return placed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = operation_name(function), list(_torch.tensors_in((args, kwargs)))
        with _torch.without_subclass_hooks():
            result = function(*args, **kwargs or {})
            placed = next((each for each in given if isinstance(each, cls)), None)
            if placed is None or type(result) is not torch.Tensor:
                return result
            if name in ("copy_", "new_empty") and _torch.checkpoint_is_staging():
                result.__class__ = cls  # torch goes on with this very object
                result.whereabouts = placed.whereabouts  # type: ignore[attr-defined]
            elif result.shape == placed.shape and not any(result is each for each in given):
                return cls.of(result, placed.whereabouts)
            return result

    def plain(self) -> torch.Tensor:
        with _torch.without_subclass_hooks():
            return torch.Tensor.as_subclass(self, torch.Tensor)

    def size(self, *args: Any, **kwargs: Any) -> Any:
        """torch's planner compares this with the size of the whole saved tensor."""
        if _torch.checkpoint_is_planning():
            return torch.Size(self.whereabouts.window.shape)
        return self.plain().size(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __deepcopy__(self, memo: Any) -> "PlacedTensor":
        return self.of(copy.deepcopy(self.plain(), memo), self.whereabouts)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files get a plain tensor, which `weights_only` allows."""
        if _torch.checkpoint_is_sending():
            return self.of, (self.plain(), self.whereabouts)
        return self.plain().__reduce_ex__(protocol)

    def _boxes(self) -> list[Box]:
        data, (extent, window, _) = self.plain(), self.whereabouts
        flat = flatten(data, extent.dim_order) if data.shape == extent.shape else data.view(-1)
        if extent.length and flat.data_ptr() != data.data_ptr():
            raise UsageError("A shard of the optimizer's state has been reordered. Take a new state_dict().")
        return boxes(flat, extent, window.offset)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(box.offset), box.view.shape) for box in self._boxes()]

    def __create_write_items__(self, key: str, value: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties, shape = TensorProperties(self.dtype), torch.Size(self.whereabouts.window.shape)
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, shape),
            )
            for chunk in (self.__create_chunk_list__() if self.whereabouts.writes else ())
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return next(box.view for box in self._boxes() if box.offset == tuple(index.offset))
