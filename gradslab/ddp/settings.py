"""What an optimizer's call depends on, in a form that the ranks can compare."""

import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from operator import is_
from typing import Any, NamedTuple

import torch

from gradslab.agreement import by_rank
from gradslab.device import Readback

_NOT_SETTINGS = "params", "param_names"
_LARGEST_TENSOR = 16
_ON_DEVICE = "a tensor on the device"


class Members(NamedTuple):
    """A parameter group's part of the wrapped model."""

    parameters: list[torch.Tensor]
    indices: list[int]
    checksum: int

    @classmethod
    def of(
        cls, parameters: Sequence[torch.Tensor], index_of: Mapping[int, int], earlier: "Members | None"
    ) -> "Members":
        same_count = earlier is not None and len(earlier.parameters) == len(parameters)
        if earlier is not None and same_count and all(map(is_, earlier.parameters, parameters)):
            return earlier
        indices = sorted(index for index in map(index_of.get, map(id, parameters)) if index is not None)
        return cls(list(parameters), indices, zlib.crc32(array("i", indices)))


def without_notes(optimizer: object, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keys that an optimizer has no default for, such as a name or the last loss, may differ by rank.

    All keys count for one whose `defaults` is None.
    """
    if (defaults := getattr(optimizer, "defaults", None)) is None:
        return groups
    inner = getattr(optimizer, "optim", None)  # ZeroRedundancyOptimizer has only the defaults it was given
    known = {"lr", *defaults, *getattr(inner, "defaults", ())}
    return [{key: group[key] for key in sorted(known & group.keys())} for group in groups]


def _plain(value: Any, on_device: list[torch.Tensor]) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, float | int | Real):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(each, on_device) for each in value]
    if isinstance(value, dict):
        return {str(key): _plain(each, on_device) for key, each in value.items()}
    if torch.is_tensor(value) and value.numel() <= _LARGEST_TENSOR and not value.is_complex():
        if value.is_cpu:
            return _plain(value.tolist(), on_device)
        on_device.append(value)
        return _ON_DEVICE
    return (
        str(value) if isinstance(value, torch.dtype) else type(value).__name__
    )  # a repr may hold an address


class Settings:
    """The values of an optimizer's groups, or a call's arguments, at one moment."""

    def __init__(self, groups: Iterable[tuple[Members, Mapping[str, Any]]]) -> None:
        self._groups: list[tuple[Members, dict[str, Any]]] = []
        self._on_device: list[torch.Tensor] = []
        self._places: list[tuple[int, str, int]] = []
        """For each setting on the device: its group, its key and its count of numbers."""
        self._readback: Readback | None = None
        for members, group in (each for each in groups if each[0].indices):
            values = {}
            for key in sorted(group.keys() - _NOT_SETTINGS, key=str):
                count = len(self._on_device)
                values[str(key)] = _plain(group[key], self._on_device)
                if found := self._on_device[count:]:
                    self._places.append((len(self._groups), str(key), sum(each.numel() for each in found)))
            self._groups.append((members, values))

    def checksum(self) -> int:
        """Of what the host knows. The order of the groups does not count."""
        return sum(zlib.crc32(repr(values).encode(), members.checksum) for members, values in self._groups)

    def start_reading(self) -> None:
        if self._on_device:
            self._readback = Readback(torch.cat([each.detach().reshape(-1) for each in self._on_device]))

    @property
    def unread(self) -> bool:
        return self._readback is not None

    def ready(self) -> bool:
        return self._readback is None or self._readback.ready()

    def read(self) -> None:
        """Put the device's values in their places."""
        if self._readback is not None:
            numbers, self._readback = iter(self._readback.get()), None
            for group, key, count in self._places:
                values = [next(numbers) for _ in range(count)]
                self._groups[group][1][key] = values[0] if count == 1 else values

    def as_json(self) -> list[tuple[list[int], dict[str, Any]]]:
        return [(members.indices, values) for members, values in self._groups]


Calls = Sequence[Sequence[tuple[list[int], dict[str, Any]]]]
"""One rank's `Settings.as_json()` of several calls."""


def held_by(call: Sequence[tuple[list[int], dict[str, Any]]]) -> frozenset[int]:
    return frozenset(index for indices, _ in call for index in indices)


def divided_among_ranks(ranks: Mapping[int, Calls]) -> set[frozenset[int]]:
    """The parameter sets of optimizers that each update one rank's share, as in ZeroRedundancyOptimizer."""
    held = [set(map(held_by, calls)) for calls in ranks.values()]
    common = set.intersection(*held)
    shares = {frozenset[int]().union(*(each - common)) for each in held}
    disjoint = sum(map(len, shares)) == len(frozenset[int]().union(*shares))
    return set.union(*held) - common if disjoint and len(shares) > 1 else set()


def find_difference(ranks: Mapping[int, Calls], names: list[str], present: bytes) -> str | None:
    """The first setting on which the ranks differ. A parameter with no gradient need not be held by all."""
    columns: dict[int, dict[int, list[dict[str, Any]]]] = {}
    for rank, calls in ranks.items():
        for indices, values in (group for call in calls for group in call):
            for index in indices:
                columns.setdefault(index, {}).setdefault(rank, []).append(values)
    for index, column in sorted(columns.items()):
        if len(column) < len(ranks) and present[index]:
            held = {rank: "in a group" if rank in column else "in no group" for rank in ranks}
            return f"the place of {names[index]} ({describe_ranks(held)})"
        for key in sorted({key for calls in column.values() for values in calls for key in values}):
            shown = {
                rank: " and ".join(sorted(repr(values[key]) for values in calls if key in values)) or "none"
                for rank, calls in column.items()
            }
            if len(set(shown.values())) > 1:
                return f"{key} for {names[index]} ({describe_ranks(shown)})"
    return None


def describe_ranks(values: Mapping[int, str]) -> str:
    """As `by_rank`, where ranks that have joined are missing."""
    return by_rank(values.get(rank, "not compared") for rank in range(max(values) + 1))
