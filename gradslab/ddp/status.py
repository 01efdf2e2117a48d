"""The fixed-size report that the ranks swap wherever they must be in step."""

import time
from collections.abc import Iterable
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

from gradslab.comm.control import Control
from gradslab.errors import ReplicaError


class SyncPoint(IntEnum):
    """Where a rank is. Ranks at the places before NORM take part in the same reduction."""

    BACKWARD = 0
    ALLREDUCE = 1
    DISTRIBUTED_OPTIMIZER = 2
    STOCK_OPTIMIZER = 3
    JOINED = 4
    NORM = 5
    UPDATE = 6
    GATHER = 7
    CHECK = 8


_WORDS = {
    SyncPoint.BACKWARD: "backward",
    SyncPoint.ALLREDUCE: "allreduce_gradients()",
    SyncPoint.DISTRIBUTED_OPTIMIZER: "the optimizer",
    SyncPoint.STOCK_OPTIMIZER: "optimizer.step()",
    SyncPoint.JOINED: "Join",
    SyncPoint.NORM: "the gradient norm",
    SyncPoint.UPDATE: "the weight update",
    SyncPoint.GATHER: "a gather of gradients or state",
    SyncPoint.CHECK: "check_replicas()",
}


class RankStatus(NamedTuple):
    model: int
    place: int
    busy_s: float = 0.0
    """Since the last meeting, which all ranks left together: comparable without a common clock."""
    sent: int = 0
    """Buckets in flight."""
    present: int = 0
    """A checksum, as `carried` and `buffers` are. Where one differs, the ranks swap the details."""
    carried: int = 0
    stepped: int = 0
    unusual: int = 0
    mode: int = 0
    buffers: int = 0
    weights_edited: int = 0
    scale_was_read: int = 0
    measure: float = 0.0
    """At NORM: this rank's part of the norm, or of a count."""


def name_ranks(ranks: Iterable[int]) -> str:
    listed = [str(rank) for rank in ranks]
    if len(listed) > 8:
        return f"ranks {', '.join(listed[:8])} and {len(listed) - 8} more"
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {', '.join(listed)}"


def by_rank(values: Iterable[str]) -> str:
    """For example "ranks 0, 2: fp16; rank 1: bf16"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(group)}: {value}" for value, group in ranks.items())


class StatusExchange:
    """One model's meetings. A group's models share a line, so a mix-up is seen, not waited out."""

    def __init__(self, control: Control, timeout: timedelta) -> None:
        self.control, self.model = control, control.next_serial()
        self._timeout = timeout
        self._left_at = time.perf_counter()

    def meet(self, place: SyncPoint, timeout: timedelta | None = None, **fields: float) -> list[RankStatus]:
        """Every rank's report. Raises on all if they are not at the same thing."""
        own = RankStatus(self.model, place, time.perf_counter() - self._left_at, **fields)  # type: ignore[arg-type]
        rows = self.control.gather_row(own, min(timeout or self._timeout, self._timeout))
        self._left_at = time.perf_counter()
        reports = [RankStatus._make(row) for row in rows]
        if len({(report.model, max(report.place, SyncPoint.JOINED)) for report in reports}) > 1:
            self._raise_out_of_step(reports)
        return reports

    def _raise_out_of_step(self, reports: list[RankStatus]) -> None:
        models = dict(self.control.models)
        counts = self.control.gather_json({str(serial): model.in_flight for serial, model in models.items()})
        for serial in sorted(models):
            models[serial].abandon(max(row.get(str(serial), 0) for row in counts))
        serials = sorted({report.model for report in reports})
        places = [
            _WORDS[SyncPoint(int(report.place))]
            + (f" of wrapped model {serials.index(report.model) + 1}" if len(serials) > 1 else "")
            for report in reports
        ]
        raise ReplicaError(
            f"The ranks are out of step ({by_rank(places)}). Make the same calls on every rank. A rank whose "
            "loss does not use a wrapped model must call that model's allreduce_gradients() instead."
        )
