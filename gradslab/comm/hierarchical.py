"""Shared memory inside each host, and one copy of the data between hosts."""

from datetime import timedelta

import torch

from gradslab.comm.algorithms import Part, RingAlgorithms, chunked
from gradslab.comm.channel import Channel
from gradslab.comm.codecs import Codec
from gradslab.comm.control import Control
from gradslab.comm.protocol import TwoPhaseCollective, Work
from gradslab.comm.shm.collective import Copies, HostMemory, in_chunks, sum_into
from gradslab.comm.worker import Worker


class HierarchicalCollective(TwoPhaseCollective):
    """Each host's first rank leads: its buffer collects the host's data, and it alone uses the network."""

    name = "hierarchical"

    def __init__(self, control: Control, channel: Channel, codec: Codec | None, timeout: timedelta) -> None:
        self._hosts, self._rank, self._gathers = control.hosts, control.rank, control.gathers
        self._memory = HostMemory(control, timeout)
        self._sockets = self._memory.sockets
        leaders = [host[0] for host in control.hosts]
        self._ring = RingAlgorithms(channel, leaders, codec) if control.rank in leaders else None
        self._worker = Worker()
        self.lossy = codec is not None
        self.wants_residual = codec is not None and codec.uses_residual

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._ring.bytes_sent if self._ring else 0

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._memory.allocate(numel, dtype)

    def _by_host(self, shards: Copies) -> list[Part]:
        codec = self._ring.codec if self._ring else None
        return [chunked(*(shards[rank] for rank in host), codec=codec) for host in self._hosts]

    def _fetch(self, shards: list[Copies]) -> None:
        self._sockets.barrier()
        if self._ring is None:
            for copies in shards:
                copies[self._sockets.position].copy_(copies[0])

    def _reduce(
        self,
        tensor: torch.Tensor,
        scale: float,
        residual: torch.Tensor | None,
        gather: bool,
        sparse: bool = False,
    ) -> Work:
        me, local_ranks = self._sockets.position, len(self._sockets.members)
        # fp16 is scaled early, since its sum could overflow where the mean does not.
        early, late = (scale, 1.0) if tensor.dtype == torch.float16 else (1.0, scale)

        def reduce(shards: list[Copies], start: int) -> None:
            for copies in shards:
                sum_into(in_chunks([copy.tensor_split(local_ranks)[me] for copy in copies]), [0], early)
            self._sockets.barrier()
            if self._ring is not None:
                leading, residuals = [copies[0] for copies in shards], None
                if residual is not None:
                    pairs = zip(residual.tensor_split(len(shards)), leading, strict=True)
                    residuals = self._by_host([whole[start : start + len(shard)] for whole, shard in pairs])
                across = self._ring.reduce_sparse if sparse else self._ring.reduce
                across(self._by_host(leading), late, residuals, gather, tag=0)
            self._fetch(shards if gather else [shards[self._rank]])

        return self._worker.submit(lambda: self._memory.between_barriers(tensor, reduce))

    def reduce_sparse(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        return self._reduce(tensor, scale, residual, gather, sparse=True)

    def all_gather(self, tensor: torch.Tensor) -> Work:
        def gather(shards: list[Copies], start: int) -> None:
            if self._ring is not None:
                for position, rank in enumerate(self._sockets.members[1:], 1):
                    shards[rank][0].copy_(shards[rank][position])
                self._ring.gather(self._by_host([copies[0] for copies in shards]), tag=0)
            self._fetch(shards)

        self._gathers.count()
        return self._worker.submit(lambda: self._memory.between_barriers(tensor, gather), before_exit=True)

    def close(self) -> None:
        self._worker.close()
        self._memory.close()
