"""Small messages among the ranks of a group, apart from the gradients' traffic and from the user's."""

import itertools
import json
import multiprocessing.util
import os
import secrets
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.comm import topology
from gradslab.comm.exchange import Exchange, Format, Interrupted, PeerError
from gradslab.comm.links import GlooLink, Link, UnixLink
from gradslab.comm.shm.sockets import LocalSockets, SharedMemoryUnavailable, host_key
from gradslab.errors import CommunicationError
from gradslab.health.forks import fork_error, kept_from_children
from gradslab.health.interrupts import interrupts
from gradslab.health.stalls import Line, watch_for
from gradslab.runtime import all_gather_json, wait_for_peers

T = TypeVar("T")
ROW_LENGTH = 36
_ROW = struct.Struct(f"{ROW_LENGTH}d")
_CONNECT_TIMEOUT = timedelta(seconds=30)
_LINE, _GATHERS = "control", "gathers"


class Reduced(NamedTuple):
    """Each column of the ranks' rows, with the same bits on all. Only `total` is affected by a NaN."""

    low: list[float]
    high: list[float]
    total: list[float]


def _pack_row(values: Sequence[float]) -> bytes:
    """The row as its own low, high and total. The length is fixed, so ranks out of step can still talk."""
    return 3 * _ROW.pack(*values, *[0] * (ROW_LENGTH - len(values)))


def _merge_rows(messages: list[bytes]) -> bytes:
    # Whole messages are quicker to combine than slices of them.
    low = high = total = np.frombuffer(messages[0])
    with np.errstate(all="ignore"):
        for row in map(np.frombuffer, messages[1:]):
            low, high, total = np.fmin(low, row), np.fmax(high, row), total + row
    size = _ROW.size
    return low.tobytes()[:size] + high.tobytes()[size:-size] + total.tobytes()[-size:]


def _unpack_row(length: int, message: bytes) -> Reduced:
    numbers: list[Any] = memoryview(message).cast("d").tolist()
    return Reduced(numbers[:length], numbers[ROW_LENGTH:][:length], numbers[-ROW_LENGTH:][:length])


_ROWS, _JSON = Format(1, _merge_rows, in_step=True), Format(2, b",".join)


class Gathers:
    """Counts the all-gathers of a group's collectives, which ranks start at the same points of a step.

    A rank that an exception has taken out of its step starts no more, and the others would wait for them.
    """

    def __init__(self) -> None:
        self.begun = 0
        self._sockets: weakref.WeakSet[LocalSockets] = weakref.WeakSet()

    def count(self) -> None:
        self.begun += 1

    def add(self, sockets: LocalSockets) -> LocalSockets:
        self._sockets.add(sockets)
        return sockets

    def abort(self) -> None:
        for sockets in list(self._sockets):
            sockets.abort()


class Control:
    """One for each process group, shared by its models. It runs on the CPU, so devices never wait for it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.timeout = _torch.DEFAULT_TIMEOUT if group is None else _torch.group_timeout(group)
        self.hosts = [[0]]
        """The ranks on each host."""
        self.idle_groups: dict[int, dist.ProcessGroup] = {}
        """Accelerator groups left by dropped models. Destroying one needs all ranks, so they are reused."""
        self.subgroups: dict[tuple[range, ...], dist.ProcessGroup] = {}
        """This rank's accelerator group, for each way in which the ranks have been divided."""
        self._serials = itertools.count()
        self._failure: CommunicationError | None = None
        self.gathers = Gathers()
        self._pid, self._thread = os.getpid(), threading.current_thread()
        self._withdrew = False
        """Whether a signal has ended this rank's exchange, and the others still wait to hear of it."""
        self._exchange: Exchange | None = None
        if self.size > 1:
            self._exchange = self._connect()
            self.add_line(_LINE, self._exchange)
            self.add_line(_GATHERS, self.gathers)
            # Unlike weakref.finalize, this runs as a multiprocessing child ends, and never in a forked copy.
            multiprocessing.util.Finalize(self, self._exchange.close, exitpriority=1)

    def _connect(self) -> Exchange:
        gather = partial(all_gather_json, group=self.group, purpose="connect")
        tokens, keys = zip(*gather([secrets.token_hex(8), host_key()]), strict=True)
        self._token = tokens[0]  # a store can outlive a restart, with the addresses of ranks that are gone
        ranks_by_key: dict[str, list[int]] = {}
        for rank, key in enumerate(keys):
            ranks_by_key.setdefault(key, []).append(rank)
        self.hosts = list(ranks_by_key.values())

        hops = topology.schedule(self.rank, self.size)
        peers = topology.peers(hops)
        local = sorted(rank for rank in (self.rank, *peers) if keys[rank] == keys[self.rank])
        links: dict[int, Link] = {}
        with suppress(SharedMemoryUnavailable):  # gloo does the same job, a little more slowly
            sockets = LocalSockets(gather, self.rank, local, self.timeout.total_seconds())
            links |= {peer: UnixLink(sockets, peer) for peer in sockets.links}
        store = dist.PrefixStore(f"gradslab/{self._token}/control", self.group.get_group_store())
        remote = [peer for peer in peers if peer not in links]
        run_on_all_ranks(
            gather,
            lambda: links.update({p: GlooLink(store, self.rank, p, _CONNECT_TIMEOUT) for p in remote}),
            catch=(RuntimeError,),
            raise_as=CommunicationError,
            context="gloo cannot connect the hosts, and gradslab's control messages need it whichever back "
            "end carries the gradients. Set GLOO_SOCKET_IFNAME to the interface that joins the hosts"
            + ", and let the firewall pass connections between them"
            * (len(self.hosts) > 1),
        )
        return Exchange(self.rank, hops, links)

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group() if self._group else None
        if group is None:
            raise CommunicationError("The process group was destroyed. Start one, and wrap the model again.")
        return group

    def next_serial(self) -> int:
        """A number that is the same on all ranks, since they create things in the same order."""
        return next(self._serials)

    def new_gloo(self, timeout: timedelta) -> Any:
        name = f"{self._token}/{self.next_serial()}"
        # A short timeout is meant for training; connecting gets a little longer.
        connect = partial(_torch.new_gloo, self.group, name, max(timeout, _CONNECT_TIMEOUT))
        return self.wait(partial(kept_from_children, connect))

    def add_line(self, name: str, line: Line) -> None:
        """Lets a wait on `line` be ended if the other ranks turn out to wait for this one elsewhere."""
        watch_for(self.group).add_line(name, line)

    @property
    def is_own_thread(self) -> bool:
        """Another thread's save runs beside the steps, in an order that differs from rank to rank."""
        return threading.current_thread() in (self._thread, threading.main_thread())

    @property
    def failed(self) -> bool:
        return self._failure is not None or (self._exchange is not None and self._exchange.failed)

    def _refusal(self) -> CommunicationError | None:
        if self.size > 1 and os.getpid() != self._pid:
            return fork_error()
        return self._failure and CommunicationError(f"The process group failed earlier. {self._failure}")

    def new_sockets(self, timeout: timedelta, members: Sequence[int] = ()) -> LocalSockets:
        """To `members`, or else to all of this host's ranks."""
        members = members or next(host for host in self.hosts if self.rank in host)
        return self.gathers.add(LocalSockets(self.gather_json, self.rank, members, timeout.total_seconds()))

    def wait(self, call: Callable[[], T], line: str = _GATHERS) -> T:
        """Run a call that blocks on other ranks. After one failure, every later call fails at once."""
        if (refusal := self._refusal()) is not None:
            raise refusal
        try:
            return wait_for_peers(self._group() if self._group else None, partial(self._attempt, call), line)
        except CommunicationError as error:
            self._failure = CommunicationError(str(error))
            raise

    def _attempt(self, call: Callable[[], T]) -> T:
        try:
            if self._exchange is not None:
                self._exchange.raise_if_failed()
            return call()
        except PeerError as error:
            raise ConnectionError(str(error)) from None  # for the health monitor to explain

    def gather_json(self, value: Any) -> list[Any]:
        """Each rank's value, after any rows that were posted."""
        if self._exchange is None:
            return [value]
        request = _JSON, json.dumps(value).encode(), bytes, self.timeout.total_seconds()
        return json.loads(b"[%b]" % self.wait(partial(self._exchange.run, *request), _LINE))

    def meet(self, call: str, interrupted_ok: bool = False) -> bool:
        """Waits until all ranks have come to `call`. If any is in another, all raise and say where.

        With `interrupted_ok`, False if a signal has ended the others' step: see `order.is_interruption`.
        """
        if self._exchange is None:
            return True
        if self._withdrew and interrupted_ok:
            self._withdrew = False
            return False
        form = Format(_JSON.kind + 1 + zlib.crc32(call.encode()), b"".join, meets=interrupted_ok)
        try:
            self.wait(partial(self._exchange.run, form, b"", bytes, self.timeout.total_seconds()), _LINE)
        except Interrupted:
            return False
        return True

    def reduce_row(self, values: Sequence[float], timeout: timedelta) -> Reduced:
        """Exchange up to ROW_LENGTH numbers, after any that were posted."""
        row, unpack = _pack_row(values), partial(_unpack_row, len(values))
        if self._exchange is None:
            return unpack(row)
        self._withdrew = False
        with suppress(Interrupted):
            return self.wait(partial(self._exchange.run, _ROWS, row, unpack, timeout.total_seconds()), _LINE)
        self._withdrew = True
        interrupts.stop_now()

    def post_row(self, values: Sequence[float], timeout: timedelta) -> Future[Reduced]:
        """As `reduce_row`, with which it pairs, but in the background. Any thread or finalizer may call it.

        `wait(future.result)` lets the health monitor see the wait, and name the cause of a failure.
        """
        row, unpack = _pack_row(values), partial(_unpack_row, len(values))
        self._withdrew = False
        if (refusal := self._refusal()) is None and self._exchange is not None:
            return self._exchange.post(_ROWS, row, unpack, timeout.total_seconds())
        future: Future[Reduced] = Future()
        if refusal is None:
            future.set_result(unpack(row))
        else:
            future.set_exception(refusal)
        return future

    def result(self, posted: Future[Reduced]) -> Reduced:
        """Waits for a posted row. Ranks that wait for this one elsewhere meanwhile are found out."""
        return self.wait(posted.result, _LINE)


_controls: "weakref.WeakKeyDictionary[dist.ProcessGroup, Control]" = weakref.WeakKeyDictionary()


def control_for(group: dist.ProcessGroup | None, device: torch.device | None = None) -> Control:
    """The first call for a group needs all its ranks. `device` need not be the current one."""
    if group is None:
        return Control(None)
    if group not in _controls:
        on_accelerator = device is not None and device.type not in ("cpu", "meta")
        with torch.accelerator.device_index(device.index) if device and on_accelerator else nullcontext():
            _controls[group] = Control(group)
    return _controls[group]


def meet(group: dist.ProcessGroup | None, call: str, device: torch.device | None = None) -> bool:
    """As `Control.meet`, for a call that also works with models that gradslab has not wrapped."""
    interrupts.postpone_handler()
    if group is not None and group in _controls and _controls[group].is_own_thread:
        return _controls[group].meet(call, interrupted_ok=True)
    if group is not None:
        all_gather_json(None, group, device, purpose=call)
    return True
