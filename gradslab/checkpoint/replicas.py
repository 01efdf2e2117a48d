"""Finds what differs between the ranks. That is refused where a wrapper keeps it equal, else kept by rank."""

import json
import operator
import zlib
from collections import defaultdict
from functools import reduce
from itertools import chain, islice
from typing import Any

import torch.distributed as dist

from gradslab.agreement import by_rank, name_ranks
from gradslab.checkpoint.items import Item, Kind
from gradslab.checkpoint.manifest import Json
from gradslab.checkpoint.model_state import ModelState
from gradslab.checkpoint.optimizer_state import OptimizerState
from gradslab.checkpoint.team import Team
from gradslab.checkpoint.values import Encoder
from gradslab.ddp.checksums import checksums
from gradslab.ddp.handle import Reducer
from gradslab.errors import ReplicaError

Digests = dict[str, int]


class Replicas:
    """One rank's side of the comparison. The ranks gather their `notes`, and then all call `compare`."""

    def __init__(self, team: Team, model: ModelState, optimizer: OptimizerState | None) -> None:
        self._team, self._model, self._optimizer = team, model, optimizer

    def notes(self) -> Json:
        lenient = {name: each for name, each in self._model.reducers.items() if each.may_differ}
        return {
            "whole": hex(self._optimizer.held_whole() if self._optimizer else 0),
            "wrapped": list(self._model.reducers),
            "rank_local": bool(self._model.rank_local),
            "lenient": list(lenient),
            "local_steps": [name for name, each in lenient.items() if each.options.replica_check_interval],
        }

    def verify_last_steps(self, notes: list[Json]) -> None:
        """On a device, the optimizer settings of the last steps may not have been compared yet."""
        for name, reducer in self._model.reducers.items() if self._team.size > 1 else ():
            # Some of its ranks may be outside the team, or have detached the model.
            present = sum(name in notes[rank]["wrapped"] for rank in self._ranks_of(reducer))
            if present == reducer.control.size:
                # Sharded weights are no items, so only their wrapper can tell an edit on some ranks.
                reducer.check_replicas(weights=reducer.options.shards_weights)

    def compare(self, notes: list[Json], remedy: str, wrapped_only: bool = False) -> list[Item]:
        """What differs and may. Waits for the device once, and sends details only if there are any."""
        if self._team.size == 1 or (wrapped_only and not any(each["wrapped"] for each in notes)):
            return []
        lenient = {name for each in notes for name in each["lenient"]}
        any_rank_local = any(each["rank_local"] for each in notes)
        items: list[Item] = []
        digests: Digests = {}

        def summarize() -> Any:
            items.extend(self._model.items())
            if self._optimizer is not None:
                items.extend(self._optimizer.items(held_by_all(notes), any_rank_local))
            if wrapped_only:
                items[:] = [item for item in items if self._wrappers_of(item) - lenient]
            digests.update(_digests(items))
            shards = {item.label: digests.pop(item.label) for item in items if item.kind is Kind.SHARDED}
            return zlib.crc32(json.dumps(digests).encode()), shards

        summaries = self._team.run_on_all(summarize)
        _check_shards([shards for _, shards in summaries], remedy)
        if len({checksum for checksum, _ in summaries}) == 1:
            return []
        rows: list[Digests] = self._team.gather(digests)
        labels = {label for row in rows for label, _ in row.items() ^ rows[0].items()}
        differing = [item for item in items if item.label in labels]
        self._team.run_on_all(lambda: self._refuse_drift(differing, rows, lenient, remedy))
        # One rank may have an optimizer group, or an expert, that the others lack.
        missing = {label: Item(Kind.SETTINGS, label, label, None, ()) for label in labels}
        if any_rank_local:
            own = [(item.kind.value, item.name, item.label) for item in differing if item.rank_local]
            for kind, name, label in chain.from_iterable(self._team.gather(own)):
                missing[label] = Item(Kind(kind), name, label, None, (), rank_local=True)
        return list((missing | {item.label: item for item in differing}).values())

    def is_unexplained(self, item: Item) -> bool:
        return not (item.rank_local or self._wrappers_of(item))

    def _wrappers_of(self, item: Item) -> set[str]:
        wrapper_of = self._model.wrapper_of
        return {wrapper_of[name] for name in item.parameters if name in wrapper_of}

    def _ranks_of(self, reducer: Reducer) -> list[int]:
        """The team's ranks that this wrapper keeps equal. It may span fewer than all."""
        if reducer.control.size == 1:
            return [self._team.rank]
        members = set(dist.get_process_group_ranks(reducer.process_group))
        ranks = dist.get_process_group_ranks(self._team.group)
        return [index for index, rank in enumerate(ranks) if rank in members]

    def _refuse_drift(self, items: list[Item], rows: list[Digests], lenient: set[str], remedy: str) -> None:
        ranks = {name: self._ranks_of(reducer) for name, reducer in self._model.reducers.items()}
        if self._model.has_dtensors:  # What is not split is replicated over their mesh too.
            ranks = {name: list(range(self._team.size)) for name in ranks}
        for item in items:
            for wrapper in sorted(self._wrappers_of(item) - lenient):
                if len({rows[rank].get(item.label) for rank in ranks[wrapper]}) > 1:
                    seen = (f"{row[item.label]:08x}" if item.label in row else "none" for row in rows)
                    raise ReplicaError(
                        f"The replicas differ in {item.label} (checksums on {by_rank(seen)}). {remedy}"
                    )


def held_by_all(notes: list[Json]) -> int:
    """A bit for each of the optimizer's parameters whose state is not sharded."""
    return reduce(operator.and_, (int(each["whole"], 16) for each in notes))


def _check_shards(rows: list[Digests], remedy: str) -> None:
    holders: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, row in enumerate(rows):
        for label, digest in row.items():
            holders[label][rank] = digest
    for label, digests in holders.items():
        if len(set(digests.values())) > 1:
            raise ReplicaError(
                f"The shards on {name_ranks(digests)} differ in the step count or keys of {label}. {remedy}"
            )


def _digests(items: list[Item]) -> Digests:
    encoders = [Encoder("", inline_bytes=-1) for _ in items]
    nodes = [encoder.encode(item.value, item.label) for encoder, item in zip(encoders, items, strict=True)]
    sums = iter(checksums([chunk.data for encoder in encoders for chunk in encoder.chunks]))
    digests = {}
    for item, node, encoder in zip(items, nodes, encoders, strict=True):
        kinds = [(chunk.shape, chunk.data.dtype) for chunk in encoder.chunks]
        digests[item.label] = zlib.crc32(ascii((node, kinds, [*islice(sums, len(kinds))])).encode())
    return digests
