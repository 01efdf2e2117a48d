"""A connection between two ranks for control messages: a Unix socket within a host, gloo between hosts.

A link carries frames of FRAME_BYTES, and after a frame perhaps a tail of any length that the frame announced.
Calls that run out of time raise TimeoutError. That the peer has gone shows only in receiving, as another
OSError, after all that it sent: its last frame may give the reason.
"""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from gradslab.comm.shm.sockets import LocalSockets

FRAME_BYTES = 832
_PACKET_BYTES = 32 << 10
_LONGEST_POLL_S = 2e6
_FRAME_TAG, _TAIL_TAG, _UNUSED_TAG = range(3)


class Link(Protocol):
    def send(self, frame: bytes, seconds: float) -> None:
        """Needs no call from the peer, beyond its having received the frame before."""

    def receive(self, seconds: float) -> bytes: ...

    def send_tail(self, tail: bytes, seconds: float) -> None:
        """May block until the peer receives it."""

    def receive_tail(self, size: int, seconds: float) -> bytes: ...

    def abort(self) -> None:
        """End the connection for both sides, and wake any thread that waits on it."""


class UnixLink:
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
            if not self._writable.poll(1e3 * min(seconds, _LONGEST_POLL_S)):
                raise TimeoutError from None
            self.send(frame, seconds)
        except ConnectionError:
            return

    def receive(self, seconds: float, limit: int = FRAME_BYTES) -> bytes:
        if not self._readable.poll(1e3 * min(seconds, _LONGEST_POLL_S)):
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

    def __init__(self, store: dist.Store, rank: int, peer: int, timeout: timedelta) -> None:
        self._other = int(peer > rank)
        pair_store = dist.PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
        self._pair: Any = dist.ProcessGroupGloo(pair_store, 1 - self._other, 2, timeout)
        # gloo sends nothing until the receiver is ready, so a receive is always open.
        self._next_frame: tuple[Any, bytearray] | None = self._open_receive(FRAME_BYTES, _FRAME_TAG)

    def _open_receive(self, size: int, tag: int) -> tuple[Any, bytearray]:
        data = bytearray(size)
        return self._pair.recv([torch.frombuffer(data, dtype=torch.uint8)], self._other, tag), data

    def _send(self, data: bytes, tag: int, seconds: float) -> None:
        with suppress(ConnectionError), _as_os_errors(seconds) as timeout:
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._pair.send([tensor], self._other, tag).wait(timeout)

    def send(self, frame: bytes, seconds: float) -> None:
        self._send(frame, _FRAME_TAG, seconds)

    def receive(self, seconds: float) -> bytes:
        if self._next_frame is None:
            raise ConnectionError
        (handle, frame), self._next_frame = self._next_frame, None
        with _as_os_errors(seconds) as timeout:
            handle.wait(timeout)
        with suppress(RuntimeError):  # the peer may have left after this frame
            self._next_frame = self._open_receive(FRAME_BYTES, _FRAME_TAG)
        return bytes(frame)

    def send_tail(self, tail: bytes, seconds: float) -> None:
        self._send(tail, _TAIL_TAG, seconds)

    def receive_tail(self, size: int, seconds: float) -> bytes:
        with _as_os_errors(seconds) as timeout:
            handle, tail = self._open_receive(size, _TAIL_TAG)
            handle.wait(timeout)
        return bytes(tail)

    def abort(self) -> None:
        with suppress(RuntimeError):  # a timeout closes the pair, and nothing else does
            self._open_receive(1, _UNUSED_TAG)[0].wait(timedelta(milliseconds=1))


@contextmanager
def _as_os_errors(seconds: float) -> Iterator[timedelta]:
    deadline = time.monotonic() + seconds
    try:
        yield timedelta(seconds=seconds, milliseconds=1)  # gloo rounds down, and takes zero for "unset"
    except RuntimeError as error:
        raise (TimeoutError if time.monotonic() >= deadline else ConnectionError)(str(error)) from error
