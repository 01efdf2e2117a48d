"""Decides when the ranks compare their weights and optimizer settings, and what a difference means.

Checksums travel in the statuses that the ranks exchange anyway, so an ordinary step gains no exchange and no
wait for the device. What makes a rank wait is derived from summaries alone, and so is equal on all.

A difference in the weights at the end of backward is only a suspicion, since methods such as SAM perturb
each rank's weights for a while. It is confirmed, parameter by parameter, just before the next update.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp import consistency
from gradslab.ddp.checksums import LateChecksums, checksums
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.late_checks import NOT_READY, EditCheck, HasGroups, SettingsCheck, ShardedEditCheck, Shards
from gradslab.ddp.status import Operation, RankStatus, Summary, SyncPoint
from gradslab.ddp.store import GradStore
from gradslab.device import is_capturing

_EARLY_STEPS = 1, 2, 4, 8
_PROBE_STRIDE = 61
_CHECKSUMS = 1 << 32
_LONGEST_STEP = 256
"""Reductions. With no optimizer's step in that many, the updates are taken to be written by hand."""


class _Weights(Enum):
    EQUAL = "As far as is known."
    SUSPECT = "A sample differed, for no known reason."
    LOCAL = "A rank has just taken a deliberate local step. Its momentum may part weights that are equal."
    APART = "Steps are shared again, and the weights have not been seen to be equal yet."


def _is_step(summary: Summary) -> bool:
    low, high = summary.low, summary.high
    stepping = high.point == SyncPoint.STOCK_OPTIMIZER or high.operation == Operation.step
    return stepping and low.point > SyncPoint.ALLREDUCE


class ReplicaWatch:
    """The reducer passes each status through `annotate`, and each summary to the two reviews."""

    def __init__(
        self,
        coordinator: Coordinator,
        module: nn.Module,
        store: GradStore,
        device: torch.device,
        interval: int | None,
    ) -> None:
        self._coordinator, self._control, self._epoch = coordinator, coordinator.control, coordinator.epoch
        self._module, self._parameters, self._device = module, store.parameters, device
        self._interval = (interval or 0) if self._control.size > 1 and store.parameters else 0
        self.settings = SettingsCheck(self._control, store.names, store.parameters)
        self.edits = EditCheck(self._control, store.names, store.parameters)
        self._shards: Shards | None = None
        self.optimizer_seen = False
        self._weights = _Weights.EQUAL
        self._reductions = self._steps = self._since_check = self._since_step = self._local_spells = 0
        self._sample: LateChecksums | None = None
        self._due = self._confirms = self._settings_differ = self._shard_taken = self._warned = False
        self._local_here = False
        """Whether this rank has taken a deliberate local step that the others have not heard of."""
        self._local_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._probe: torch.Tensor | None = None
        """A running sum of some of a communication hook's results, equal on all ranks if it averages."""

    def watch_shards(self, shards: Shards, names: list[str]) -> None:
        """No rank has whole weights. Edits are compared, and shards where several groups hold them."""
        self._shards, self.edits = shards, ShardedEditCheck(self._control, names, shards)

    @property
    def is_watchful(self) -> bool:
        """Whether this step looks for edits that a forward makes to sharded weights through `.data`."""
        due = self._reductions in _EARLY_STEPS or self._since_check >= self._interval
        return self.enabled and due and torch.is_grad_enabled()

    def _difference(self, joined: bool = False) -> str | None:
        if self._shards is not None:
            return self._shards.difference()
        sums = None if joined else consistency.weight_checksums(self._module)
        return consistency.weight_difference(self._control, sums)

    @property
    def enabled(self) -> bool:
        return bool(self._interval)

    @property
    def may_differ(self) -> bool:
        return not self._interval or self._local_here or bool(self._local_spells)

    @property
    def step_waits(self) -> bool:
        """Whether the next step must have the others' statuses before it changes the weights."""
        return self._settings_differ or self._checks_at_step

    @property
    def _checks_at_step(self) -> bool:
        return self._weights is _Weights.SUSPECT or (self.enabled and not self.optimizer_seen)

    def note_local_step(self, optimizer: object = None) -> None:
        self._local_here = True
        if optimizer is not None:
            self._local_optimizers.add(optimizer)

    def note_shard_taken(self) -> None:
        self._shard_taken = True

    def note_call(self, optimizer: HasGroups, arguments: Mapping[str, Any] | None = None) -> None:
        """Before a step; or, with `arguments`, before another call that all ranks must make alike."""
        if self._control.size > 1:
            self._forget_after_failure()
            self.settings.note(optimizer, arguments, is_capturing(self._device))

    def note_hook_results(self, flats: list[torch.Tensor]) -> None:
        if self.enabled and flats and not is_capturing(self._device):
            picked = torch.cat([flat.view(torch.int16)[::_PROBE_STRIDE] for flat in flats])
            total = picked.sum(dtype=torch.int32)
            self._probe = total if self._probe is None else self._probe + total

    def forget(self) -> None:
        """Drop what the ranks may not all have taken, as when some have joined."""
        self.settings.forget()
        self.edits.forget()
        self._sample, self._epoch = None, self._coordinator.epoch

    def after_join(self) -> None:
        """Look early again: the loop may keep state of its own, which the joined ranks have missed."""
        self.forget()
        self._reductions, self._due = 0, False

    def _forget_after_failure(self) -> None:
        if self._epoch != self._coordinator.epoch:
            self.forget()

    def annotate(self, status: RankStatus) -> RankStatus:
        if self._control.size == 1:
            return status
        self._forget_after_failure()
        if status.point == SyncPoint.JOINED:
            self.forget()
            return status._replace(local=self._local_here)
        capturing = is_capturing(self._device)
        status = self.edits.annotate(self.settings.annotate(status, capturing), capturing)
        if self.enabled and status.point <= SyncPoint.ALLREDUCE and self._replicas > 1:
            self._due |= self._is_due(bool(status.stepped))
            early = self._weights is _Weights.LOCAL and self.optimizer_seen and not status.stepped
            if self._due and self._sample is None and not (capturing or early or self._local_here):
                tensors = self._parameters if self._shards is None else self._shards.tensors()
                self._sample, self._due = LateChecksums.of_all(tensors), False
        if self._sample is not None:
            ready = not capturing and self._sample.ready()
            status = status._replace(weights=self._weighted(self._sample.get()[0]) if ready else NOT_READY)
        return status._replace(local=self._local_here, shard_taken=self._shard_taken)

    @property
    def _replicas(self) -> int:
        return self._control.size // (1 if self._shards is None else self._shards.ownership.ranks)

    def _weighted(self, checksum: int) -> int:
        """Shards differ within a group. The first group's cancel all the others' in the ranks' sum."""
        if self._shards is None or self._control.rank >= self._shards.ownership.ranks:
            return checksum
        return checksum * (1 - self._replicas) % _CHECKSUMS

    def _samples_differ(self, summary: Summary) -> bool:
        return summary.differ("weights") if self._shards is None else summary.total.weights % _CHECKSUMS != 0

    def _is_due(self, stepped: bool) -> bool:
        """A hand-written update cannot be seen, so each reduction counts as a step too."""
        early = self._reductions in _EARLY_STEPS or (stepped and self._steps + 1 in _EARLY_STEPS)
        return early or self._since_check >= self._interval

    def review(self, status: RankStatus, summary: Summary, present: bytes) -> str | None:
        """Why the ranks must not go on, if they must not. Called by all together."""
        if self._control.size == 1:
            return None
        low, high, joined = summary.low, summary.high, status.point == SyncPoint.JOINED
        reducing = low.point <= SyncPoint.ALLREDUCE
        # A rank with fewer backward passes takes part in the others' from its optimizer's call.
        mixed = reducing and high.point > SyncPoint.JOINED
        self._confirms = False
        if high.went_ahead:
            return None
        self._review_shards(summary)
        error = self.edits.review(summary) or (not mixed and self.settings.review(summary, present, joined))
        self._confirms = not error and self._advance(summary, reducing, mixed, _is_step(summary))
        return error or None

    def review_weights(self, summary: Summary, joined: bool, align: Callable[[], bool]) -> str | None:
        """After `review`, with no bucket in flight. `align` removes a difference that is only rounding."""
        align = align if self._shards is None else bool
        if self._confirms and (error := self._confirm(joined, align)):
            return error
        edited = self._control.size > 1 and _is_step(summary) and summary.high.weights_edited > 0
        if edited and not is_capturing(self._device):
            error = self.edits.before_update(summary, self._device.type == "cpu", joined)
            return None if error is None or align() else error
        return None

    def _review_shards(self, summary: Summary) -> None:
        self._shard_taken = False
        if summary.differ("shard_taken") and not self._warned:
            self._warned = True
            warnings.warn(
                "optimizer.state_dict() was called on some ranks only. It holds one rank's shard, so the "
                "rest of the state has not been saved. Call optimizer.consolidate_state_dict() on every "
                "rank first, or use gradslab.save_checkpoint().",
                stacklevel=2,
            )

    def _advance(self, summary: Summary, reducing: bool, mixed: bool, step: bool) -> bool:
        """Returns whether to compare each parameter now."""
        stepped, was_suspect = summary.high.stepped == 1, self._weights is _Weights.SUSPECT
        checks = step and self._checks_at_step
        if summary.high.local:
            self._begin_local_spell()
        elif summary.low.weights >= 0:
            self._sample = None
            if not (mixed or self._samples_differ(summary)):
                self._weights = _Weights.EQUAL
            else:
                self._weights = _Weights.APART if self._is_local else _Weights.SUSPECT
        elif stepped and self._weights is _Weights.LOCAL:
            self._weights = _Weights.APART
        if reducing:
            self._since_check = self._since_check % (self._interval or 1) + 1
            self._reductions, self._steps = self._reductions + 1, self._steps + stepped
            self._settings_differ = summary.differ("next_settings")
            # With no optimizer's step to confirm it at, a suspicion is confirmed at the next reduction.
            self._since_step = 0 if stepped else self._since_step + 1
            by_hand = not self.optimizer_seen or self._since_step > _LONGEST_STEP
            checks = was_suspect and self._weights is _Weights.SUSPECT and (stepped or by_hand)
        elif step and self.settings.divided:  # the ranks may not have equally many more steps to take
            self._settings_differ = False
        self.optimizer_seen |= step or stepped
        return checks and not (self._is_local or is_capturing(self._device))

    @property
    def _is_local(self) -> bool:
        return self._weights in (_Weights.LOCAL, _Weights.APART)

    def _begin_local_spell(self) -> None:
        """Look early for the ranks to be equal again, but ever more seldom if they keep parting."""
        self._local_spells += 1
        if self._local_spells.bit_count() == 1:
            self._reductions = 0
        self._weights, self._local_here, self._sample = _Weights.LOCAL, False, None

    def _confirm(self, joined: bool, align: Callable[[], bool]) -> str | None:
        self._weights, self._sample = _Weights.EQUAL, None
        if (error := self._difference(joined)) is None or align():
            return None
        probe, self._probe = None if self._probe is None else int(self._probe), None
        if len(set(self._control.gather_json(probe)) - {None}) > 1:
            self._begin_local_spell()
            return None
        self._weights = _Weights.SUSPECT
        return f"{error} If they are meant to differ, wrap the model with replica_check_interval=0."

    def verify(self, weights: bool) -> str | None:
        """Compare now, with all ranks, what is still unverified, and the weights if asked."""
        self._forget_after_failure()
        error = self.settings.verify() or self.edits.verify()
        if error or not weights:
            return error
        if error := self._difference():
            return error
        states = [getattr(optimizer, "state", None) for optimizer in self._local_optimizers]
        tensors = list(_torch.tensors_in([list(state.values()) for state in states if state]))
        mine = None if any(state is None for state in states) else sum(checksums(tensors))
        sums, unheard = zip(*self._control.gather_json([mine, self._local_here]), strict=True)
        if set(sums) == {mine} - {None}:  # no momentum will part them again
            self._local_spells += any(unheard)
            self._weights, self._local_here, self._sample = _Weights.EQUAL, False, None
        return None
