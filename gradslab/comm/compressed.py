"""Compressed reduction on accelerators: exact inside each host, and one narrow copy between hosts.

In each host one rank, the shard's proxy, stands for each rank's shard. In its own host that is its owner.

1. A host's ranks send each shard to its proxy, which adds them in fp32.
2. The proxies encode their sums for the owner, which adds those in fp32. A reduce-scatter ends here.
3. The owner encodes the total for its proxies.
4. They pass that message on inside their hosts, and every rank decodes the same bytes.

Each phase is one all-to-all on the model's own communicator, and a fixed number of kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradslab.comm.backend import BackendCollective
from gradslab.comm.channel import Channel
from gradslab.comm.codecs import BLOCK, ENCODED_TYPES, Codec
from gradslab.comm.protocol import Work
from gradslab.comm.stream import SideStream
from gradslab.tensors import round_up

CHUNK_ELEMENTS = 1 << 25
"""Bounds the temporaries. Only a bucket with one very large parameter is longer."""


class Routes(NamedTuple):
    """One rank's part. The last four count the rows that it swaps with each rank."""

    held: list[int]
    """The shards that it is the proxy of: those of other hosts in order, then its own."""
    by_proxy: list[int]
    """`held` of each rank of its host, end to end."""
    local_proxies: list[int]
    local_ranks: list[int]
    owners: list[int]
    own_proxies: list[int]


def plan_routes(hosts: Sequence[Sequence[int]], rank: int) -> Routes:
    """Hosts may be of any sizes. Between equal ones, each device talks to those at its own position."""
    position = {member: index for host in hosts for index, member in enumerate(host)}
    here, everyone = next(host for host in hosts if rank in host), range(len(position))
    held: dict[int, list[int]] = {member: [] for member in here}
    for shard in sorted(everyone, key=held.__contains__):
        held[here[position[shard] % len(here)]].append(shard)
    proxies = {host[position[rank] % len(host)] for host in hosts if host is not here}
    owners = set(held[rank][:-1])
    return Routes(
        held[rank],
        [shard for member in here for shard in held[member]],
        [len(held.get(peer, ())) for peer in everyone],
        [len(held[rank]) * (peer in held) for peer in everyone],
        [int(peer in owners) for peer in everyone],
        [int(peer in proxies) for peer in everyone],
    )


class CompressedCollective(BackendCollective):
    """Gathers, and types that have no encoding, are left to the back end. Built by all ranks together."""

    lossy = True

    def __init__(self, channel: Channel, hosts: Sequence[Sequence[int]], codec: Codec) -> None:
        super().__init__(channel)
        if len(hosts) == 1:  # then the link to spare is the one between the devices
            hosts = [[rank] for rank in hosts[0]]
        self._shares_hosts = len(hosts) < channel.size
        self.name = "hierarchical" if self._shares_hosts else "all-to-all"
        self.wants_residual = codec.uses_residual
        self._codec, self._side = codec, SideStream(channel.device)
        self._routes = routes = plan_routes(hosts, channel.rank)
        by_rank = sorted(range(channel.size), key=routes.by_proxy.__getitem__)
        self._held, self._by_proxy, self._by_rank = (
            torch.tensor(order, device=channel.device) for order in (routes.held, routes.by_proxy, by_rank)
        )

    def _reduce(
        self, tensor: torch.Tensor, scale: float, residual: torch.Tensor | None, gather: bool
    ) -> Work:
        if tensor.dtype not in ENCODED_TYPES:
            return super()._reduce(tensor, scale, residual, gather)
        ranks = self._channel.size
        width = round_up(max(CHUNK_ELEMENTS // ranks, 1), BLOCK)

        def reduce() -> None:
            shards, errors = _Rows(tensor, ranks), None if residual is None else _Rows(residual, ranks)
            for start in range(0, shards.rows.shape[1], width):
                columns = slice(None), slice(start, start + width)
                self._reduce_rows(
                    shards.rows[columns], scale, errors.rows[columns] if errors else None, gather
                )
            for each in filter(None, (shards, errors)):
                each.put_back()

        return self._side.run(reduce, (tensor, residual, self._held, self._by_proxy, self._by_rank))

    def _reduce_rows(
        self, shards: torch.Tensor, scale: float, residuals: torch.Tensor | None, gather: bool
    ) -> None:
        codec, routes, width = self._codec, self._routes, shards.shape[1]
        sums = shards.index_select(0, self._by_proxy)
        if self._shares_hosts:
            copies = self._swap(sums, routes.local_proxies, routes.local_ranks)
            sums = copies.view(-1, len(routes.held), width).sum(0, dtype=torch.float32)
        sums = sums.float()
        errors = None if residuals is None else residuals.index_select(0, self._held)

        messages = codec.encode(sums[:-1], None if errors is None else errors[:-1])
        self.bytes_sent += messages.nbytes
        arrived = self._swap(messages, routes.owners, routes.own_proxies)
        codec.decode_sum(arrived, total := sums[-1], add=True)
        if gather:
            own = codec.encode(total, None if errors is None else errors[-1])
            self.bytes_sent += arrived.nbytes
            messages = self._swap(own.expand_as(arrived), routes.own_proxies, routes.owners)
            messages = torch.cat([messages, own[None]])
            if self._shares_hosts:
                copies = messages.expand(sum(routes.local_ranks) // len(messages), -1, -1)
                messages = self._swap(copies, routes.local_ranks, routes.local_proxies)
            codec.decode_sum(messages.index_select(0, self._by_rank)[None], shards, scale)
        else:
            torch.mul(total, scale, out=shards[self._channel.rank])
        if residuals is not None and errors is not None:
            residuals.index_copy_(0, self._held, errors)

    def _swap(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived, rows = rows.new_empty(sum(received), rows.shape[-1]), rows.contiguous()
        self._channel.all_to_all(arrived, rows.view(-1, rows.shape[-1]), received, sent).wait()
        return arrived


class _Rows:
    """A flat tensor's shards as rows of one even length: a view if they are that already, else a copy."""

    def __init__(self, flat: torch.Tensor, ranks: int) -> None:
        short, longer = divmod(flat.numel(), ranks)
        self._copied: list[tuple[torch.Tensor, torch.Tensor]] = []
        if not longer and short % 2 == 0:
            self.rows = flat.view(ranks, short)
            return
        self.rows, edge = flat.new_zeros(ranks, round_up(short + 1, 2)), longer * (short + 1)
        self._copied = [
            (flat[:edge].view(longer, short + 1), self.rows[:longer, : short + 1]),
            (flat[edge:].view(ranks - longer, short), self.rows[longer:, :short]),
        ]
        for original, copy in self._copied:
            copy.copy_(original)

    def put_back(self) -> None:
        for original, copy in self._copied:
            original.copy_(copy)
