"""Where a step's communication time went."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class BucketStats:
    """Times are on the host's clock, in milliseconds since backward began."""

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


class Readings(NamedTuple):
    """What each reduction records, by `time.perf_counter()`. It is worked up only when someone asks."""

    buckets: list[tuple[int, int, float, float, float]]
    """Index, bytes, and when it was ready, sent and done."""
    bytes_sent: int
    started_at: float
    backward_ended_at: float
    done_at: float
    busy_s: list[float]
    """Each rank's, since the ranks last met."""

    def stats(self) -> StepStats:
        def since_start(moment: float) -> float:
            return 1e3 * (moment - self.started_at)

        busy = self.busy_s
        return StepStats(
            [BucketStats(index, size, *map(since_start, moments)) for index, size, *moments in self.buckets],
            self.bytes_sent,
            backward_ms=since_start(self.backward_ended_at),
            exposed_ms=1e3 * (self.done_at - self.backward_ended_at),
            waited_for=busy.index(max(busy)) if len(busy) > 1 else None,
            waited_ms=1e3 * (max(busy) - min(busy)),
        )
