"""One optimizer step: settle the gradients, measure them, then update or skip on all ranks together."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp import consistency as replicas
from gradslab.ddp import norms
from gradslab.ddp.handle import Reducer
from gradslab.ddp.nonfinite import NonFiniteTracker
from gradslab.ddp.optimizer_json import apply_settings, plain_settings
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.reducer import LocalStatus
from gradslab.ddp.stand_in import ShardedGradient
from gradslab.ddp.status import SyncPoint, name_ranks
from gradslab.errors import UsageError
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.loss_scale import Scaler
from gradslab.optim.masters import Remainder
from gradslab.optim.segments import ParamSegment, Segments
from gradslab.weak import weakly

_log = logging.getLogger("gradslab")


@dataclass(frozen=True)
class StepOutcome:
    skipped: bool = False
    nonfinite_ranks: tuple[int, ...] = ()
    """Whose own gradients held a NaN or infinity. Empty if that cannot be known, as under torch's DDP."""


class Updater:
    """`reducer` is None for a model that gradslab does not reduce, and `weights` when nothing is sharded."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        pieces: Segments,
        kernel: InnerOptimizer,
        scaler: Scaler,
        reducer: Reducer | None,
        weights: ParamBuffer | None,
        skip_nonfinite: bool,
    ) -> None:
        self._parameters, self._pieces, self._kernel, self._scaler = parameters, pieces, kernel, scaler
        self._reducer, self._weights = reducer, weights
        self._skips = skip_nonfinite or scaler.enabled
        self.groups: list[dict[str, Any]] = []
        self.outcome = StepOutcome()
        self.scale_was_read = False
        self._factor = 1.0
        """Still to be applied to sharded gradients. The stock kernel does it in passing."""
        self._present = b""
        self._measured: tuple[Any, float] | None = None
        self._blame = (
            NonFiniteTracker(reducer) if reducer and self._skips and reducer.control.size > 1 else None
        )
        if reducer is not None:
            self._serial = reducer.control.next_serial()
            reducer.replays[self._serial] = self
            reducer.backward.before_pass.append(weakly(self._before_more_gradients))

    def _before_more_gradients(self) -> None:
        self._apply_factor()
        if self._blame is not None:
            self._blame.look_at_shards()

    def _apply_factor(self) -> None:
        if self._factor != 1:
            for piece in self._pieces.active(self._present):
                self._pieces.gradient(piece).mul_(self._factor)
            self._factor, self._measured = 1.0, None

    def gradients_cleared(self) -> None:
        self._factor, self._measured = 1.0, None
        if self._blame is not None:
            self._blame.forget()

    def settle(self, before_update: bool = False) -> None:
        """Finish any reduction that is due. Over shared weights, this is also the barrier before writing."""
        reducer, weights = self._reducer, self._weights
        if reducer is None:
            return
        reducer.check_attached()
        reducer.rounds.check_usable()
        if weights is None and reducer.gradients.sharded:
            raise UsageError(
                "Another DistributedOptimizer has sharded this model's gradients. Pass the same `shard` to "
                "all its optimizers: False, if one of them is not elementwise."
            )
        self.synchronize()
        while True:
            found = LocalStatus(problem=reducer.structure.problem())
            found.weights_edited = (
                before_update and not found.problem and weights is not None and weights.edited()
            )
            reports = reducer.rounds.run(SyncPoint.DISTRIBUTED_OPTIMIZER, found)
            # A rank with fewer backward passes than the others takes part in theirs from here.
            if all(report.place >= SyncPoint.DISTRIBUTED_OPTIMIZER for report in reports):
                break
        if len({r.weights_edited for r in reports}) > 1 and all(r.place != SyncPoint.JOINED for r in reports):
            replicas.check_same_weights(reducer.control, reducer.module)

    def synchronize(self) -> None:
        if self._weights is not None:
            self._weights.synchronize()

    def call(self, name: str, **arguments: Any) -> Any:
        """Run a collective step, and have ranks that have joined run it too."""
        if self._reducer is not None and self._reducer.control.joining:
            groups = [plain_settings(group) for group in self.groups]
            self._reducer.announce(
                {"optimizer": self._serial, "name": name, "arguments": arguments, "groups": groups}
            )
        return self._dispatch(name, arguments)

    def replay(self, call: dict[str, Any]) -> None:
        for group, settings in zip(self.groups, call["groups"], strict=True):
            apply_settings(group, settings)
        with torch.no_grad():
            if call["name"] == "update" and self._weights is not None:
                self.synchronize()
                self._weights.edited()
            self._dispatch(call["name"], call["arguments"])

    def _dispatch(self, name: str, arguments: dict[str, Any]) -> Any:
        if self._weights is not None:
            self._weights.extend()
        self._present = bytes(parameter.grad is not None for parameter in self._parameters)
        operations: dict[str, Callable[..., Any]] = {
            "update": self._update,
            "clip": self._clip,
            "multiply": self._multiply,
            "count_zeros": self._count_zeros,
            "gather_gradients": self._gather_gradients,
        }
        return operations[name](**arguments)

    def _gradients(self) -> list[torch.Tensor]:
        return [self._pieces.gradient(piece) for piece in self._pieces.active(self._present)]

    def _fingerprint(self) -> Any:
        if self._reducer is not None:
            return self._reducer.traffic.landings, self._reducer.gradients.fingerprint()
        return [g if (g := p.grad) is None else (id(g), _torch.write_count(g)) for p in self._parameters]

    def _local_squares(self) -> float:
        fingerprint = self._fingerprint()
        if self._measured is None or self._measured[0] != fingerprint:
            squares = self._squares_from_reduction()
            self._measured = (
                fingerprint,
                norms.partial_norm(self._gradients(), 2) if squares is None else squares,
            )
        return self._measured[1]

    def _squares_from_reduction(self) -> float | None:
        reducer = self._reducer
        if reducer is None or self._weights is None or reducer.gradients.edited():
            return None
        if sum(map(self._present.__getitem__, self._pieces.group_of)) != sum(self._present):
            return None
        squares = [reducer.rounds.shard_squares.get(bucket) for bucket in reducer.gradients.buckets]
        return None if None in squares else sum(filter(None, squares))

    def _across_ranks(self, value: float) -> list[float]:
        """Each shard's value; with whole gradients one value, the same on all ranks."""
        if self._reducer is None:
            return [value]
        reports = self._reducer.meetings.meet(
            SyncPoint.NORM, measure=value, scale_was_read=self.scale_was_read
        )
        self.scale_was_read = any(report.scale_was_read for report in reports)
        values = [report.measure for report in reports]
        return values if self._weights else [next((v for v in values if not math.isfinite(v)), values[0])]

    def _norm(self, order: float) -> float:
        partial = self._local_squares() if order == 2 else norms.partial_norm(self._gradients(), order)
        norm = norms.combine(self._across_ranks(partial), order)
        if self._scaler.scale != 1 and not self.scale_was_read and any(self._present):
            raise UsageError(
                "loss_scale is set, but the loss was not scaled. Call optimizer.scale_loss(loss).backward()."
            )
        return norm * abs(self._factor) / self._scaler.scale

    def _clip(self, max_norm: float, order: float) -> float:
        self._measured = None  # an edit through `.data` leaves no trace
        norm = self._norm(order)
        if not (self._skips and not math.isfinite(norm)) and not (factor := max_norm / (norm + 1e-6)) >= 1:
            self._multiply(factor)
        return norm

    def _multiply(self, factor: float) -> None:
        self._factor *= factor
        gradients = [
            gradient for i in self._pieces.group_of if (gradient := self._parameters[i].grad) is not None
        ]
        if not any(isinstance(gradient, ShardedGradient) for gradient in gradients):  # users can read them
            unchanged = self._measured is not None and self._measured[0] == self._fingerprint()
            for gradient in gradients:
                gradient.mul_(self._factor)
            if self._measured is not None and unchanged:
                self._measured = self._fingerprint(), self._measured[1] * self._factor**2
            self._factor = 1.0

    def _count_zeros(self) -> int:
        pieces = self._pieces.active(self._present)
        elements = sum(place.stop - place.start for piece in pieces for place in piece.members.values())
        nonzero = sum(int(self._pieces.gradient(piece).count_nonzero()) for piece in pieces)
        return int(sum(self._across_ranks(elements - nonzero)))

    def _gather_gradients(self) -> None:
        reducer: Any = self._reducer
        if self._weights is not None:
            reducer.meetings.meet(SyncPoint.GATHER)
            reducer.prepare_for_gradients()
            works = [
                reducer.collective.all_gather(reducer.gradients.flat(b)) for b in reducer.gradients.buckets
            ]
            for work in works:
                reducer.control.wait(work.wait)
            reducer.gradients.show_whole()

    def _update(self) -> None:
        scale = self._scaler.scale
        skipped = self._skips and not math.isfinite(self._norm(2))
        self.outcome = StepOutcome(True, self._culprits()) if skipped else StepOutcome()
        if not skipped:
            self._write(self._factor / scale)
        elif self._reducer is None or self._reducer.control.rank == 0:
            ranks = f" on {name_ranks(self.outcome.nonfinite_ranks)}" if self.outcome.nonfinite_ranks else ""
            _log.warning("Skipped the step: a gradient%s is NaN or infinite.", ranks)
        self._scaler.update(skipped)
        self.gradients_cleared()
        if self._reducer is not None:
            self._reducer.rounds.stepped = True
            # What compression still owes is in units of the loss scale, and void after an overflow.
            if skipped or self._scaler.scale != scale:
                for residual in self._reducer.traffic.residuals.values():
                    residual.zero_() if skipped else residual.mul_(self._scaler.scale / scale)

    def _culprits(self) -> tuple[int, ...]:
        if self._blame is not None:
            return self._blame.nonfinite_ranks()
        alone = self._reducer is not None or not torch.distributed.is_initialized()
        return (0,) if alone else ()

    def _write(self, factor: float) -> None:
        pieces, weights = self._pieces.active(self._present), self._weights
        if weights is None or self._reducer is None:
            self._step_pieces(pieces, factor)
            return
        weights.begin_update()
        if not weights.gathers and all(piece.master is None for piece in pieces):
            self._step_pieces(pieces, factor)
            weights.end_update()
            return
        by_bucket: dict[Any, list[ParamSegment]] = {}
        for piece in pieces:
            by_bucket.setdefault(piece.bucket, []).append(piece)
        # In the order that forward needs them; each is on its way while the next is updated.
        for bucket in sorted(weights.seen, key=lambda bucket: bucket.members[-1]):
            self._step_pieces(by_bucket.get(bucket, []), factor)
            if any(self._present[index] and index in self._pieces.group_of for index in bucket.members):
                weights.publish(bucket)
        weights.end_update()

    def _step_pieces(self, pieces: list[ParamSegment], factor: float) -> None:
        # A remainder's fp32 value exists only during its own step.
        for _, run in groupby(
            pieces, key=lambda piece: piece if isinstance(piece.master, Remainder) else None
        ):
            batch = list(run)
            tensors: list[list[torch.Tensor]] = [[] for _ in self.groups]
            for piece in batch:
                self._pieces.refresh(piece)
                handle = piece.handle
                handle.data = piece.weight if piece.master is None else piece.master.value(piece.weight)
                handle.grad = _laid_out_like(self._pieces.gradient(piece), handle)
                tensors[piece.group].append(handle)
            self._kernel.step(self.groups, tensors, factor)
            for piece in batch:
                if piece.master is not None:
                    piece.master.store(piece.handle, piece.weight)
                piece.handle.grad, piece.handle.data = None, piece.handle.new_empty(0)
            torch.autograd.graph.increment_version([piece.weight for piece in batch])


def _laid_out_like(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Fused kernels pair elements by address."""
    if gradient.dtype == weight.dtype and gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)
