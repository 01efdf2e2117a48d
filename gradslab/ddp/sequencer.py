"""One order, on all ranks, for the gathers and reductions of a group's sharded models.

The ranks agree on a list of steps, and each launches all of them in order, also those that it has no use for.
A rank that needs something else launches the rest of the list, and asks in the next exchange of statuses.
Every exchange serves such needs, whatever the other ranks have come to it for. A pass's first need fetches
the plan that earlier passes have left, so a usual pass costs one exchange at each end.

A rank waits only for steps that it has launched, or in an exchange after launching all. So none waits for
a rank that is waiting for it, unless that one is in a collective of the user's.
"""

import math
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

from gradslab.ddp.plans import REVIEW_PASSES, Entry, Level, Plan, decode, encode, look_ahead
from gradslab.ddp.status import ABSTAIN, RankStatus, Summary
from gradslab.errors import ReplicaError

_KEPT = 2
"""Units stay gathered while there are no more than this, so backward starts with the last of forward."""


class Member(Protocol):
    """A model whose weights are sharded."""

    @property
    def in_backward(self) -> bool:
        """Whether a backward is running that will end with an exchange of statuses."""

    def share(self, unit: int) -> float:
        """The unit's size, in parts of what is gathered ahead of use."""

    def gather(self, unit: int) -> None: ...
    def evict(self, unit: int, reusable: bool) -> None:
        """`reusable`: a gather follows, which may take over the memory."""

    def reduce(self, unit: int, part: int) -> None: ...
    def before_waiting(self) -> None: ...
    def trace_reads(self) -> tuple[int, ...]:
        """Of what the program has done with weights between passes; empty if it can have edited none."""

    def count_edits(self) -> int:
        """How many of them it has edited. Gathers leave those edits out."""

    def compare_edits(self) -> None:
        """Called on all ranks, which have ended with different counts."""

    def settle_edits(self, publish: bool) -> None:
        """After an exchange. With `publish`, gathers have the edits from now on."""


@dataclass
class _Pass:
    plan: Plan
    missed: bool = False
    """Whether any rank has needed something that was not in the plan."""
    used: list[Entry] = field(default_factory=list)
    """By this rank."""


class Sequencer:
    """What it launches and evicts follows from the exchanges alone, and so is the same on all ranks."""

    def __init__(
        self, swap: Callable[[RankStatus, timedelta], Summary], gather_json: Callable[[Any], list[Any]]
    ) -> None:
        self._swap, self._gather_json = swap, gather_json
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._agreed: set[int] = set()
        """The members that all ranks had at the last exchange. Each collects its garbage in its own time."""
        self._in_use: dict[int, Member] = {}
        """Keeps them alive while steps are left."""
        self._open_calls = dict.fromkeys((Level.FORWARD_END, Level.CALL_END), 0)
        self._timeout = timedelta.max
        self._announce: Callable[[], object] = bool
        self._plans: dict[float, Plan] = {}
        self._pass: _Pass | None = None
        self._steps: list[Entry] = []
        self._cursor = self._horizon = 0
        self._is_ahead = False
        """Whether the last exchange was for a rank that has made fewer edits."""
        self._window: dict[Entry, None] = {}
        """The units that are gathered, by their last use."""

    @property
    def active(self) -> bool:
        return bool(self._agreed)

    def shards(self, serial: int) -> bool:
        return serial in self._agreed

    @property
    def in_backward(self) -> bool:
        return any(member.in_backward for member in self._members.values())

    @property
    def in_forward(self) -> bool:
        return bool(self._open_calls[Level.FORWARD_END])

    def enter(self, end: Level) -> None:
        self._open_calls[end] += 1

    def leave(self, end: Level) -> bool:
        """Whether that was the outermost such call, which `end` must follow."""
        self._open_calls[end] -= 1
        return not (self._open_calls[end] or self.in_forward)

    def has(self, level: Level, entry: Entry) -> bool:
        """Whether `use` is sure to need no exchange."""
        current = self._pass
        return entry in self._window and (
            level is Level.READ or bool(current and current.plan.level is level)
        )

    def is_last_used(self, level: Level, entry: Entry) -> bool:
        """Whether `use` would have nothing to do."""
        return self.has(level, entry) and (level is Level.READ or self._used()[-1:] == [entry])

    def _used(self) -> list[Entry]:
        return [] if self._pass is None else self._pass.used

    def add(self, serial: int, member: Member, timeout: timedelta) -> None:
        """Called by all ranks together, as `remove` and `evict_all` are."""
        self._members[serial], self._timeout = member, timeout
        self._agreed.add(serial)

    def remove(self, serial: int) -> None:
        self.evict_all(serial)
        self._keep_only(self._agreed - {serial})

    def evict_all(self, serial: int) -> None:
        self.run_out()
        for entry in [entry for entry in self._window if entry.model == serial]:
            self._evict(entry)

    def use(self, level: Level, entry: Entry) -> None:
        """Returns once all ranks are bound to launch `entry`, and this one has."""
        while self._is_ahead or not self._take(level, entry):
            if entry.model not in self._agreed:
                raise ReplicaError(
                    "Another rank has dropped this model, and its part of the sharded weights with it. Keep "
                    "the model on every rank, or call detach() on all first."
                )
            self._ask(level, entry)

    def end(self, level: Level) -> None:
        """Serve the ranks that have not got this far."""
        while self._ask(level, Entry()) < encode(level, Entry()) or self._is_ahead:
            pass

    def _ask(self, level: Level, entry: Entry) -> float:
        """Returns the need that is being served."""
        if level is not Level.BACKWARD:
            self._announce()
        return self._round(RankStatus(need=encode(level, entry)), self._timeout).low.need

    def announce_with(self, announce: Callable[[], object]) -> None:
        """For Join, whose ranks may be waiting elsewhere. `announce` has them call `serve_once`."""
        self._announce = announce

    def serve_once(self) -> None:
        self._round(RankStatus(), self._timeout)
        self.run_out()

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a call that all ranks are known to be in."""
        announce, self._announce = self._announce, bool
        try:
            yield
        finally:
            self._announce = announce

    def exchange(self, status: RankStatus, timeout: timedelta) -> Summary:
        """The statuses, once no rank needs anything."""
        while not math.isnan((summary := self._round(status, timeout)).low.need):
            pass
        return summary

    def run_out(self) -> None:
        """Before any wait that is not for a step: do all that other ranks may be waiting for."""
        self._advance(len(self._steps))
        self.before_waiting()

    def before_waiting(self) -> None:
        for member in list(self._members.values()):
            member.before_waiting()

    def abandon(self) -> None:
        """After an exception that all ranks know of: learn nothing from this pass."""
        self.run_out()
        self._pass, self._steps, self._cursor = None, [], 0

    def _take(self, level: Level, entry: Entry) -> bool:
        if self.is_last_used(level, entry):
            return True
        gathered, current = entry in self._window, self._pass
        if current is None or current.plan.level is not level:
            return False
        # A unit that is here already is no reason to skip to a much later use of it.
        stop = max(self._horizon, self._cursor + 1) if gathered else len(self._steps)
        try:
            position = self._steps.index(entry, self._cursor, stop)
        except ValueError:
            if not gathered:
                return False
        else:
            self._advance(position + 1)
            current.plan.taken.add(position)
        current.used.append(entry)
        return True

    def _advance(self, stop: int) -> None:
        while self._cursor < stop:
            entry = self._steps[self._cursor]
            if entry.part:
                self._reduce(entry)
            else:
                self._move_window(entry)
            self._cursor += 1
        if self._cursor == len(self._steps):
            self._in_use = {}

    def _reduce(self, entry: Entry) -> None:
        """The end of backward holds the most gradients, and has no more use for weights."""
        planned = self._pass is not None and not self._pass.missed
        rest = (self._steps[position] for position in range(self._cursor, len(self._steps)))
        if planned and len(self._steps) > 1 and all(each.part for each in rest):
            for old in list(self._window):
                self._evict(old)
        self._in_use[entry.model].reduce(entry.unit, entry.part)

    def _move_window(self, entry: Entry) -> None:
        members, window = self._in_use, self._window
        wanted, self._horizon = look_ahead(
            self._steps, self._cursor, lambda each: members[each.model].share(each.unit)
        )
        for old in [each for each in window if each not in wanted]:
            if len(window.keys() | wanted) > _KEPT:
                self._evict(old, reusable=True)
        for new in wanted:
            if new not in window:
                members[new.model].gather(new.unit)
                window[new] = None
        window[entry] = window.pop(entry)

    def _evict(self, entry: Entry, reusable: bool = False) -> None:
        del self._window[entry]
        if (member := self._members.get(entry.model)) is not None:
            member.evict(entry.unit, reusable)

    def _round(self, status: RankStatus, timeout: timedelta) -> Summary:
        self.run_out()
        members = dict(self._members)
        status = status._replace(models=zlib.crc32(array("i", sorted(members))))
        summary = self._swap_with_edits(status, timeout, [members[each] for each in sorted(members)])
        alive = self._gather_json(list(members)) if summary.differ("models") else []
        self._keep_only(set(members).intersection(*alive))
        self._follow(summary.low.need)
        self._in_use = members if self._steps else {}
        return summary

    def _swap_with_edits(self, status: RankStatus, timeout: timedelta, members: list[Member]) -> Summary:
        """A rank with fewer edits is behind. It is served first, and with the weights from before them."""
        traces = [member.trace_reads() for member in members]
        trace = 1 + zlib.crc32(str((traces, status.need)).encode()) if any(traces) else 0
        summary, publish, self._is_ahead = self._swap(status._replace(reads=trace), timeout), True, False
        if summary.differ("reads"):
            edits = sum(member.count_edits() for member in members)
            reads = status.need <= encode(Level.CALL_END, Entry())
            counted = status._replace(edits=edits, reader_edits=edits if reads else ABSTAIN)
            summary = self._swap(counted, timeout)
            fewest = summary.low.reader_edits
            publish, self._is_ahead = math.isnan(fewest) or not summary.differ("edits"), fewest < edits
            if publish and summary.differ("edits") and not summary.differ("models"):
                for member in members:
                    member.compare_edits()
            if summary.differ("reader_edits"):
                summary = self._swap(status._replace(need=ABSTAIN) if self._is_ahead else status, timeout)
        for member in members if trace else ():
            member.settle_edits(publish)
        return summary

    def _keep_only(self, serials: set[int]) -> None:
        if gone := self._agreed - serials:
            for entry in [entry for entry in self._window if entry.model in gone]:
                self._evict(entry)
            for serial in gone:
                self._members.pop(serial, None)
            self._agreed, self._plans, self._pass = serials, {}, None

    def _follow(self, need: float) -> None:
        """Take up the steps that serve the least of the ranks' needs."""
        level, entry = (None, Entry()) if math.isnan(need) else decode(need)
        self._steps, self._cursor, self._horizon = [], 0, 0
        if self._pass is not None and level is not self._pass.plan.level:
            self._close(self._pass)
        if level is None or level.is_end or entry.model not in self._agreed:
            return
        if self._pass is not None:
            self._steps, self._pass.missed = [entry], True
            return
        plan = Plan(level, [])
        if level is not Level.READ:
            plan = self._plans.setdefault(need, plan)
        if entry not in plan.steps:
            plan.learn([[entry, *plan.steps]])
        self._pass, self._steps = _Pass(plan), plan.steps

    def _close(self, ended: _Pass) -> None:
        plan, self._pass = ended.plan, None
        if plan.level is Level.READ:
            return
        plan.passes += 1
        if ended.missed:
            plan.learn([[Entry(*each) for each in used] for used in self._gather_json(ended.used)])
        elif plan.passes >= REVIEW_PASSES:
            plan.prune(self._gather_json(plan.unused()))
