"""The process group's own collectives: gloo, NCCL or HCCL."""

from collections.abc import Callable
from typing import Any

import torch

from gradslab.comm.channel import Channel
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.tensors import round_up


class _BackendWork(Work):
    def __init__(self, handle: Any, finish: Callable[[], object] | None = None) -> None:
        self._handle, self._finish = handle, finish

    def wait(self) -> None:
        # gloo writes some outputs again on each wait.
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.wait()
            if self._finish:
                self._finish()


class BackendCollective(TwoPhaseCollective):
    name = "backend"

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _reduce(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        channel, ranks = self._channel, self._channel.size
        call = channel.all_reduce if gather else channel.reduce_scatter
        passes = 2 if gather or channel.is_gloo else 1
        self.bytes_sent += passes * tensor.nbytes * (ranks - 1) // ranks
        # Scaling first finds the bucket in the cache, and keeps an fp16 sum in range.
        if channel.sums(tensor.dtype):
            return _BackendWork(call(tensor.mul_(scale)))
        if tensor.itemsize < 4:
            wide = tensor.float().mul_(scale)
            return _BackendWork(call(wide), lambda: tensor.copy_(wide))
        copies = tensor.new_empty(ranks, tensor.numel())
        handle = channel.all_gather(copies.view(-1), tensor.mul_(scale))
        return _BackendWork(handle, lambda: torch.sum(copies, dim=0, out=tensor))

    def all_gather(self, tensor: torch.Tensor) -> Work:
        channel = self._channel
        shards = tensor.tensor_split(channel.size)
        self.bytes_sent += shards[channel.rank].nbytes * (channel.size - 1)
        if tensor.numel() % (2 * channel.size) == 0:
            return _BackendWork(channel.all_gather(tensor, shards[channel.rank]))
        # Back ends gather equal parts only.
        rows = tensor.new_zeros(channel.size, round_up(shards[0].numel(), 2))
        places = [row[: shard.numel()] for row, shard in zip(rows, shards, strict=True)]
        places[channel.rank].copy_(shards[channel.rank])
        return _BackendWork(
            channel.all_gather(rows.view(-1), rows[channel.rank]), lambda: torch.cat(places, out=tensor)
        )
