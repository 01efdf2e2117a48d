"""Memory that the ranks of a host share. It has no name, and ends with the last process that maps it.

It is a memfd, passed over sockets whose secret travels through the process group. So only the job's ranks
get it, and SIGKILL leaves nothing. Huge pages made no measurable difference to a step.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from gradslab.agreement import GatherJson
from gradslab.comm.shm.sockets import LocalSockets, agree_on_success

_PAGE_PRESENT, _PAGE_SWAPPED, _PAGE_OF_FILE = 1 << 63, 1 << 62, 1 << 61
_mappings: "weakref.WeakKeyDictionary[mmap.mmap, range]" = weakref.WeakKeyDictionary()
"""With their addresses."""


@contextmanager
def _files_of_members(gather: GatherJson, sockets: LocalSockets, size: int) -> Iterator[list[int]]:
    with ExitStack() as stack:
        own: list[int] = []

        def create() -> None:
            own.append(os.memfd_create("gradslab"))
            stack.callback(os.close, own[0])
            os.ftruncate(own[0], size)

        agree_on_success(gather, create)
        descriptors = sockets.swap_descriptors(own[0])
        for descriptor in set(descriptors) - set(own):
            stack.callback(os.close, descriptor)
        yield descriptors


def _as_tensor(mapping: mmap.mmap) -> torch.Tensor:
    tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    _mappings[mapping] = range(tensor.data_ptr(), tensor.data_ptr() + len(tensor))
    return tensor


def mapping_of(tensor: torch.Tensor) -> mmap.mmap | None:
    """The shared memory that the tensor lies in, if it does."""
    address = tensor.data_ptr() if tensor.is_cpu else -1
    return next((mapping for mapping, addresses in list(_mappings.items()) if address in addresses), None)


def share_one_each(gather: GatherJson, sockets: LocalSockets, size: int) -> list[torch.Tensor]:
    """`size` zeroed bytes for each member, all mapped here. Called by all ranks together."""
    blocks: list[torch.Tensor] = []
    with _files_of_members(gather, sockets, size) as descriptors:
        agree_on_success(gather, lambda: blocks.extend(_as_tensor(mmap.mmap(d, size)) for d in descriptors))
    return blocks


class CommonBlock:
    """One block for the whole host, mapped twice. Built by all ranks together.

    A write through `shared` reaches every rank. `private` shows the same pages until this rank writes to
    one, which gives it a copy of that page: an edit there behaves as on memory of its own.
    """

    def __init__(self, gather: GatherJson, sockets: LocalSockets, size: int) -> None:
        with _files_of_members(gather, sockets, size) as descriptors:
            agree_on_success(gather, lambda: self._map(descriptors[0], size))
        agree_on_success(gather, lambda: self._prove(sockets.position == 0, sockets.barrier))

    def _map(self, descriptor: int, size: int) -> None:
        self._private_mapping = mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE)
        self.private = _as_tensor(self._private_mapping)
        self.shared = _as_tensor(mmap.mmap(descriptor, size))
        # Opened once: a process that drops its privileges cannot open it again.
        self._page_table = os.open("/proc/self/pagemap", os.O_RDONLY)
        weakref.finalize(self, os.close, self._page_table)

    def _prove(self, writes: bool, barrier: Callable[[], None]) -> None:
        """POSIX leaves this behaviour open and sandboxes differ, so try it."""
        before = int(self.private[0])
        barrier()
        if writes:
            self.shared[0] = 1
        barrier()
        follows, clean = (before, int(self.private[0])) == (0, 1), not self.edited()
        self.private[0] = 2
        noticed = self.edited()
        self.discard_edits()
        if not (follows and clean and noticed and int(self.private[0]) == 1):
            raise OSError("this kernel does not report copy-on-write pages")

    def edited(self) -> bool:
        """Whether this rank has written through `private`, by any means, since `discard_edits`."""
        pages = -(-self.private.numel() // mmap.PAGESIZE)
        first = self.private.data_ptr() // mmap.PAGESIZE
        entries = np.frombuffer(os.pread(self._page_table, pages * 8, first * 8), dtype=np.uint64)
        mapped = entries & np.uint64(_PAGE_PRESENT | _PAGE_SWAPPED) != 0
        return bool((mapped & (entries & np.uint64(_PAGE_OF_FILE) == 0)).any())

    def discard_edits(self) -> None:
        self._private_mapping.madvise(mmap.MADV_DONTNEED)
