"""Reduce-scatter and all-gather over send and receive, pipelined in chunks."""

import threading
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import torch

from gradslab.comm.channel import Channel, Transfer
from gradslab.comm.codecs import ENCODED_TYPES, Codec
from gradslab.comm.sparse import Packed, blocks_in_use

Part = list[torch.Tensor]
"""The chunks that one member owns."""

CHUNK_ELEMENTS = 1 << 19
_DEVICE_CHUNK_ELEMENTS = 1 << 25
"""On an accelerator each chunk costs launches, and the back end pipelines a transfer itself."""
_WORTH_PACKING = 0.75
"""With a larger share of the blocks in use, there is too little to save for two more copies."""


def chunked(*tensors: torch.Tensor, codec: Codec | None = None) -> Part:
    """A message costs the same Python whatever its size, so int8's are as long as exact ones."""
    on_cpu = CHUNK_ELEMENTS * (4 if codec is not None and codec.uses_residual else 1)
    split = (t.split(on_cpu if t.is_cpu else _DEVICE_CHUNK_ELEMENTS) for t in tensors if t.numel())
    return [chunk for chunks in split for chunk in chunks]


def _wait(handles: Sequence[Any]) -> None:
    for handle in handles:
        handle.wait()


class RingAlgorithms:
    """Algorithms among `members`, some or all of a channel's ranks. Part k belongs to member k."""

    def __init__(self, channel: Channel, members: Sequence[int], codec: Codec | None) -> None:
        self._channel, self._members, self.codec = channel, list(members), codec
        self._me = self._members.index(channel.rank)
        self._counting = threading.Lock()
        self.bytes_sent = 0

    def reduce(
        self, parts: list[Part], scale: float, residuals: list[Part] | None, gather: bool, tag: int
    ) -> None:
        """Leave the scaled sum of each part with its owner, and with `gather` with everyone."""
        dtype = next((chunk.dtype for part in parts for chunk in part), None)
        if self.codec is not None and dtype in ENCODED_TYPES:
            if gather and len(parts) == 2:
                self._swap_encoded(self.codec, parts, scale, residuals, tag)
            else:
                self._reduce_encoded(self.codec, parts, scale, residuals, gather, tag)
            return
        # An fp16 sum could overflow where the mean does not, and a lone member takes no step to scale in.
        if dtype == torch.float16 or len(parts) == 1:
            for chunk in (chunk for part in parts for chunk in part):
                chunk.mul_(scale)
            scale = 1.0
        self._ring_steps(parts, scale, range((len(parts) - 1) * (2 if gather else 1)), tag)

    def reduce_sparse(
        self, parts: list[Part], scale: float, residuals: list[Part] | None, gather: bool, tag: int
    ) -> None:
        """As `reduce`, after the members have agreed on the blocks that any of them has values in."""
        in_use = [blocks_in_use(part) for part in parts]
        self._ring_steps([chunked(flags) for flags in in_use], 1.0, range(2 * len(parts) - 2), tag)
        if sum(int(flags.count_nonzero()) for flags in in_use) > _WORTH_PACKING * sum(map(len, in_use)):
            self.reduce(parts, scale, residuals, gather, tag)
            return
        values, errors = list(map(Packed, parts, in_use)), list(map(Packed, residuals or (), in_use))
        packed_parts, packed_residuals = (
            [chunked(*p.tensors, codec=self.codec) for p in each] for each in (values, errors)
        )
        self.reduce(packed_parts, scale, packed_residuals or None, gather, tag)
        for packed in values + errors:
            packed.put_back()

    def gather(self, parts: list[Part], tag: int) -> None:
        self._ring_steps(parts, 1.0, range(len(parts) - 1, 2 * len(parts) - 2), tag)

    def _swap(
        self, sends: list[Transfer], receives: list[Transfer], tag: int, sending: list[Any]
    ) -> list[Any]:
        with self._counting:
            self.bytes_sent += sum(tensor.nbytes for tensor, _ in sends)
        sent, arriving = self._channel.swap(sends, receives, tag)
        sending.extend(sent)
        return arriving

    def _ring_steps(self, parts: list[Part], scale: float, steps: range, tag: int) -> None:
        """The ring: n - 1 steps that add, then n - 1 that copy. A chunk moves on as soon as it is in."""
        count, me = len(parts), self._me
        after, before = self._members[(me + 1) % count], self._members[me - 1]
        sending: list[Any] = []

        def start(step: int, index: int) -> tuple[list[Any], Part, Part]:
            outgoing = parts[(me - step - 1) % count][index : index + 1]
            target = parts[(me - step - 2) % count][index : index + 1]
            incoming = [torch.empty_like(chunk) for chunk in target] if step < count - 1 else target
            handles = self._swap(
                [(c, after) for c in outgoing], [(c, before) for c in incoming], tag, sending
            )
            return handles, target, incoming

        pending = [start(steps[0], index) for index in range(max(map(len, parts)))] if steps else []
        for step in steps:
            for index, (handles, target, incoming) in enumerate(pending):
                _wait(handles)
                if target and step < count - 1:
                    target[0].add_(incoming[0])
                    if step == count - 2 and scale != 1:
                        target[0].mul_(scale)
                if step + 1 in steps:
                    pending[index] = start(step + 1, index)
        _wait(sending)

    def _swap_encoded(
        self, codec: Codec, parts: list[Part], scale: float, residuals: list[Part] | None, tag: int
    ) -> None:
        """Two members swap all their values: as many bytes as by way of owners, and half the steps."""
        peer, arriving = self._members[1 - self._me], []
        sending: list[Any] = []
        for chunk, residual in zip_longest(chain(*parts), chain(*residuals or ())):
            both = chunk.new_empty(2, codec.size(chunk.numel()), dtype=torch.uint8)
            own, theirs = both[self._me], both[1 - self._me]
            own.copy_(codec.encode(chunk.float(), residual))
            arriving.append((self._swap([(own, peer)], [(theirs, peer)], tag, sending), both, chunk))
        for handles, both, chunk in arriving:
            _wait(handles)
            codec.decode_sum(both, chunk, scale)
        _wait(sending)

    def _reduce_encoded(
        self,
        codec: Codec,
        parts: list[Part],
        scale: float,
        residuals: list[Part] | None,
        gather: bool,
        tag: int,
    ) -> None:
        """Each chunk goes straight to its owner, so it is rounded once each way, not at each hop."""
        me, members = self._me, self._members
        peers = [k for k in range(len(members)) if k != me]
        rows = list(zip_longest(*parts))
        sending: list[Any] = []

        def encode(owner: int, index: int, values: torch.Tensor) -> torch.Tensor:
            return codec.encode(values.float(), residuals[owner][index] if residuals else None)

        def room(chunk: torch.Tensor, senders: int) -> torch.Tensor:
            return chunk.new_empty(senders, codec.size(chunk.numel()), dtype=torch.uint8)

        scattering = []
        for index, row in enumerate(rows):
            sends = [(encode(k, index, row[k]), members[k]) for k in peers if row[k] is not None]
            arrived = None if row[me] is None else room(row[me], len(peers))
            receives = [] if arrived is None else [(arrived[n], members[k]) for n, k in enumerate(peers)]
            scattering.append((self._swap(sends, receives, tag, sending), arrived))
        gathering = []
        for index, (row, (handles, arrived)) in enumerate(zip(rows, scattering, strict=True)):
            _wait(handles)
            own, sends = row[me], []
            if arrived is not None and gather:
                codec.decode_sum(arrived, total := own.float(), add=True)
                # The owner keeps what the others will decode, not its better sum.
                codec.decode_sum((message := encode(me, index, total))[None], own, scale)
                sends = [(message, members[k]) for k in peers]
            elif arrived is not None:
                codec.decode_sum(arrived, own, scale, add=True)
            if gather:
                targets = [(row[k], room(row[k], 1), members[k]) for k in peers if row[k] is not None]
                receives = [(message[0], peer) for _, message, peer in targets]
                gathering.append((self._swap(sends, receives, tag, sending), targets))
        for handles, targets in gathering:
            _wait(handles)
            for chunk, message, _ in targets:
                codec.decode_sum(message, chunk, scale)
        _wait(sending)
