"""Small messages among the ranks of a group, apart from the gradients' traffic and from the user's."""

import itertools
import secrets
import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.comm.shm.sockets import LocalSockets, SharedMemoryUnavailable, host_key
from gradslab.errors import CommunicationError
from gradslab.runtime import all_gather_json, gather_json_through, wait_for_peers

T = TypeVar("T")
ROW_LENGTH = 24
_ROW = struct.Struct(f"<{ROW_LENGTH}d")


class Reduced(NamedTuple):
    """Each column of the ranks' rows, with the same bits on all. Only `total` is affected by a NaN."""

    low: list[float]
    high: list[float]
    total: list[float]


class Control:
    """One for each process group, shared by its models. It runs on the CPU, so devices never wait for it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = None if group is None else weakref.ref(group)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.timeout = _torch.DEFAULT_TIMEOUT if group is None else _torch.group_timeout(group)
        self.hosts = [[0]]
        """The ranks on each host."""
        self.idle_groups: dict[int, dist.ProcessGroup] = {}
        """Accelerator groups left by dropped models. Destroying one needs all ranks, so they are reused."""
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The group's wrapped models, by serial number."""
        self.joining: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Their hooks in the running Join context."""
        self._poster = ThreadPoolExecutor(1, "gradslab-control")
        self._posted: Future[Reduced] | None = None
        self._serials = itertools.count()
        self._failure: CommunicationError | None = None
        self._sockets: LocalSockets | None = None
        if self.size > 1:
            self._token = all_gather_json(secrets.token_hex(8), group)[0]
            self._gloo = self.new_gloo(self.timeout)
            self._find_hosts()

    def _find_hosts(self) -> None:
        ranks_by_key: dict[str, list[int]] = {}
        for rank, key in enumerate(self.gather_json(host_key())):
            ranks_by_key.setdefault(key, []).append(rank)
        self.hosts = list(ranks_by_key.values())
        if len(self.hosts) == 1:
            try:
                self._sockets = self.new_sockets(self.timeout)
            except SharedMemoryUnavailable:
                self._sockets = None  # gloo does the same job, a little later

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group() if self._group else None
        if group is None:
            raise CommunicationError("The process group was destroyed. Start one, and wrap the model again.")
        return group

    def next_serial(self) -> int:
        """A number that is the same on all ranks, since they create things in the same order."""
        return next(self._serials)

    def new_gloo(self, timeout: timedelta) -> Any:
        name = f"{self._token}/{self.next_serial()}"
        # A short timeout is meant for training; connecting gets a little longer.
        gloo = self.wait(lambda: _torch.new_gloo(self.group, name, max(timeout, timedelta(seconds=30))))
        gloo.set_timeout(timeout)
        return gloo

    def new_sockets(self, timeout: timedelta) -> LocalSockets:
        members = next(host for host in self.hosts if self.rank in host)
        return LocalSockets(self.gather_json, self.rank, members, timeout.total_seconds())

    def wait(self, call: Callable[[], T]) -> T:
        """Run a call that blocks on other ranks. After one failure, every later call fails at once."""
        if self._failure is not None:
            raise CommunicationError(f"The process group failed earlier. {self._failure}")
        try:
            return wait_for_peers(self._group() if self._group else None, call)
        except CommunicationError as error:
            self._failure = CommunicationError(str(error))
            raise

    def _gather(self, row: torch.Tensor, timeout: timedelta | None = None) -> torch.Tensor:
        rows = row.new_empty(self.size, row.numel())
        self._gloo.allgather(list(rows), row, timeout or self.timeout).wait()
        return rows

    def gather_json(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        self._finish_posted()
        return self.wait(lambda: gather_json_through(self._gather, value))

    def reduce_row(self, values: Sequence[float], timeout: timedelta) -> Reduced:
        """Exchange up to ROW_LENGTH numbers, after any that were posted."""
        self._finish_posted()
        return self._reduce_row(values, timeout)

    def post_row(self, values: Sequence[float], timeout: timedelta) -> Future[Reduced]:
        """As `reduce_row`, with which it pairs, but in the background. Any thread may call it."""
        self._posted = self._poster.submit(self._reduce_row, values, timeout)
        return self._posted

    def _finish_posted(self) -> None:
        if self._posted is not None:
            self._posted.result()

    def _reduce_row(self, values: Sequence[float], timeout: timedelta) -> Reduced:
        rows = np.array(self.gather_row(values, timeout), dtype=np.float64)
        return Reduced(*(how.reduce(rows).tolist() for how in (np.fmin, np.fmax, np.add)))

    def gather_row(self, values: Sequence[float], timeout: timedelta) -> list[tuple[float, ...]]:
        """Each rank's ROW_LENGTH numbers. The length is fixed, so ranks out of step can still talk."""
        if self.size == 1:
            return [tuple(values)]
        message, sockets = _ROW.pack(*values, *[0] * (ROW_LENGTH - len(values))), self._sockets
        if sockets is not None:
            sockets.set_timeout(timeout.total_seconds())
            return [_ROW.unpack(row)[: len(values)] for row in self.wait(lambda: sockets.all_gather(message))]
        row = torch.frombuffer(bytearray(message), dtype=torch.int32)
        rows = self.wait(lambda: self._gather(row, timeout)).numpy().tobytes()
        return [row[: len(values)] for row in _ROW.iter_unpack(rows)]


_controls: "weakref.WeakKeyDictionary[dist.ProcessGroup, Control]" = weakref.WeakKeyDictionary()


def control_for(group: dist.ProcessGroup | None, device: torch.device | None = None) -> Control:
    """The first call for a group needs all its ranks. `device` need not be the current one."""
    if group is None:
        return Control(None)
    if group not in _controls:
        on_accelerator = device is not None and device.type not in ("cpu", "meta")
        with torch.accelerator.device_index(device.index) if device and on_accelerator else nullcontext():
            _controls[group] = Control(group)
    return _controls[group]
