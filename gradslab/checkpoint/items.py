"""The parts of the state that the ranks compare, and store by rank where they differ."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple


class Kind(Enum):
    PARAMETER = "parameters"
    BUFFER = "buffers"
    """Or a module's extra state."""
    STATE = "optimizer_state"
    """One parameter's, which every rank holds whole."""
    SHARDED = "sharded"
    """The step count and the like of a parameter whose state several ranks share."""
    SETTINGS = "optimizer_settings"
    """A parameter group's, or the loss scale."""


class Item(NamedTuple):
    kind: Kind
    name: str
    label: str
    """For messages. No two items have the same."""
    value: Any
    parameters: Sequence[str]
    """If a wrapper keeps one of these equal on all ranks, the item must be equal too."""
    rank_local: bool = False
    """Whether it is meant to differ, as what is on DDP's ignore list is."""


def names_of(items: Iterable[Item], *kinds: Kind) -> set[str]:
    return {item.name for item in items if item.kind in kinds}


def own_prefix(rank: int) -> str:
    """Of the keys of what is stored by rank. Rank 0's is where a replicated tensor would be."""
    return f"rank/{rank}/" if rank else ""
