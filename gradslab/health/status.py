"""What ranks tell each other, and what follows from it. No threads, clocks or sockets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

_EVENTS_BETWEEN_COLLECTIVES = 1 << 20


def position(collectives: int, events: int) -> int:
    """Orders the devices' events alike on all ranks: by the collectives before them, then by count."""
    return collectives * _EVENTS_BETWEEN_COLLECTIVES + min(events, _EVENTS_BETWEEN_COLLECTIVES - 1)


def acting_time(timeout_s: float) -> float:
    """Slightly early, so that the name is out before NCCL's watchdog ends the ranks that wait."""
    return timeout_s - min(5.0, timeout_s / 20)


def clip(text: str, size: int) -> str:
    """One printable line of at most `size` bytes, since messages have a fixed length."""
    line = "".join(character if character.isprintable() else " " for character in text[:size])
    return line.encode()[:size].decode(errors="ignore")


class Status(NamedTuple):
    """One rank at one moment. Times are durations, because hosts' clocks differ."""

    rank: int
    host: str
    pid: int
    step: int | None = None
    phase: str = ""
    line: str = ""
    """Where its training thread stands, once it has been idle for a while."""
    collectives: int = 0
    """How many it has started on the process group, and reductions on an accelerator."""
    idle_s: float = 0.0
    waiting: bool = False
    timed_out_s: float = 0.0
    """How long ago one of its collectives timed out."""
    waiting_share: float | None = None
    silent_s: float = 0.0
    """Set by a neighbour that no longer hears from it."""
    device_reached: int = 0
    """The position of the last event that its device is known to have completed."""
    device_awaited: int = 0
    """That of the next, if the device has stalled before it. Step and phase are then the device's."""
    device_stalled_s: float = 0.0
    device_overdue: bool = False

    def name(self) -> str:
        return f"rank {self.rank} (host {self.host}, pid {self.pid})"

    def place(self) -> str:
        step = "before its first step" if self.step is None else f"at step {self.step}"
        return step + (f", phase {self.phase}" if self.phase else "")


class Summary(NamedTuple):
    """The extremes among any number of ranks, in constant space."""

    laggard: Status
    """The one that the others are most likely to be waiting for."""
    waiter: Status
    """The one that is most surely waiting."""
    busiest: Status
    idlest: Status
    device_behind: Status
    """Of those whose devices have stalled."""
    device_ahead: Status

    @classmethod
    def of(cls, status: Status) -> "Summary":
        return cls(*[status] * len(cls._fields))

    @classmethod
    def from_json(cls, rows: list[list[Any]]) -> "Summary":
        return cls(*(Status(*row) for row in rows))


def _lag(status: Status) -> tuple[float, ...]:
    step = -1 if status.step is None else status.step
    return (status.silent_s, not status.waiting, -status.collectives, -step, status.idle_s, -status.rank)


def _wait(status: Status) -> tuple[float, ...]:
    return (not status.silent_s, status.timed_out_s, status.waiting, status.collectives, status.idle_s)


def merge(summaries: Iterable[Summary]) -> Summary:
    laggards, waiters, busiest, idlest, behind, ahead = zip(*summaries, strict=True)
    return Summary(
        max(laggards, key=_lag),
        max(waiters, key=_wait),
        min(busiest, key=lambda status: 1.0 if status.waiting_share is None else status.waiting_share),
        max(idlest, key=lambda status: status.waiting_share or 0.0),
        min(behind, key=lambda status: (status.device_awaited or math.inf, status.rank)),
        max(ahead, key=lambda status: (status.device_reached, -status.rank)),
    )


@dataclass(frozen=True)
class Verdict:
    """Why the job cannot go on."""

    kind: str
    rank: int
    text: str
    collectives: int = 0
    """How many that rank had started."""


def _verdict(kind: str, status: Status, what: str, remedy: str) -> Verdict:
    text = f"{status.name()} {what}; last seen {status.place()}. {remedy}"
    return Verdict(kind, status.rank, text, status.collectives)


def died(status: Status) -> Verdict:
    remedy = "Read its output, and check its host for a kill or a lack of memory."
    return _verdict("died", status, "died", remedy)


def terminated(status: Status) -> Verdict:
    return _verdict(
        "terminated", status, "was stopped by SIGTERM", "Check the launcher's or scheduler's log."
    )


def crashed(status: Status, error: str) -> Verdict:
    return _verdict("crashed", status, f"died of {error}", "Its output has the traceback.")


def left(status: Status, error: str) -> Verdict:
    what = "exited while others still needed it" + (f", after {error}" if error else "")
    return _verdict(
        "failed" if error else "left", status, what, "Read its output; every rank must run the same steps."
    )


def silent(status: Status) -> Verdict:
    what = f"is frozen or unreachable: it has not answered for {status.silent_s:.0f} s"
    return _verdict("silent", status, what, "Check that process, its host and the network link to it.")


def hung(status: Status) -> Verdict:
    where = f" in {status.line}" if status.line else ""
    what = f"is frozen: the others timed out while it spent {status.idle_s:.0f} s{where}"
    return _verdict("hung", status, what, "If that work is meant to take so long, raise the timeout.")


def stuck_device(status: Status) -> Verdict:
    what = (
        f"has a stuck device: it has stood for {status.device_stalled_s:.0f} s at work that others finished"
    )
    return _verdict(
        "device", status, what, "Check that device and its driver's log, and the kernels run there."
    )


def stalled_devices(status: Status) -> Verdict:
    text = (
        f"The devices have stood still for {status.device_stalled_s:.0f} s {status.place()}, and none is "
        "seen to be behind the others. Check the links between them, and each host's driver log."
    )
    return Verdict("devices", status.rank, text)


def waited_s(summary: Summary) -> float:
    """For how long some rank has been held up by the laggard. Zero when all are busy, or all wait."""
    laggard, waiter = summary.laggard, summary.waiter
    if laggard.rank == waiter.rank or (laggard.waiting and not laggard.silent_s):
        return 0.0
    if waiter.waiting or waiter.collectives > laggard.collectives:
        return min(waiter.idle_s, laggard.silent_s or laggard.idle_s)
    return 0.0


def judge(summary: Summary, timeout_s: float, settle_s: float) -> Verdict | None:
    """The frozen rank, if there is one. `settle_s` lets news of a timeout reach every rank first."""
    laggard = summary.laggard
    timed_out = summary.waiter.timed_out_s >= settle_s
    if laggard.silent_s:
        return silent(laggard) if timed_out or laggard.silent_s >= acting_time(timeout_s) else None
    host_is_late = not laggard.waiting and (timed_out or waited_s(summary) >= acting_time(timeout_s))
    behind, ahead = summary.device_behind, summary.device_ahead
    # Healthy devices stall too, inside the next collective. The stuck one has not got that far.
    if 0 < behind.device_awaited <= ahead.device_reached:
        return stuck_device(behind) if behind.device_overdue or host_is_late or timed_out else None
    if laggard.device_awaited and ahead.device_awaited:
        # Hosts run ahead by different lengths, which is no fault. Nor is long work outside a collective.
        in_collective = position(ahead.collectives, 0) > ahead.device_reached
        return stalled_devices(ahead) if in_collective and ahead.device_overdue else None
    return hung(laggard) if host_is_late else None


def is_missed(departure: Verdict, own: Status, settle_s: float) -> bool:
    """Whether this rank is held up by one that left after an error. A device's collective would not fail."""
    return departure.kind == "failed" and own.collectives > departure.collectives and own.idle_s >= settle_s
