"""A ring over torch.distributed's send and receive. Unlike gloo's, its reduce-scatter sends only half."""

import itertools
from collections.abc import Callable, Sequence

import torch

from gradslab.comm.algorithms import Part, RingAlgorithms, chunked
from gradslab.comm.channel import Channel
from gradslab.comm.codecs import Codec
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.comm.stream import SideStream
from gradslab.comm.worker import Worker


class RingCollective(TwoPhaseCollective):
    name = "ring"

    def __init__(self, channel: Channel, codec: Codec | None = None, members: Sequence[int] = ()) -> None:
        """Among `members`, or all ranks. Two rings on a channel may have only one rank in common."""
        members = members or range(channel.size)
        self._ranks, self._gathers = len(members), channel.gathers
        self._ring = RingAlgorithms(channel, members, codec)
        self._runner: Worker | SideStream
        if channel.device.type == "cpu":
            # A second operation keeps the link busy while the first one ends. Only gloo can tell them apart.
            self._runner = Worker(threads=2 if channel.is_gloo else 1)
        else:
            self._runner = SideStream(channel.device)
            # The first call on a communicator must involve all its ranks, which transfers need not.
            channel.all_reduce(torch.zeros(1, dtype=torch.float32, device=channel.device)).wait()
        self._tags = itertools.cycle(range(1 << 12))
        self.lossy = codec is not None
        self.wants_residual = codec is not None and codec.uses_residual

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._ring.bytes_sent

    def _start(
        self, action: Callable[[], None], *uses: torch.Tensor | None, before_exit: bool = False
    ) -> Work:
        if isinstance(self._runner, SideStream):
            return self._runner.run(action, uses)
        return self._runner.submit(action, before_exit)

    def _parts(self, tensor: torch.Tensor) -> list[Part]:
        return [chunked(shard, codec=self._ring.codec) for shard in tensor.tensor_split(self._ranks)]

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
        return self._start(lambda: reduce(parts, scale, residuals, gather, tag), tensor, residual)

    def reduce_sparse(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        # On an accelerator, finding the blocks would wait for the device.
        return self._reduce(tensor, scale, residual, gather, sparse=tensor.is_cpu)

    def all_gather(self, tensor: torch.Tensor) -> Work:
        self._gathers.count()
        tag, parts = next(self._tags), self._parts(tensor)
        return self._start(lambda: self._ring.gather(parts, tag), tensor, before_exit=True)

    def close(self) -> None:
        if isinstance(self._runner, Worker):
            self._runner.close()
