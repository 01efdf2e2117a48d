"""gloo connections of gradslab's own, and the ways to end a wait on them.

When a connection closes, gloo wakes only the transfers that have not begun. One that is half sent or half
received waits for ever, or until its timeout. So no thread that is needed again waits inside gloo.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradslab.health.deadlines import wait_awake
from gradslab.health.forks import kept_from_children
from gradslab.health.waiter import start

FOREVER = timedelta(days=3650)
_NEVER_SENT = 1 << 20
_PROBE_S = 2.0
"""How often a long wait asks whether its connection is open. Each time leaves some 100 bytes in gloo."""
_WAKE_S = 1.0
"""Time enough for a thread that gloo has woken to come out."""


def connect_pair(store: dist.Store, rank: int, peer: int, timeout: timedelta) -> Any:
    """A group of two, in which the lower rank is 0. Both ranks call it together."""
    pair_store = dist.PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
    return kept_from_children(lambda: dist.ProcessGroupGloo(pair_store, int(rank > peer), 2, timeout))


def disconnect(group: Any) -> None:
    """Closes `group`'s connections, here and on its other ranks. A timeout does so, and nothing else."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def wait_for_transfer(handle: Any, group: Any, peer: int, seconds: float) -> None:
    """Raises TimeoutError, or gloo's error. gloo's own timer would run on while the job is suspended."""
    waiter, left_s = start(partial(handle.wait, FOREVER)), seconds
    while not waiter.ended(min(left_s, _PROBE_S)):
        if (left_s := left_s - _PROBE_S) <= 0:
            disconnect(group)
            waiter.ended(_WAKE_S)  # woken later, it would abort the interpreter's exit
            raise TimeoutError(f"timed out after {seconds:g} s")
        try:
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
        except RuntimeError:
            if waiter.ended(_WAKE_S):  # the peer may have left after a whole transfer
                break
            raise
    if waiter.error is not None:
        raise waiter.error


def wait_for_collective(work: Any, group: Any, seconds: float) -> None:
    """The same for one started with the timeout FOREVER. It waits in slices, between which Ctrl-C works."""
    if not wait_awake(partial(_ended, work), seconds):
        abandon(group, [work])
        raise TimeoutError(f"timed out after {seconds:g} s")
    work.wait()


def abandon(group: Any, collectives: Sequence[Any]) -> None:
    """Disconnects. If that does not end them all, `group` is never freed: its destructor waits for them."""
    disconnect(group)
    if not all(wait_awake(partial(_ended, work), _WAKE_S) for work in collectives):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _ended(work: Any, milliseconds: float) -> bool:
    with suppress(RuntimeError):
        work.wait(timedelta(milliseconds=milliseconds + 1))
    return work.is_completed()
