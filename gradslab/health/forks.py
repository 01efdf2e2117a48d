"""A forked child is no rank. It must not use its parent's connections, close them, or keep them open.

The default group's sockets are torch's and stay open, so only the monitor ends a wait on them early.
"""

import ctypes
import os
import stat
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gradslab import _torch
from gradslab.errors import CommunicationError

T = TypeVar("T")

_owners: "weakref.WeakKeyDictionary[Any, set[tuple[int, int]]]" = weakref.WeakKeyDictionary()
"""gloo groups, each with its sockets' descriptors and inodes."""
_inherited: "weakref.WeakSet[Any]" = weakref.WeakSet()


def fork_error() -> CommunicationError:
    return CommunicationError(
        "This process is a fork of a rank, and cannot take its place. Make calls that need other ranks, "
        "such as backward, a step or a save, in the rank itself."
    )


def refuse_in_child(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        raise fork_error()


def is_inherited(group: Any) -> bool:
    return group in _inherited


def _socket_at(descriptor: int) -> tuple[int, int] | None:
    with suppress(OSError):
        if stat.S_ISSOCK((found := os.fstat(descriptor)).st_mode):
            return descriptor, found.st_ino
    return None


def _sockets() -> set[tuple[int, int]]:
    names = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    return set(filter(None, map(_socket_at, map(int, names))))


def kept_from_children(connect: Callable[[], T]) -> T:
    """The gloo group that `connect` makes. Its sockets are those that appear meanwhile."""
    before = _sockets()
    group = connect()
    _owners[group] = _sockets() - before
    return group


def _disown() -> None:
    _inherited.update(groups := [*_owners, *_torch.process_groups()])
    for group in groups:
        # gloo's destructor would wait for threads that were not copied, and edit the parent's epoll set.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    for descriptor, inode in set().union(*_owners.values()):
        if _socket_at(descriptor) == (descriptor, inode):  # it would hide the parent's death from its peers
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _owners.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
