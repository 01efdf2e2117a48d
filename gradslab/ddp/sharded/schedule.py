"""Launches a model's buckets through the sequencer, in one order with the gathers."""

import weakref
from collections.abc import Mapping
from datetime import timedelta

from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.plans import Entry, Level
from gradslab.ddp.sharding_reducer import ShardingReducer
from gradslab.ddp.status import RankStatus, Summary
from gradslab.ddp.store import Bucket


class SequencedSchedule:
    position = 0
    """All ranks have launched the same by the time of any exchange, so none has to catch up."""

    def __init__(
        self,
        reducer: ShardingReducer,
        coordinator: Coordinator,
        entries: Mapping[int, Entry],
        timeout: timedelta,
    ) -> None:
        """`entries` says how the bucket of each parameter is reduced."""
        self._reducer: ShardingReducer = weakref.proxy(reducer)
        self._coordinator, self._entries, self._timeout = coordinator, entries, timeout

    def begin(self, predicted: bool, idle: set[Bucket]) -> None:
        pass

    def full(self, bucket: Bucket) -> None:
        self._coordinator.sequencer.use(Level.BACKWARD, self._entries[bucket.members[0]])

    make_room = full

    def run_out(self) -> None:
        while unsent := self._reducer.store.unsent():
            self.full(unsent[0])

    def interrupted(self) -> None:
        self._coordinator.sequencer.run_out()

    def exchange(self, status: RankStatus, may_post: bool) -> Summary:
        return self._coordinator.exchange(status, self._timeout)

    def catch_up(self, position: int) -> None:
        pass
