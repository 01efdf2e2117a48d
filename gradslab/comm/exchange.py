"""Combines one message from each rank into the same result on all, in the foreground or the background."""

import json
import queue
import struct
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from gradslab.comm.links import FRAME_BYTES, Link
from gradslab.comm.shm.sockets import peer_late, peer_lost
from gradslab.comm.topology import Hop
from gradslab.errors import CommunicationError, GradslabError, ReplicaError
from gradslab.health.callers import describe_call
from gradslab.health.frames import frame_of
from gradslab.health.interrupts import interrupts
from gradslab.health.order import Position, is_interruption, out_of_step

_HEADER = struct.Struct("<qq")
"""A message's kind and length."""
_INLINE = FRAME_BYTES - _HEADER.size
_MIXED, _FAILED = -1, -2
"""Kinds of message: the ranks sent different kinds; a rank gave up, for the reason that follows."""

_STAGGER_S = 0.1
"""Each hop waits this much longer than the last, so that the rank next to a frozen one speaks first."""
_CLOSE_S = 2.0
"""How long posted messages may hold up the end of the process."""


class PeerError(CommunicationError):
    """What the links know of a failure. The health monitor may know more."""


class Interrupted(GradslabError):
    """On all ranks: see `order.is_interruption`. The exchange remains usable."""


class Format(NamedTuple):
    kind: int
    """Positive, and different for each format."""
    merge: Callable[[list[bytes]], bytes]
    """Makes one message of several, which come in rank order."""
    meets: bool = False
    in_step: bool = False


class _Request(NamedTuple):
    format: Format
    message: bytes
    parse: Callable[[bytes], Any]
    seconds: float
    waiter: int | None
    """The thread that is blocked until the answer comes, if one is."""


_POSITIONS = Format(1 << 40, b",".join)


class Exchange:
    """Requests pair up between the ranks in the order in which they were made."""

    def __init__(self, rank: int, hops: list[Hop], links: Mapping[int, Link]) -> None:
        self._rank, self._hops, self._links = rank, hops, links
        self.begun = 0
        self._failure: GradslabError | None = None
        self._inline = not any(link.defers_signals for link in links.values())
        # A finalizer may post at any point of any thread, so posting takes no lock and starts no thread.
        self._posted: deque[tuple[_Request, Future[Any]]] = deque()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._using_links = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="gradslab-control", daemon=True)
        self._thread.start()

    def post(
        self, form: Format, message: bytes, parse: Callable[[bytes], Any], seconds: float
    ) -> Future[Any]:
        return self._post(_Request(form, message, parse, seconds, None))

    def _post(self, request: _Request) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # the peers count on it, so it cannot be cancelled
        if self._failure is not None:
            future.set_exception(_copy(self._failure))
        else:
            self._posted.append((request, future))
            self._wake.put(True)
        return future

    def run(self, form: Format, message: bytes, parse: Callable[[bytes], Any], seconds: float) -> Any:
        """As `post`, but waits. Where it can, it spares the two switches of thread."""
        request = _Request(form, message, parse, seconds, threading.get_ident())
        if self._posted or not (self._inline and self._using_links.acquire(blocking=False)):
            return self._post(request).result()
        try:
            return self._answer(request)
        finally:
            self._using_links.release()

    def abort(self) -> None:
        for link in self._links.values():
            link.abort()

    @property
    def failed(self) -> bool:
        return isinstance(self._failure, PeerError | ReplicaError)

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise _copy(self._failure)

    def close(self) -> None:
        self._wake.put(False)
        if threading.current_thread() is self._thread:
            return
        self._thread.join(_CLOSE_S)
        self._failure = self._failure or CommunicationError("This rank has left the process group.")
        if self._thread.is_alive():  # left inside gloo, it would abort the interpreter's exit
            self.abort()
            self._thread.join(_CLOSE_S)

    def _serve(self) -> None:
        while self._wake.get():
            with self._using_links:
                request, future = self._posted.popleft()
                try:
                    future.set_result(self._answer(request))
                except Exception as error:
                    future.set_exception(error)
            del future  # an exception's traceback may come to hold its owner

    def _answer(self, request: _Request) -> Any:
        self.raise_if_failed()
        self.begun += 1
        if (message := self._combine(request.format, request.message, request.seconds)) is not None:
            return request.parse(message)
        call = describe_call(frame_of(request.waiter)) if request.waiter else "a training step"
        form, stops = request.format, (interrupts.can_stop, interrupts.stopped_by_ctrl_c)
        own = Position(call, form.meets, form.in_step and request.waiter is not None, *stops)
        rows = self._combine(_POSITIONS, json.dumps(own).encode(), request.seconds) or b""
        if is_interruption(positions := [Position(*row) for row in json.loads(b"[%b]" % rows)]):
            raise Interrupted
        ctrl_c = any(each.stopped_by_ctrl_c for each in positions)
        self._failure = ReplicaError(out_of_step([each.call for each in positions], ctrl_c))
        raise _copy(self._failure)

    def _combine(self, form: Format, message: bytes, seconds: float) -> bytes | None:
        """None, on every rank, if they sent different kinds of message."""
        kind = form.kind
        try:
            for index, hop in enumerate(self._hops):
                messages, agreed = self._swap(hop, kind, message, seconds + index * _STAGGER_S)
                if not agreed:
                    kind, message = _MIXED, b""
                elif messages and hop.final:
                    message = messages[0]
                elif messages and kind != _MIXED:
                    messages.insert(bisect(hop.receive_from, self._rank), message)
                    message = form.merge(messages)
        except PeerError as error:
            self._give_up(str(error))
            raise
        except BaseException as error:  # half an exchange leaves the links out of step
            self._give_up(f"rank {self._rank} was interrupted by {type(error).__name__}")
            raise
        return None if kind == _MIXED else message

    def _swap(self, hop: Hop, kind: int, message: bytes, seconds: float) -> tuple[list[bytes], bool]:
        """What the hop's senders sent, and whether all of it is of this `kind`."""
        links, frame, peer = self._links, _frame(kind, message), self._rank
        arrived, agreed = {}, True
        # (peer, sender, bytes) of what does not fit in the frames
        tails = [(to, self._rank, 0) for to in hop.send_to] if len(message) > _INLINE else []
        try:
            for peer in hop.send_to:
                links[peer].send(frame, seconds)
            for peer in hop.receive_from:
                head = links[peer].receive(seconds)
                peer_kind, length = _HEADER.unpack_from(head)
                arrived[peer] = head[_HEADER.size : _HEADER.size + length]
                if peer_kind == _FAILED:
                    raise PeerError(arrived[peer].decode(errors="replace"))
                agreed &= peer_kind == kind
                if length > _INLINE:
                    tails.append((peer, peer, length - _INLINE))
            # Tails block, so all ranks take them in one order: pair by pair, the lower rank's first.
            for peer, sender, size in sorted(tails):
                if sender == peer:
                    arrived[peer] += links[peer].receive_tail(size, seconds)
                else:
                    links[peer].send_tail(message[_INLINE:], seconds + _STAGGER_S)
        except TimeoutError:
            raise PeerError(str(peer_late(peer, seconds))) from None
        except OSError:
            raise PeerError(str(peer_lost(peer))) from None
        return list(arrived.values()), agreed

    def _give_up(self, reason: str) -> None:
        """Pass the reason on, so that ranks with no link to the one at fault fail as soon, and name it."""
        self._failure = PeerError(reason)
        for link in self._links.values():
            with suppress(OSError):
                link.send(_frame(_FAILED, reason.encode()), _STAGGER_S)
        self.abort()


def _frame(kind: int, message: bytes) -> bytes:
    return (_HEADER.pack(kind, len(message)) + message[:_INLINE]).ljust(FRAME_BYTES)


def _copy(error: GradslabError) -> GradslabError:
    """A stored exception, once raised, would keep its callers' frames alive."""
    return type(error)(str(error))
