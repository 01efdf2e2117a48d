"""What the stores have in common in which a rank keeps only the elements that it owns."""

from abc import abstractmethod
from collections.abc import Callable, Collection

import torch

from gradslab import _torch
from gradslab.ddp import layout
from gradslab.ddp.stand_in import GradientStandIn
from gradslab.ddp.store import REDUCED, Bucket, GradStore


class ShardStore(GradStore):
    """Positions are counted from the start of a bucket."""

    sharded = True
    ownership: layout.EvenSlices
    _owed: tuple[Collection[int], torch.Tensor] | None = None
    """Parameters, and a factor that their gradients still lack. The optimizer applies it in passing."""

    @abstractmethod
    def part(self, bucket: Bucket, start: int, stop: int) -> torch.Tensor:
        """Gradient elements that this rank owns."""

    def finder(self, bucket: Bucket, start: int, stop: int) -> Callable[[], torch.Tensor]:
        """For those who need a `part` in every step."""
        part = self.part(bucket, start, stop)
        return lambda: part

    @abstractmethod
    def to_gather(self) -> dict[Bucket, torch.Tensor]:
        """Whole buckets in which this rank's shard is in place."""

    @abstractmethod
    def show_whole(self, flats: dict[Bucket, torch.Tensor]) -> None:
        """After those have been gathered."""

    def owned(self, index: int) -> slice:
        """This rank's part of a parameter."""
        return self.ownership.of_slot(self.bucket_of[index].span, self.slots[index])  # type: ignore[union-attr]

    def part_of(self, index: int) -> torch.Tensor:
        owned = self.owned(index)
        return self.part(self.bucket_of[index], owned.start, owned.stop)  # type: ignore[arg-type]

    def scale_later(self, indices: Collection[int], factor: torch.Tensor) -> None:
        """For gradients that are all sharded, and so cannot be read meanwhile."""
        owed = self.owed(indices)
        self._owed = indices, factor if owed is None else owed * factor

    def owed(self, indices: Collection[int]) -> torch.Tensor | None:
        """The factor that these gradients still lack. Unless all lack it, it is applied now."""
        if self._owed is not None and (self._owed[0] != indices or REDUCED in self.states):
            self.apply_owed()
        return None if self._owed is None else self._owed[1]

    def updated(self) -> None:
        """An update scales gradients in place, except 16-bit ones, of which it takes fp32 copies."""
        if self._owed is not None:
            narrow = frozenset(index for index in self._owed[0] if self.dtype_of(index).itemsize < 4)
            self._owed = (narrow, self._owed[1]) if narrow else None

    def apply_owed(self) -> None:
        if self._owed is not None:
            (indices, factor), self._owed = self._owed, None
            held = [i for i in indices if isinstance(self.parameters[i].grad, GradientStandIn)]
            _torch.multiply_each(list(map(self.part_of, held)), factor)
