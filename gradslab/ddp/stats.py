"""Where a step's communication time went."""

from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from gradslab.device import Timestamp

_RANKS = 2**20


@dataclass(frozen=True)
class BucketStats:
    """Times are the device's, in milliseconds since backward began."""

    index: int
    bytes: int
    ready_ms: float
    sent_ms: float
    done_ms: float


@dataclass(frozen=True)
class StepStats:
    """The last reduction of gradients, as this rank saw it."""

    buckets: list[BucketStats] = field(default_factory=list)
    bytes_sent: int = 0
    """Since the reduction before it, so with the gather of sharded weights in between."""
    backward_ms: float = 0.0
    exposed_ms: float = 0.0
    """From the end of backward until the gradients were in: what overlap did not hide."""
    waited_for: int | None = None
    """The rank that finished backward last."""
    waited_ms: float = 0.0
    """How long the first rank to finish had to wait for it."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Timings(NamedTuple):
    """What each reduction records. It is worked up only when someone asks."""

    buckets: list[tuple[int, int, Timestamp, Timestamp, Timestamp]]
    """Index, bytes, and when it was ready, sent and done."""
    bytes_sent: int
    started: Timestamp
    backward_ended: Timestamp
    done: Timestamp
    busy: tuple[float, float]
    """The least and the greatest of the ranks' `encode_busy`."""

    def stats(self) -> StepStats:
        buckets = [
            BucketStats(index, size, *(moment.ms_since(self.started) for moment in moments))
            for index, size, *moments in self.buckets
        ]
        (least_us, _), (most_us, last) = (divmod(code, _RANKS) for code in self.busy)
        compared = self.busy[0] < self.busy[1]
        return StepStats(
            buckets,
            self.bytes_sent,
            backward_ms=self.backward_ended.ms_since(self.started),
            exposed_ms=self.done.ms_since(self.backward_ended),
            waited_for=int(last) if compared else None,
            waited_ms=(most_us - least_us) / 1e3 if compared else 0.0,
        )


def encode_busy(ms: float, rank: int) -> float:
    """A time and its rank in one double, so that the maximum over the ranks says whose it is."""
    return min(round(1e3 * ms), 2**32) * _RANKS + rank


class BusyTime:
    """From one reduction to the end of the next backward. All ranks end a reduction together, so this can
    be compared without a common clock."""

    def __init__(self, device: torch.device) -> None:
        self._since = Timestamp(device)
        self._unread: deque[tuple[Timestamp, Timestamp]] = deque(maxlen=8)
        self._ms = 0.0

    def latest(self, backward_ended: Timestamp) -> float:
        """Milliseconds, of the last step that the device has got that far in. Never waits."""
        self._unread.append((self._since, backward_ended))
        while self._unread and all(moment.ready() for moment in self._unread[0]):
            start, end = self._unread.popleft()
            self._ms = max(end.ms_since(start), 0.0)
        return self._ms

    def restart(self, now: Timestamp) -> None:
        self._since = now
