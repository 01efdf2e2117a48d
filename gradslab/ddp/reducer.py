"""A round: the ranks agree on what happened, finish the reduction, and fail together or not at all."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import zip_longest
from operator import and_
from typing import Any

import torch

from gradslab.comm.channel import Channel
from gradslab.comm.protocol import Collective
from gradslab.ddp.queue import BucketQueue, BucketWork
from gradslab.ddp.stats import Readings
from gradslab.ddp.status import RankStatus, StatusExchange, SyncPoint, by_rank, name_ranks
from gradslab.ddp.store import Bucket, GradStore
from gradslab.ddp.structure import Structure, describe
from gradslab.errors import ReplicaError

_RECOVER = "To go on, call zero_grad_buffer() on every rank and skip the batch."
_PATIENCE_AFTER_EXCEPTION = timedelta(seconds=30)
"""The user's exception is held back while its rank tells the others, who may be stuck on something else."""


@dataclass
class LocalStatus:
    """What this rank brings to a round."""

    started_at: float = field(default_factory=time.perf_counter)
    problem: str | None = None
    threw: bool = False
    weights_edited: bool = False
    late: dict[int, torch.Tensor | None] = field(default_factory=dict)
    """Parameters whose gradient came again after their bucket left, with what `.grad` held until then."""


class BucketReducer:
    def __init__(
        self,
        gradients: GradStore,
        traffic: BucketQueue,
        meetings: StatusExchange,
        structure: Structure,
        collective: Collective,
        buffer_channel: Channel | None,
        cap_bytes: int,
    ) -> None:
        self._gradients, self._traffic, self._meetings = gradients, traffic, meetings
        self._structure, self._collective, self._buffer_channel = structure, collective, buffer_channel
        self._control, self._cap_bytes = meetings.control, cap_bytes
        self.count = 0
        self.stepped = False
        """Whether an optimizer has stepped since the last round."""
        self.unreduced = False
        """Whether backward has added anything since the last round."""
        self.error: ReplicaError | None = None
        self.clearing_recovers = True
        self.shard_squares: dict[Bucket, float | None] = {}
        self.around: Callable[[Callable[[], list[RankStatus]]], list[RankStatus]] | None = None
        """Set inside a Join context, to bring the joined ranks into each round."""
        self.readings: Readings | None = None
        self._bytes_before = collective.bytes_sent
        self._control.models[meetings.model] = self

    @property
    def in_flight(self) -> int:
        return len(self._traffic.flights)

    def check_usable(self) -> None:
        """After a refusal the gradients are undefined, until they have been cleared."""
        if self.error is not None:
            if not self.clearing_recovers or any(self._gradients.present()):
                raise ReplicaError(
                    f"An earlier error left the gradients undefined. {_RECOVER} It was: {self.error}"
                )
            self.error = None

    def run(self, place: SyncPoint, findings: LocalStatus | None = None) -> list[RankStatus]:
        found = findings or LocalStatus(problem=self._structure.problem())
        try:
            with torch.no_grad():
                if self.around is None or place == SyncPoint.JOINED:
                    return self._run(place, found)
                return self.around(lambda: self._run(place, found))
        except ReplicaError as error:
            self.error = ReplicaError(str(error))
            self._gradients.carried = bytearray(len(self._gradients.carried))
            raise
        finally:
            self.count += 1
            self.stepped = self.unreduced = False

    def _run(self, place: SyncPoint, found: LocalStatus) -> list[RankStatus]:
        gradients, traffic = self._gradients, self._traffic
        ended_at = time.perf_counter()
        if found.problem is None:
            if place != SyncPoint.BACKWARD:
                gradients.repair_views()
            gradients.find_assigned(except_for=found.late)
            # With no backward since the last step, what is in `.grad` was written by hand.
            by_hand = place not in (SyncPoint.BACKWARD, SyncPoint.JOINED) and (self.stepped or not self.count)
            if (by_hand and gradients.edited()) or (place == SyncPoint.BACKWARD and traffic.may_block):
                gradients.mark_all_dirty()
            traffic.send_until(max((b.index + 1 for b in gradients.buckets if b.dirty), default=0))
        present = bytearray(gradients.present())
        for index, earlier in found.late.items():
            present[index] |= earlier is not None
        buffers = self._structure.buffers() if self._buffer_channel else []
        strays = any(present[index] for index in gradients.unbucketed)
        reports = self._meetings.meet(
            place,
            _PATIENCE_AFTER_EXCEPTION if found.threw else None,
            sent=len(traffic.flights),
            present=zlib.crc32(present),
            carried=zlib.crc32(bytes(map(and_, gradients.carried, present))),
            stepped=self.stepped,
            weights_edited=found.weights_edited,
            unusual=bool(found.problem or found.threw or found.late or strays),
            mode=gradients.sharded + 2 * len(traffic.comm_hooks),
            buffers=zlib.crc32(str([(b.shape, b.dtype) for b in buffers]).encode()) if buffers else 0,
        )
        self._check_modes(reports)
        sent = int(max(report.sent for report in reports))
        late: list[int] = []
        if not _uneventful(reports):
            try:
                present, late = self._compare_details(reports, found, present, buffers)
            except ReplicaError:
                self.abandon(sent)
                raise
        flights = self._finish(sent, bytes(present), late, found)
        if flights or place == SyncPoint.BACKWARD:
            if self._buffer_channel and buffers and not found.threw:
                source = next(rank for rank, report in enumerate(reports) if report.place != SyncPoint.JOINED)
                self._buffer_channel.broadcast(buffers, source)
            self._record(flights, reports, found.started_at, ended_at)
            gradients.stamp()
        gradients.carried = present
        return reports

    def _record(
        self, flights: list[BucketWork], reports: list[RankStatus], started_at: float, ended_at: float
    ) -> None:
        before, self._bytes_before = self._bytes_before, self._collective.bytes_sent
        self.readings = Readings(
            [(f.bucket.index, f.flat.nbytes, f.ready_at, f.sent_at, f.done_at) for f in flights],
            self._bytes_before - before,
            started_at,
            ended_at,
            time.perf_counter(),
            [report.busy_s for report in reports],
        )
        self.shard_squares = {flight.bucket: flight.work.sum_of_squares for flight in flights}

    def _finish(self, sent: int, present: bytes, late: list[int], found: LocalStatus) -> list[BucketWork]:
        gradients, traffic = self._gradients, self._traffic
        extra = {index: gradients.parameters[index].grad for index in found.late}
        for index, earlier in found.late.items():
            gradients.parameters[index].grad = earlier
        traffic.send_until(sent)
        flights = traffic.land(present)
        for index, gradient in extra.items():
            if gradient is not None:
                gradients.add(index, gradient)
        again = {bucket.index: bucket for index in late if (bucket := gradients.bucket_of[index])}
        unfrozen = [index for index in gradients.unbucketed if present[index]]
        for bucket in [again[index] for index in sorted(again)] + gradients.add_buckets(
            unfrozen, self._cap_bytes
        ):
            traffic.send(bucket)
        return flights + traffic.land(present)

    def abandon(self, sent: int) -> None:
        """Match the buckets that other ranks have sent, so that nothing is left in flight."""
        gradients = self._gradients
        if sent:
            for parameter in gradients.parameters:
                parameter.grad = None
            self._traffic.send_until(sent)
            self._traffic.land(bytes(len(gradients.parameters)))
            self.error = self.error or ReplicaError("The ranks were out of step.")

    def _check_modes(self, reports: list[RankStatus]) -> None:
        if len({report.mode for report in reports}) > 1:
            modes = [
                ("a sharded optimizer" if r.mode % 2 else "no sharding")
                + (" and a hook" if r.mode > 1 else "")
                for r in reports
            ]
            raise ReplicaError(
                f"The ranks communicate in different ways ({by_rank(modes)}). Build the "
                "DistributedOptimizer, and register the communication hook, on every rank."
            )

    def _compare_details(
        self, reports: list[RankStatus], found: LocalStatus, present: bytearray, buffers: list[torch.Tensor]
    ) -> tuple[bytearray, list[int]]:
        """The parameters that any rank has a gradient for, and those that came late on any."""
        gradients = self._gradients
        details = self._control.gather_json(
            {
                "present": present.hex(),
                "carried": bytes(map(and_, gradients.carried, present)).hex(),
                "late": list(found.late),
                "problem": found.problem,
                "threw": found.threw,
                "buffers": [describe(buffer) for buffer in buffers],
            }
        )
        threw = [rank for rank, detail in enumerate(details) if detail["threw"]]
        if 0 < len(threw) < len(details):
            # That rank may retry while the others move on, so clearing alone must not resume.
            self.clearing_recovers = False
            raise ReplicaError(f"backward() raised an exception on {name_ranks(threw)} only. {_RECOVER}")
        if refusal := _find_refusal(reports, details, gradients.names):
            raise ReplicaError(refusal)
        masks = [bytes.fromhex(detail["present"]) for detail in details]
        return bytearray(map(any, zip(*masks, strict=True))), [
            i for detail in details for i in detail["late"]
        ]


def _uneventful(reports: list[RankStatus]) -> bool:
    states = {
        (r.place == SyncPoint.STOCK_OPTIMIZER, r.stepped, r.present, r.carried, r.buffers) for r in reports
    }
    return len(states) == 1 and not any(report.unusual for report in reports)


def _find_refusal(reports: list[RankStatus], details: list[dict[str, Any]], names: list[str]) -> str | None:
    if problem := next((detail["problem"] for detail in details if detail["problem"]), None):
        ranks = [rank for rank, detail in enumerate(details) if detail["problem"] == problem]
        return problem if len(ranks) == len(details) else f"On {name_ranks(ranks)}: {problem}"
    active = [rank for rank, report in enumerate(reports) if report.place != SyncPoint.JOINED]
    ahead = [rank for rank in active if reports[rank].place == SyncPoint.STOCK_OPTIMIZER]
    if len(ahead) in (0, len(active)):
        ahead = [rank for rank in active if reports[rank].stepped]
    if 0 < len(ahead) < len(active):
        return (
            f"The optimizer stepped on {name_ranks(ahead)} while the others were still reducing gradients. "
            "Run backward equally often outside no_sync() on every rank. A rank that has no loss from this "
            "model must call model.allreduce_gradients() instead; for ranks that run out of data, use Join. "
            "The weights may differ by now: load the same state on every rank before going on."
        )
    carried = {rank: bytes.fromhex(details[rank]["carried"]) for rank in active}
    for index, name in enumerate(names):
        cleared = [rank for rank in active if not carried[rank][index]]
        if 0 < len(cleared) < len(active):
            return (
                f"The gradient of {name} was cleared on {name_ranks(cleared)} only, after it had been "
                "averaged. Call zero_grad() in the same way on every rank."
            )
    for row in zip_longest(*(detail["buffers"] for detail in details), fillvalue="nothing"):
        if len(set(row)) > 1:
            return (
                f"A buffer of the model differs between the ranks ({by_rank(row)}). Register caches with "
                "persistent=False, or pass broadcast_buffers=False."
            )
    return None
