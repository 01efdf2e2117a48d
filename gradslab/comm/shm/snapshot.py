"""What a fork does for private memory, done for shared: the child keeps the bytes of that moment."""

import ctypes
import mmap
import os
import weakref

import numpy as np

_MAP_FIXED = 0x10
_CHUNK = 1 << 20


class Snapshot:
    """Taken before a fork. Any number of children can share it."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self._live = np.frombuffer(mapping, dtype=np.uint8)
        self._file = os.memfd_create("gradslab")
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, len(mapping))
        self._copy = np.frombuffer(mmap.mmap(self._file, len(mapping)), dtype=np.uint8)
        self._copy[:] = self._live

    def is_current(self) -> bool:
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(self._live), _CHUNK))
        return all(np.array_equal(self._live[chunk], self._copy[chunk]) for chunk in chunks)

    def install(self) -> None:
        """In the child. It takes the mapping's addresses, so that every view of them follows."""
        address, libc = self._live.ctypes.data, ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        place = ctypes.c_void_p(address), ctypes.c_size_t(len(self._live))
        access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if libc.mmap(*place, *access, self._file, ctypes.c_long(0)) != address:
            raise OSError(ctypes.get_errno(), "The forked child could not get weights of its own")
