"""One writer for each folder.

The lock is a POSIX record lock: it ends with its process, a forked child does not inherit it, and NFS passes
it to the server. Unlike flock's, it belongs to the whole process, so its holders here are counted.
"""

import errno
import json
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradslab.checkpoint import folder, paths
from gradslab.checkpoint.team import Team
from gradslab.errors import CheckpointError, UsageError

LOCK = ".gradslab.lock"
WAIT_S = 3.0
RESTART_WAIT_S = 120.0
"""torchrun gives the old ranks 30 s to exit, and an NFS server keeps a dead host's locks for 90 s."""
_POLL_S = 0.1
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


@dataclass
class _LockFile:
    path: Path
    descriptor: int | None = None
    holders: int = 0

    def take(self) -> bool:
        """Also renews it: a process loses the lock by closing any descriptor of the file, as a copy does."""
        if not self._is_current():
            self._close()
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            self.descriptor = os.open(self.path, flags, 0o666)
        descriptor: Any = self.descriptor
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                self._close()
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                raise
            message = f"{self.path.parent} cannot be locked ({error.strerror}). Let only one job save there."
            warnings.warn(message, folder.CheckpointWarning, stacklevel=1)
        if not self._is_current():  # Its last holder removed it between our open and our lock.
            self._close()
            return False
        holder = json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "run": _run_id()})
        with suppress(OSError):  # On a full disk, or with another user's file, the lock still holds.
            os.pwrite(descriptor, holder.ljust(512).encode(), 0)
            os.fchmod(descriptor, self.path.parent.stat().st_mode & 0o666)
        return True

    def give_up(self) -> None:
        try:
            with suppress(OSError):
                if self._is_current() and self.take():  # It may have become another process's.
                    self.path.unlink()
        finally:
            self._close()

    def _is_current(self) -> bool:
        try:
            held = self.descriptor
            return held is not None and os.path.samestat(os.fstat(held), self.path.lstat())
        except OSError:
            return False

    def _close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


_held: dict[tuple[int, Path], _LockFile] = {}
"""By process id too, since a forked child gets this table without the locks."""
_mutex = threading.RLock()


class SaveLock:
    """Keeps other processes from saving into a folder, until `release` or the end of this process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._key: tuple[int, Path] | None = None

    @property
    def is_held(self) -> bool:
        return self._key is not None

    def try_acquire(self) -> bool:
        if os.name != "posix":
            return True
        key = os.getpid(), self.directory.resolve() / LOCK
        with _mutex:
            file = _held.get(key, _LockFile(key[1]))
            if not file.take():
                return False
            if self._key is None:
                file.holders += 1
                self._key, _held[key] = key, file
        return True

    def release(self) -> None:
        """Needs no other rank, and may be repeated."""
        if (key := self._key) is None or key[0] != os.getpid():
            return
        with _mutex:
            key, self._key = self._key, None
            if key is not None:
                _held[key].holders -= 1
                if not _held[key].holders:
                    _held.pop(key).give_up()

    def __enter__(self) -> "SaveLock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def lock_save_directory(
    directory: str | os.PathLike[str],
    *,
    timeout: float | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> SaveLock:
    """Reserve the folder for this job, so that a second is refused at its start. Every rank must call it.

    Checks and creates it as `check_save_directory` does. If another process holds it, waits for `timeout`
    seconds: by default 3, or 120 in a job that torchrun or Slurm has restarted.
    """
    team = Team(process_group, "Cannot lock the checkpoint folder")

    def check() -> None:
        if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
            raise UsageError(f"timeout must be a number of seconds or None, not {timeout!r}.")
        folder.check_save_directory(directory)

    team.run_on_all(check)
    lock = SaveLock(paths.as_path(directory))
    with released_on_error(lock):
        acquire(team, lock, timeout)
    return lock


@contextmanager
def released_on_error(lock: SaveLock) -> Iterator[None]:
    try:
        yield
    except BaseException:
        lock.release()
        raise


def acquire(team: Team, lock: SaveLock, timeout: float | None = None) -> None:
    """Rank 0 holds it for all. The ranks meet after each try, so that waiting is not taken for a hang."""
    start = time.monotonic()

    def attempt() -> bool:
        folder.check_save_directory(lock.directory)
        if lock.try_acquire():
            return True
        holder = _read_holder(lock.directory)
        if time.monotonic() - start < (_default_wait(holder) if timeout is None else timeout):
            return False
        who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        raise CheckpointError(
            f"Another job{who} is saving into {lock.directory}. Stop it, or save into another folder. "
            f"The lock ends with that process, so there is no need to remove {LOCK}."
        )

    while not team.run_on_first(attempt):
        time.sleep(_POLL_S)


def _run_id() -> str | None:
    run = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return None if run == "none" else run[:100]


def _read_holder(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if file := paths.open_regular(directory / LOCK):
            with file:
                holder = json.loads(file.read(512))
            return {key: holder[key] for key in ("host", "pid", "run")}
    return {}


def _default_wait(holder: dict[str, Any]) -> float:
    """Long if the holder may be this job's former self. A change of hosts is not counted as a restart."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    same_run = _run_id() is not None and holder.get("run") == _run_id()
    return RESTART_WAIT_S if same_run or any(count != "0" for count in counts) else WAIT_S
