"""A connection between two ranks for control messages: a Unix socket within a host, gloo between hosts.

A link carries frames of FRAME_BYTES, and after a frame perhaps a tail of any length that the frame announced.
Calls that run out of time raise TimeoutError. That the peer has gone shows only in receiving, as another
OSError, after all that it sent: its last frame may give the reason.
"""

import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from gradslab.comm.shm.sockets import LocalSockets
from gradslab.health import gloo
from gradslab.health.deadlines import wait_awake

FRAME_BYTES = 832
_PACKET_BYTES = 32 << 10
_FRAME_TAG, _TAIL_TAG = range(2)


class Link(Protocol):
    defers_signals: bool
    """Whether signal handlers cannot run while the main thread waits on it."""

    def send(self, frame: bytes, seconds: float) -> None:
        """Needs no call from the peer, beyond its having received the frame before."""

    def receive(self, seconds: float) -> bytes: ...

    def send_tail(self, tail: bytes, seconds: float) -> None:
        """May block until the peer receives it."""

    def receive_tail(self, size: int, seconds: float) -> bytes: ...

    def abort(self) -> None:
        """End the connection for both sides, and wake any thread that waits on it."""


class UnixLink:
    defers_signals = False

    def __init__(self, sockets: LocalSockets, peer: int) -> None:
        self._owner, self._socket = sockets, sockets.links[peer]
        # A socket with a timeout polls before every call, which a send seldom needs.
        self._socket.setblocking(False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)

    def send(self, frame: bytes, seconds: float) -> None:
        try:
            self._socket.send(frame)
        except BlockingIOError:
            if not wait_awake(self._writable.poll, seconds):
                raise TimeoutError from None
            self.send(frame, seconds)
        except ConnectionError:
            return

    def receive(self, seconds: float, limit: int = FRAME_BYTES) -> bytes:
        if not wait_awake(self._readable.poll, seconds):
            raise TimeoutError
        try:
            packet = self._socket.recv(limit)
        except ConnectionResetError:  # reported once, ahead of what the peer sent before it left
            packet = self._socket.recv(limit)
        if not packet:
            raise ConnectionError
        return packet

    def send_tail(self, tail: bytes, seconds: float) -> None:
        # Longer than any frame, so that a failing peer's last frame is never taken for part of a tail.
        for start in range(0, len(tail), _PACKET_BYTES):
            self.send(tail[start : start + _PACKET_BYTES].ljust(FRAME_BYTES + 1), seconds)

    def receive_tail(self, size: int, seconds: float) -> bytes:
        packets = [self.receive(seconds, _PACKET_BYTES) for _ in range(0, size, _PACKET_BYTES)]
        if len(packets[-1]) <= FRAME_BYTES:
            raise ConnectionError
        return b"".join(packets)[:size]

    def abort(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class GlooLink:
    """A gloo group of two. Both ranks build it together."""

    defers_signals = True

    def __init__(self, store: dist.Store, rank: int, peer: int, timeout: timedelta) -> None:
        self._other = int(peer > rank)
        self._pair = gloo.connect_pair(store, rank, peer, timeout)
        # gloo sends nothing until the receiver is ready, so a receive is always open.
        self._next_frame: tuple[Any, bytearray] | None = self._open_receive(FRAME_BYTES, _FRAME_TAG)

    def _open_receive(self, size: int, tag: int) -> tuple[Any, bytearray]:
        data = bytearray(size)
        return self._pair.recv([torch.frombuffer(data, dtype=torch.uint8)], self._other, tag), data

    def _wait(self, handle: Any, seconds: float) -> None:
        gloo.wait_for_transfer(handle, self._pair, self._other, seconds)

    def _send(self, data: bytes, tag: int, seconds: float) -> None:
        with suppress(ConnectionError), _as_os_errors():
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._wait(self._pair.send([tensor], self._other, tag), seconds)

    def send(self, frame: bytes, seconds: float) -> None:
        self._send(frame, _FRAME_TAG, seconds)

    def receive(self, seconds: float) -> bytes:
        if self._next_frame is None:
            raise ConnectionError
        (handle, frame), self._next_frame = self._next_frame, None
        with _as_os_errors():
            self._wait(handle, seconds)
        with suppress(RuntimeError):  # the peer may have left after this frame
            self._next_frame = self._open_receive(FRAME_BYTES, _FRAME_TAG)
        return bytes(frame)

    def send_tail(self, tail: bytes, seconds: float) -> None:
        self._send(tail, _TAIL_TAG, seconds)

    def receive_tail(self, size: int, seconds: float) -> bytes:
        with _as_os_errors():
            handle, tail = self._open_receive(size, _TAIL_TAG)
            self._wait(handle, seconds)
        return bytes(tail)

    def abort(self) -> None:
        gloo.disconnect(self._pair)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(str(error)) from error
