"""load_checkpoint."""

import json
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradslab.agreement import some
from gradslab.checkpoint import folder, paths, rng
from gradslab.checkpoint.arguments import check_agreement, whole_number
from gradslab.checkpoint.backup import Backup
from gradslab.checkpoint.choose import Choice
from gradslab.checkpoint.chunks import raw_bytes
from gradslab.checkpoint.diloco import OuterLoading
from gradslab.checkpoint.folder import CheckpointWarning
from gradslab.checkpoint.items import Kind
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.optimizer_state import OptimizerState
from gradslab.checkpoint.reading import Reads, scratch_device
from gradslab.checkpoint.replicas import Replicas
from gradslab.checkpoint.save import finish_pending
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import decode
from gradslab.errors import CommunicationError, UsageError

T = TypeVar("T")
_CONTEXT = "Cannot load the checkpoint"
_REMEDY = (
    "The load was undone. If the checkpoint holds ranks that differed, pass source_rank=0 to give all one "
    "rank's state. Otherwise, make the load hooks do the same on every rank."
)


@dataclass(frozen=True)
class LoadedCheckpoint:
    """What was loaded, and the values that were saved beside the model."""

    path: Path
    iteration: int
    """0 for a release."""
    extra: Any
    rank_extra: Any
    """None at another rank count."""
    world_size: int
    """The number of ranks that saved it."""
    has_optimizer: bool
    release: bool
    """As in Megatron, a checkpoint named "release" gives its weights only."""
    notices: tuple[str, ...]


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    iteration: int | None = None,
    load_rng: bool = True,
    source_rank: int | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> LoadedCheckpoint | None:
    """Load the latest whole checkpoint in `directory`, or that of `iteration`. Every rank must call it.

    Returns None if there is no checkpoint at all, and raises CheckpointError if none is whole.
    With no model, it only picks and verifies the checkpoint and reads the values saved with it.
    What was stored by rank goes back to that rank; with `source_rank`, all get that rank's.
    A load that fails on any rank changes nothing on any.
    """
    team = Team(process_group, _CONTEXT, model)
    finish_pending(team)
    plans = team.run_on_all(lambda: _plan(directory, model, optimizer, iteration, source_rank))
    check_agreement(plans, ("iteration", "model", "optimizer"), "loading")
    with closing(Choice(team, paths.as_path(directory), plans[0]["iteration"])) as choice:
        choice.make()
        if choice.manifest is None:
            return None
        loading = _Loading(team, choice.manifest, plans[team.rank]["source_rank"])
        loading.warnings += [f"Skipped a checkpoint. {damage}" for damage in choice.skipped]
        loading.read_values()
        if model is not None:
            loading.check_fit(model, optimizer)
            loading.load(load_rng)
    for warning in loading.warnings if team.rank == 0 else ():
        warnings.warn(warning, CheckpointWarning, stacklevel=2)
    return loading.result(choice.notices)


def _plan(directory: Any, model: Any, optimizer: Any, iteration: Any, source_rank: Any) -> Json:
    if model is None and optimizer is not None:
        raise UsageError("Optimizer state is stored by parameter name, so pass the model as well.")
    paths.as_path(directory)
    if isinstance(iteration, float) and iteration.is_integer():
        iteration = int(iteration)
    return {
        "iteration": None if iteration is None else whole_number("iteration", iteration, 0),
        "source_rank": None if source_rank is None else whole_number("source_rank", source_rank, 0),
        "model": model is not None,
        "optimizer": optimizer is not None,
    }


class _Loading:
    """Nothing is changed until every rank has found that the checkpoint fits. All ranks make each call."""

    def __init__(self, team: Team, manifest: Manifest, source_rank: int | None) -> None:
        self.release = manifest.path.name == folder.RELEASE
        self.warnings: list[str] = []
        self._notices: list[str] = []
        self._team = team
        self._manifest = manifest
        self._source_rank = source_rank
        self._reads = Reads(team, manifest)
        self._same_size = manifest.world_size == team.size
        self._optimizer: OptimizerState | None = None

    def _read(self, ask: Callable[[], T]) -> T:
        """What `ask` returns, once the tensors that it has asked `_reads` for are filled."""
        results: list[T] = []
        self._team.run_on_all(lambda: results.append(ask()))
        self._reads.run()
        return results[0]

    def read_values(self) -> None:
        whole, owner = self._reads.whole, self._team.rank if self._same_size else 0
        text, self._extra = self._read(
            lambda: (whole(f"rank/{owner}/values"), decode(self._manifest.document["extra"], whole))
        )

        def ask_for_own() -> Any:
            self._private: Json = json.loads(bytes(raw_bytes(text)))
            own = self._private["rank_extra"] if self._same_size else None
            return decode([own, self._private.get("rng")], whole)

        self._rank_extra, self._rng = self._read(ask_for_own)

    def check_fit(self, model: nn.Module, optimizer: Any) -> None:
        by_rank = bool(self._manifest.by_rank(Kind.PARAMETER, Kind.BUFFER))
        self._outer = OuterLoading(self._team, model, _CONTEXT)

        def check() -> Callable[[], None]:
            if hasattr(optimizer, "synchronize"):
                optimizer.synchronize()
            self._model = ModelState(model)
            with_optimizer = optimizer is not None and not self.release
            self._manifest = self._outer.view(self._manifest, self._model, with_optimizer, self._source_rank)
            self._reads = Reads(self._team, self._manifest.seen_by(self._choose_source(with_optimizer)))
            check_ties = self._model.check_fit(self._reads, compare_ties=by_rank or self._team.rank == 0)
            if with_optimizer:
                self._check_optimizer(optimizer)
            return check_ties

        check_ties = self._read(check)
        (self._team.run_on_all if by_rank else self._team.run_on_first)(check_ties)
        self._live_optimizer = optimizer if self._optimizer else None

    def _choose_source(self, with_optimizer: bool) -> int:
        """The saving rank whose own state this rank takes."""
        manifest, size = self._manifest, self._manifest.world_size
        if self._source_rank is not None:
            if self._source_rank >= size:
                raise UsageError(
                    f"source_rank is {self._source_rank}, and {manifest.path} has ranks 0 to {size - 1}."
                )
            return self._source_rank
        if self._same_size:
            return self._team.rank
        weights = manifest.by_rank(Kind.PARAMETER)
        state = manifest.by_rank(Kind.STATE, Kind.SETTINGS) if with_optimizer else []
        if weights or state:
            what = some(weights) if weights else f"the optimizer's state ({some(state)})"
            raise UsageError(
                f"The {size} ranks that saved {manifest.path} differed in {what}, and it is being loaded by "
                f"{self._team.size}. Load it on {size} ranks, or name whose to take with source_rank=."
            )
        if size == 1 and self._model.rank_local:
            self.warnings.append(
                f"One rank saved {some(self._model.rank_local)}, which should be each rank's own. All now "
                "have a copy. If that is meant, pass source_rank=0."
            )
        if buffers := manifest.by_rank(Kind.BUFFER):
            self._notices.append(f"The saving ranks differed in {some(buffers)}. All now have rank 0's.")
        return 0

    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._manifest.document["optimizer"] is None:
            self.warnings.append(
                f"{self._manifest.path} has no optimizer state, so the optimizer starts afresh."
            )
            return
        self._optimizer = OptimizerState(optimizer, self._model)
        self._groups = self._optimizer.check_fit(self._reads)

    def load(self, load_rng: bool) -> None:
        with closing(Backup(self._optimizer.bytes_to_load() if self._optimizer else 0)) as backup:
            self._team.run_on_all(lambda: self._back_up(backup))
            try:
                self._load_model()
                self._load_optimizer()
                self._load_rank_states()
                self._load_rng(load_rng and not self.release)
                self._read(lambda: self._outer.ask(self._reads, self._private))
                if (peers := self._outer.team) is self._team:
                    self._check_replicas(peers)
                else:
                    self._team.run_on_all(partial(self._check_replicas, peers))
                self._notices += self._outer.commit(self._live_optimizer)
            except BaseException as error:
                # A device may be stuck for good in a collective with the lost rank.
                if self._team.device.type == "cpu" or not isinstance(error, CommunicationError):
                    backup.restore()
                raise

    def _back_up(self, backup: Backup) -> None:
        self._model.back_up(backup)
        self._outer.back_up(backup)
        if self._optimizer is not None:
            self._optimizer.back_up(backup)
            for reducer in self._model.reducers.values():  # It replaces its tensors, and overwrites none.
                backup.on_failure(partial(reducer.load_rank_state, reducer.rank_state()))
        backup.on_failure(partial(rng.restore, rng.capture(self._team.device), self._team.device))

    def _load_model(self) -> None:
        state = self._read(lambda: self._model.state_to_load(self._reads, self._team.device))
        self._team.run_on_all(lambda: self._model.load(state))

    def _load_optimizer(self) -> None:
        optimizer = self._optimizer
        state = self._read(lambda: optimizer.state_to_load(self._reads, self._groups) if optimizer else None)
        self._team.run_on_all(lambda: optimizer.load(state) if optimizer and state else None)

    def _saved_rank_states(self) -> Json:
        if "rank_states" in self._private or "rank_state" not in self._private:
            return self._private.get("rank_states", {})
        # The first release kept one wrapper's, and did not say whose.
        names = list(self._model.reducers)
        return {names[0] if len(names) == 1 else "": self._private["rank_state"]}

    def _load_rank_states(self) -> None:
        """Each wrapper's own state, which belongs with the optimizer's."""
        saved = self._saved_rank_states() if self._optimizer else {}
        reducers = self._model.reducers if self._optimizer and self._same_size else {}
        if any(key.startswith("residual") for name in saved.keys() - reducers.keys() for key in saved[name]):
            self._notices.append("The compression's error feedback does not fit this run, and starts afresh.")

        def ask() -> Json:
            # An fp32 residual for each parameter, and the reducer's copy of it.
            size = 8 * sum(parameter.numel() for parameter in self._model.module.parameters())
            stored = partial(self._reads.whole, device=scratch_device(self._team.device, size))
            return {name: decode(saved.get(name, {}), stored) for name in reducers}

        def load() -> None:
            for name, state in states.items():
                reducers[name].load_rank_state(state)

        states = self._read(ask)
        self._team.run_on_all(load)

    def _load_rng(self, wanted: bool) -> None:
        states, device = (self._rng or {}) if wanted else {}, self._team.device
        if wanted and not states:
            self._notices.append(f"{self._manifest.path} has no random state, so dropout will differ.")
        if not self._same_size:
            # Ranks that draw the same numbers on purpose go on doing so. Others keep their own streams.
            alike = rng.in_step(self._team.gather(rng.digests(rng.capture(device))))
            alike &= rng.in_step([rank.get("rng", {}) for rank in self._manifest.document["ranks"]])
            if states:
                self._notices.append(
                    f"The checkpoint was saved by {self._manifest.world_size} ranks and is loaded by "
                    f"{self._team.size}, so dropout will differ from an unbroken run's."
                )
            states = {name: state for name, state in states.items() if name in alike}
        self._team.run_on_all(lambda: rng.restore(states, device))

    def _check_replicas(self, peers: Team) -> None:
        """Ranks that were saved in the middle of local steps go on from there."""
        local = self._manifest.document.get("local_steps", []) if self._source_rank is None else []
        made: list[Replicas] = []

        def notes() -> Json:
            model, live = ModelState(self._model.module), self._live_optimizer
            made.append(Replicas(peers, model, live and OptimizerState(live, model)))
            return (mine := made[0].notes()) | {"lenient": mine["lenient"] + local}

        if peers.size > 1:
            all_notes = peers.run_on_all(notes)
            made[0].compare(all_notes, _REMEDY, wrapped_only=True)
        for name in self._model.reducers.keys() & local:
            self._model.reducers[name].note_local_steps()

    def result(self, notices: list[str]) -> LoadedCheckpoint:
        document = self._manifest.document
        return LoadedCheckpoint(
            path=self._manifest.path,
            iteration=0 if self.release else document["iteration"],
            extra=self._extra,
            rank_extra=self._rank_extra,
            world_size=self._manifest.world_size,
            has_optimizer=document["optimizer"] is not None,
            release=self.release,
            notices=(*self.warnings, *notices, *self._notices),
        )
