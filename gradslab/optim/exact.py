"""Reads and edits weights between steps, at the precision at which the optimizer keeps them."""

from collections.abc import Callable, Collection, Iterator

import torch

from gradslab.ddp.protocol import Gradients
from gradslab.optim.batches import Batch, ParamSegment
from gradslab.optim.segments import Segments
from gradslab.shards import Shard
from gradslab.tensors import flat_view

Visit = Callable[[int, Shard], None]


class ExactWeights:
    """This rank's elements of some parameters, which must have segments: masters, or else the weights."""

    def __init__(self, gradients: Gradients, segments: Segments, indices: Collection[int]) -> None:
        self._gradients, self._indices = gradients, indices
        self._batches = {
            batch: wanted
            for batch, each in segments.everything().items()
            if batch.owned and (wanted := [s for s in each if not s.run.members.keys().isdisjoint(indices)])
        }

    def _shards(self, segment: ParamSegment, flat: torch.Tensor) -> Iterator[tuple[int, Shard]]:
        for index, place in segment.run.members.items():
            if index in self._indices:
                yield index, Shard(flat[place], self._gradients.extent(index))

    def read(self, visit: Visit) -> None:
        if any(batch.master for batch in self._batches):
            self._gradients.refresh()
        for batch, segments in self._batches.items():
            masters = None if batch.master is None else batch.master.read(batch.weights())
            for segment in segments:
                values = segment.run.seen if masters is None else masters[segment.start :]
                with flat_view(values, writes=False) as flat:
                    for index, shard in self._shards(segment, flat):
                        visit(index, shard)

    def edit(self, visit: Visit) -> None:
        """Called by all ranks, after `begin_edit`. They all get the new weights."""
        by_stage: dict[int, list[Batch]] = {}
        for batch, segments in self._batches.items():
            by_stage.setdefault(segments[0].run.stage, []).append(batch)

        def update(stage: int) -> None:
            for batch in by_stage.get(stage, ()):
                self._edit(batch, self._batches[batch], visit)

        self._gradients.update_weights(self._indices.__contains__, update)

    def _edit(self, batch: Batch, segments: list[ParamSegment], visit: Visit) -> None:
        with batch.opened(segments, with_gradients=False):
            for segment in segments:
                with flat_view(segment.handle, writes=True) as flat:
                    for index, shard in self._shards(segment, flat):
                        visit(index, shard)
        torch.autograd.graph.increment_version([segment.run.weight for segment in segments])
