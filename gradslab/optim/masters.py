"""fp32 copies of 16-bit weights."""

from collections.abc import Iterator

import torch

_CPU_CHUNK = 1 << 17
_HALF_STEP = 1 << 15


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Cache-sized parts, so that temporaries stay small."""
    if tensors[0].dim() != 1 or not tensors[0].is_cpu:
        return iter([tensors])
    return zip(*(tensor.split(_CPU_CHUNK) for tensor in tensors), strict=True)


def _follow_edits(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Where a weight is not its master rounded, someone has loaded or edited it, and the weight wins."""
    for exact, narrow in _chunks(master, weight):
        rounded = exact.to(narrow.dtype)
        if not torch.equal(rounded.view(torch.int16), narrow.view(torch.int16)):
            torch.where(rounded == narrow, exact, narrow, out=exact)
    return master


class Master:
    """The whole fp32 value."""

    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        return _follow_edits(self._value, weight)

    def store(self, value: torch.Tensor, weight: torch.Tensor) -> None:
        weight.copy_(value)


class Remainder(Master):
    """Only the 16 bits that bf16 lacks: the distance from the rounded weight, in fp32 steps.

    Rounding to even makes that any of 65,537 values. The one that int16 cannot hold, once in 131,072
    elements, is listed apart, so that the result is that of a whole master.
    """

    def __init__(self, value: torch.Tensor) -> None:
        self._low = torch.empty_like(value, dtype=torch.int16)
        self.store(value, torch.empty_like(value, dtype=torch.bfloat16))

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        master = torch.empty_like(self._low, dtype=torch.float32)
        for (exact, narrow, low), ties in zip(_chunks(master, weight, self._low), self._ties, strict=True):
            bits = exact.copy_(narrow).view(torch.int32).add_(low)
            if ties is not None:
                bits[ties] += 1
            _follow_edits(exact, narrow)
        return master

    def store(self, value: torch.Tensor, weight: torch.Tensor) -> None:
        self._ties: list[tuple[torch.Tensor, ...] | None] = []
        for exact, narrow, low in _chunks(value, weight, self._low):
            distance = exact.view(torch.int32) - narrow.copy_(exact).float().view(torch.int32)
            tied = distance.numel() and distance.max() == _HALF_STEP
            self._ties.append((distance == _HALF_STEP).nonzero(as_tuple=True) if tied else None)
            low.copy_(distance.clamp_(-_HALF_STEP, _HALF_STEP - 1))
