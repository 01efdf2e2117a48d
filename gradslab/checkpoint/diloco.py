"""DiLoCo in a checkpoint.

Its ordinary entries hold the shared weights and the first replica's optimizer, so it loads anywhere. Beside
them lie the outer momentum, and for each replica what a save by its ranks alone would have written.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import nn

from gradslab.checkpoint.backup import Backup
from gradslab.checkpoint.chunks import Chunk
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.reading import Reads
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import decode
from gradslab.ddp.handle import reducers_holding
from gradslab.ddp.wrappers import unwrap_model
from gradslab.diloco.fragment import Fragment
from gradslab.diloco.loop import OuterLoop, Place
from gradslab.errors import CheckpointError, UsageError
from gradslab.shards import MASTER, Shard

VERSION = 1
_REPLICAS_OWN = "model", "optimizer", "by_rank", "local_steps"
"""Of a manifest's header."""


def _loop_of(team: Team, model: Any, doing: str) -> OuterLoop | None:
    ids = set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
    if not (loops := [reducer.outer.loop for reducer in reducers_holding(ids) if reducer.outer]):
        return None
    loop = loops[0]
    if unwrap_model(loop.reducer.module) is not unwrap_model(model) or team.size != loop.replicas.job.size:
        raise UsageError(f"To {doing} a DiLoCo model, pass it by itself on all ranks, with no process_group.")
    loop.check_not_showing(f"{doing} a checkpoint")
    return loop


def _replica_team(loop: OuterLoop, context: str) -> Team:
    return Team(loop.reducer.process_group, context, loop.reducer.module)


def _names(loop: OuterLoop, model: ModelState) -> dict[int, str]:
    """Of the trained parameters that have elements, by index."""
    names = {}
    for index, parameter in enumerate(loop.weights.parameters):
        if id(parameter) not in model.names_by_id:
            raise UsageError(
                f"The model's state_dict lacks {loop.weights.names[index]}, which DiLoCo shares."
            )
        if loop.weights.extents[index].length:
            names[index] = model.names_by_id[id(parameter)]
    return names


def _states(fragment: Fragment) -> dict[str, torch.Tensor]:
    """By the first part of their keys."""
    return {"model": fragment.shared, "momentum": fragment.momentum}


def _count_spoilt(chunks: list[Chunk]) -> int:
    """How many of the optimizer's tensors hold a value that is not finite."""
    flags: dict[torch.device, list[torch.Tensor]] = {}
    for key, data in ((chunk.key, chunk.data) for chunk in chunks):
        if not key.startswith("model/") and data.is_floating_point() and data.itemsize > 1 and data.numel():
            flags.setdefault(data.device, []).append(~torch.stack(data.aminmax()).isfinite().all())
    return sum(int(torch.stack(each).sum()) for each in flags.values())


class OuterSaving:
    """Turns what a replica's ranks would save into their part of the job's checkpoint."""

    def __init__(self, loop: OuterLoop, context: str) -> None:
        """Called by all ranks together."""
        self._loop, self._index = loop, loop.replicas.index
        self.team = _replica_team(loop, context)
        loop.settle("save_checkpoint")
        loop.check_equal()
        self._soundest = loop.soundest_replica()

    @classmethod
    def of(cls, team: Team, model: Any, context: str) -> "OuterSaving | None":
        loop = _loop_of(team, model, "save")
        return None if loop is None else cls(loop, context)

    def plan(self, model: ModelState, resumable: bool) -> None:
        """With no optimizer, a save is not `resumable`, and has only the shared weights."""
        self._names, self._resumable = _names(self._loop, model), resumable
        self._trained = {f"model/{name}" for name in self._names.values()}
        held = (model.names_by_id.get(id(parameter)) for parameter in model.module.parameters())
        self._frozen = {f"model/{name}" for name in held} - self._trained

    def own_rows(self, rows: list[Any]) -> list[Any]:
        """This replica's, of a row for each of the job's ranks."""
        return rows[self._index * self.team.size :][: self.team.size]

    def _moved(self, key: str) -> str:
        stays = key in self._frozen or not (self._index or key.startswith("model/"))
        return key if stays else f"replica/{self._index}/{key}"

    def _moved_entries(self, entries: Json) -> Json:
        moved = dict(entries)
        if "model" in entries:
            keys = {name: self._moved(key) for name, key in entries["model"]["tensors"].items()}
            moved["model"] = entries["model"] | {"tensors": keys}
        if "optimizer_values" in entries:
            moved["optimizer_values"] = {
                name: entry | {"prefix": self._moved(entry.get("prefix", ""))}
                for name, entry in entries["optimizer_values"].items()
            }
        return moved

    def chunks(self, replicas_own: list[Chunk]) -> list[Chunk]:
        self._spoilt = _count_spoilt(replicas_own)
        left_out = (self._frozen if self._index else set()) | (set() if self._resumable else self._trained)
        chunks = [
            each._replace(key=self._moved(each.key)) for each in replicas_own if each.key not in left_out
        ]
        return chunks + self._outer_chunks

    def _share(self, kind: str) -> Iterator[Chunk]:
        """The job's ranks write equal runs of the weights laid end to end: a file has one run of a tensor."""
        loop, job = self._loop, self._loop.replicas.job
        starts = list(accumulate((extent.length for extent in loop.weights.extents), initial=0))
        low, high = (starts[-1] * rank // job.size for rank in (job.rank, job.rank + 1))
        for fragment in loop.fragments:
            for block, flat in fragment.whole_blocks(_states(fragment)[kind]):
                for piece in block.pieces:
                    part = piece.within(low - starts[piece.index], high - starts[piece.index])
                    if part.stop > part.start:
                        key, extent = f"{kind}/{self._names[part.index]}", loop.weights.extents[part.index]
                        data = flat[part.place] if self.team.size == 1 else flat[part.place].clone()
                        yield Chunk(key, extent.shape, extent.dim_order, part.start, data)

    @torch.inference_mode(False)
    def gather_state(self) -> None:
        """Called by all ranks together, before `chunks`."""
        self._outer_chunks = [*self._share("model"), *(self._share("momentum") if self._resumable else ())]

    def rank_values(self) -> Json:
        fragments = self._loop.fragments if self._resumable else ()
        return {"diloco": [{"finite": each.was_finite, "residual": each.residual} for each in fragments]}

    def rewrite(self, receipt: Json) -> None:
        """Each replica's first rank has a header in it. Afterwards only the job's first has."""
        header, account = receipt.pop("header", {}), receipt["rank"]
        own = self._moved_entries(account.pop("own", {}))
        if self._resumable:
            entries = {key: header[key] for key in _REPLICAS_OWN if key in header}
            entries["optimizer_values"] = receipt["values"]
            account["replica"] = self._moved_entries(entries) | {"own": own, "spoilt": self._spoilt}
        if self._index:
            receipt["values"] = {}
        elif header:
            receipt["header"] = self._job_header(header)

    def _job_header(self, header: Json) -> Json:
        shared, loop = self._trained | self._frozen, self._loop
        keys = {
            name: key if key in shared else f"replica/{self._soundest}/{key}"
            for name, key in header["model"]["tensors"].items()
        }
        header = {key: value for key, value in header.items() if key not in ("by_rank", "local_steps")}
        header["model"] = header["model"] | {"tensors": keys}
        if self._resumable:
            header["diloco"] = {
                "version": VERSION,
                "steps": loop.place.steps,
                "replica_size": loop.replicas.size,
                "schedule": asdict(loop.schedule),
                "trained": sorted(self._names.values()),
            }
        return header


class OuterLoading:
    """For any load of a model: either side may be without DiLoCo. All ranks make each call."""

    def __init__(self, team: Team, model: Any, context: str) -> None:
        self._loop = loop = _loop_of(team, model, "load")
        self.team = team if loop is None else _replica_team(loop, context)
        """The ranks whose weights are equal."""
        self._notices: list[str] = []
        self._job_size, self._same_replicas = team.size, False
        self._saved: Json | None = None
        """If the outer state is loaded."""
        if loop is not None:
            loop.receive_all()

    def view(self, manifest: Manifest, model: ModelState, resumes: bool, source_rank: int | None) -> Manifest:
        """The checkpoint as this rank's replica is to see it."""
        loop, saved = self._loop, manifest.document.get("diloco")
        if saved is None:
            if loop is not None and resumes:
                self._notices.append(
                    "The checkpoint has no DiLoCo state. All replicas start from its weights."
                )
            return manifest
        if source_rank is None and not resumes:
            return manifest
        if saved["version"] > VERSION:
            raise CheckpointError(
                f"{manifest.path} has DiLoCo state of version {saved['version']}, and this gradslab reads up "
                f"to {VERSION}. Upgrade gradslab, or load the weights without an optimizer."
            )
        size, count = saved["replica_size"], manifest.world_size // saved["replica_size"]
        if source_rank is not None:
            return _replica_view(manifest, size, min(source_rank // size, count - 1))
        if loop is None or sorted(_names(loop, model).values()) != saved["trained"]:
            why = "does not use DiLoCo" if loop is None else "trains other weights"
            return self._restart(manifest, size, f"This run {why}, so the outer momentum is dropped")
        self._saved, self._names = saved, _names(loop, model)
        if count != loop.replicas.count:
            reason = f"{count} replica(s) saved the checkpoint, and {loop.replicas.count} load it"
            return self._restart(manifest, size, reason)
        if saved["schedule"] != asdict(loop.schedule):
            return self._restart(manifest, size, "DiLoCo's interval, fragments or delay have changed")
        self._same_replicas = True
        return _replica_view(manifest, size, loop.replicas.index)

    def _restart(self, manifest: Manifest, size: int, reason: str) -> Manifest:
        """With the optimizer of the first of the replicas whose state is the least spoilt."""
        by_rank = [rank["replica"].get("spoilt", 0) for rank in manifest.document["ranks"]]
        spoilt = [sum(by_rank[first : first + size]) for first in range(0, len(by_rank), size)]
        index = spoilt.index(min(spoilt))
        self._notices.append(
            f"{reason}. All ranks start from the shared weights and replica {index}'s optimizer state. "
            "What the replicas had not shared yet, at most one interval, is lost."
        )
        own = _replica_view(manifest, size, index).document
        # Without the replica's masters, the shared fp32 weights serve as those.
        values = {
            name: entry | {"shards": [key for key in entry["shards"] if key != MASTER]}
            for name, entry in own["optimizer_values"].items()
        }
        entries = {"optimizer": own["optimizer"], "optimizer_values": values}
        return replace(manifest, document=manifest.document | entries)

    def back_up(self, backup: Backup) -> None:
        """Loading the model restarts the loop, but leaves its tensors."""
        if (loop := self._loop) is not None:
            backup.on_failure(partial(loop.resume, loop.place, list(loop.fragments)))

    def ask(self, reads: Reads, rank_values: Json) -> None:
        """Nothing changes before `commit`."""
        if (loop := self._loop) is None or self._saved is None:
            return
        self._fragments = loop.blank_fragments()
        for fragment in self._fragments:
            for (kind, state), piece in product(_states(fragment).items(), fragment.pieces()):
                whole = loop.weights.extents[piece.index]
                extent = replace(whole, offset=piece.start, length=piece.stop - piece.start)
                reads.into_shard(f"{kind}/{self._names[piece.index]}", Shard(state[piece.place], extent))
        alike = self._same_replicas and reads.manifest.world_size == self._job_size
        self._own = decode(rank_values["diloco"], reads.whole) if alike else []
        had_residuals = any(each["residual"] is not None for each in rank_values["diloco"])
        if had_residuals and not (alike and loop.replicas.across.wants_residual):
            self._notices.append("DiLoCo's error feedback does not fit this run, and starts afresh.")

    def commit(self, optimizer: torch.optim.Optimizer | None) -> list[str]:
        """Returns the notices."""
        if self._loop is not None and optimizer is not None:  # its first step may be skipped
            self._loop.weights.note(optimizer)
        if self._loop is not None and self._saved is None:
            self._loop.restart()
        elif self._loop is not None and self._saved is not None:
            for fragment, own in zip(self._fragments, self._own, strict=False):
                fragment.was_finite.copy_(own["finite"])
                if fragment.residual is not None and own["residual"] is not None:
                    fragment.residual.copy_(own["residual"])
            self._loop.resume(Place(steps := self._saved["steps"], begun=steps > 0), self._fragments)
        return self._notices


def _replica_view(manifest: Manifest, size: int, index: int) -> Manifest:
    document = manifest.document
    members = [rank["replica"] for rank in document["ranks"][index * size :][:size]]
    entries = {key: members[0][key] for key in _REPLICAS_OWN if key in members[0]}
    entries["optimizer_values"] = {k: v for each in members for k, v in each["optimizer_values"].items()}
    entries["ranks"] = [rank | {"own": rank["replica"]["own"]} for rank in document["ranks"]]
    return replace(manifest, document=document | entries)
