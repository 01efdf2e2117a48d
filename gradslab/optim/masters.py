"""fp32 copies of 16-bit weights."""

from collections.abc import Iterator

import torch

_CPU_CHUNK = 1 << 17
_HALF_STEP = 1 << 15
_GATHERS_LOW_BITS = 0x0102040810204080
"""Times eight bytes that are each 0 or 1, it has those eight bits in its top byte."""


def _chunks(*flats: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """On a CPU, cache-sized parts of tensors whose first dimension has a row for every 8 elements."""
    rows = [flat.view(len(flats[0]) // 8, -1) for flat in flats] if len(flats[0]) else []
    return zip(*(each.split(_CPU_CHUNK // 8) if each.is_cpu else (each,) for each in rows), strict=True)


def _follow_edits(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Where a weight is not its master rounded, someone has loaded or edited it, and the weight wins."""
    rounded = master.to(weight.dtype)
    if not (master.is_cpu and torch.equal(rounded.view(torch.int16), weight.view(torch.int16))):
        torch.where(rounded == weight, master, weight, out=master)


class Master:
    """The whole fp32 value. All tensors are flat, and their length is a multiple of 8."""

    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        for exact, narrow in _chunks(self._value, weight):
            _follow_edits(exact, narrow)
        return self._value

    def store(self, value: torch.Tensor) -> None:
        """After `value` has been updated in place."""


class Remainder(Master):
    """Only what bf16 lacks: the distance from the rounded weight, in fp32 steps.

    Rounding to even makes that any of 65,537 values. One more bit marks the one that int16 cannot hold,
    so that the result is that of a whole master.
    """

    def __init__(self, value: torch.Tensor) -> None:
        self._low = torch.empty_like(value, dtype=torch.int16)
        self._ties = value.new_empty(len(value) // 8, dtype=torch.uint8)
        self._shifts = torch.arange(8, dtype=torch.uint8, device=value.device)
        self.store(value)

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        master = torch.empty_like(self._low, dtype=torch.float32)
        for exact, narrow, low, ties in _chunks(master, weight, self._low, self._ties):
            exact.copy_(narrow).view(torch.int32).add_(low).add_((ties >> self._shifts).bitwise_and_(1))
            _follow_edits(exact, narrow)
        return master

    def store(self, value: torch.Tensor) -> None:
        for exact, low, ties in _chunks(value, self._low, self._ties):
            distance = exact.bfloat16().float().view(torch.int32)
            torch.sub(exact.view(torch.int32), distance, out=distance)
            ties.copy_((distance == _HALF_STEP).view(torch.int64).mul_(_GATHERS_LOW_BITS) >> 56)
            low.copy_(distance.clamp_(-_HALF_STEP, _HALF_STEP - 1))
