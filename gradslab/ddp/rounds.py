"""The order in which a pooled store's buckets leave.

A rank must wait for its earlier buckets to get their buffers back, so the other ranks must be sure to launch
them. All buckets, in an agreed order, are a round, and the ranks promise each other whole rounds. Most
backward passes take one. A rank launches each bucket with whatever it has, and what is left at the end
travels by itself.
"""

import weakref
from collections import deque
from datetime import timedelta
from typing import Protocol

from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.status import Interleaving, RankStatus, Summary, SyncPoint, Unfinished
from gradslab.ddp.store import Bucket
from gradslab.weak import weakly

_OTHER_MODES = (
    "The ranks communicate in different ways. Register the communication hook on every rank, or on none."
)
_NO_ORDER = (
    "The ranks ran different layers in a backward that holds other collectives, such as SyncBatchNorm's or "
    "another model's. Sharded gradients cannot wait for its end, so the devices have no common order. Run "
    "the same layers on every rank, or wrap the model with sharding_strategy='optim'."
)


class Schedule(Protocol):
    """Decides when buckets are launched, in one sequence on all ranks."""

    @property
    def position(self) -> int:
        """What this rank has promised since the last reduction, for `catch_up`."""

    def begin(self, predicted: bool, idle: set[Bucket]) -> None:
        """A backward begins, which will not reach the `idle` buckets."""

    def full(self, bucket: Bucket) -> None:
        """It waits for no more gradients."""

    def make_room(self, bucket: Bucket) -> None:
        """Launch something. Too many gradients wait outside the pool, and this bucket's for longest."""

    def run_out(self) -> None:
        """Before the exchange that ends a reduction: launch what other ranks may be waiting for."""

    def interrupted(self) -> None:
        """The same, after an exception."""

    def exchange(self, status: RankStatus, may_post: bool) -> Summary:
        """Serve the ranks that are still in backward, until all have come to the end of the reduction."""

    def catch_up(self, position: int) -> None:
        """Launch what the rank that has got furthest has, and start counting anew."""


class Launcher(Protocol):
    """What a schedule may ask of the reducer."""

    serial: int

    @property
    def buckets(self) -> list[Bucket]: ...
    @property
    def mode(self) -> int: ...
    def launch(self, bucket: Bucket) -> None: ...
    def wait_launched(self) -> None: ...
    def has_unfrozen(self) -> bool: ...
    def add_unfrozen(self) -> None: ...


class Rounds:
    def __init__(
        self, reducer: Launcher, coordinator: Coordinator, timeout: timedelta, same_layers: bool
    ) -> None:
        self._reducer: Launcher = weakref.proxy(reducer)
        self._coordinator, self._timeout, self._same_layers = coordinator, timeout, same_layers
        self.position = 0
        self._due: deque[Bucket] = deque()
        self._full: set[Bucket] = set()

    def begin(self, predicted: bool, idle: set[Bucket]) -> None:
        self._full = idle
        self._ask(waits=not predicted or self._reducer.has_unfrozen())
        while self._reducer.has_unfrozen():  # the other ranks had gone ahead, and could not agree on them
            self._ask()
        self._launch_full()

    def full(self, bucket: Bucket) -> None:
        self._full.add(bucket)
        self._launch_full()

    def _launch_full(self) -> None:
        while self._due and self._due[0] in self._full:
            self._launch_next()

    def _launch_next(self) -> None:
        self._reducer.launch(self._due[0])  # if that raises, it is still due
        self._full.discard(self._due.popleft())

    def make_room(self, bucket: Bucket) -> None:
        if not self._due:
            self._ask()
        self._launch_next()

    def run_out(self) -> None:
        while self._due:
            self._launch_next()
        self._reducer.wait_launched()  # over shared memory, the others wait for this rank's share

    interrupted = run_out

    def _promise(self, position: int) -> None:
        self._due.extend(self._reducer.buckets * (position - self.position))
        self.position = position

    def _ask(self, waits: bool = True) -> None:
        self._coordinator.take_turn(weakly(self.run_out))
        reducer = self._reducer
        status = RankStatus(
            reducer.serial,
            SyncPoint.BACKWARD,
            mode=reducer.mode,
            unusual=waits and reducer.has_unfrozen(),
            value=Unfinished.ASKS,
        )
        if waits:
            self._grant(self._coordinator.exchange(status, self._timeout))
        else:
            self._coordinator.post_request(status, self._timeout)
            self._promise(self.position + 1)

    def _grant(self, summary: Summary) -> None:
        if summary.differ("mode"):
            self._coordinator.fail_for_good(_OTHER_MODES)
        if summary.high.unusual and not summary.low.went_ahead:
            self._reducer.add_unfrozen()
        self._promise(self.position + 1)

    def exchange(self, status: RankStatus, may_post: bool) -> Summary:
        coordinator = self._coordinator
        while (summary := coordinator.exchange(status, self._timeout, may_post)).low.value == Unfinished.ASKS:
            self._grant(summary)
            self.run_out()
            status, may_post = status._replace(buckets=self.position, unchanged=0), False
        mixed = summary.high.interleaving == Interleaving.YES and summary.differ("arrivals")
        if mixed and not self._same_layers:
            coordinator.fail(_NO_ORDER)
        return summary

    def catch_up(self, position: int) -> None:
        self._promise(position)
        self.run_out()
        self.position, self._full = 0, set()
