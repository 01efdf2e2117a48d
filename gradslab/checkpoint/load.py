"""load_checkpoint."""

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab.checkpoint import folder, rng
from gradslab.checkpoint.choose import Choice
from gradslab.checkpoint.chunks import raw_bytes
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.optimizer_state import OptimizerState
from gradslab.checkpoint.save import finish_pending
from gradslab.checkpoint.storage import read_one
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import decode
from gradslab.errors import UsageError


class CheckpointWarning(UserWarning):
    """A damaged checkpoint was skipped, or the optimizer was left as it is. Also in the result's notices."""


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
    team = Team(process_group, "Cannot load the checkpoint")
    finish_pending(team)
    choice = Choice(team, folder.as_path(directory), iteration)
    if choice.manifest is None:
        return None
    loading = _Loading(team, choice.manifest)
    loading.warnings += [f"Skipped a checkpoint. {damage}" for damage in choice.skipped]
    team.run_on_all(lambda: loading.read(model, optimizer))
    if model is not None:
        team.run_on_all(loading.apply_model)
        team.run_on_all(loading.apply_optimizer)
        if load_rng and not loading.release:
            loading.apply_rng()
    for warning in loading.warnings if team.rank == 0 else ():
        warnings.warn(warning, CheckpointWarning, stacklevel=2)
    return loading.result(choice.notices)


class _Loading:
    """Nothing is changed until every rank has found that the checkpoint fits."""

    def __init__(self, team: Team, manifest: Manifest) -> None:
        self.release = manifest.path.name == folder.RELEASE
        self.warnings: list[str] = []
        self._notices: list[str] = []
        self._team = team
        self._manifest = manifest
        self._same_size = manifest.world_size == team.size
        self._optimizer: OptimizerState | None = None

    def read(self, model: nn.Module | None, optimizer: torch.optim.Optimizer | None) -> None:
        manifest = self._manifest
        owner = self._team.rank if self._same_size else 0
        self._private: Json = json.loads(bytes(raw_bytes(read_one(manifest, f"rank/{owner}/values"))))
        self._extra = decode(manifest, manifest.document["extra"])
        self._rank_extra = decode(manifest, self._private["rank_extra"]) if self._same_size else None
        if model is None:
            return
        if hasattr(optimizer, "synchronize"):
            optimizer.synchronize()  # type: ignore[union-attr]
        self._model = ModelState(model)
        self._weights = self._model.read(manifest)
        if optimizer is None or self.release:
            return
        if manifest.document["optimizer"] is None:
            self.warnings.append(f"{manifest.path} has no optimizer state, so the optimizer starts afresh.")
            return
        self._optimizer = OptimizerState(optimizer, self._model.names_by_id)
        self._groups = self._optimizer.check_fit(manifest)

    def apply_model(self) -> None:
        self._model.load(self._weights)
        del self._weights

    def apply_optimizer(self) -> None:
        if self._optimizer is None:
            return
        self._optimizer.load(self._manifest, self._groups)
        saved, reducer = self._private.get("rank_state", {}), self._model.reducer
        if reducer is not None and self._same_size:
            reducer.load_rank_state(decode(self._manifest, saved))
        elif any(key.startswith("residual") for key in saved):
            self._notices.append("The compression's error feedback does not fit this run, and starts afresh.")

    def apply_rng(self) -> None:
        if "rng" not in self._private:
            self._notices.append(f"{self._manifest.path} has no random state, so dropout will differ.")
            return
        states, device = decode(self._manifest, self._private["rng"]), self._model.device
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
