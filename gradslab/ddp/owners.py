"""Brings the slices of a parameter to one rank, for an optimizer that needs it whole, and back again."""

from operator import itemgetter

import torch

from gradslab import _torch
from gradslab.comm.channel import Channel, Transfer
from gradslab.comm.control import Control
from gradslab.ddp.layout import EvenSlices
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.shard_store import ShardStore

_TAG = 1 << 12
"""Beyond the ring's."""


class Owners:
    """The ranks that share one copy of the shards. Each is known by its position among them."""

    def __init__(self, store: ShardStore, params: ParamBuffer, channel: Channel, control: Control) -> None:
        self._store, self._params, self._channel, self._control = store, params, channel, control
        self.position, self.size = store.ownership.rank, store.ownership.ranks
        self.members = range(first := control.rank - self.position, first + self.size)
        self._slices: dict[int, list[slice]] = {}

    def slices(self, index: int) -> list[slice]:
        """The elements of a parameter that are stored at each position, in memory order."""
        if index not in self._slices:
            span, slot = self._store.bucket_of[index].span, self._store.slots[index]  # type: ignore[union-attr]
            first = slot.start - span.start
            parts = (EvenSlices(position, self.size).of_slot(span, slot) for position in range(self.size))
            self._slices[index] = [slice(part.start - first, part.stop - first) for part in parts]
        return self._slices[index]

    def shared_weight(self, index: int) -> torch.Tensor | None:
        """The flat weight, if the host stores it once and it needs no master. The same answer on all ranks.

        Its owner may update it in place once the gradient has arrived, since each rank has by then
        published its edits.
        """
        params, bucket, slot = self._params, self._store.bucket_of[index], self._store.slots[index]
        if bucket is None or not params.shared or params.is_gathered(bucket):
            return None
        weight, _ = params.part(bucket, slot.start - bucket.span.start, slot.stop - bucket.span.start)
        return weight if weight.itemsize >= 4 else None

    def exchange(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """Flat tensors of whole 32-bit words, each with its peer's position. Called by all ranks together.

        Those between two positions are paired in order. A device is not waited for, except over gloo.
        """
        own = [[t for t, peer in each if peer == self.position and len(t)] for each in (receives, sends)]
        _torch.copy_each(*own)
        sends, receives = (
            [(t, self.members[peer]) for t, peer in each if peer != self.position and len(t)]
            for each in (sends, receives)
        )
        self._control.wait(lambda: (self._swap if self._channel.is_gloo else self._pack)(sends, receives))

    def _swap(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """gloo sends from the host's memory only."""
        staged = [(t if t.is_cpu else torch.empty_like(t, device="cpu"), peer) for t, peer in receives]
        sending, arriving = self._channel.swap([(t.cpu(), peer) for t, peer in sends], staged, _TAG)
        for handle in arriving + sending:
            handle.wait()
        for (tensor, _), (arrived, _) in zip(receives, staged, strict=True):
            if arrived is not tensor:
                tensor.copy_(arrived)

    def _pack(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        """One all-to-all, which every rank launches, whatever it has to send."""
        channel = self._channel

        def by_rank(transfers: list[Transfer]) -> tuple[list[torch.Tensor], list[int]]:
            words = [(t.view(torch.int32), peer) for t, peer in sorted(transfers, key=itemgetter(1))]
            counts = [0] * channel.size
            for tensor, peer in words:
                counts[peer] += len(tensor)
            return [tensor for tensor, _ in words], counts

        (outgoing, sent), (incoming, received) = by_rank(sends), by_rank(receives)
        arrived = torch.empty(sum(received), dtype=torch.int32, device=channel.device)
        rows = torch.cat(outgoing) if outgoing else arrived.new_empty(0)
        channel.all_to_all(arrived, rows, received, sent).wait()
        _torch.copy_each(incoming, arrived.split(list(map(len, incoming))) if incoming else ())
