"""One optimizer step: finish the reduction, measure the gradients, then update or skip on all ranks.

The norm, the clip factor, the skip flag and the loss scale are tensors on the parameters' device. Only on
a CPU, or for a kernel that cannot skip, does the host read one.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.optimizer_json import apply_settings, plain_settings
from gradslab.ddp.protocol import Gradients, OwnedRun
from gradslab.ddp.status import Operation
from gradslab.device import is_capturing
from gradslab.errors import UsageError
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.loss_scale import Scaler
from gradslab.optim.masters import Remainder
from gradslab.optim.outcome import LateOutcome, StepOutcome
from gradslab.optim.segments import Batch, ParamSegment, Segments

Active = dict[Batch, list[ParamSegment]]
Number = float | torch.Tensor


def _runs(active: Active) -> list[OwnedRun]:
    return [segment.run for segments in active.values() for segment in segments]


class Updater:
    def __init__(
        self,
        gradients: Gradients,
        segments: Segments,
        inner: InnerOptimizer,
        scaler: Scaler,
        groups: Callable[[], list[dict[str, Any]]],
        skip_nonfinite: bool,
    ) -> None:
        self._gradients, self._segments, self._inner, self._scaler = gradients, segments, inner, scaler
        self._groups, self._skips = groups, skip_nonfinite or scaler.enabled
        self.outcome = StepOutcome()
        self._unread: deque[LateOutcome] = deque()
        """A skipped step is logged once the device has got that far."""
        self._serial = gradients.register(self, self._skips)

    @_torch.never_compiled
    def call(self, operation: Operation, *arguments: Number) -> Any:
        def as_json() -> dict[str, Any]:
            return {
                "arguments": list(map(float, arguments)),
                "groups": list(map(plain_settings, self._groups())),
            }

        if is_capturing(self._gradients.one.device):
            self._check_capturable(operation)
        with torch.no_grad():
            scaled = self._gradients.finish(self._serial, operation, self._scaler.applied, as_json)
            if scaled:
                self._scaler.note_applied()
            elif operation <= Operation.clip_grad_norm_ and any(self._gradients.present()):
                raise UsageError(
                    "loss_scale is set, but the loss was not scaled. "
                    "Call optimizer.scale_loss(loss).backward()."
                )
            return self._run(operation, arguments)

    def replay(self, call: dict[str, Any]) -> None:
        for group, settings in zip(self._groups(), call["groups"], strict=True):
            apply_settings(group, settings)
        with torch.no_grad():
            self._run(Operation(call["operation"]), call["arguments"])

    def _run(self, operation: Operation, arguments: Any) -> Any:
        method: Any = (self._step, self._clip, self._scale, self._count_zeros, self._gradients.gather)[
            operation
        ]
        return method(*arguments)

    @property
    def _indices(self) -> frozenset[int]:
        return frozenset(self._segments.group_of)

    def _norm(self, active: Active, order: float, again: bool) -> torch.Tensor:
        return self._gradients.norm(self._indices, _runs(active), order, again)

    def _clip(self, max_norm: Number, order: float) -> torch.Tensor:
        norm = self._norm(self._segments.active(), order, again=True)
        if self._scaler.enabled:
            norm = norm / self._scaler.scale
        if torch.is_tensor(max_norm) or max_norm < math.inf:
            factor = (max_norm / (norm + 1e-6)).clamp_(max=1)
            # The gradients of a step that will be skipped stay as they are.
            self._gradients.scale(
                self._indices, factor.where(norm < math.inf, self._gradients.one) if self._skips else factor
            )
        return norm

    def _scale(self, factor: Number) -> None:
        self._gradients.scale(self._indices, self._gradients.one * factor)

    def _count_zeros(self) -> int:
        runs = _runs(self._segments.active())
        elements = sum(place.stop - place.start for run in runs for place in run.members.values())
        return self._gradients.total(elements - int(sum(run.gradient.count_nonzero() for run in runs)))

    def _step(self) -> None:
        gradients, indices, active = self._gradients, self._indices, self._segments.active()
        skipped = ~(self._norm(active, 2, again=False) < math.inf) if self._skips else None
        factor = gradients.owed(indices)
        if self._scaler.enabled:
            factor = (gradients.one if factor is None else factor) / self._scaler.scale
        growth = None
        if skipped is not None:
            growth = self._scaler.update(skipped)
            self._report(skipped)
        if skipped is not None and not skipped.is_cpu and self._can_skip_on_device(active):
            self._update(active, factor, skipped.float())
        elif not self.outcome.skipped:
            self._update(active, factor, None)
        elif not gradients.one.is_cpu:
            self._update({}, None, None)  # a rank that has not read the flag gathers the weights
        gradients.end_step(skipped, growth)

    def _can_skip_on_device(self, active: Active) -> bool:
        return self._inner.can_skip(
            self._groups(), ((s.group, s.handle) for each in active.values() for s in each)
        )

    def _update(self, active: Active, factor: torch.Tensor | None, skip: torch.Tensor | None) -> None:
        by_stage: dict[int, list[Batch]] = {}
        for batch, segments in active.items():
            by_stage.setdefault(segments[0].run.stage, []).append(batch)

        def update(stage: int) -> None:
            batches = by_stage.get(stage, [])
            # A remainder's fp32 value exists only during its own step.
            alone = [[batch] for batch in batches if isinstance(batch.master, Remainder)]
            rest = [batch for batch in batches if not isinstance(batch.master, Remainder)]
            for together in filter(None, [rest, *alone]):
                groups = self._groups()
                tensors: list[list[torch.Tensor]] = [[] for _ in groups]
                with ExitStack() as stack:
                    for batch in together:
                        stack.enter_context(batch.opened(active[batch]))
                        for segment in active[batch]:
                            tensors[segment.group].append(segment.handle)
                    self._inner.step(groups, tensors, factor, skip)

        self._gradients.update_weights(self._indices, update)

    def _report(self, skipped: torch.Tensor) -> None:
        gradients = self._gradients
        scores = gradients.one.expand(0) if skipped.is_cpu and not skipped else gradients.nonfinite_scores()
        self.outcome = outcome = LateOutcome(skipped, self._scaler.scale, scores, logs=gradients.rank == 0)
        if not is_capturing(skipped.device):
            self._unread.append(outcome)
            while self._unread and self._unread[0].ready():
                self._unread.popleft().read()

    def _check_capturable(self, operation: Operation) -> None:
        name, groups = self._inner.name, self._groups()
        if operation is Operation.count_zero_gradients:
            raise UsageError("count_zero_gradients() reads the device. Call it outside the graph capture.")
        if not all(group.get("capturable", True) for group in groups):
            raise UsageError(f"To capture a step in a graph, give {name} capturable=True.")
        if self._skips and not self._can_skip_on_device(self._segments.active()):
            raise UsageError(
                f"This step cannot be captured in a graph: {name} has no kernel that can skip it on the "
                "device, or has not stepped yet. Warm up with a fused Adam, AdamW or SGD, or pass "
                "skip_nonfinite=False and no loss_scale."
            )
