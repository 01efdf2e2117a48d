"""Finds the ranks whose own gradients were not finite, after the sum has spread that to all."""

from collections.abc import Iterable

import torch

from gradslab.comm.control import Control


class NonFiniteTracker:
    """Keeps evidence from each reduction since the gradients were last cleared."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._enabled = False
        self.reductions = 0
        self._sums: list[torch.Tensor] = []
        self.forget()

    def enable(self) -> None:
        """Not before an optimizer wants to know, since it costs a pass over the gradients."""
        self._enabled = self._control.size > 1

    def forget(self) -> None:
        self._totals: dict[int, torch.Tensor] = {}
        """Of this rank's own gradients, by reduction."""
        self._score: torch.Tensor | None = None
        self._bad_shards: list[tuple[int, int, int]] = []
        """Reduction, bucket and owner."""
        self._blamed: set[int] = set()
        self._looked_at = self.reductions

    def blame(self, rank: int) -> None:
        """From a collective that has seen that rank's own values."""
        self._blamed.add(rank)

    def note_local(self, bucket: torch.Tensor) -> None:
        if self._enabled:
            self._sums.append(bucket.sum(dtype=torch.float32 if bucket.itemsize < 4 else None))

    def end_reduction(self, carries_on: bool) -> None:
        """`carries_on`: the next one sends this one's result again. If not, all count as the same."""
        self.reductions += 1
        if self._sums:
            key = self.reductions if carries_on else 0
            earlier = [self._totals[key]] if key in self._totals else []
            self._totals[key] = torch.stack(self._sums + earlier).sum()
            self._sums, self._score = [], None

    def look_at_shards(self, buckets: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Where the other ranks' shards keep this rank's values, nothing had to be measured beforehand."""
        for index, flat in buckets if self._enabled and self._looked_at != self.reductions else ():
            shards = enumerate(flat.tensor_split(self._control.size))
            self._bad_shards += [
                (self.reductions, index, k) for k, part in shards if not part.sum().isfinite()
            ]
        self._looked_at = self.reductions

    def own_score(self, like: torch.Tensor) -> torch.Tensor:
        """Without waiting for the device: the earlier this rank's gradients went bad, the higher."""
        if self._score is None:
            totals = list(self._totals.values()) or [torch.zeros_like(like)]
            self._score = torch.stack(totals).cumsum(0).mul_(0).isnan().sum(dtype=like.dtype)
        return self._score

    def scores(self) -> list[bool]:
        """For each rank, whether it is to blame. Called by all CPU ranks together."""
        own = [(reduction, 0, -1) for reduction, total in self._totals.items() if not total.isfinite()]
        rows, seen = zip(
            *self._control.gather_json([self._bad_shards + own, list(self._blamed)]), strict=True
        )
        found = [(rank, *entry) for rank, row in enumerate(rows) for entry in row]
        first = min((reduction for _, reduction, _, _ in found), default=None)
        found = [entry for entry in found if entry[1] == first]  # later ones only carry it on
        # An owner's shard holds the sum, so it counts against the owner only if nobody else's explains it.
        explained = {(bucket, owner) for rank, _, bucket, owner in found if rank != owner}
        blamed = {
            rank for rank, _, bucket, owner in found if rank != owner or (bucket, owner) not in explained
        }
        return [rank in blamed.union(*seen) for rank in range(len(rows))]
