"""Starts one monitor for each process group, and ends it with the group or the process."""

import atexit
import multiprocessing.util
import os
import secrets
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.groups import group_device, rank_device
from gradslab.health.activity import Activity
from gradslab.health.beacon import BeaconReader
from gradslab.health.deadlines import as_timeout
from gradslab.health.forks import fork_error, is_inherited
from gradslab.health.links import Link, neighbours
from gradslab.health.monitor import Monitor
from gradslab.health.status import Status
from gradslab.health.watcher import Neighbour, Watcher

_CONNECT_TIMEOUT = timedelta(seconds=30)
_monitors: "weakref.WeakKeyDictionary[dist.ProcessGroup, Monitor]" = weakref.WeakKeyDictionary()


def start_monitor(
    group: dist.ProcessGroup | None = None, timeout_s: float = 1800.0, exit_on_failure: bool = False
) -> Monitor:
    """Start watching the ranks of `group`, or return its running monitor. Every rank must call it.

    A rank that dies, or holds the others up for `timeout_s`, is named on every survivor's stderr.
    With `exit_on_failure` the survivors then exit with status 1, whatever they are doing.

    The monitor acts slightly before the timeout, since the back end's own names no rank. A straggler is one
    that causes one wait of 10 s (at most a quarter of the timeout), or that makes another rank spend 30%
    more of its time waiting for over 20 s. A reported step and phase may be 0.25 s old. When several ranks
    fail together, each survivor names one of them, and one that holds the GIL in a native call does so only
    afterwards.
    """
    timeout_s = as_timeout(timeout_s).total_seconds()
    group = group or _torch.default_group()
    if group is None:
        raise UsageError("There is no process group to monitor. Call gradslab.init() first.")
    if is_inherited(group):
        raise fork_error()
    running = monitor_for(group)
    if running is not None:
        return running
    store = dist.PrefixStore(f"gradslab-health/{_agree_on_token(group)}", group.get_group_store())
    activity = Activity(dist.get_rank(), _collective_counter(group), rank_device(group), timeout_s)
    reached = [_connect(store, group, peer, activity) for peer in neighbours(group.rank(), group.size())]
    watcher = Watcher(activity, [each for each in reached if each], group.size(), timeout_s, exit_on_failure)
    monitor = _monitors[group] = Monitor(activity, watcher, timeout_s, exit_on_failure)
    weakref.finalize(group, monitor.close).atexit = False  # type: ignore[misc]
    # multiprocessing's forked children skip atexit.
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    return monitor


def monitor_for(group: dist.ProcessGroup | None = None) -> Monitor | None:
    """The running monitor of `group` (default: the default group), if it has one."""
    group = group or _torch.default_group()
    monitor = None if group is None else _monitors.get(group)
    return None if monitor is None or monitor.closed else monitor


def _agree_on_token(group: dist.ProcessGroup) -> int:
    """A store can outlive a restart, and then holds the addresses of ranks that are gone."""
    device = group_device(group)
    token = torch.tensor([secrets.randbits(31) * (group.rank() == 0)], dtype=torch.int32, device=device)
    dist.all_reduce(token, group=group)
    return int(token)


def _collective_counter(group: dist.ProcessGroup) -> Callable[[], int]:
    """The back end's own count shows who is behind in code that never calls `Monitor.waiting`."""
    reference = weakref.ref(group)

    def count() -> int:
        try:
            return _torch.collectives_started(reference())
        except (AttributeError, RuntimeError):
            return 0

    return count


def _connect(store: dist.Store, group: dist.ProcessGroup, peer: int, activity: Activity) -> Neighbour | None:
    try:
        link = Link(store, group.rank(), peer, _CONNECT_TIMEOUT)
        answer = link.greet({"status": activity.current(), "beacon": activity.beacon.address})
    except RuntimeError as error:
        warnings.warn(
            f"The health monitor cannot reach rank {dist.get_global_rank(group, peer)}, so a fault may go "
            f"unnamed. Set GLOO_SOCKET_IFNAME to the interface that joins the hosts. ({error})",
            stacklevel=2,
        )
        return None
    beacon = BeaconReader.attach(*answer["beacon"]) if answer["beacon"] else None
    return Neighbour(link, Status(*answer["status"]), beacon)


def _close_all() -> None:
    for monitor in list(_monitors.values()):
        monitor.close_at_exit()


def _forget_all() -> None:
    for monitor in list(_monitors.values()):
        monitor.forget_in_child()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
