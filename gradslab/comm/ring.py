"""A ring over torch.distributed's send and receive. Unlike gloo's, its reduce-scatter sends only half."""

import itertools

import torch

from gradslab.comm.algorithms import Part, RingAlgorithms, chunked
from gradslab.comm.channel import Channel
from gradslab.comm.codecs import Codec
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.comm.worker import Worker


class RingCollective(TwoPhaseCollective):
    name = "ring"

    def __init__(self, channel: Channel, codec: Codec | None = None) -> None:
        self._ranks = channel.size
        self._ring = RingAlgorithms(channel, range(channel.size), codec)
        # A second operation keeps the link busy while the first one ends. Only gloo can tell them apart.
        self._worker = Worker(channel.device, threads=2 if channel.is_gloo else 1)
        self._tags = itertools.cycle(range(1 << 12))
        self.lossy = codec is not None
        self.wants_residual = codec is not None and codec.uses_residual

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._ring.bytes_sent

    def _parts(self, tensor: torch.Tensor) -> list[Part]:
        return [chunked(shard) for shard in tensor.tensor_split(self._ranks)]

    def _reduce(
        self,
        tensor: torch.Tensor,
        scale: float,
        residual: torch.Tensor | None,
        gather: bool,
        sparse: bool = False,
    ) -> Work:
        tag, parts = next(self._tags), self._parts(tensor)
        residuals = None if residual is None else self._parts(residual)
        reduce = self._ring.reduce_sparse if sparse else self._ring.reduce
        return self._worker.submit(lambda: reduce(parts, scale, residuals, gather, tag))

    def reduce_sparse(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        # On an accelerator, finding the blocks would wait for the device.
        return self._reduce(tensor, scale, residual, gather, sparse=tensor.is_cpu)

    def all_gather(self, tensor: torch.Tensor) -> Work:
        tag, parts = next(self._tags), self._parts(tensor)
        return self._worker.submit(lambda: self._ring.gather(parts, tag), before_exit=True)

    def close(self) -> None:
        self._worker.close()
