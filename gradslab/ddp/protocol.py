"""All that an optimizer may ask of a model's gradients and weights.

`Gradients` serves a model that gradslab does not reduce. `ddp/gradients.py` has the forms for one that it
does. Parameters are known by their index, and every number is a 0-dim tensor on their device.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn

from gradslab import _torch
from gradslab.ddp.mesh import TensorParallel
from gradslab.ddp.norms import combined, norm_of
from gradslab.ddp.stand_in import Unscaler, unscalers
from gradslab.ddp.status import Operation
from gradslab.ddp.store import Unscaled, fingerprint, have_gradients
from gradslab.errors import UsageError
from gradslab.shards import Extent
from gradslab.tensors import dense_strides


class Request(NamedTuple):
    """An optimizer's call, which all ranks make together."""

    optimizer: int
    arguments: Mapping[str, Any]
    """Numbers that must be the same on all ranks."""
    as_json: Callable[[], dict[str, Any]]
    """For ranks that have joined."""
    problem: str | None
    """Why this rank refuses it, if it does."""
    state_edited: bool
    """Since the last call."""
    state_changed: bool
    """Edited or loaded since the last step."""


class Replayable(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def replay(self, call: dict[str, Any]) -> None:
        """On a rank that has joined, repeat what the others have announced."""


class OwnedRun(Protocol):
    """Elements that this rank updates: one whole parameter, or its part of neighbours in a bucket."""

    members: dict[int, slice]
    """Each parameter's place among the elements, in memory order."""
    stage: int
    """When `update_weights` wants it."""

    @property
    def weight(self) -> torch.Tensor:
        """Where an update is written."""

    @property
    def seen(self) -> torch.Tensor:
        """The weight as the model sees it, with this rank's edits."""

    @property
    def gradient(self) -> torch.Tensor: ...


class WholeParameter:
    """Follows `parameter.data = ...`. A scalar gets a dimension, to tell its state from its step count."""

    def __init__(self, index: int, parameter: nn.Parameter, stage: int = 0) -> None:
        self.members, self._parameter, self.stage = {index: slice(0, parameter.numel())}, parameter, stage

    @property
    def weight(self) -> torch.Tensor:
        return self._parameter.detach() if self._parameter.dim() else self._parameter.detach().view(1)

    seen = weight

    @property
    def gradient(self) -> torch.Tensor:
        gradient: Any = self._parameter.grad
        return gradient if gradient.dim() else gradient.view(1)


def _zeros(runs: Sequence[OwnedRun]) -> int:
    elements = sum(place.stop - place.start for run in runs for place in run.members.values())
    return elements - int(sum(run.gradient.count_nonzero() for run in runs))


class Gradients:
    sharded = False
    rank = 0

    def __init__(self, named: dict[str, nn.Parameter], device: torch.device, averaged: int) -> None:
        """The first `averaged` parameters are replicas. The rest are each rank's own."""
        self.names, self.parameters, self.averaged = list(named), list(named.values()), averaged
        self._mesh = TensorParallel(self.parameters[:averaged])
        self._uneven = self._mesh.size > 1
        """Whether a norm must allow for elements that more ranks hold than others."""
        double = device.type == "cpu" or any(p.dtype.to_real() == torch.float64 for p in self.parameters)
        self.one = torch.ones((), dtype=torch.float64 if double else torch.float32, device=device)
        """Of the type that norms and factors have."""
        self._measured: tuple[Any, torch.Tensor] | None = None
        """On a CPU, a norm tells a step whether the gradients are finite."""
        self._unscaled = Unscaled(self.parameters)
        self.lock: AbstractContextManager[Any] = nullcontext()
        """Held during a call, so that a backward on another thread waits."""

    def describe(self) -> str:
        return "not sharded"

    def register(self, optimizer: Replayable, skips_nonfinite: bool) -> int:
        """Returns the optimizer's number."""
        return 0

    def serve_grad_scalers(self, unscaler: Unscaler) -> None:
        """For as long as it lives, it gets what a GradScaler asks of sharded gradients."""
        if self.sharded:
            unscalers.add(unscaler)

    def alone(self) -> bool:
        """Whether calls act on this rank's own gradients, as they do inside no_sync()."""
        return False

    def finish(self, request: Request, operation: Operation, flag: bool) -> bool:
        """Begin a collective call by finishing any reduction that is due.

        Returns whether `flag` is set on any rank.
        """
        if request.problem is not None:
            raise UsageError(request.problem)
        return flag

    def begin_edit(self, request: Request | None) -> None:
        """Before `update_weights` outside a step. A rank that has joined makes no request."""
        if request is not None and request.problem is not None:
            raise UsageError(request.problem)

    def note_shard_taken(self) -> None:
        """So that the ranks can warn if only some save theirs."""

    def present(self) -> bytes:
        return have_gradients(self.parameters)

    def is_sharded(self, index: int) -> bool:
        return self.sharded and index < self.averaged

    def copies(self, index: int) -> int:
        """How many of the ranks that share a norm have each element of the parameter in their runs."""
        return self._mesh.copies(self.parameters[index])

    def extent(self, index: int) -> Extent:
        """The elements of a parameter that this rank owns."""
        return Extent.whole(self.parameters[index])

    def can_update(self, index: int) -> bool:
        """False until a parameter that was frozen has a place."""
        return True

    def runs(self, likeness: Mapping[int, Any]) -> Iterable[OwnedRun]:
        """This rank's part of these parameters. Neighbours whose values are equal may form one run."""
        return [WholeParameter(index, self.parameters[index]) for index in likeness]

    def scale(self, indices: Collection[int], factor: torch.Tensor) -> None:
        measured = self._measured if self._measured and self._measured[0] == self._key(indices) else None
        self._multiply(indices, factor)
        self._measured = measured and (self._key(indices), measured[1] * factor.abs())

    def _multiply(self, indices: Collection[int], factor: torch.Tensor) -> None:
        gradients = (self.parameters[index].grad for index in indices)
        _torch.multiply_each([gradient for gradient in gradients if gradient is not None], factor)

    def owed(self, indices: Collection[int]) -> torch.Tensor | None:
        """What `scale` has left for the update to apply."""
        return None

    def norm(
        self, indices: Collection[int], runs: Sequence[OwnedRun], order: float, again: bool
    ) -> torch.Tensor:
        """Over all ranks. Without `again` an earlier one may serve, which misses an edit through `.data`."""
        norm = self._norm_over_replicas(self._own_norm(indices, runs, order, again), order)
        return norm if self._mesh.size == 1 else combined(self._mesh.gather(norm), order)

    def _norm_over_replicas(self, own: torch.Tensor, order: float) -> torch.Tensor:
        return own

    def _own_norm(
        self, indices: Collection[int], runs: Sequence[OwnedRun], order: float, again: bool
    ) -> torch.Tensor:
        if self._uneven:
            norms = [
                norm_of([run.gradient for run in alike], order, self.one) * copies ** (-1 / order)
                for copies, alike in self._by_copies(runs).items()
            ]
            return combined(torch.stack(norms), order) if norms else torch.zeros_like(self.one)
        if not self.one.is_cpu:
            return self._local_norm(indices, runs, order)
        key = self._key(indices)
        if again or self._measured is None or self._measured[0] != key:
            self._measured = key, self._local_norm(indices, runs, order)
        return self._measured[1]

    def _by_copies(self, runs: Sequence[OwnedRun]) -> dict[int, list[OwnedRun]]:
        found: dict[int, list[OwnedRun]] = {}
        for run in runs:
            found.setdefault(self.copies(next(iter(run.members))), []).append(run)
        return found

    def count_zeros(self, runs: Sequence[OwnedRun]) -> int:
        if not self._uneven:
            return self.total(_zeros(runs))
        own = sum(_zeros(alike) / copies for copies, alike in self._by_copies(runs).items())
        # In two parts, since a device may have no float64.
        parts = divmod(self._sum_over_replicas(own), 1 << 16)
        high, low = (self._mesh.gather(self.one * part).cpu().double().sum().item() for part in parts)
        return round(high * (1 << 16) + low)

    def _sum_over_replicas(self, own: float) -> float:
        return own

    def finite(self, indices: Collection[int], runs: Sequence[OwnedRun]) -> torch.Tensor:
        """On all ranks. On a device, only the largest value is sure not to overflow."""
        return self.norm(indices, runs, 2 if self.one.is_cpu else math.inf, again=False) < math.inf

    def _local_norm(self, indices: Collection[int], runs: Sequence[OwnedRun], order: float) -> torch.Tensor:
        return norm_of([run.gradient for run in runs], order, self.one)

    def _key(self, indices: Collection[int]) -> Any:
        return indices, fingerprint(self.parameters)

    def nonfinite_scores(self) -> torch.Tensor:
        """After a norm: the ranks with the highest score, if that is above 0, made it non-finite."""
        return self.one.expand(0 if dist.is_initialized() else 1)

    def total(self, count: int) -> int:
        """Over all owners."""
        return count

    def gather(self) -> None:
        """Put the whole mean in `.grad`."""

    def update_weights(self, changed: Callable[[int], bool], update: Callable[[int], None]) -> None:
        """Call `update(stage)` for each stage in turn, and bring the `changed` weights to all ranks."""
        update(0)

    def synchronize(self) -> None:
        """Wait for the weights."""

    def refresh(self) -> None:
        """Outside a step, make the runs' `seen` follow any `parameter.data = ...`."""

    def end_step(self, skipped: torch.Tensor | None, growth: torch.Tensor | None) -> None:
        """The update has applied what was owed. The loss scale has changed by the factor `growth`."""
        self.cleared()

    def note_unscaled(
        self, indices: Collection[int], scale: torch.Tensor, growth: torch.Tensor | None
    ) -> None:
        """After `end_step`. The update has divided these by the loss scale, unless it worked on copies."""
        self._unscaled.note((indices, scale, growth), self._key(()))

    def take_unscaled(self) -> Any:
        """The arguments of `note_unscaled`, unless the gradients have changed since."""
        return self._unscaled.take(lambda: self._key(()))

    def rescale(self) -> None:
        """Give gradients that were kept after a step the present loss scale, before their next use."""
        if (noted := self.take_unscaled()) is None:
            return
        indices, scale, growth = noted
        held = {i: g for i in indices if (g := self.parameters[i].grad) is not None}
        divided = frozenset(
            i
            for i, g in held.items()
            if g.itemsize >= 4 and (self.is_sharded(i) or g.stride() == dense_strides(self.parameters[i]))
        )
        for some, factor in ((divided, scale), (frozenset(held) - divided, growth)):
            if some and factor is not None:
                with torch.no_grad():
                    self.scale(some, factor.clone())

    def cleared(self) -> None:
        self._measured = None
