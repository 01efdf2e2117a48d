"""load_checkpoint."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from gradslab.checkpoint import folder, paths, rng
from gradslab.checkpoint.choose import Choice
from gradslab.checkpoint.chunks import raw_bytes
from gradslab.checkpoint.folder import CheckpointWarning
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.optimizer_state import OptimizerState
from gradslab.checkpoint.reading import Reads, scratch_device
from gradslab.checkpoint.save import finish_pending
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import decode
from gradslab.errors import UsageError

T = TypeVar("T")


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
    process_group: dist.ProcessGroup | None = None,
) -> LoadedCheckpoint | None:
    """Load the latest whole checkpoint in `directory`, or that of `iteration`. Every rank must call it.

    Returns None if there is no checkpoint at all, and raises CheckpointError if none is whole.
    With no model, it only picks and verifies the checkpoint and reads the values saved with it.
    """
    if model is None and optimizer is not None:
        raise UsageError("Optimizer state is stored by parameter name, so pass the model as well.")
    team = Team(process_group, "Cannot load the checkpoint", model)
    finish_pending(team)
    choice = Choice(team, paths.as_path(directory), iteration)
    choice.make()
    if choice.manifest is None:
        return None
    loading = _Loading(team, choice.manifest)
    loading.warnings += [f"Skipped a checkpoint. {damage}" for damage in choice.skipped]
    loading.read_values()
    if model is not None:
        loading.check_fit(model, optimizer)
        loading.load_model()
        loading.load_optimizer()
        loading.load_rank_state()
        if load_rng and not loading.release:
            loading.load_rng()
    choice.close()
    for warning in loading.warnings if team.rank == 0 else ():
        warnings.warn(warning, CheckpointWarning, stacklevel=2)
    return loading.result(choice.notices)


class _Loading:
    """Nothing is changed until every rank has found that the checkpoint fits. All ranks make each call."""

    def __init__(self, team: Team, manifest: Manifest) -> None:
        self.release = manifest.path.name == folder.RELEASE
        self.warnings: list[str] = []
        self._notices: list[str] = []
        self._team = team
        self._manifest = manifest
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
        def check() -> Callable[[], None]:
            if hasattr(optimizer, "synchronize"):
                optimizer.synchronize()
            self._model = ModelState(model)
            check_ties = self._model.check_fit(self._reads, compare_ties=self._team.rank == 0)
            if optimizer is not None and not self.release:
                self._check_optimizer(optimizer)
            return check_ties

        check_ties = self._read(check)
        self._team.run_on_first(check_ties)

    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._manifest.document["optimizer"] is None:
            self.warnings.append(
                f"{self._manifest.path} has no optimizer state, so the optimizer starts afresh."
            )
            return
        self._optimizer = OptimizerState(optimizer, self._model.names_by_id)
        self._groups = self._optimizer.check_fit(self._reads)

    def load_model(self) -> None:
        state = self._read(lambda: self._model.state_to_load(self._reads, self._team.device))
        self._team.run_on_all(lambda: self._model.load(state))

    def load_optimizer(self) -> None:
        optimizer = self._optimizer
        state = self._read(lambda: optimizer.state_to_load(self._reads, self._groups) if optimizer else None)
        self._team.run_on_all(lambda: optimizer.load(state) if optimizer and state else None)

    def load_rank_state(self) -> None:
        """The reducer's own state, which belongs with the optimizer's."""
        saved = self._private.get("rank_state", {}) if self._optimizer else {}
        reducer = self._model.reducer if self._optimizer and self._same_size else None
        if reducer is None and any(key.startswith("residual") for key in saved):
            self._notices.append("The compression's error feedback does not fit this run, and starts afresh.")

        def ask() -> Any:
            # An fp32 residual for each parameter, and the reducer's copy of it.
            size = 8 * sum(parameter.numel() for parameter in self._model.module.parameters())
            return decode(saved, partial(self._reads.whole, device=scratch_device(self._team.device, size)))

        state: Any = self._read(lambda: ask() if reducer else None)
        self._team.run_on_all(lambda: reducer.load_rank_state(state) if reducer else None)

    def load_rng(self) -> None:
        states, device = self._rng, self._team.device
        if states is None:
            self._notices.append(f"{self._manifest.path} has no random state, so dropout will differ.")
            return
        if not self._same_size:
            # Ranks that draw the same numbers on purpose go on doing so. Others keep their own streams.
            alike = rng.in_step(self._team.gather(rng.digests(rng.capture(device))))
            alike &= rng.in_step([rank["rng"] for rank in self._manifest.document["ranks"]])
            states = {name: state for name, state in states.items() if name in alike}
            self._notices.append(
                f"The checkpoint was saved by {self._manifest.world_size} ranks and is loaded by "
                f"{self._team.size}, so dropout will differ from an unbroken run's."
            )
        rng.restore(states, device)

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
