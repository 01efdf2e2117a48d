"""Timeouts that leave out the time in which this process did not run, as in a suspended job.

torch's timers run on. A long suspension still fails a rank that is connecting, in the broadcast of a load,
in a collective of the user's or of torch's DDP, or has work waiting in NCCL or HCCL.
"""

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


def wait_awake(ready: Callable[[float], object], seconds: float) -> bool:
    """Whether `ready(milliseconds)`, which waits as `poll` does, came true in time."""
    while seconds > 0:
        start = time.monotonic()
        if ready(1e3 * min(seconds, _SLICE_S)):
            return True
        seconds -= min(time.monotonic() - start, 2 * _SLICE_S)  # far beyond a slice, it was not running
    return False
