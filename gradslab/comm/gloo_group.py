"""One model's gloo connections, under gradslab's timeouts.

gloo's own run on while the job is suspended, and for send and receive they cannot be set after connecting.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions

from gradslab.comm.control import Control
from gradslab.health import gloo
from gradslab.health.deadlines import wait_awake
from gradslab.health.forks import refuse_in_child

_POLL_S = 0.01


class _Handle(NamedTuple):
    wait: Callable[[], None]


class GlooGroup:
    """Built by all ranks together."""

    def __init__(self, control: Control, timeout: timedelta) -> None:
        self.begun = 0
        """Counts the broadcasts, the only calls here that block before the ranks have compared statuses."""
        self._control, self._seconds, self._pid = control, timeout.total_seconds(), os.getpid()
        self._group = control.new_gloo(timeout)
        self._line = f"gloo{control.next_serial()}"
        self._running: deque[Any] = deque()
        control.add_line(self._line, self)

    def _start(self, operation: Any, options: Any, *tensors: Any) -> _Handle:
        refuse_in_child(self._pid)
        options.timeout = gloo.FOREVER
        self._forget_completed()
        self._running.append(work := operation(*tensors, options))
        return _Handle(partial(gloo.wait_for_collective, work, self._group, self._seconds))

    def _forget_completed(self) -> None:
        while self._running and self._running[0].is_completed():
            self._running.popleft()

    def all_reduce(self, tensor: torch.Tensor) -> _Handle:
        return self._start(self._group.allreduce, dist.AllreduceOptions(), [tensor])

    def all_gather(self, parts: list[torch.Tensor], own: torch.Tensor) -> _Handle:
        return self._start(self._group.allgather, AllgatherOptions(), [parts], [own])

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self.begun += 1
        start = self._group.broadcast
        self._control.wait(lambda: self._start(start, options, [tensor]).wait(), self._line)
        self._forget_completed()

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> _Handle:
        return self._transfer(self._group.send([tensor], peer, tag), peer)

    def receive(self, tensor: torch.Tensor, peer: int, tag: int) -> _Handle:
        return self._transfer(self._group.recv([tensor], peer, tag), peer)

    def _transfer(self, work: Any, peer: int) -> _Handle:
        return _Handle(partial(gloo.wait_for_transfer, work, self._group, peer, self._seconds))

    def abort(self) -> None:
        gloo.disconnect(self._group)

    def close(self) -> None:
        """gloo's destructor waits for what is running, which other ranks may need, or may never join."""
        if os.getpid() == self._pid and (self._control.failed or not wait_awake(self._idle, self._seconds)):
            gloo.abandon(self._group, list(self._running))

    def _idle(self, milliseconds: float) -> bool:
        self._forget_completed()
        if self._running:
            time.sleep(_POLL_S)
        return not self._running
