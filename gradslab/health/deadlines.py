"""Timeouts that leave out the time in which this process did not run, as in a suspended job.

torch's timers run on. A long suspension still fails a rank that is connecting, in the broadcast of a load,
in a collective of the user's or of torch's DDP, or has work waiting in NCCL or HCCL.
"""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from numbers import Real

from gradslab.errors import UsageError

_SLICE_S = 0.25


def as_timeout(timeout: float | timedelta) -> timedelta:
    """Back ends count in milliseconds and take zero for "unset". Far longer ones overflow their clocks."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, Real) and not isinstance(seconds, bool) and 1e-3 <= seconds < 1e9:
        return timedelta(seconds=float(seconds))
    raise UsageError(
        f"timeout is {timeout!r}. Give a positive number of seconds, or a timedelta, between a millisecond "
        "and 30 years."
    )


def _counted(elapsed_s: float) -> float:
    """Of a sleep of one slice. What goes far beyond that, the process did not see."""
    return min(elapsed_s, 2 * _SLICE_S)


def wait_awake(ready: Callable[[float], object], seconds: float) -> bool:
    """Whether `ready(milliseconds)`, which waits as `poll` does, came true in time."""
    while seconds > 0:
        start = time.monotonic()
        if ready(1e3 * min(seconds, _SLICE_S)):
            return True
        seconds -= _counted(time.monotonic() - start)
    return False


class Deadline:
    """A context manager around a wait that cannot be cut into slices. `end_wait` runs on another thread."""

    def __init__(self, seconds: float, end_wait: Callable[[], None]) -> None:
        self.expired = False
        self._left_s, self._end_wait, self._checked_at = seconds, end_wait, time.monotonic()

    def __enter__(self) -> "Deadline":
        if (pid := os.getpid()) not in _timers:
            _start_timer(pid)
        _running.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _running.discard(self)

    def check(self) -> float:
        """Returns how long it may go unchecked."""
        now = time.monotonic()
        self._left_s -= _counted(now - self._checked_at)
        self._checked_at = now
        if self._left_s <= 0 and not self.expired and self in _running:
            self.expired = True
            self._end_wait()
        return _SLICE_S if self.expired else max(self._left_s, 0.0)


_running: set[Deadline] = set()
_timers: dict[int, threading.Thread] = {}
"""By process: a fork copies no thread."""


def _keep_time() -> None:
    while True:
        time.sleep(min([_SLICE_S, *map(Deadline.check, _running.copy())]))


def _start_timer(pid: int) -> None:
    timer = threading.Thread(target=_keep_time, name="gradslab-deadlines", daemon=True)
    if _timers.setdefault(pid, timer) is timer:
        timer.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
