"""Edits that the program makes between passes, which the other ranks may not have reached yet.

A rank that evaluates or logs alone falls behind, and still needs the old values. So an edited weight stays
whole here, and out of this rank's shard, until all have made as many edits or none needs weights.

Only the values tell what is edited: `.data` and collectives write without a trace. Looking at them waits for
the device, so it is done only where the ranks have not made the same reads.
"""

import inspect
import zlib
from collections.abc import Iterable
from itertools import compress

import torch

from gradslab import _torch
from gradslab.ddp.sharded.weight import Weight, keep_edits
from gradslab.health.callers import describe_call


class PendingEdits:
    """Its methods need `_torch.raw_tensors()`."""

    def __init__(self) -> None:
        self.withheld: set[Weight] = set()
        """Those that are edited, and those that may have been since the last exchange."""
        self._edited: set[Weight] = set()
        self._exposed: dict[Weight, tuple[torch.Tensor, int]] = {}
        """What the program has read between passes, and may have views of. With checksum and write count."""
        self._reads = 0

    def __bool__(self) -> bool:
        return bool(self._exposed)

    def expose(self, weight: Weight, operation: str, kept: bool) -> None:
        """Before a read between passes. `kept` says that the shard has all edits so far."""
        if not weight.is_current:
            return
        if weight not in self._exposed:
            if not kept:
                keep_edits([weight])
            self._mark([weight])
        self.withheld.add(weight)
        line = describe_call(inspect.currentframe()) if operation == "data" else ""
        self._reads = zlib.crc32(f"{weight.name} {operation} {line}".encode(), self._reads)

    def _mark(self, weights: Iterable[Weight]) -> None:
        self._exposed |= {w: (w.checksum(), _torch.write_count(w.parameter)) for w in weights if w.is_current}

    def withhold_all(self) -> None:
        """Before views that the program has dropped are released."""
        self.withheld.update(self._exposed)

    def after_pass(self, weights: Iterable[Weight]) -> None:
        """What a forward writes is not withheld."""
        known = [weight for weight in weights if weight in self._exposed and weight not in self.withheld]
        keep_edits(known)
        self._mark(known)

    def forget_released(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if not weight.is_current:
                self._exposed.pop(weight, None)

    def trace(self) -> tuple[int, ...]:
        """Equal on ranks that have done the same with their weights since the last exchange."""
        writes = sum(_torch.write_count(w.parameter) - count for w, (_, count) in self._exposed.items())
        return self._reads, writes, len(self._exposed), len(self._edited)

    def count(self) -> int:
        """How many weights are edited. Waits for the device."""
        self._edited.update(self._changed(weight for weight in self._exposed if weight not in self._edited))
        return len(self._edited)

    def names(self) -> list[str]:
        """Of the edited weights that have not been put back since."""
        return [weight.name for weight in self._changed(self._edited)]

    def _changed(self, weights: Iterable[Weight]) -> Iterable[Weight]:
        known = [weight for weight in weights if weight.is_current]
        changes = [weight.checksum() - self._exposed[weight][0] for weight in known]
        return compress(known, torch.stack(changes).tolist()) if known else ()

    def settle(self, publish: bool) -> set[Weight]:
        """After an exchange. Returns the weights that are no longer withheld."""
        free, self._reads = self.withheld | self._edited, 0
        if publish:
            self._edited = set()
            self._mark(free)
        self.withheld = set(self._edited)
        return free - self._edited
