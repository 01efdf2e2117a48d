"""The process group's own collectives: gloo, NCCL or HCCL."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from gradslab.comm.channel import Channel
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.comm.stream import StreamWork
from gradslab.device import is_capturing
from gradslab.health.forks import refuse_in_child
from gradslab.tensors import round_up


class _BackendWork(Work):
    """`finish` moves the result to `tensor` from `staging`, where the back end could not work in place."""

    def __init__(
        self,
        handle: Any,
        tensor: torch.Tensor,
        staging: torch.Tensor | None = None,
        finish: Callable[[], object] | None = None,
    ) -> None:
        self._handle, self._staging, self._finish = handle, staging, finish
        self._device, self._captured = tensor.device, is_capturing(tensor.device)
        self._result = Work()
        self._error: Exception | None = None
        self._lock, self._pid = threading.RLock(), os.getpid()

    def wait(self) -> None:
        refuse_in_child(self._pid)
        with self._lock:
            if self._error is not None:
                raise self._error
            if self._handle is None:  # gloo writes some outputs again on each wait
                self._result.wait()
            elif self._finish is not None or self._captured or not is_capturing(self._device):
                self._complete()  # in a capture, otherwise, as in StreamWork

    def _complete(self) -> None:
        handle, finish, staging = self._handle, self._finish, self._staging
        try:
            handle.wait()
        except Exception as error:
            self._error = error
            raise
        self._handle = self._finish = self._staging = None
        if finish is not None:
            finish()
        if self._device.type != "cpu":
            if staging is not None:
                staging.record_stream(torch.accelerator.current_stream(self._device))
            self._result = StreamWork(self._device)


class BackendCollective(TwoPhaseCollective):
    """Built by all ranks together."""

    name = "backend"

    def __init__(self, channel: Channel) -> None:
        self._channel, self._summed_types = channel, channel.summed_types()

    def _reduce(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        channel, ranks = self._channel, self._channel.size
        call = channel.all_reduce if gather else channel.reduce_scatter
        passes = 2 if gather or channel.is_gloo else 1
        self.bytes_sent += passes * tensor.nbytes * (ranks - 1) // ranks
        # Scaling first finds the bucket in the cache, and keeps an fp16 sum in range.
        if tensor.dtype in self._summed_types:
            return _BackendWork(call(tensor.mul_(scale)), tensor)
        if tensor.itemsize < 4:
            wide = tensor.float().mul_(scale)
            return _BackendWork(call(wide), tensor, wide, lambda: tensor.copy_(wide))
        copies = tensor.new_empty(ranks, tensor.numel())
        handle = channel.all_gather(copies.view(-1), tensor.mul_(scale))
        return _BackendWork(handle, tensor, copies, lambda: torch.sum(copies, dim=0, out=tensor))

    def all_gather(self, tensor: torch.Tensor) -> Work:
        channel = self._channel
        channel.gathers.count()
        shards = tensor.tensor_split(channel.size)
        self.bytes_sent += shards[channel.rank].nbytes * (channel.size - 1)
        if tensor.numel() % (2 * channel.size) == 0:
            return _BackendWork(channel.all_gather(tensor, shards[channel.rank]), tensor)
        # Back ends gather equal parts only.
        rows = tensor.new_zeros(channel.size, round_up(shards[0].numel(), 2))
        places = [row[: shard.numel()] for row, shard in zip(rows, shards, strict=True)]
        places[channel.rank].copy_(shards[channel.rank])
        handle = channel.all_gather(rows.view(-1), rows[channel.rank])
        return _BackendWork(handle, tensor, rows, lambda: torch.cat(places, out=tensor))
