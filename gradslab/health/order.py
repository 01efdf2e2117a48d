"""Whether ranks that all stand still are waiting for each other. No threads, clocks or sockets.

A line is a sequence of calls that pair up between ranks: torch's collectives on a process group, gradslab's
calls on that group, or those on a connection of gradslab's own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradslab.agreement import by_rank


class Stall(NamedTuple):
    """A rank that is blocked in a call that needs other ranks."""

    call: str
    line: str
    """The one that it waits on. Empty if that is not known."""
    begun: dict[str, int]
    """How many calls it has begun on each of its lines."""
    through: str = ""
    """For a call of gradslab's on a process group, the line of that group's collectives."""
    certain: bool = True
    """False for a backward that stands still, as torch's DDP does while it waits, but a slow one may too."""
    stopped_by_ctrl_c: bool = False


def _lead(one: Stall, other: Stall, line: str) -> float:
    return one.begun.get(line, math.nan) - other.begun.get(line, math.nan)


def _block_each_other(one: Stall, other: Stall) -> bool:
    if one.through and one.line == other.line:  # gloo does not pair a sum with a gather
        return _lead(one, other, one.line) == 0 and one.call.split()[0] != other.call.split()[0]
    if not (one.certain and _lead(one, other, one.line) > 0):
        return False
    if one.through and other.line == one.through:  # its collective has taken this one's very place
        return _lead(other, one, other.line) >= 0
    return other.certain and _lead(other, one, other.line) > 0


def is_deadlock(stalls: Sequence[Stall]) -> bool:
    """A rank that is only at an earlier point of the same calls awaits nobody who awaits it."""
    kinds = {(each.call, each.line, *each.begun.items()): each for each in stalls}.values()
    return any(_block_each_other(one, other) for one in kinds for other in kinds)


class Position(NamedTuple):
    """What each rank says once they have sent different kinds of control message."""

    call: str
    meets: bool
    """Whether it is at the start of a call such as a save."""
    in_step: bool
    """Whether it is blocked in a step's exchange of statuses."""
    can_stop: bool
    stopped_by_ctrl_c: bool


def is_interruption(positions: Sequence[Position]) -> bool:
    """Whether a signal has taken some ranks to a save, and can take the others there from their step."""
    ctrl_c = any(each.meets and each.stopped_by_ctrl_c for each in positions)
    follow = [each.in_step and (each.can_stop or ctrl_c) for each in positions if not each.meets]
    return 0 < len(follow) < len(positions) and all(follow)


def out_of_step(calls: Sequence[str], after_ctrl_c: bool = False) -> str:
    if after_ctrl_c:
        return (
            f"Ctrl-C has left the ranks out of step ({by_rank(calls)}). It can take them all to a save only "
            "from a backward of gradslab's, not from another wait. Resume from the last checkpoint."
        )
    return (
        f"The ranks are out of step ({by_rank(calls)}). Every rank must make the same calls in the same "
        "order, saves and loads too: none belongs under `if rank == 0`. For ranks that run out of data, "
        "use Join."
    )
