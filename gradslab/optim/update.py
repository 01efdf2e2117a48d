"""One step, or one call of another method, shared out among the classes and their tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.protocol import Gradients
from gradslab.optim.batches import Active, Batch, ParamSegment
from gradslab.optim.groups import Groups
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.masters import Remainder
from gradslab.optim.membership import Membership
from gradslab.optim.proof import Proofs
from gradslab.optim.trial import Split
from gradslab.optim.wholes import Wholes

Action = Callable[[InnerOptimizer, Groups, list[list[torch.Tensor]], torch.Tensor | None], Any]
"""A call of one class, on each of its groups' tensors, whose gradients may still lack a factor."""


class Update:
    """However many calls of a class it takes, and at least one, its groups' own counters advance once."""

    def __init__(
        self,
        gradients: Gradients,
        membership: Membership,
        proofs: Proofs,
        wholes: Wholes,
        groups: Groups,
        active: Active,
        classes: list[InnerOptimizer],
        action: Action | None,
        stepping: bool,
        factor: torch.Tensor | None = None,
    ) -> None:
        """With no `action`, a rank only takes part in what the others launch."""
        self._gradients, self._membership, self._proofs, self._wholes = gradients, membership, proofs, wholes
        self._groups, self._active, self._classes = groups, active, classes
        self._action, self._stepping, self._factor = action, stepping, factor
        self._results: dict[InnerOptimizer, Any] = {}
        self._error: Exception | None = None
        self._scratch: list[Batch] = []
        self._by_stage: dict[int, list[Batch]] = {}
        self._whole: dict[int, Batch] = {}
        for batch, (first, *_) in active.items():
            if batch.whole:
                if first.inner in classes:
                    self._whole[next(iter(first.run.members))] = batch
            elif action is not None:
                (self._by_stage.setdefault(first.run.stage, []) if batch.owned else self._scratch).append(
                    batch
                )
        self._wholes_due = bool(self._whole)

    def run(self, changed: Callable[[int], bool]) -> Any:
        self._gradients.update_weights(changed, self._update)
        if self._action is None:
            return None
        self._run([])
        for inner in self._classes:
            if inner not in self._results:
                self._call(inner, [], None)
        if self._whole:
            usual = self._stepping and all(self._proofs[inner].settled for inner in self._classes)
            self._wholes.after_call(self._whole, self._error, self._stepping, usual)
        for inner in self._classes:
            for number, settings in zip(self._membership.groups_of(inner), inner.last_settings, strict=True):
                self._groups[number].update(settings)
        return self._results[self._classes[0]] if self._classes else None

    def _update(self, stage: int) -> None:
        if self._wholes_due:  # before any bucket is gathered
            self._wholes_due = False
            classes = {index: batch.segments[0].inner for index, batch in self._whole.items()}
            at_once = {index for index, inner in classes.items() if self._proofs[inner].split is Split.SHARES}
            for indices in self._wholes.rounds(self._whole, at_once):
                self._run_whole(indices)
        batches = self._by_stage.get(stage, [])
        # A remainder's fp32 value exists only during its own call, if the class allows several.
        divisible = self._gradients.sharded or all(inner.is_stock for inner in self._classes)
        alone = dict.fromkeys(b for b in batches if divisible and isinstance(b.master, Remainder))
        for together in filter(None, [[b for b in batches if b not in alone], *([b] for b in alone)]):
            self._run(together)

    def _run(self, batches: list[Batch]) -> None:
        batches, self._scratch = batches + self._scratch, []
        with ExitStack() as stack:
            for batch in batches:
                stack.enter_context(batch.opened(self._active[batch], self._stepping))
            self._call_each([(s, s.handle) for batch in batches for s in self._active[batch]], self._factor)

    def _run_whole(self, indices: list[int]) -> None:
        with ExitStack() as stack:
            slices: dict[int, list[Any]] = {}
            for index in indices:
                if (batch := self._whole[index]).owned:
                    stack.enter_context(batch.opened(batch.segments, self._stepping))
                    handle, place = batch.segments[0].handle, batch.segments[0].run.members[index]
                    slices[index] = [t[place] for t in (handle.detach(), handle.grad) if t is not None]
            if self._factor is not None:  # where the gradients are kept, which owe it no more after a step
                _torch.multiply_each([gradient for _, gradient in slices.values()], self._factor)
            handles = stack.enter_context(self._wholes.opened(indices, slices, self._stepping))
            try:
                if self._action is not None and self._error is None:
                    self._call_each([(self._whole[i].segments[0], t) for i, t in handles.items()], None)
            except Exception as error:  # the other ranks are waiting for this one's weights
                self._error = error

    def _call_each(
        self, tensors: list[tuple[ParamSegment, torch.Tensor]], factor: torch.Tensor | None
    ) -> None:
        for inner in self._classes:
            if own := [(segment.group, tensor) for segment, tensor in tensors if segment.inner is inner]:
                self._call(inner, own, factor)

    def _call(self, inner: InnerOptimizer, tensors: list[tuple[int, torch.Tensor]], factor: Any) -> None:
        by_group: dict[int, list[torch.Tensor]] = {number: [] for number in self._membership.groups_of(inner)}
        for number, tensor in tensors:
            by_group[number].append(tensor)
        groups = [self._groups[number] for number in by_group]
        self._results.setdefault(inner, self._action(inner, groups, list(by_group.values()), factor))  # type: ignore[misc]
