"""Flat storage, and views of it."""

import math
from collections.abc import Sequence

import torch

from gradslab.errors import UsageError


class MemoryBuffer:
    """One flat, zeroed tensor from which many tensors are cut."""

    def __init__(self, numel: int, dtype: torch.dtype, device: torch.device | str | None = None) -> None:
        if numel < 0:
            raise UsageError(f"A MemoryBuffer cannot hold {numel} elements. Give a count of 0 or more.")
        self.data = torch.zeros(numel, dtype=dtype, device=device)

    @classmethod
    def over(cls, data: torch.Tensor) -> "MemoryBuffer":
        """A buffer on flat storage that exists already, such as shared memory."""
        buffer = cls.__new__(cls)
        buffer.data = data
        return buffer

    @property
    def numel(self) -> int:
        return self.data.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    def zero(self) -> None:
        self.data.zero_()

    def get(self, shape: Sequence[int], start_index: int) -> torch.Tensor:
        """A view of the given shape whose first element is `data[start_index]`."""
        stop = start_index + math.prod(shape)
        if start_index < 0 or stop > self.numel:
            raise UsageError(
                f"A tensor of shape {tuple(shape)} at index {start_index} does not fit in a buffer of "
                f"{self.numel} elements. Use a larger buffer or another index."
            )
        return self.data[start_index:stop].view(tuple(shape))
