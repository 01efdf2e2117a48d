"""The job's ranks as replicas, and the connections within and between those."""

import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradslab.agreement import name_ranks
from gradslab.comm.channel import Channel
from gradslab.comm.choose import choose_collective, choose_grouped
from gradslab.comm.control import Control, Reduced
from gradslab.comm.grouped import GroupedCollective
from gradslab.comm.protocol import Collective, Solo, Work
from gradslab.errors import CommunicationError, ReplicaError, UsageError
from gradslab.health import monitor_for
from gradslab.runtime import backend_timeout

STEP_EQUALLY = (
    "With DiLoCo every replica must take the same number of steps. If one can skip optimizer.step(), as "
    "under a GradScaler, pass auto_step=False and call model.step() in every iteration."
)
_groups: "weakref.WeakKeyDictionary[Control, dict[int, dist.ProcessGroup]]" = weakref.WeakKeyDictionary()
"""This rank's replica, for each size. Destroying a group needs all ranks, so they are reused."""


def ranks_in_replica(wanted: Any, hosts: list[list[int]]) -> int:
    """What `replica_size` comes to."""
    ranks = [rank for host in hosts for rank in host]
    if wanted is None:
        if len(set(map(len, hosts))) > 1 or ranks != sorted(ranks):
            raise UsageError(
                "DiLoCo's replicas are the hosts, which need equally many consecutive ranks, but they have "
                f"{', '.join(map(str, hosts))}. Give the replica size."
            )
        return len(hosts[0]) if len(hosts) > 1 else 1
    if isinstance(wanted, bool) or not isinstance(wanted, int) or wanted < 1 or len(ranks) % wanted:
        raise UsageError(
            f"DiLoCo's replica size is {wanted!r}. Give a divisor of the rank count, {len(ranks)}."
        )
    return wanted


def replica_group(job: Control, size: int, timeout: timedelta) -> dist.ProcessGroup | None:
    """Called by all ranks. Even a single replica gets its own, to keep its statuses apart from the job's."""
    if job.size == 1:
        return None
    if size not in (known := _groups.setdefault(job, {})):
        members = [list(range(first, first + size)) for first in range(0, job.size, size)]
        known[size] = job.wait(
            lambda: dist.new_subgroups_by_enumeration(members, backend_timeout(timeout))[0]
        )
    return known[size]


class Replicas:
    """Built by all ranks together. Replicas are runs of consecutive ranks."""

    def __init__(
        self, job: Control, size: int, compression: str | None, device: torch.device, timeout: timedelta
    ) -> None:
        self.job, self.size, self.count, self.device = job, size, job.size // size, device
        self.index, self.position = divmod(job.rank, size)
        self.serial, self._timeout = job.next_serial(), timeout
        self.within: Collective = Solo()
        self.across: Collective = Solo()
        """Among the ranks at this one's position."""
        self._channel = Channel(job, device, timeout) if job.size > 1 else None
        self._collective: Collective = Solo()
        if self._channel is not None and self.count == 1:
            self._collective = self.within = choose_collective("auto", None, job, self._channel, timeout)[0]
        elif self._channel is not None:
            if self._channel.is_gloo and device.type != "cpu":
                raise UsageError(f"DiLoCo cannot use gloo on {device.type}. Use the device's own back end.")
            self._collective = choose_grouped("auto", compression, size, job, self._channel, timeout)[0]
        if isinstance(self._collective, GroupedCollective):
            self.within, self.across = self._collective.within_group, self._collective.across_groups
        # NCCL connects in a communicator's first call, which blocks the host until all its ranks come.
        for collective in (self.within, self.across):
            self.wait(collective.all_reduce(torch.zeros(8 * job.size, dtype=torch.float32, device=device)))
        self._bytes_at_start = self.across.bytes_sent

    @property
    def bytes_sent(self) -> int:
        return self.across.bytes_sent - self._bytes_at_start

    def name(self, index: int) -> str:
        return f"replica {index} ({name_ranks(range(index * self.size, (index + 1) * self.size))})"

    @contextmanager
    def _explaining(self, remedy: str = STEP_EQUALLY) -> Iterator[None]:
        try:
            yield
        except ReplicaError as error:
            raise ReplicaError(f"{str(error).partition('. Every rank')[0]}. {remedy}") from None
        except CommunicationError as error:
            monitor = monitor_for(None)
            if monitor is None or monitor.faulty_rank is None:
                raise
            lost = self.name(monitor.faulty_rank // self.size)
            raise CommunicationError(f"DiLoCo has lost {lost}. {error}") from error

    def wait(self, work: Work) -> None:
        with self._explaining():
            self.job.wait(work.wait)

    def announce(self, step: int) -> Future[Reduced]:
        """Tell all ranks of a launch, and go on. A rank that is in any other call makes `confirm` raise."""
        return self.job.post_row([self.serial, step], self._timeout)

    def confirm(self, announced: Future[Reduced]) -> None:
        """Before waiting for that launch, which a device could never be taken out of."""
        with self._explaining():
            low, high, _ = self.job.result(announced)
            if low != high:
                raise ReplicaError("The ranks are at different steps of different DiLoCo models")

    def meet(self, call: str) -> None:
        with self._explaining(f"All ranks must come to {call} together. {STEP_EQUALLY}"):
            self.job.meet(call)

    def gather(self, value: Any) -> list[Any]:
        """From all of the job's ranks."""
        with self._explaining():
            return self.job.gather_json(value)

    def unlike_first(self, values: list[Any]) -> list[int]:
        """Given each rank's value, the replicas whose values are not the first one's."""
        return sorted({r // self.size for r, value in enumerate(values) if value != values[r % self.size]})

    def broadcast(self, tensors: list[torch.Tensor], replica: int) -> None:
        """From that replica's first rank to all ranks."""
        if self._channel is not None:
            with self._explaining():
                self._channel.broadcast(tensors, replica * self.size)

    def close(self) -> None:
        self._collective.close()
        if self._channel is not None:
            self._channel.close()
