"""Ends waits that no rank will ever end: ranks that wait for each other in different calls, or for the dead.

A rank that has been blocked for a second says so in the group's store, which needs no connection of its own
and no call on the other ranks. A rank that computes, sleeps or reads says nothing, and so is never blamed.

Some waits cannot be told from a slow rank: those against `recv`, an asynchronous handle, a read from a
device, a call on a background thread, or a broadcast, gather, scatter or reduce among more ranks than the
call's group has; and at times those of ranks that have made unequal numbers of `send` and `recv` calls.
"""

import json
import multiprocessing.util
import secrets
import threading
import time
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.groups import backend_name
from gradslab.health import gloo
from gradslab.health.callers import describe_call
from gradslab.health.frames import frame_of, local_of, module_of
from gradslab.health.interrupts import interrupts
from gradslab.health.order import Stall, is_deadlock, out_of_step
from gradslab.health.output import say
from gradslab.health.start import monitor_for

_TICK_S = 0.5
_STILL_TICKS = 2
_PATIENT_TICKS = 20
"""After that many, the store is used only at every fourth."""
_NEWS_S = 4.0
GROUP = "group"
"""The line of gradslab's calls on the process group itself."""


class Line(Protocol):
    """Connections of gradslab's own, on which all ranks of the group make the same calls."""

    @property
    def begun(self) -> int: ...

    def abort(self) -> None:
        """Wakes whoever waits on it. Any thread may call it."""


class _Notice(NamedTuple):
    token: str
    beat: int
    stall: Any


class Wait:
    """A context manager around a call that blocks on other ranks."""

    __slots__ = ("_waits", "line", "thread")

    def __init__(self, waits: "list[Wait]", line: str) -> None:
        self._waits, self.line, self.thread = waits, line, threading.get_ident()

    def __enter__(self) -> None:
        self._waits.append(self)

    def __exit__(self, *exception: object) -> None:
        self._waits.remove(self)


class StallWatch:
    """One for each process group. The group's first rank judges."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.mistake: str | None = None
        """Who was in which call, once the ranks are known to wait for each other."""
        self._group, self._name = weakref.ref(group), group.group_name
        self._rank, self._size = group.rank(), group.size()
        self._store = dist.PrefixStore("gradslab-stalls", group.get_group_store())
        # A store can outlive a restart, with the words of ranks that are gone.
        self._token = secrets.token_hex(4)
        self._lines: weakref.WeakValueDictionary[str, Line] = weakref.WeakValueDictionary()
        self._waits: list[Wait] = []
        self._background: list[Wait] = []
        """Other threads' waits on the group, as in a save. The rank may well be training meanwhile."""
        self._trainer = threading.get_ident()
        self._place: Any = None
        self._still = self._beat = self._suspect = self._group_calls = 0
        self._cpu_s = time.process_time()
        self._seen: dict[int, _Notice] = {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gradslab-stalls", daemon=True)
        self._thread.start()
        multiprocessing.util.Finalize(group, self._close, exitpriority=2)

    def add_line(self, name: str, line: Line) -> None:
        self._lines[f"{self._name}/{name}"] = line

    def waiting(self, line: str | None) -> Wait:
        """`line` is the name of one that was added, GROUP, or None for any other."""
        if line == GROUP and threading.get_ident() != self._trainer:
            return Wait(self._background, "")
        self._group_calls += line == GROUP
        return Wait(self._waits, "" if line is None else f"{self._name}/{line}")

    def _close(self) -> None:
        self._ended.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(2)  # left inside the store, it would abort the interpreter's exit

    def _run(self) -> None:
        with suppress(RuntimeError, ValueError):  # the store's host has gone, or the group has
            while not self._ended.wait(_TICK_S) and self.mistake is None:
                self._tick()

    def _tick(self) -> None:
        if self._background and self._member_died():
            _disconnect(self._name)
        wait, begun = next(iter(self._waits[-1:]), None), self._begun()
        cpu_s, self._cpu_s = self._cpu_s, time.process_time()
        unmoved, self._place = (wait, begun) == self._place, (wait, begun)
        stall = self._look(wait, begun, idle=self._cpu_s - cpu_s < _TICK_S / 4) if unmoved else None
        self._still = 0 if stall is None else self._still + 1
        if stall is None:
            self._seen.clear()
            return
        if stall.through and self._still > _STILL_TICKS and self._member_died():
            _disconnect(stall.through)  # the dead rank's child may hold its sockets open
        elif self._still < _PATIENT_TICKS or self._still % 4 == 0:
            self._compare(stall._replace(stopped_by_ctrl_c=interrupts.stopped_by_ctrl_c))
        if stall.through and self._group_calls == 1 and self._still == _PATIENT_TICKS:
            # Ranks that have made no call of gradslab's have no watch, and look the same as slow ones.
            say(f"gradslab, on rank {dist.get_rank()}: still in {stall.call}, which every rank must call.")

    def _begun(self) -> dict[str, int]:
        begun = {name: each.begun for name, each in list(self._lines.items())}
        for group in _torch.process_groups():
            with suppress(AttributeError, RuntimeError):  # not every back end counts
                begun[group.group_name] = _torch.collectives_started(group)
        return begun | {f"{self._name}/{GROUP}": self._group_calls}

    def _look(self, wait: Wait | None, begun: dict[str, int], idle: bool) -> Stall | None:
        if (frame := frame_of(wait.thread if wait else self._trainer)) is None:
            return None
        call = describe_call(frame)
        if wait is not None:
            return Stall(call, wait.line, begun, self._name * (wait.line == f"{self._name}/{GROUP}"))
        if module_of(frame).startswith("torch.autograd"):
            return Stall(call, self._name, begun, certain=False) if idle else None
        if (group := _group_of_collective(frame)) is None:
            return None
        # Ranks can leave a gather or a broadcast that another is still in. The counts should show that, but
        # send and recv add to them too. So such a call must await neither a transfer nor an outsider.
        if {"src", "dst"} & set(frame.f_code.co_varnames) and not (idle and self._covers(group)):
            return None
        return Stall(call, group.group_name, begun)

    def _covers(self, group: dist.ProcessGroup) -> bool:
        own, ranks = self._group(), dist.get_process_group_ranks
        return own is not None and set(ranks(group)) <= set(ranks(own))

    def _compare(self, stall: Stall) -> None:
        self._beat += 1
        self._store.set(str(self._rank), json.dumps(_Notice(self._token, self._beat, stall)))
        if self._rank == 0:
            self._judge()
        if (verdict := self._read("verdict")) and self._token in verdict["tokens"]:
            self._end(stall, verdict["text"], counter=verdict["tokens"][0])

    def _read(self, key: str) -> Any:
        """`get` would wait for a missing key, and torch_npu_run's store has no `check`."""
        return json.loads(self._store.compare_set(key, "", "null"))

    def _judge(self) -> None:
        """Usually the rank that was not blocked last time still is not, and one read shows that."""
        if self._suspect and self._confirmed(self._suspect) is None:
            return
        notices = [self._confirmed(rank) for rank in range(self._size)]
        self._suspect = max((rank for rank, notice in enumerate(notices) if notice is None), default=0)
        blocked = list(filter(None, notices))
        if len(blocked) == self._size and is_deadlock(stalls := [Stall(*each.stall) for each in blocked]):
            text = out_of_step([s.call for s in stalls], any(s.stopped_by_ctrl_c for s in stalls))
            self._store.set("verdict", json.dumps({"text": text, "tokens": [n.token for n in blocked]}))

    def _confirmed(self, rank: int) -> _Notice | None:
        """The rank's notice, if it has repeated it while this rank was blocked."""
        if (row := self._read(str(rank))) is None:
            return None
        new = _Notice(*row)
        first = self._seen.setdefault(rank, new)
        if (first.token, first.stall) != (new.token, new.stall):
            first = self._seen[rank] = new
        return new if new.beat > first.beat else None

    def _end(self, stall: Stall, mistake: str, counter: str) -> None:
        self.mistake = mistake
        say(f"gradslab, on rank {dist.get_rank()}: {mistake}")  # a call of torch's will not say it
        # Ending this rank's wait ends the others', and they must have the reason by then.
        deadline = time.monotonic() + _NEWS_S
        with suppress(RuntimeError):
            self._store.add(counter, 1)
            while self._store.add(counter, 0) < self._size and time.monotonic() < deadline:
                time.sleep(_TICK_S / 10)
        for line in list(self._lines.values()):
            line.abort()
        _disconnect(stall.through or stall.line)

    def _member_died(self) -> bool:
        group = self._group()
        monitor = None if group is None else monitor_for(group) or monitor_for(None)
        return monitor is not None and monitor.dead_rank in dist.get_process_group_ranks(group)


def _disconnect(name: str) -> None:
    for group in _torch.process_groups():
        if group.group_name == name and backend_name(group, torch.device("cpu")) == "gloo":
            gloo.disconnect(group)


def _group_of_collective(frame: FrameType) -> dist.ProcessGroup | None:
    """If the frame is that of one of torch's collectives, which all take `async_op`."""
    if module_of(frame) != "torch.distributed.distributed_c10d" or "async_op" not in frame.f_code.co_varnames:
        return None
    group = local_of(frame, "group")
    return group if isinstance(group, dist.ProcessGroup) else _torch.default_group()


_watches: "weakref.WeakKeyDictionary[dist.ProcessGroup, StallWatch]" = weakref.WeakKeyDictionary()


def watch_for(group: dist.ProcessGroup) -> StallWatch:
    """Starts it at the first call, for which no other rank is needed."""
    if (watch := _watches.get(group)) is None:
        watch = _watches[group] = StallWatch(group)
    return watch
