"""Where a step's communication time went."""

from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch

from gradslab.device import Timestamp, is_capturing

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


BucketTimes = tuple[int, int, Timestamp, Timestamp, Timestamp]
"""Index, bytes, and when it was ready, sent and done."""


class StepTimer:
    """Takes timestamps in every step, and reads them only when someone asks."""

    def __init__(self, device: torch.device, bytes_sent: int) -> None:
        self._device, self._bytes_before = device, bytes_sent
        self._started: Timestamp | None = None
        self._ended: Timestamp | None = None
        self._last_done = Timestamp(device)
        self._unread: deque[tuple[Timestamp, Timestamp]] = deque(maxlen=8)
        self._busy_ms = 0.0
        self.stats: Callable[[], StepStats] = StepStats

    def begin_backward(self, syncs: bool) -> None:
        self._started, self._ended = Timestamp(self._device) if syncs else None, None

    def end_backward(self) -> None:
        self._ended = Timestamp(self._device)
        self._unread.append((self._last_done, self._ended))

    def busy(self, rank: int) -> float:
        """From one reduction to the end of the next backward, in the last step that the device has finished.

        All ranks end a reduction together, so it can be compared without a common clock. The rank is in the
        low digits, so that a maximum says whose it is.
        """
        while self._unread and not is_capturing(self._device) and all(m.ready() for m in self._unread[0]):
            start, end = self._unread.popleft()
            self._busy_ms = max(end.ms_since(start), 0.0)
        return min(round(1e3 * self._busy_ms), 2**32) * _RANKS + rank

    def record(self, buckets: list[BucketTimes], bytes_sent: int, busy: tuple[float, float]) -> None:
        """`busy` is the least and the greatest over the ranks."""
        done = Timestamp(self._device)
        ended = self._ended or (buckets[0][3] if buckets else done)
        moments = self._started or ended, ended, done
        self.stats = partial(_read, buckets, bytes_sent - self._bytes_before, busy, *moments)
        self._bytes_before, self._last_done, self._started, self._ended = bytes_sent, done, None, None


def _read(
    buckets: list[BucketTimes],
    bytes_sent: int,
    busy: tuple[float, float],
    started: Timestamp,
    ended: Timestamp,
    done: Timestamp,
) -> StepStats:
    (least_us, first), (most_us, last) = (divmod(code, _RANKS) for code in busy)
    return StepStats(
        [
            BucketStats(index, size, *(m.ms_since(started) for m in moments))
            for index, size, *moments in buckets
        ],
        bytes_sent,
        backward_ms=ended.ms_since(started),
        exposed_ms=done.ms_since(ended),
        waited_for=None if first == last else int(last),
        waited_ms=(most_us - least_us) / 1e3,
    )
