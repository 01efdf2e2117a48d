"""Unix sockets between the ranks of one host: barriers, small messages and file descriptors.

A message through the kernel orders memory on every architecture, sleeps rather than spins, and
notices a dead peer. Abstract socket names leave nothing behind.
"""

import hmac
import os
import secrets
import select
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradslab.agreement import GatherJson, run_on_all_ranks
from gradslab.health.deadlines import wait_awake
from gradslab.health.forks import refuse_in_child

_SECRET_BYTES = 16
_GREETING = struct.Struct(f"<{_SECRET_BYTES}si")
_CONNECT_SECONDS = 30.0
_open: "weakref.WeakSet[LocalSockets]" = weakref.WeakSet()


class SharedMemoryUnavailable(Exception):
    """Raised on every rank together, with the reason."""


def agree_on_success(gather: GatherJson, attempt: Callable[[], Any]) -> list[Any]:
    """Each rank's result of `attempt`. If it fails on any rank, all raise."""
    unsupported = OSError, AttributeError, ValueError
    return run_on_all_ranks(gather, attempt, catch=unsupported, raise_as=SharedMemoryUnavailable)


def peer_late(rank: int, seconds: float) -> TimeoutError:
    return TimeoutError(f"timed out after {seconds:g} s waiting for rank {rank}")


def peer_lost(rank: int) -> ConnectionError:
    return ConnectionError(f"rank {rank} has exited, or has dropped its model")


def host_key() -> str:
    """Equal for processes that can reach each other's abstract sockets."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


class LocalSockets:
    """Connections from this rank to each of `members`, ranks of its host. Built by all ranks together."""

    def __init__(self, gather: GatherJson, rank: int, members: Sequence[int], timeout_s: float) -> None:
        self.rank, self.members = rank, list(members)
        self.position = self.members.index(rank)
        self.links: dict[int, socket.socket] = {}
        self.pid = os.getpid()
        _open.add(self)
        listeners: list[socket.socket] = []
        try:
            addresses = agree_on_success(gather, lambda: self._listen(listeners))
            agree_on_success(gather, lambda: self._connect(addresses))
            agree_on_success(
                gather, lambda: self._accept(listeners[0], bytes.fromhex(addresses[rank]["secret"]))
            )
        except BaseException:
            self.close()
            raise
        finally:
            for listener in listeners:
                listener.close()
        self.timeout_s = timeout_s
        for link in self.links.values():
            link.settimeout(timeout_s)

    def _listen(self, listeners: list[socket.socket]) -> dict[str, str]:
        if sys.platform != "linux":
            raise OSError(f"{sys.platform} has no abstract sockets")
        name = f"\0gradslab-{secrets.token_hex(8)}"
        listeners.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listeners[0].bind(name)
        listeners[0].listen(len(self.members) + 16)
        # Any process can see the name; only the job's ranks learn the secret.
        return {"name": name, "secret": secrets.token_hex(_SECRET_BYTES)}

    def _connect(self, addresses: list[dict[str, str]]) -> None:
        for peer in self.members[: self.position]:
            link = self.links[peer] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.settimeout(_CONNECT_SECONDS)
            link.connect(addresses[peer]["name"])
            link.send(_GREETING.pack(bytes.fromhex(addresses[peer]["secret"]), self.rank))

    def _accept(self, listener: socket.socket, secret: bytes) -> None:
        # Every peer's greeting is queued by now, so a caller that is silent is not a rank.
        listener.setblocking(False)
        while len(self.links) < len(self.members) - 1:
            link, _ = listener.accept()
            try:
                offered, peer = _GREETING.unpack(link.recv(_GREETING.size, socket.MSG_DONTWAIT))
            except (OSError, struct.error):
                offered, peer = b"", -1
            if hmac.compare_digest(offered, secret):
                self.links[peer] = link
            else:
                link.close()

    def _swap(
        self, send: Callable[[socket.socket], Any], receive: Callable[[socket.socket], Any]
    ) -> dict[int, Any]:
        refuse_in_child(self.pid)
        peer, received = self.rank, {}
        try:
            for peer in self.links:
                send(self.links[peer])
            for peer, link in self.links.items():
                (readable := select.poll()).register(link, select.POLLIN)
                if not wait_awake(readable.poll, self.timeout_s):
                    raise TimeoutError
                received[peer] = receive(link)
                if not received[peer]:
                    raise ConnectionError
        except TimeoutError:
            raise peer_late(peer, self.timeout_s) from None
        except OSError:
            raise peer_lost(peer) from None
        return received

    def all_gather(self, message: bytes) -> list[bytes]:
        """Each member's message; all have the same, small length."""
        received = self._swap(lambda link: link.send(message), lambda link: link.recv(len(message)))
        return [received.get(member, message) for member in self.members]

    def barrier(self) -> None:
        self.all_gather(b".")

    def swap_descriptors(self, descriptor: int) -> list[int]:
        """A descriptor of each member's file, this rank's own as given. The caller closes them."""
        received = self._swap(
            lambda link: socket.send_fds(link, [b"."], [descriptor]),
            lambda link: socket.recv_fds(link, 1, 1, socket.MSG_CMSG_CLOEXEC)[1],
        )
        return [received.get(member, [descriptor])[0] for member in self.members]

    def abort(self) -> None:
        """Wakes whoever waits on them, here and on the other members."""
        for link in self.links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    def __del__(self) -> None:
        self.close()


def _close_all() -> None:
    """A child that kept them open would hide its parent's death."""
    for sockets in list(_open):
        sockets.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
