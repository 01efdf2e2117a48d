"""gloo connections of gradslab's own, and the one way to end a wait on them."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradslab.health.deadlines import Deadline, wait_awake
from gradslab.health.forks import kept_from_children

FOREVER = timedelta(days=3650)
_NEVER_SENT = 1 << 20


def connect_pair(store: dist.Store, rank: int, peer: int, timeout: timedelta) -> Any:
    """A group of two, in which the lower rank is 0. Both ranks call it together."""
    pair_store = dist.PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
    return kept_from_children(lambda: dist.ProcessGroupGloo(pair_store, int(rank > peer), 2, timeout))


def disconnect(group: Any) -> None:
    """Wakes all who wait on `group`, here and on its other ranks. A timeout does so, and nothing else."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def wait_for_transfer(handle: Any, group: Any, seconds: float) -> None:
    """Raises TimeoutError, or gloo's error. gloo's own timer would run on while the job is suspended."""
    with Deadline(seconds, lambda: disconnect(group)) as deadline:
        try:
            handle.wait(FOREVER)
        except RuntimeError:
            if deadline.expired:
                raise TimeoutError(f"timed out after {seconds:g} s") from None
            raise


def wait_for_collective(work: Any, group: Any, seconds: float) -> None:
    """The same for one started with the timeout FOREVER. It waits in slices, between which Ctrl-C works."""

    def done(milliseconds: float) -> bool:
        try:
            work.wait(timedelta(milliseconds=milliseconds + 1))
        except RuntimeError:
            return work.is_completed() and work.wait()
        return True

    if not wait_awake(done, seconds):
        disconnect(group)
        raise TimeoutError(f"timed out after {seconds:g} s")
