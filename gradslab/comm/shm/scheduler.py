"""Runs the local ranks' shares of each operation without threads, and without blocking before `wait`.

Where the ranks' computing fills the cores, a helper thread only takes turns with it, and upsets the
kernel's scheduling. Here a rank does its share, while the data is still in the cache, in its first call
after all ranks have submitted the operation.
"""

import os
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import torch

from gradslab.comm.protocol import Work
from gradslab.comm.shm.sockets import LocalSockets, peer_late, peer_lost
from gradslab.health.deadlines import wait_awake
from gradslab.health.forks import refuse_in_child

_COUNTS = struct.Struct("<qq")
"""How many operations a rank has submitted, and of how many it has done its share."""


class _Used(threading.local):
    def __init__(self) -> None:
        self.schedulers: weakref.WeakSet[ShmScheduler] = weakref.WeakSet()


_used = _Used()
"""A thread that waits does its share for all of these, since a peer may be waiting on another model."""


class _ShmWork(Work):
    def __init__(self, scheduler: "ShmScheduler", share: Callable[[], float | None]) -> None:
        self._scheduler, self.share = scheduler, share

    def wait(self) -> None:
        self._scheduler.finish(self)


class ShmScheduler:
    def __init__(self, sockets: LocalSockets) -> None:
        self._sockets, self._links = sockets, sockets.links
        for link in self._links.values():
            link.setblocking(False)
        self._peer_counts = dict.fromkeys(self._links, (0, 0))
        self._sent_counts = dict.fromkeys(self._links, (0, 0))
        self._lost: int | None = None
        self._submitted = self._done = self._finished = 0
        self._open: deque[_ShmWork] = deque()
        self._lock = threading.RLock()

    def submit(self, share: Callable[[], float | None]) -> Work:
        refuse_in_child(self._sockets.pid)
        work = _ShmWork(self, share)
        _used.schedulers.add(self)
        with self._lock:
            self._open.append(work)
            self._submitted += 1
            self._send_counts()
            self._advance()
        return work

    def _send_counts(self) -> None:
        counts = self._submitted, self._done
        for peer, link in self._links.items():
            try:
                if self._sent_counts[peer] != counts:
                    link.send(_COUNTS.pack(*counts))
                    self._sent_counts[peer] = counts
            except BlockingIOError:
                pass  # the counts are totals, so a later message serves as well
            except OSError:
                self._lost = peer

    def _receive_counts(self) -> None:
        for peer, link in self._links.items():
            try:
                while message := link.recv(_COUNTS.size):
                    self._peer_counts[peer] = _COUNTS.unpack(message)
                self._lost = peer
            except BlockingIOError:
                pass
            except ConnectionResetError:
                self._receive_counts()  # reported once, ahead of what the peer sent before it left
                return

    def _advance(self) -> None:
        self._receive_counts()
        while self._done < min(self._submitted, *(submitted for submitted, _ in self._peer_counts.values())):
            work = self._open[self._done - self._finished]
            with torch.no_grad():
                work.sum_of_squares = work.share()
            self._done += 1
            self._send_counts()
            self._receive_counts()
        while self._finished < min(self._done, *(done for _, done in self._peer_counts.values())):
            self._open.popleft().finished_at = time.perf_counter()
            self._finished += 1

    def do_shares(self) -> list[socket.socket]:
        """Those that are ready. Returns the links whose news would allow more."""
        with self._lock:
            if self._sockets.pid != os.getpid() or any(link.fileno() < 0 for link in self._links.values()):
                return []
            if self._done < self._submitted:
                self._advance()
            return list(self._links.values()) if self._done < self._submitted and self._lost is None else []

    def finish(self, work: _ShmWork) -> None:
        refuse_in_child(self._sockets.pid)
        if not wait_awake(partial(self._try_to_finish, work), self._sockets.timeout_s):
            last = min(self._peer_counts, key=self._peer_counts.__getitem__)
            raise peer_late(last, self._sockets.timeout_s)

    def _try_to_finish(self, work: _ShmWork, milliseconds: float) -> bool:
        """Another thread may take the message that this one waits for, which costs it one such turn."""
        with self._lock:
            self._send_counts()
            self._advance()
            unsent = [
                peer for peer, counts in self._sent_counts.items() if counts != (self._submitted, self._done)
            ]
            if work.finished_at is not None and (not unsent or self._lost is not None):
                return True
            if self._lost is not None and self._peer_counts[self._lost][1] <= self._finished:
                raise peer_lost(self._lost)
        poller = select.poll()
        for peer, link in self._links.items():
            poller.register(link, select.POLLIN | select.POLLOUT * (peer in unsent))
        for other in set(_used.schedulers) - {self}:
            for link in other.do_shares():
                poller.register(link, select.POLLIN)
        poller.poll(milliseconds)
        return False
