"""One optimizer step: finish the reduction, measure the gradients, then update or skip on all ranks.

The norm, the clip factor, the skip flag and the loss scale are tensors on the parameters' device. Only on
a CPU, or for a kernel that cannot skip, does the host read one.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.optimizer_json import apply_settings, plain_settings
from gradslab.ddp.protocol import Gradients, OwnedRun, Request
from gradslab.ddp.status import Operation
from gradslab.device import is_capturing
from gradslab.errors import ReplicaError, UsageError
from gradslab.optim.batches import Active
from gradslab.optim.exact import ExactWeights, Visit
from gradslab.optim.groups import Groups
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.loss_scale import Scaler
from gradslab.optim.membership import Membership
from gradslab.optim.outcome import LateOutcome, StepOutcome
from gradslab.optim.proof import Proofs
from gradslab.optim.saving import Saving
from gradslab.optim.segments import Segments
from gradslab.optim.state import to_tensors
from gradslab.optim.update import Action, Update
from gradslab.optim.view import StateView

Number = float | torch.Tensor

_ARGUMENTS = {Operation.clip_grad_norm_: ("max_norm", "norm_type"), Operation.scale_gradients: ("factor",)}


def _runs(active: Active) -> list[OwnedRun]:
    return [segment.run for batch, segments in active.items() if batch.owned for segment in segments]


class Updater:
    def __init__(
        self,
        gradients: Gradients,
        membership: Membership,
        segments: Segments,
        view: StateView,
        proofs: Proofs,
        scaler: Scaler,
        groups: Callable[[], Groups],
        saving: Saving,
        skip_nonfinite: bool,
    ) -> None:
        self._gradients, self._membership, self._segments, self._view = gradients, membership, segments, view
        self._proofs, self._scaler, self._saving = proofs, scaler, saving
        self._classes_seen = len(membership.classes)
        self._groups, self._skips = groups, skip_nonfinite or scaler.enabled
        self.outcome = StepOutcome()
        self._unread: deque[LateOutcome] = deque()
        """A skipped step is logged once the device has got that far."""
        self._serial = gradients.register(self, self._skips)

    @property
    def param_groups(self) -> Groups:
        return self._groups()

    @property
    def defaults(self) -> dict[str, Any] | None:
        """Whose keys the ranks compare. Any key may steer an unknown class, and shards would hide that."""
        inners = list(self._membership.classes)
        if self._gradients.sharded and not all(inner.is_stock for inner in inners):
            return None
        return {key: value for inner in inners for key, value in inner.defaults.items()}

    @property
    def state(self) -> dict[int, dict[str, Any]]:
        """For comparing the ranks after local steps."""
        states = self._saving.states()
        return {
            index: to_tensors(states[index], self._membership.parameters[index]) for index in sorted(states)
        }

    @contextmanager
    def _request(self, arguments: dict[str, Any], call: Callable[[], dict[str, Any]]) -> Iterator[Request]:
        """Takes over the user's edits. One that is refused is refused on all ranks."""

        def as_json() -> dict[str, Any]:
            settings = [
                plain_settings(group) | {k: v for k, v in group.items() if v is None or isinstance(v, str)}
                for group in self._groups()
            ]
            classes = [] if problem else list(map(self._membership.classes.number, self._groups()))
            return call() | {"groups": settings, "classes": classes, "members": self._averaged_members()}

        with self._gradients.lock, torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            problem, edited = None, False
            try:
                self._segments.follow_groups()
                edited = stack.enter_context(self._view.taken_over())
            except UsageError as error:
                problem = str(error)
            if edited:
                self._saving.note_edit()
            seen, self._classes_seen = self._classes_seen, len(self._membership.classes)
            yield Request(
                self._serial,
                arguments,
                as_json,
                problem,
                edited or seen < self._classes_seen,
                self._saving.edited,
            )

    @_torch.never_compiled
    def call(self, operation: Operation, *arguments: Number) -> Any:
        named = dict(zip(_ARGUMENTS.get(operation, ()), arguments, strict=False))
        with self._request(named, lambda: {"arguments": list(map(float, arguments))}) as request:
            if is_capturing(self._gradients.one.device):
                self._check_capturable(operation)
            if operation is Operation.step and self._scaler.dynamic and self._gradients.alone():
                raise UsageError(
                    "A step inside no_sync() is this rank's alone, so the ranks' loss scales would part. "
                    "Step outside no_sync(), or give loss_scale a fixed number."
                )
            # What a step has unscaled is read as it is.
            kept = self._gradients.take_unscaled() if operation > Operation.scale_gradients else None
            self._gradients.rescale()
            if self._gradients.finish(request, operation, self._scaler.applied):
                self._scaler.note_applied()
            elif (
                operation <= Operation.clip_grad_norm_
                and any(self._gradients.present())
                and not _torch.checkpoint_is_priming()
            ):
                raise UsageError(
                    "loss_scale is set, but the loss was not scaled. "
                    "Call optimizer.scale_loss(loss).backward()."
                )
            result = self._run(operation, arguments)
            if kept is not None:
                self._gradients.note_unscaled(*kept)
            return result

    @_torch.never_compiled
    def call_method(self, name: str, args: Any, kwargs: Any) -> Any:
        """One of the inner optimizer's own. It sees the weights and their state, and may change both."""
        with self._request({}, lambda: {"method": [name, args, kwargs]}) as request:
            for inner in self._having(name) if request.problem is None else ():
                self._proofs[inner].check_method(self._groups(), name, args, kwargs)
            self._gradients.begin_edit(request)
            return self._run_method(name, args, kwargs)

    def visit_weights(self, indices: set[int], visit: Visit, writes: bool) -> set[int]:
        """Returns those of the parameters that this optimizer updates."""
        with self._request({}, dict) as request:
            self._segments.everything()
            held = {index for index in indices if self._segments.segment_of(index) is not None}
            if held and writes:
                self._gradients.begin_edit(request)
                self._saving.note_change()
                ExactWeights(self._gradients, self._segments, held).edit(visit)
            elif held:
                ExactWeights(self._gradients, self._segments, held).read(visit)
            return held

    def _having(self, method: str) -> list[InnerOptimizer]:
        return [inner for inner in self._membership.in_use() if inner.has_method(method)]

    def _run_method(self, name: str, args: Any, kwargs: Any) -> Any:
        def action(inner: InnerOptimizer, groups: Groups, tensors: Any, factor: object) -> Any:
            return inner.call(name, args, kwargs, groups, tensors)

        self._saving.note_change()
        update = self._update(self._segments.everything(), self._having(name), action, stepping=False)
        return update.run(self._indices.__contains__)

    def _averaged_members(self) -> list[list[int]]:
        return [[i for i in each if i < self._gradients.averaged] for each in self._membership.members]

    def replay(self, call: dict[str, Any]) -> None:
        if "refusal" in call:
            raise ReplicaError(call["refusal"])
        groups, parameters, index_of = self._groups(), self._membership.parameters, self._membership.index_of
        if call["members"] != self._averaged_members():
            groups[len(call["members"]) :] = []
            groups += [{} for _ in call["members"][len(groups) :]]
            for group, members in zip(groups, call["members"], strict=True):
                own = [p for p in group.get("params", ()) if index_of[id(p)] >= self._gradients.averaged]
                group["params"] = [parameters[index] for index in members] + own
        for group, number, settings in zip(groups, call["classes"], call["groups"], strict=True):
            self._membership.classes.assign(group, number)
            apply_settings(group, settings)
        with self._request({}, dict):
            if "method" in call:
                self._gradients.begin_edit(None)
                self._run_method(*call["method"])
            else:
                self._run(Operation(call["operation"]), call["arguments"])

    def _run(self, operation: Operation, arguments: Any) -> Any:
        method: Any = (self._step, self._clip, self._scale, self._count_zeros, self._gradients.gather)[
            operation
        ]
        return method(*arguments)

    @property
    def _indices(self) -> frozenset[int]:
        return self._membership.indices

    def _clip(self, max_norm: Number, order: float) -> torch.Tensor:
        norm = self._gradients.norm(self._indices, _runs(self._segments.active()), order, again=True)
        if self._scaler.enabled:
            norm = norm / self._scaler.scale
        if torch.is_tensor(max_norm) or max_norm < math.inf:
            factor = (max_norm / (norm + 1e-6)).clamp_(max=1)
            # The gradients of a step that will be skipped stay as they are. On a device, an infinite norm
            # may only have overflowed, and then the factor is 0, as in torch.
            usable = norm < math.inf if norm.is_cpu else norm <= math.inf
            self._gradients.scale(
                self._indices, factor.where(usable, self._gradients.one) if self._skips else factor
            )
        return norm

    def _scale(self, factor: Number) -> None:
        self._gradients.scale(self._indices, self._gradients.one * factor)

    def _count_zeros(self) -> int:
        return self._gradients.count_zeros(_runs(self._segments.active()))

    def _step(self, factor: Number | None = None) -> None:
        if factor is not None:
            self._scale(factor)
        active, present = self._segments.active(), self._segments.present()
        for inner in () if is_capturing(self._gradients.one.device) else self._membership.in_use():
            self._proofs[inner].check_step(self._groups(), self._segments, active, present)
        with self._saving.stepping():
            self._update_or_skip(active, present)

    def _update_or_skip(self, active: Active, present: bytes) -> None:
        gradients, indices = self._gradients, self._indices

        def changed(index: int) -> bool:
            return bool(present[index]) and index in indices

        def update(skip: torch.Tensor | None) -> None:
            def step(
                inner: InnerOptimizer, groups: Groups, tensors: Any, factor: torch.Tensor | None
            ) -> None:
                inner.step(groups, tensors, factor, skip)

            self._saving.note_change()
            self._update(active, self._membership.in_use(), step, True, factor).run(changed)

        skipped = ~gradients.finite(indices, _runs(active)) if self._skips else None
        factor = gradients.owed(indices)
        if self._scaler.enabled:
            factor = (gradients.one if factor is None else factor) / self._scaler.scale
        growth = None
        if skipped is not None:
            growth = self._scaler.update(skipped)
            self._report(skipped)
        if skipped is not None and not skipped.is_cpu and not self._cannot_skip(active):
            update(skipped.float())
        elif not self.outcome.skipped:
            update(None)
        elif not gradients.one.is_cpu:  # a rank that has not read the flag gathers the weights
            self._update(active, self._membership.in_use(), None, stepping=True).run(changed)
        gradients.end_step(skipped, growth)
        if self._scaler.enabled:
            gradients.note_unscaled(indices, self._scaler.scale, growth)

    def _cannot_skip(self, active: Active) -> list[InnerOptimizer]:
        """The classes for which the host must know whether the step is skipped."""

        def can_skip(inner: InnerOptimizer) -> bool:
            segments = (segment for each in active.values() for segment in each if segment.inner is inner)
            if self._proofs[inner].can_undo:
                return all(self._segments.on_device(i) for segment in segments for i in segment.run.members)
            groups = {number: self._groups()[number] for number in self._membership.groups_of(inner)}
            return inner.can_skip(groups, ((segment.group, segment.handle) for segment in segments))

        return [inner for inner in self._membership.in_use() if not can_skip(inner)]

    def _update(
        self,
        active: Active,
        classes: list[InnerOptimizer],
        action: Action | None,
        stepping: bool,
        factor: torch.Tensor | None = None,
    ) -> Update:
        parts = self._gradients, self._membership, self._proofs, self._segments.wholes, self._groups()
        return Update(*parts, active, classes, action, stepping, factor)

    def _report(self, skipped: torch.Tensor) -> None:
        gradients = self._gradients
        scores = gradients.one.expand(0) if skipped.is_cpu and not skipped else gradients.nonfinite_scores()
        self.outcome = outcome = LateOutcome(skipped, self._scaler.scale, scores, logs=gradients.rank == 0)
        if not is_capturing(skipped.device):
            self._unread.append(outcome)
            while self._unread and self._unread[0].ready():
                self._unread.popleft().read()

    def _check_capturable(self, operation: Operation) -> None:
        if operation is Operation.count_zero_gradients:
            raise UsageError("count_zero_gradients() reads the device. Call it outside the graph capture.")
        for group, inner in zip(self._groups(), self._membership.inners, strict=True):
            if not group.get("capturable", True):
                raise UsageError(f"To capture a step in a graph, give {inner.name} capturable=True.")
        if self._skips and (unable := self._cannot_skip(self._segments.active())):
            raise UsageError(
                f"This step cannot be captured in a graph: {unable[0].name} has no kernel that can skip it "
                "on the device, or has not stepped yet. Warm up with Muon or a fused Adam, AdamW or SGD, or "
                "pass skip_nonfinite=False and no loss_scale."
            )
