"""Where a step's communication time went."""

from dataclasses import asdict, dataclass, field
from typing import Any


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
