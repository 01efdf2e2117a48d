"""Runs the local ranks' shares of each operation without threads, and without blocking before `wait`.

Where the ranks' computing fills the cores, a helper thread only takes turns with it, and upsets the
scheduler. Here a rank does its share, while the data is still in the cache, the first time that it comes by
after all ranks have offered the operation.
"""

import select
import struct
import time
from collections import deque
from collections.abc import Callable

import torch

from gradslab.comm.protocol import Work
from gradslab.comm.shm.sockets import LocalSockets, peer_late, peer_lost

_COUNTS = struct.Struct("<qq")
"""How many operations a rank has offered, and of how many it has done its share."""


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
        self._heard = dict.fromkeys(self._links, (0, 0))
        self._told = dict.fromkeys(self._links, (0, 0))
        self._lost: int | None = None
        self._offered = self._done = self._finished = 0
        self._open: deque[_ShmWork] = deque()

    def offer(self, share: Callable[[], float | None]) -> Work:
        turn = _ShmWork(self, share)
        self._open.append(turn)
        self._offered += 1
        self._tell()
        self._advance()
        return turn

    def _tell(self) -> None:
        counts = self._offered, self._done
        for peer, link in self._links.items():
            try:
                if self._told[peer] != counts:
                    link.send(_COUNTS.pack(*counts))
                    self._told[peer] = counts
            except BlockingIOError:
                pass  # the counts are totals, so a later message serves as well
            except OSError:
                self._lost = peer

    def _listen(self) -> None:
        for peer, link in self._links.items():
            try:
                while message := link.recv(_COUNTS.size):
                    self._heard[peer] = _COUNTS.unpack(message)
                self._lost = peer
            except BlockingIOError:
                pass
            except ConnectionResetError:
                self._listen()  # reported once, ahead of what the peer sent before it left
                return

    def _advance(self) -> None:
        self._listen()
        while self._done < min(self._offered, *(offered for offered, _ in self._heard.values())):
            turn = self._open[self._done - self._finished]
            with torch.no_grad():
                turn.sum_of_squares = turn.share()
            self._done += 1
            self._tell()
            self._listen()
        while self._finished < min(self._done, *(done for _, done in self._heard.values())):
            self._open.popleft().finished_at = time.perf_counter()
            self._finished += 1

    def finish(self, turn: _ShmWork) -> None:
        deadline = time.monotonic() + self._sockets.timeout_s
        while True:
            self._tell()
            self._advance()
            untold = [peer for peer, counts in self._told.items() if counts != (self._offered, self._done)]
            if turn.finished_at is not None and (not untold or self._lost is not None):
                return
            if self._lost is not None and self._heard[self._lost][1] <= self._finished:
                raise peer_lost(self._lost)
            poller = select.poll()
            for peer, link in self._links.items():
                poller.register(link, select.POLLIN | select.POLLOUT * (peer in untold))
            if time.monotonic() > deadline or not poller.poll(1e3 * max(deadline - time.monotonic(), 0)):
                raise peer_late(min(self._heard, key=self._heard.__getitem__), self._sockets.timeout_s)
