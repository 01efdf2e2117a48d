"""Finds each parameter in the flat buffers of Megatron's distributed optimizer.

A bucket holds parameters in reverse order, in recent versions each at a multiple of 64. Where buckets end
is not always saved. But the fp32 masters lie in the same places as the moments, and they round to the
weights, so each place is checked rather than assumed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradslab.tensors import round_up
from gradslab.trainer.megatron import names
from gradslab.trainer.megatron.adam import STATE_KEYS, SavedOptimizer, UnreadableError

_ALIGNMENT = 64
_SAMPLE = 256
"""Elements that are compared, at each end of a parameter."""


class Flat:
    """Consecutive elements, which stay in the pieces that the files hold until they are read."""

    def __init__(self, pieces: Sequence[torch.Tensor]) -> None:
        self._pieces = pieces
        self.length = sum(map(len, pieces))

    def part(self, start: int, stop: int) -> "Flat":
        kept = []
        for piece in self._pieces:
            if start < len(piece) and stop > 0:
                kept.append(piece[max(start, 0) : stop])
            start, stop = start - len(piece), stop - len(piece)
        return Flat(kept)

    def read(self) -> torch.Tensor:
        return torch.cat(list(self._pieces))

    def ends(self) -> torch.Tensor:
        return torch.cat([self.part(0, _SAMPLE).read(), self.part(self.length - _SAMPLE, self.length).read()])


Bucket = Mapping[str, Flat]
"""By Megatron's state key."""
Located = dict[str, dict[str, Flat]]
"""One tensor-parallel rank's state, by parameter name and our state key."""


class Landmark(NamedTuple):
    """What a parameter is recognised by."""

    name: str
    length: int
    ends: torch.Tensor

    @classmethod
    def of(cls, name: str, weight: torch.Tensor) -> "Landmark":
        return cls(name, weight.numel(), Flat([weight.flatten()]).ends())


def buckets_of(gathered: dict[Any, Any]) -> list[list[Bucket]]:
    """The buckets of each buffer in what Megatron has gathered on one rank, as distrib_optim.pt holds it."""
    buffers: list[list[Bucket]] = []
    for number in sorted(key for key in gathered if isinstance(key, int)):
        for state in gathered[number].values():
            lists = {k: v if isinstance(v, list) else [v] for k, v in state.items() if k in STATE_KEYS}
            count = len(lists["param"])
            buffers.append([{key: Flat([lists[key][at]]) for key in lists} for at in range(count)])
    return buffers


def same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equal but for the rounding to `other`'s type, in either direction."""
    limits = torch.finfo(other.dtype)
    return torch.allclose(one.float(), other.float(), limits.eps, limits.tiny)


def locate(buckets: Sequence[Bucket], landmarks: Sequence[Landmark]) -> Located:
    """The state of the parameters, in the buffer's order, up to the first that is not there."""
    found: Located = {}
    for bucket in buckets:
        masters, position, origin = bucket["param"], 0, 0
        if not masters.ends().is_floating_point():
            raise UnreadableError("its master weights are stored as remainders")
        for name, length, ends in landmarks[len(found) :]:
            # Joined buckets have lost the padding between them, so alignment can count from a new origin.
            for start in (origin + round_up(position - origin, _ALIGNMENT), position):
                stop = start + length
                if stop <= masters.length and same_values(masters.part(start, stop).ends(), ends):
                    break
            else:
                break
            origin, position = start if (start - origin) % _ALIGNMENT else origin, stop
            found[name] = {STATE_KEYS[key]: flat.part(start, stop) for key, flat in bucket.items()}
        if not position:
            break
    return found


def assemble(header: dict[str, Any], ranks: list[Located], shapes: names.Shapes) -> SavedOptimizer:
    if missing := next((name for located in ranks for name in shapes if name not in located), None):
        raise UnreadableError(f"the distributed optimizer's buffers do not have {missing} where it belongs")

    def read(name: str, key: str) -> torch.Tensor:
        shape = names.part_shape(name, len(ranks), shapes)
        return names.join(name, [located[name][key].read().view(shape) for located in ranks], shapes)

    return SavedOptimizer(header, tuple(ranks[0][names.EMBEDDING]), read)
