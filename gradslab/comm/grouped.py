"""Shards within groups of consecutive ranks, and a replica in each group."""

from collections.abc import Callable
from functools import partial

import torch

from gradslab.comm.protocol import Collective, TwoPhaseCollective, Work
from gradslab.comm.stream import SideStream
from gradslab.comm.worker import Worker


class GroupedCollective(TwoPhaseCollective):
    """A tensor has a shard for each rank of a group. Only a rank's shard travels between the groups."""

    def __init__(
        self, within: Collective, across: Collective, position: int, size: int, device: torch.device
    ) -> None:
        self._within, self._across, self._position = within, across, position
        self.group_size: int = size
        self.name = f"{within.name} within groups of {size}, {across.name} across them"
        self.lossy, self.wants_residual = across.lossy, across.wants_residual
        self._runner = Worker() if device.type == "cpu" else SideStream(device)

    @property
    def within_group(self) -> Collective:
        return self._within

    @property
    def across_groups(self) -> Collective:
        """Among the ranks that hold the same shard."""
        return self._across

    @property
    def bytes_sent(self) -> int:  # type: ignore[override]
        return self._within.bytes_sent + self._across.bytes_sent

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._within.allocate(numel, dtype, device)

    def _reduce(
        self,
        tensor: torch.Tensor,
        scale: float,
        residual: torch.Tensor | None,
        gather: bool,
        sparse: bool = False,
    ) -> Work:
        def method(collective: Collective, gathers: bool) -> Callable[..., Work]:
            dense = collective.all_reduce if gathers else collective.reduce_scatter
            return partial(collective.reduce_sparse, gather=gathers) if sparse else dense

        def own(whole: torch.Tensor) -> torch.Tensor:
            return whole if gather else whole.tensor_split(self.group_size)[self._position]

        first = method(self._within, gather)(tensor, 1 / self.group_size, None)
        arguments = own(tensor), scale * self.group_size, None if residual is None else own(residual)

        def across() -> None:
            first.wait()
            method(self._across, True)(*arguments).wait()

        if isinstance(self._runner, SideStream):
            return self._runner.run(across, (tensor, residual))
        return self._runner.submit(across)

    def reduce_sparse(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        return self._reduce(tensor, scale, residual, gather, sparse=True)

    def all_gather(self, tensor: torch.Tensor) -> Work:
        return self._within.all_gather(tensor)

    def close(self) -> None:
        if isinstance(self._runner, Worker):
            self._runner.close()
        self._within.close()
        self._across.close()
