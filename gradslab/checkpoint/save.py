"""save_checkpoint."""

import json
import os
import sys
import threading
import time
import warnings
import weakref
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab.agreement import some
from gradslab.checkpoint import folder, paths, rng, twins
from gradslab.checkpoint.arguments import check_agreement
from gradslab.checkpoint.chunks import Chunk, share_out
from gradslab.checkpoint.diloco import OuterSaving
from gradslab.checkpoint.items import Item, Kind, names_of
from gradslab.checkpoint.job import SaveJob
from gradslab.checkpoint.lock import SaveLock, acquire, released_on_error
from gradslab.checkpoint.manifest import Json
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.optimizer_state import OptimizerState
from gradslab.checkpoint.pruning import Retention
from gradslab.checkpoint.replicas import Replicas, held_by_all
from gradslab.checkpoint.staging import Staging
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import Encoder
from gradslab.errors import CheckpointError, CommunicationError, GradslabError, UsageError

_REMEDY = (
    "Nothing was saved. Make every edit of a weight or of the optimizer on all ranks, or load the same state "
    "on all. To save ranks that differ on purpose, each by itself, wrap with replica_check_interval=0."
)
_POLL_S = 0.25
_CONTEXT = "Cannot save the checkpoint"

_pending: list["SaveHandle"] = []
_staging: "weakref.WeakKeyDictionary[nn.Module, Staging]" = weakref.WeakKeyDictionary()


class SaveHandle:
    """A save that may still be running. It is published as soon as it is written, with or without `wait`."""

    def __init__(self, job: SaveJob, team: Team, asynchronous: bool, lock: SaveLock | None = None) -> None:
        self.path: Path = job.final
        self.staging = job.staging
        self._job = job
        self._lock = lock or SaveLock(job.final.parent)
        self._team: Team | None = team
        self._error: Exception | None = None
        self._published = self._awaited = False
        self._thread: threading.Thread | None = None
        if asynchronous:
            # Not a daemon: a program that ends without waiting still gets its checkpoint.
            self._thread = threading.Thread(target=self._write_in_background, name="gradslab-save")
            self._thread.start()
            if self._lock.is_held:
                threading.Thread(
                    target=self._unlock_once_published, name="gradslab-lock", daemon=True
                ).start()
        else:
            self._write()
        _pending.append(self)

    def wait(self) -> None:
        """Return once the checkpoint is on disk, or raise CheckpointError. Every rank must call it."""
        self._awaited = True
        if self._thread is not None:
            self._thread.join()
        if self._team is not None:
            team, self._team = self._team, None
            _pending.remove(self)
            with self._lock:
                self._settle(team)
        elif self._error is not None:
            raise self._error

    def finish_before(self, team: Team) -> None:
        """Make way for a save or load by `team`. If that is another group, this one's ranks may be absent."""
        if self._team is not None and self._team.group is team.group:
            self.wait()
        elif self._thread is not None:
            self._thread.join()

    def _write(self) -> None:
        try:
            self._job.write()
            self._published = self._job.publish_if_last()
        except Exception as error:
            self._error = error

    def _write_in_background(self) -> None:
        self._write()
        if self._published:
            self._lock.release()
        if self._error is not None and not self._awaited:
            print(f"gradslab: {self._error}", file=sys.stderr)

    def _unlock_once_published(self) -> None:
        """Another rank may be the one to publish it, and the program may never call `wait`."""
        while self._lock.is_held and os.path.exists(self.staging):
            time.sleep(_POLL_S)
        if self._thread is not None:
            self._thread.join()
        self._lock.release()

    def _outcome(self) -> bool:
        if self._error is not None:
            raise self._error
        return self._published

    def _settle(self, team: Team) -> None:
        try:
            # A network file system may have shown no rank all of the receipts in time.
            published = any(team.run_on_all(self._outcome))
            if not published and not team.run_on_first(self._job.publish_if_last):
                raise CheckpointError(
                    f"Cannot save {self.path}: its files vanished. Does another job save there?"
                )
        except GradslabError as error:
            self._error = error
            if team.rank == 0 and not isinstance(error, CommunicationError):
                folder.remove(self._job.staging)
            raise


def finish_pending(team: Team) -> None:
    for handle in list(_pending):
        handle.finish_before(team)


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    iteration: int,
    extra: Any = None,
    rank_extra: Any = None,
    keep_last: int | None = None,
    keep_every: int | None = None,
    asynchronous: bool = False,
    save_rng: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> SaveHandle:
    """Save `directory`/iter_NNNNNNN, whole or not at all. Every rank must call it, on a shared folder.

    `extra` is taken from rank 0 and `rank_extra` from each rank. Both may hold plain values and tensors,
    such as a scheduler's state_dict. `keep_last` removes older checkpoints once this one is on disk,
    except for the multiples of `keep_every`.
    What differs between the ranks is stored by rank, or raises ReplicaError if a wrapper keeps it equal.
    With `asynchronous`, the call returns as soon as the state is copied, and a failure to write is
    raised by the handle's `wait` or by the next save or load.
    """
    team = Team(process_group, _CONTEXT, model)
    finish_pending(team)
    saving = _Saving(team, asynchronous, outer := OuterSaving.of(team, model, _CONTEXT))
    retention = Retention(iteration, keep_last, keep_every)
    plans = team.run_on_all(lambda: saving.plan(directory, model, optimizer, retention))
    check_agreement(plans, ("iteration", "model", "optimizer"), "saving")
    if outer is None:
        saving.compare(plans)
    else:  # Each replica compares its own ranks, and all hear of a difference.
        team.run_on_all(lambda: saving.compare(outer.own_rows(plans)))
        team.run_on_all(outer.gather_state)
    lock = SaveLock(saving.directory)
    with released_on_error(lock):
        acquire(team, lock)
        staging = saving.directory / team.run_on_first(saving.begin)
        try:
            # No rank leaves this step before all have copied, which matters where they share the weights.
            team.run_on_all(lambda: saving.prepare(staging, extra, rank_extra, save_rng))
        except (UsageError, CheckpointError):
            if team.rank == 0:
                folder.remove(staging)
            raise
        handle = SaveHandle(saving.job, team, asynchronous, lock)
    if not asynchronous:
        handle.wait()
    if team.rank == 0 and (warning := saving.warning()):
        warnings.warn(warning, folder.CheckpointWarning, stacklevel=2)
    return handle


class _Saving:
    """One rank's steps before the writing starts. The ranks compare notes after each."""

    def __init__(self, team: Team, asynchronous: bool, outer: OuterSaving | None) -> None:
        self._team, self._outer = team, outer
        self._peers = outer.team if outer else team
        """The ranks whose weights are equal."""
        self._asynchronous = asynchronous
        self._encoder = Encoder(f"rank/{team.rank}")
        self._receipt: Json = {}
        self._settled: tuple[list[Chunk], list[Chunk]] | None = None

    def plan(self, directory: Any, model: nn.Module, optimizer: Any, retention: Retention) -> Json:
        self.directory = paths.as_path(directory)
        self._retention = retention.checked()
        self._iteration = self._retention.iteration
        if hasattr(optimizer, "synchronize"):
            optimizer.synchronize()
        self._model = ModelState(model)
        if (group := self._team.group) is not None:
            self._model.check_parts_are_among(set(dist.get_process_group_ranks(group)))
        self._optimizer = None if optimizer is None else OptimizerState(optimizer, self._model)
        if self._optimizer is not None:
            self._optimizer.check_savable()
        if self._outer is not None:
            self._outer.plan(self._model, resumable=optimizer is not None)
        self._replicas = Replicas(self._peers, self._model, self._optimizer)
        return {
            "iteration": self._iteration,
            "model": zlib.crc32(repr(self._model.signature()).encode()),
            "optimizer": self._optimizer and zlib.crc32(repr(self._optimizer.signature()).encode()),
            "twins": self._model.has_dtensors
            or any(each.options.shard_group_size for each in self._model.reducers.values()),
            **self._replicas.notes(),
        }

    def compare(self, plans: list[Json]) -> None:
        self._plans = plans
        self._replicas.verify_last_steps(plans)
        self._local: list[Item] = self._replicas.compare(plans, _REMEDY)
        self._settle_twins()

    def _settle_twins(self) -> None:
        if not any(plan["twins"] for plan in self._plans):
            return
        found: list[list[Chunk]] = []

        def describe() -> list[Any]:
            found.extend(self._training_state())
            return twins.describe(found[0])

        described = self._peers.run_on_all(describe)
        drifted = [item.name for item in self._local if item.kind is Kind.PARAMETER and not item.rank_local]
        self._settled = twins.to_write(found[0], described, self._peers.rank, drifted, _REMEDY), found[1]

    def warning(self) -> str | None:
        """A difference that no wrapper was told of may be a forgotten wrapper."""
        unexplained = filter(self._replicas.is_unexplained, self._local)
        if not (labels := [item.label for item in unexplained if item.kind is not Kind.BUFFER]):
            return None
        return (
            f"The ranks differ in {some(labels)}, so each rank's own is saved. Such a checkpoint loads on "
            f"{self._team.size} ranks, or with source_rank=. If they should be equal, wrap them."
        )

    def begin(self) -> str:
        # Other ranks may still be writing their parts of another group's save.
        in_use = [handle.staging.name for handle in _pending]
        return folder.begin(self.directory, self._iteration, in_use).name

    def prepare(self, staging: Path, extra: Any, rank_extra: Any, save_rng: bool) -> None:
        rank, size = self._team.rank, self._team.size
        if not staging.is_dir():
            raise CheckpointError(
                f"Rank {rank} does not see what rank 0 writes in {self.directory}. "
                "Save into one folder on a file system that all hosts share."
            )
        own, shared = self._settled or self._training_state()
        chunks = own + shared
        if self._peers.rank == 0:
            self._receipt["header"] = self._header(None if rank else extra)
        if self._outer is not None:
            chunks = self._outer.chunks(chunks)
            self._outer.rewrite(self._receipt)
        chunks += [self._own_values(rank_extra, save_rng), *self._encoder.chunks]
        if self._asynchronous:
            chunks = _staging.setdefault(self._model.module, Staging()).copy(chunks)
        self.job = SaveJob(staging, self._retention, rank, size, chunks, self._receipt)

    def _training_state(self) -> tuple[list[Chunk], list[Chunk]]:
        """This rank's own chunks, and its share of those that all ranks hold."""
        rank, encoder = self._peers.rank, self._encoder
        values: Json = {}
        local = names_of(self._local, Kind.PARAMETER, Kind.BUFFER)
        common, own = self._model.collect(rank, local)
        mine: Json = {"model": self._model.header(encoder, rank, local)} if rank and local else {}
        if self._optimizer is not None:
            local = names_of(self._local, Kind.STATE)
            whole, shards, values = self._optimizer.collect(encoder, rank, held_by_all(self._plans), local)
            common, own = common + whole, own + shards
            if rank and local:
                mine["optimizer_values"] = {name: values.pop(name) for name in sorted(local & values.keys())}
            if rank and names_of(self._local, Kind.SETTINGS):
                mine["optimizer"] = self._optimizer.header(encoder)
        self._receipt |= {"values": values, "rank": {"own": mine} if mine else {}}
        return own, share_out(common, rank, self._peers.size)

    def _header(self, extra: Any) -> Json:
        header = {
            "iteration": self._iteration,
            "extra": self._encoder.encode(extra, "extra"),
            "model": self._model.header(self._encoder, 0, set()),
            "optimizer": self._optimizer and self._optimizer.header(self._encoder),
        }
        if self._local:
            found = {kind.value: sorted(names_of(self._local, kind)) for kind in Kind}
            header["by_rank"] = {kind: names for kind, names in found.items() if names}
            header["local_steps"] = sorted({name for plan in self._plans for name in plan["local_steps"]})
        return header

    def _own_values(self, rank_extra: Any, save_rng: bool) -> Chunk:
        """They go in the rank's data file, so that no other rank has to read them."""
        states = {name: reducer.rank_state() for name, reducer in self._model.reducers.items()}
        values = {"rank_extra": rank_extra, "rank_states": states}
        if self._outer is not None:
            values |= self._outer.rank_values()
        if save_rng:
            values["rng"] = rng.capture(self._team.device)
            self._receipt["rank"]["rng"] = rng.digests(values["rng"])
        encoded = {key: self._encoder.encode(value, key) for key, value in values.items()}
        if len(states) == 1:  # Where the first release looks for it.
            (encoded["rank_state"],) = encoded["rank_states"].values()
        self._encoder.read_small_tensors()
        text = json.dumps(encoded)
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return Chunk.whole(f"rank/{self._team.rank}/values", data)
