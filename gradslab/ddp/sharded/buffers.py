"""A unit's weights of one type: this rank's shard, and the flat buffer that they are gathered into."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.protocol import Work
from gradslab.ddp import layout
from gradslab.ddp.sharded.weight import Weight, WeightState, keep_edits


class Spare:
    """On a CPU new memory costs a page fault for each page, so the next gather reuses the last buffer."""

    def __init__(self) -> None:
        self._flats: list[torch.Tensor] = []

    def give(self, flat: torch.Tensor) -> None:
        if flat.is_cpu and _torch.storage_users(flat.untyped_storage()) == 1:
            self._flats.append(flat)

    def take(self, wanted: list["FlatWeights"]) -> list[torch.Tensor]:
        """A buffer for each. What is not wanted is freed first."""
        spares = {(len(flat), flat.dtype): flat for flat in self._flats}
        found = [spares.pop((each.numel, each.shard.dtype), None) for each in wanted]
        self._flats, spares = [], {}
        return [
            each.shard.new_empty(each.numel) if flat is None else flat
            for each, flat in zip(wanted, found, strict=True)
        ]

    def clear(self) -> None:
        self._flats = []


class FlatWeights:
    """Laid out as the bucket of the same parameters' gradients. Its methods need `_torch.raw_tensors()`."""

    def __init__(
        self, span: layout.Span, ownership: layout.Ownership, parameters: list[nn.Parameter], names: list[str]
    ) -> None:
        first = parameters[span.slots[0].parameter]
        self.numel, self.owned = span.stop - span.start, ownership.of_span(span)
        self.shard = first.new_zeros(self.owned.stop - self.owned.start)
        self.weights: dict[int, Weight] = {}
        for slot in span.slots:
            index, start, owned = slot.parameter, slot.start - span.start, ownership.of_slot(span, slot)
            part = self.part(owned.start, owned.stop) if owned.stop > owned.start else self.shard[:0]
            self.weights[index] = Weight(parameters[index], names[index], start, owned.start - start, part)
        self._parameters = parameters
        self.whole: Any = None
        """The gathered buffer, or None."""
        self._works: list[Work] = []

    def part(self, start: int, stop: int) -> torch.Tensor:
        """Of the shard, counted from the start of the whole."""
        return self.shard[start - self.owned.start : stop - self.owned.start]

    def gather(
        self, flat: torch.Tensor, all_gather: Callable[[torch.Tensor], Work], withheld: Collection[Weight]
    ) -> None:
        """The edits of the `withheld` weights stay out of the shard, here and in `release`."""
        self._keep_edits(withheld)
        flat[self.owned] = self.shard
        self._works.append(all_gather(flat))
        if self.whole is None:  # Otherwise it is in use here, and only other ranks need it again.
            self.whole = flat

    @property
    def in_flight(self) -> bool:
        return bool(self._works)

    def wait(self) -> None:
        """On an accelerator each stream that reads the buffer must wait, and the allocator must know it."""
        for work in self._works:
            work.wait()
        if self.shard.is_cpu:
            self._works = []
        elif self.whole is not None:
            self.whole.record_stream(torch.accelerator.current_stream(self.shard.device))

    def _keep_edits(self, withheld: Collection[Weight]) -> None:
        keep_edits([weight for weight in self.weights.values() if weight not in withheld])

    def release(self, spare: Spare, withheld: Collection[Weight]) -> None:
        """After `wait`."""
        self._keep_edits(withheld)
        for weight in self.weights.values():
            weight.release(self._parameters, hold=weight in withheld)
        flat, self.whole, self._works = self.whole, None, []
        if flat is not None:
            spare.give(flat)

    def holding(self, state: WeightState) -> list[Weight]:
        return [weight for weight in self.weights.values() if weight.state is state]
