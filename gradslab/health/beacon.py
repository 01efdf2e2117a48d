"""A rank's last step and phase, in a page that neighbours on its host can read after its death.

Heartbeats alone would be a fraction of a second out of date, and a forked data loader keeps a dead
rank's sockets open. The page's POSIX lock is not inherited by children, so it ends with the rank.
"""

import mmap
import os
import secrets
import struct
import sys

if sys.platform == "linux":
    import fcntl

_TOKEN_BYTES = 16
_MARK = struct.Struct("?q48s")
_LEFT_AT = _TOKEN_BYTES + _MARK.size


class Beacon:
    """The writing side. Where there is no memfd, `address` is None and marks go nowhere."""

    def __init__(self) -> None:
        self.address: tuple[str, str] | None = None
        self._descriptor: int | None = None
        self._page: mmap.mmap | bytearray = bytearray(mmap.PAGESIZE)
        try:
            self._descriptor = os.memfd_create("gradslab-health")
            os.ftruncate(self._descriptor, mmap.PAGESIZE)
            self._page = mmap.mmap(self._descriptor, mmap.PAGESIZE)
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        except (AttributeError, OSError):
            return
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._page[:_TOKEN_BYTES] = token
        self.address = (f"/proc/{os.getpid()}/fd/{self._descriptor}", token.hex())

    def write(self, step: int | None, phase: str) -> None:
        _MARK.pack_into(self._page, _TOKEN_BYTES, step is not None, step or 0, phase.encode(errors="replace"))

    def note_goodbye(self) -> None:
        self._page[_LEFT_AT] = 1

    def close(self) -> None:
        self._page = bytearray(mmap.PAGESIZE)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class BeaconReader:
    """A neighbour's beacon."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def attach(cls, path: str, token: str) -> "BeaconReader | None":
        """None when the neighbour is on another host, where the path means something else."""
        try:
            if not os.readlink(path).startswith("/memfd:gradslab-health"):
                return None
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return None
        if os.pread(descriptor, _TOKEN_BYTES, 0).hex() == token:
            return cls(descriptor)
        os.close(descriptor)
        return None

    def read(self) -> tuple[int | None, str]:
        has_step, step, phase = _MARK.unpack(os.pread(self._descriptor, _MARK.size, _TOKEN_BYTES))
        return step if has_step else None, phase.rstrip(b"\0").decode(errors="ignore")

    def said_goodbye(self) -> bool:
        return os.pread(self._descriptor, 1, _LEFT_AT) != b"\0"

    def writer_is_gone(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def close(self) -> None:
        os.close(self._descriptor)
