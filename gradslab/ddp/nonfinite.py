"""Finds the ranks whose own gradients were not finite, after the sum has spread that to all."""

from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.handle import Reducer


class NonFiniteTracker:
    """Evidence is a list of (reduction, bucket, owner of the shard); owner -1 is this rank's own gradient."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._traffic = reducer, reducer.traffic
        self.forget()

    def forget(self) -> None:
        self._traffic.local_sums = []
        self._evidence: list[tuple[int, int, int]] = []
        self._looked_at = self._traffic.landings

    def look_at_shards(self) -> None:
        """Where the other shards keep this rank's values, nothing had to be measured beforehand."""
        gradients, traffic = self._reducer.gradients, self._traffic
        if (
            self._looked_at != traffic.landings
            and traffic.keeps_local_values
            and isinstance(gradients, FlatStore)
        ):
            present = gradients.present()
            for bucket in gradients.buckets:
                if any(present[index] for index in bucket.members):
                    shards = gradients.flat(bucket).tensor_split(self._reducer.control.size)
                    bad = [owner for owner, shard in enumerate(shards) if not shard.sum().isfinite()]
                    self._evidence += [(traffic.landings, bucket.index, owner) for owner in bad]
        self._looked_at = traffic.landings

    def nonfinite_ranks(self) -> tuple[int, ...]:
        """Called by all ranks together."""
        self.look_at_shards()
        own = [(landing, 0, -1) for landing, total in self._traffic.local_sums or () if not total.isfinite()]
        rows = self._reducer.control.gather_json(self._evidence + own)
        found = [(rank, *entry) for rank, row in enumerate(rows) for entry in row]
        first = min((landing for _, landing, _, _ in found), default=None)
        found = [entry for entry in found if entry[1] == first]  # later ones only carry it on
        explained = {(bucket, owner) for rank, _, bucket, owner in found if rank != owner}
        return tuple(
            sorted(
                {
                    rank
                    for rank, _, bucket, owner in found
                    if rank != owner or (bucket, owner) not in explained
                }
            )
        )
