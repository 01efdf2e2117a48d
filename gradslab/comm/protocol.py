"""What every collective offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch


class Work:
    """An operation in flight. This base class is one that has already ended."""

    finished_at: float | None = None
    """`time.perf_counter()` at the end, where it can be known before `wait` returns."""

    sum_of_squares: float | None = None
    """Of this rank's reduced shard, from a collective that gets it in the same pass."""

    def wait(self) -> None:
        """Block until the result is in place. Until then the tensor belongs to the collective.

        On an accelerator it is the current stream that waits. It may be called again, from any stream.
        """


class Collective(ABC):
    """In-place operations on flat, contiguous tensors, which all ranks start in the same order.

    Shard r of a tensor is `tensor.tensor_split(ranks)[r]`.
    """

    name = "custom"

    bytes_sent = 0
    """Payload sent to other ranks so far."""

    lossy = False
    """Whether a zero on every rank may come back as something else."""

    wants_residual = False
    """Whether callers should keep an error-feedback tensor for each tensor that they reduce."""

    keeps_foreign_shards = False
    """Whether `reduce_scatter` leaves the other ranks' shards as they were."""

    sums_in_place = False
    """Whether the ranks sum each other's tensors where they lie, so that nothing travels meanwhile."""

    group_size: int | None = None
    """If set, a tensor has only this many shards, and rank r's is number r % group_size."""

    @property
    def within_group(self) -> "Collective":
        """Among the ranks that hold one copy of the shards."""
        return self

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeroed storage on which this collective is at its fastest. Called by all ranks together."""
        return torch.zeros(numel, dtype=dtype, device=device)

    @abstractmethod
    def all_reduce(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        """Replace `tensor` by `scale` times its sum over the ranks, with the same bits on all."""

    def reduce_scatter(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        """As `all_reduce`, but only this rank's shard is defined afterwards."""
        return self.all_reduce(tensor, scale, residual)

    def reduce_sparse(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        """`all_reduce`, or without `gather` `reduce_scatter`, of a tensor that is probably mostly zero."""
        return (self.all_reduce if gather else self.reduce_scatter)(tensor, scale, residual)

    def reduce_into(
        self,
        tensor: torch.Tensor,
        scale: float,
        shard: torch.Tensor,
        adds: bool,
        blame: Callable[[int], None],
    ) -> Work | None:
        """`reduce_scatter` whose result is written, or added, to `shard`. None if it offers no such thing.

        It calls `blame` with the ranks whose values for that shard are not finite.
        """
        return None

    @abstractmethod
    def all_gather(self, tensor: torch.Tensor) -> Work:
        """Fill each shard from the rank that owns it. Always exact."""

    def close(self) -> None:  # noqa: B027 - optional for subclasses
        """Release threads, connections and memory. Never waits for other ranks."""


class TwoPhaseCollective(Collective):
    """One whose all-reduce is its reduce-scatter, followed by a gather."""

    @abstractmethod
    def _reduce(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work: ...

    def all_reduce(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        return self._reduce(tensor, scale, residual, gather=True)

    def reduce_scatter(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        return self._reduce(tensor, scale, residual, gather=False)


class Solo(Collective):
    """A world of one."""

    name = "none"

    def all_reduce(
        self, tensor: torch.Tensor, scale: float = 1.0, residual: torch.Tensor | None = None
    ) -> Work:
        if scale != 1:
            tensor.mul_(scale)
        return Work()

    def all_gather(self, tensor: torch.Tensor) -> Work:
        return Work()
