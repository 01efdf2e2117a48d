"""Divides a model into units, whose weights are gathered together. It reads only shapes and types."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from gradslab import _torch
from gradslab.bucket_sizes import UNIT_PARTS

_SMALL = 16
"""A layer under this part of the packing size, such as a norm, stays with the module that holds it."""
_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_TABLES = nn.ParameterList, nn.ParameterDict


@dataclass
class Unit:
    names: list[str] = field(default_factory=list)
    """Of its modules."""
    members: list[int] = field(default_factory=list)
    nbytes: int = 0
    groups: list[list[int]] = field(default_factory=list)
    """The members that share a flat buffer: those of one type that are all trained, or all frozen."""

    @property
    def name(self) -> str:
        return self.names[0] if len(self.names) == 1 else f"{self.names[0]} to {self.names[-1]}"


@dataclass
class Division:
    units: list[Unit]
    """In the model's order."""
    needs: dict[nn.Module, list[int]]
    """The units that are gathered for a module's forward. Any other weight is gathered when it is read."""
    pack_bytes: int

    @property
    def groups(self) -> list[list[int]]:
        return [group for unit in self.units for group in unit.groups]


def find_units(
    module: nn.Module,
    parameters: Sequence[nn.Parameter],
    bucket_bytes: int,
    split_blocks: bool = False,
    trains: bytes | None = None,
) -> Division:
    """A repeated block is one unit, or with `split_blocks` at most `bucket_bytes`. Small ones are packed."""
    largest = max(sum(parameter.nbytes for parameter in parameters) // UNIT_PARTS, 1)
    pack = min(bucket_bytes, largest)
    finder = _Finder(parameters, pack, pack if split_blocks else largest)
    finder.split(module, "")
    order = sorted(finder.units, key=lambda unit: min(unit.members))
    for unit in order:
        groups: dict[object, list[int]] = {}
        for index in unit.members:
            trained = parameters[index].requires_grad if trains is None else trains[index]
            groups.setdefault((parameters[index].dtype, trained), []).append(index)
        unit.groups = list(groups.values())
    number = {index: position for position, unit in enumerate(order) for index in unit.members}
    needs = {each: sorted({number[index] for index in held}) for each, held in finder.needs.items()}
    return Division(order, needs, pack)


class _Finder:
    def __init__(self, parameters: Sequence[nn.Parameter], pack: int, largest: int) -> None:
        self._index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._sizes = [parameter.nbytes for parameter in parameters]
        self._pack, self._largest = pack, largest
        self._placed: set[int] = set()
        self.units: list[Unit] = []
        self.needs: dict[nn.Module, list[int]] = {}
        """Parameters, by index."""

    def _held_by(self, module: nn.Module, recurse: bool = True) -> list[int]:
        return [self._index_of[id(p)] for p in module.parameters(recurse) if id(p) in self._index_of]

    def _bytes(self, indices: Sequence[int]) -> int:
        return sum(map(self._sizes.__getitem__, indices))

    def _add(self, unit: Unit, name: str, indices: Sequence[int]) -> None:
        """A tied weight stays in the first unit that holds it."""
        if new := [index for index in indices if index not in self._placed]:
            self.units += [] if unit.members else [unit]
            self._placed.update(new)
            unit.names += [] if name in unit.names else [name]
            unit.members, unit.nbytes = sorted(unit.members + new), unit.nbytes + self._bytes(new)

    def _divides(self, module: nn.Module, size: int) -> bool:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return size > self._pack / _SMALL  # nothing calls it
        if size <= self._pack or (_torch.is_compiled(module) and 2 * size <= sum(self._sizes)):
            return False
        if next(module.children(), None) is None:
            return isinstance(module, _TABLES)
        stacks = (each for each in module.modules() if isinstance(each, nn.ModuleList) and len(each) > 1)
        return size > self._largest or any(self._bytes(self._held_by(each)) > self._pack for each in stacks)

    def split(self, module: nn.Module, path: str) -> None:
        own, packed, is_list = Unit(), Unit(), isinstance(module, _LISTS)
        label = f"the rest of {_torch.plain_name(path) or 'the model'}"
        needed = self.needs[module] = self._held_by(module, recurse=False)
        for index in needed:
            if isinstance(module, _TABLES) and own.nbytes + self._sizes[index] > self._pack:
                own = Unit()
            self._add(own, label, [index])
        for name, child in module.named_children():
            held, name = self._held_by(child), f"{path}.{name}".lstrip(".")
            if not held or child in self.needs:
                continue
            size = self._bytes(held)
            small = size <= self._pack / _SMALL and own.nbytes + size <= self._pack and not is_list
            if small:
                self._add(own, label, held)
                needed += held
            elif self._divides(child, size):
                self.split(child, name)
                packed = Unit()
            else:
                # Only a list says in which order its layers run.
                if not is_list or packed.nbytes + size > self._pack:
                    packed = Unit()
                self._add(packed, _torch.plain_name(name), held)
                self.needs[child] = held
