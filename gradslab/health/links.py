"""The monitor's own connections: a binary tree of two-rank gloo groups.

A rank has at most three, whatever the size of the job. A fault cuts the tree, but every piece touches
the rank at fault, so every piece has a witness who tells the rest.
"""

import json
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradslab.health.gloo import FOREVER, connect_pair, disconnect

Message = dict[str, Any]

MESSAGE_BYTES = 8192
_HEADER_BYTES, _FRAME_BYTES = 2, 256
"""A heartbeat fits in one frame, so that it costs a slow link little. What is longer follows in one piece."""
_TALK = 0


def neighbours(rank: int, size: int) -> list[int]:
    """Parent first. Ranks are numbered depth-first, so most links stay within a host."""
    parent: list[int] = []
    node, end = 0, size
    while True:
        second = node + 1 + (end - node) // 2
        if node == rank:
            return parent + sorted({child for child in (node + 1, second) if child < end})
        parent = [node]
        node, end = (node + 1, second) if rank < second else (second, end)


class Link:
    """JSON messages to and from one neighbour. Only the newest unsent message is kept."""

    def __init__(self, store: dist.Store, rank: int, peer: int, timeout: timedelta) -> None:
        self._other = int(peer > rank)
        self._pair = connect_pair(store, rank, peer, timeout)
        self._timeout = timeout
        self._outbox: Message | None = None
        self._last_posted = False
        self._posted = threading.Condition()
        self._threads: list[threading.Thread] = []

    def greet(self, message: Message) -> Message:
        """Exchange first messages, before `start`."""
        sending = self._send(message)
        answer = self._receive(self._timeout)
        for part in sending:
            part.wait(self._timeout)
        return answer

    def start(self, deliver: Callable[[Message], None]) -> None:
        """A broken connection is delivered as {"lost": reason}. The last message each way has "bye"."""
        self._threads = [
            threading.Thread(target=self._talk, name="gradslab-health-talk", daemon=True),
            threading.Thread(
                target=self._listen, args=(deliver,), name="gradslab-health-listen", daemon=True
            ),
        ]
        for thread in self._threads:
            thread.start()

    def post(self, message: Message) -> None:
        with self._posted:
            if not self._last_posted:
                self._outbox, self._last_posted = message, "bye" in message
                self._posted.notify()

    def finished(self, within_s: float) -> bool:
        """Whether both sides have said goodbye, or the connection broke."""
        for thread in self._threads:
            thread.join(within_s / 2)
        return not any(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        self.post({"bye": True})
        if not self.finished(0):
            disconnect(self._pair)  # A thread left inside gloo would abort the exit.
        if self.finished(2):
            self._pair = None

    def _send(self, message: Message) -> list[Any]:
        packed = zlib.compress(json.dumps(message, ensure_ascii=False).encode())
        data = bytearray(len(packed).to_bytes(_HEADER_BYTES, "little") + packed).ljust(_FRAME_BYTES)
        parts = filter(None, (data[:_FRAME_BYTES], data[_FRAME_BYTES:]))
        return [self._pair.send([torch.frombuffer(p, dtype=torch.uint8)], self._other, _TALK) for p in parts]

    def _receive(self, timeout: timedelta) -> Message:
        def read(size: int) -> bytearray:
            data = bytearray(size)
            self._pair.recv([torch.frombuffer(data, dtype=torch.uint8)], self._other, _TALK).wait(timeout)
            return data

        data = read(_FRAME_BYTES)
        end = _HEADER_BYTES + min(int.from_bytes(data[:_HEADER_BYTES], "little"), MESSAGE_BYTES)
        if end > _FRAME_BYTES:
            data += read(end - _FRAME_BYTES)
        return json.loads(zlib.decompress(data[_HEADER_BYTES:end]))

    def _talk(self) -> None:
        message: Message = {}
        with suppress(RuntimeError):  # The listener reports a broken connection.
            while "bye" not in message:
                with self._posted:
                    while self._outbox is None:
                        self._posted.wait()
                    message, self._outbox = self._outbox, None
                for part in self._send(message):
                    part.wait(FOREVER)

    def _listen(self, deliver: Callable[[Message], None]) -> None:
        message: Message = {}
        while "bye" not in message:
            try:
                message = self._receive(FOREVER)
            except RuntimeError as error:
                message = {"bye": True, "lost": str(error)}
            deliver(message)
        self.post({"bye": True})
