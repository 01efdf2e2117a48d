"""Comparisons between the ranks whose values may have to come from the device first.

They travel as checksums in the statuses. What is still on the device waits in a queue, and the ranks compare
its oldest entry once all of them can read theirs.
"""

import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, Protocol

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.ddp import consistency
from gradslab.ddp.checksums import LateChecksums, checksums
from gradslab.ddp.dtensors import index_by_id
from gradslab.ddp.layout import EvenSlices
from gradslab.ddp.settings import (
    Members,
    Settings,
    divided_among_ranks,
    find_difference,
    held_by,
    without_notes,
)
from gradslab.ddp.status import ABSTAIN, RankStatus, Summary, SyncPoint
from gradslab.device import Readback

NOT_READY = -1
_Taken = tuple[list[int], LateChecksums | Readback]


class HasGroups(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


class SettingsCheck:
    """Compares each optimizer call's settings: in its own exchange if it waits for one, else in the next."""

    def __init__(self, control: Control, names: list[str], parameters: list[nn.Parameter]) -> None:
        self._control, self._names = control, names
        self._index_of = index_by_id(parameters)
        self._members: weakref.WeakKeyDictionary[HasGroups, list[Members]] = weakref.WeakKeyDictionary()
        self._used: list[Settings] = []
        self._unread: deque[list[Settings]] = deque()
        self.divided: set[frozenset[int]] = set()
        """The parameters of optimizers that update one rank's share each, and so are not compared."""

    def _groups(self, optimizer: HasGroups) -> list[tuple[Members, Mapping[str, Any]]]:
        earlier, groups = iter(self._members.get(optimizer, ())), optimizer.param_groups
        members = [Members.of(group["params"], self._index_of, next(earlier, None)) for group in groups]
        self._members[optimizer] = members
        if self.divided and frozenset(i for each in members for i in each.indices) in self.divided:
            return []
        return list(zip(members, without_notes(optimizer, groups), strict=True))

    def note(self, optimizer: HasGroups, arguments: Mapping[str, Any] | None, capturing: bool) -> None:
        groups = self._groups(optimizer)
        self._used.append(Settings(groups if arguments is None else ((m, arguments) for m, _ in groups)))
        if not capturing:
            self._used[-1].start_reading()

    def forget(self) -> None:
        self._used, self._unread = [], deque()

    def annotate(self, status: RankStatus, capturing: bool) -> RankStatus:
        upcoming = late = ABSTAIN
        if status.point <= SyncPoint.ALLREDUCE:
            upcoming = sum(Settings(self._groups(each)).checksum() for each in list(self._members))
        if self._unread:
            ready = not capturing and all(each.ready() for each in self._unread[0])
            late = _read(self._unread[0]) if ready else NOT_READY
        used = sum(each.checksum() for each in self._used)
        return status._replace(settings=used, next_settings=upcoming, late_settings=late)

    def review(self, summary: Summary, present: bytes, joined: bool) -> str | None:
        used, self._used = self._used, []
        if summary.differ("settings"):
            return self._explain(None if joined else used, present)
        if summary.low.late_settings >= 0:
            oldest = self._unread.popleft() if self._unread else None
            if summary.differ("late_settings") and (error := self._explain(oldest, present)):
                return error
        if unread := [each for each in used if each.unread]:
            self._unread.append(unread)
        return None

    def verify(self) -> str | None:
        """Compare all that is left. Waits for the device."""
        calls = [*(each for batch in self._unread for each in batch), *self._used]
        self.forget()
        equal = len(set(self._control.gather_json(_read(calls)))) == 1
        return None if equal else self._explain(calls, bytes(len(self._names)))

    def _explain(self, calls: list[Settings] | None, present: bytes) -> str | None:
        _read(calls or ())
        rows = self._control.gather_json(None if calls is None else [each.as_json() for each in calls])
        ranks = {rank: row for rank, row in enumerate(rows) if row is not None}
        self.divided |= divided_among_ranks(ranks)
        ranks = {rank: [c for c in row if held_by(c) not in self.divided] for rank, row in ranks.items()}
        return (difference := find_difference(ranks, self._names, present)) and (
            f"The ranks' optimizers differ in {difference}. Step the learning-rate scheduler, edit "
            "param_groups and clip in the same way on every rank. If a step has been taken like this, load "
            "the same state on all before going on."
        )


def _read(calls: Sequence[Settings]) -> int:
    for each in calls:
        each.read()
    return sum(each.checksum() for each in calls)


class EditCheck:
    """A sharded update takes each element from its owner, which would hide an edit that differs by rank."""

    def __init__(self, control: Control, names: list[str], parameters: list[nn.Parameter]) -> None:
        self._control, self._names, self._parameters = control, names, parameters
        self._write_counts: list[int] | None = None
        """As the last update left them. Kept only once the program has edited a weight."""
        self._edited: list[int] = []
        self._taken: list[_Taken] = []
        self._unread: deque[list[_Taken]] = deque()

    def find(self, edited: bool) -> int:
        """A checksum of which weights were edited; 0 for none."""
        self._edited = []
        if edited:
            counts = map(_torch.write_count, self._parameters)
            written = compress(count(), map(ne, counts, self._write_counts or ()))
            self._edited = list(written) or list(range(len(self._parameters)))
        return zlib.crc32(array("i", self._edited)) + edited

    def after_update(self) -> None:
        if self._edited or self._write_counts:
            self._write_counts = list(map(_torch.write_count, self._parameters))

    def before_update(self, summary: Summary, on_cpu: bool, joined: bool) -> str | None:
        """Some rank has edited a weight."""
        same = not summary.differ("weights_edited")
        indices = self._edited if same else list(range(len(self._parameters)))
        tensors = [self._parameters[index] for index in indices]
        if on_cpu or not same:
            return self._explain(None if joined else list(zip(indices, checksums(tensors), strict=True)))
        if not joined:
            self._taken.append((indices, LateChecksums.of_each(tensors)))
        return None

    def forget(self) -> None:
        self._taken, self._unread = [], deque()

    def annotate(self, status: RankStatus, capturing: bool) -> RankStatus:
        if not self._unread:
            return status
        ready = not capturing and all(sums.ready() for _, sums in self._unread[0])
        sums = (checksum & 0xFFFFFFFF for _, checksum in (_pairs(self._unread[0]) if ready else ()))
        return status._replace(late_edits=sum(sums) if ready else NOT_READY)

    def review(self, summary: Summary) -> str | None:
        oldest = self._unread.popleft() if self._unread and summary.low.late_edits >= 0 else None
        if self._taken:
            self._unread.append(self._taken)
            self._taken = []
        differ = summary.low.late_edits >= 0 and summary.differ("late_edits")
        return self._explain(oldest and _pairs(oldest)) if differ else None  # type: ignore[arg-type]

    def verify(self) -> str | None:
        """Compare all that is left. Waits for the device."""
        left = [*(each for batch in self._unread for each in batch), *self._taken]
        self.forget()
        return self._explain(_pairs(left))

    def _explain(self, sums: list[tuple[int, int]] | None) -> str | None:
        named = None if sums is None else [(self._names[index], checksum) for index, checksum in sums]
        return consistency.weight_difference(self._control, named)


class Shards(Protocol):
    @property
    def ownership(self) -> EvenSlices: ...
    def tensors(self) -> list[torch.Tensor]: ...
    def take_edits(self) -> torch.Tensor: ...
    def difference(self) -> str | None: ...


class ShardedEditCheck(EditCheck):
    """Where no rank has whole weights, the ranks compare what their edits have changed."""

    def __init__(self, control: Control, names: list[str], shards: Shards) -> None:
        super().__init__(control, names, [])
        self._shards = shards

    def find(self, edited: bool) -> int:
        return edited

    def _take(self) -> None:
        self._taken.append((list(range(len(self._names))), Readback(self._shards.take_edits())))

    def before_update(self, summary: Summary, on_cpu: bool, joined: bool) -> str | None:
        if on_cpu:
            return self.verify()
        self._take()
        return None

    def verify(self) -> str | None:
        self._take()
        return super().verify()

    def _explain(self, sums: list[tuple[int, int]] | None) -> str | None:
        lines = None if sums is None else [f"{self._names[i]} {_edit(change)}" for i, change in sums]
        return (difference := consistency.first_difference(self._control, lines)) and (
            f"The replicas' weights differ ({difference}). The weights are sharded, so each rank has kept a "
            "slice of its own version. Load and edit them in the same way on every rank, with the same seed, "
            "and avoid Embedding(max_norm=...). Load the same state on all to start again."
        )


def _edit(change: int) -> str:
    return f"has an edit with checksum {change & 0xFFFFFFFF:08x}" if change else "is unchanged"


def _pairs(taken: list[_Taken]) -> list[tuple[int, int]]:
    return [pair for indices, sums in taken for pair in zip(indices, sums.get(), strict=True)]
