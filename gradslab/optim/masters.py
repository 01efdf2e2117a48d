"""fp32 copies of 16-bit weights."""

from collections.abc import Iterator

import torch

_CPU_CHUNK = 1 << 17
_HALF_STEP = 1 << 15
_GATHERS_LOW_BITS = 0x0102040810204080
"""Times eight bytes that are each 0 or 1, it has those eight bits in its top byte."""
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F, 0x61C8864680B583EB


def _chunks(*flats: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """On a CPU, cache-sized parts of tensors whose first dimension has a row for every 8 elements."""
    rows = [flat.view(len(flats[0]) // 8, -1) for flat in flats] if len(flats[0]) else []
    return zip(*(each.split(_CPU_CHUNK // 8) if each.is_cpu else (each,) for each in rows), strict=True)


def _same_bits(rounded: torch.Tensor, weight: torch.Tensor) -> bool:
    """False where the host would have to wait to know."""
    return weight.is_cpu and torch.equal(rounded.view(torch.int16), weight.view(torch.int16))


class Master:
    """The whole fp32 value. All tensors are flat, and their length is a multiple of 8.

    Where a weight is not its master rounded, someone has loaded or edited it, and the weight wins.
    """

    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        """To be updated in place."""
        for exact, narrow in _chunks(self._value, weight):
            if not _same_bits(rounded := exact.to(weight.dtype), narrow):
                torch.where(rounded == narrow, exact, narrow, out=exact)
        return self._value

    def read(self, weight: torch.Tensor) -> torch.Tensor:
        """As `value`, but forgets nothing: the weights may only be swapped out for a while."""
        if all(_same_bits(exact.to(weight.dtype), narrow) for exact, narrow in _chunks(self._value, weight)):
            return self._value
        return Master(self._value.clone()).value(weight)

    def store(self, value: torch.Tensor) -> None:
        """After `value` has been updated in place."""


class Remainder(Master):
    """Only what bf16 lacks: the distance from the rounded weight, in fp32 steps.

    Rounding to even makes that any of 65,537 values. One more bit marks the one that int16 cannot hold,
    so that the result is that of a whole master. Eight such bits share a word with a 24-bit checksum of
    their weights, which is the only way to tell that one of them has been edited.
    """

    def __init__(self, value: torch.Tensor) -> None:
        self._low = torch.empty_like(value, dtype=torch.int16)
        self._marks = value.new_empty(len(value) // 2, dtype=torch.uint8)
        self._shifts = torch.arange(8, dtype=torch.int32, device=value.device)
        self._largest = torch.full((), _HALF_STEP - 1, dtype=torch.int32, device=value.device)
        self._multipliers = torch.tensor(_MULTIPLIERS, device="cpu").to(value.device, non_blocking=True)
        self.store(value)

    def _checksums(self, weight: torch.Tensor) -> torch.Tensor:
        """Three bytes for each row."""
        pairs = (weight.clone() if weight.storage_offset() % 2 else weight).view(torch.int32)
        return (pairs * self._multipliers).sum(1, keepdim=True).view(torch.uint8)[:, 5:]

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        master = torch.empty_like(self._low, dtype=torch.float32)
        for exact, narrow, low, marks in _chunks(master, weight, self._low, self._marks):
            bits = torch.bitwise_right_shift(marks[:, :1], self._shifts, out=exact.view(torch.int32))
            bits.bitwise_and_(1).add_(low).add_(narrow.view(torch.int16), alpha=2 * _HALF_STEP)
            now, then = self._checksums(narrow), marks[:, 1:]
            if not (now.is_cpu and torch.equal(now, then)):
                torch.where((now == then).all(1, keepdim=True), exact, narrow, out=exact)
        return master

    read = value

    def store(self, value: torch.Tensor) -> None:
        for exact, low, marks in _chunks(value, self._low, self._marks):
            rounded = exact.bfloat16()
            distance = torch.sub(exact.view(torch.int32), rounded.view(torch.int16), alpha=2 * _HALF_STEP)
            ties = (distance == _HALF_STEP).view(torch.int64).mul_(_GATHERS_LOW_BITS).view(torch.uint8)[:, 7:]
            torch.cat([ties, self._checksums(rounded)], 1, out=marks)
            torch.minimum(distance, self._largest, out=low)
