"""Who talks to whom in a control exchange, as integer arithmetic.

Up to GROUP_SIZE ranks all talk to each other, in one hop. More are cut into groups of consecutive ranks,
which usually share a host. Each group's first rank collects its messages, those ranks combine theirs by
recursive doubling, and each hands the result back. What a rank holds always covers consecutive ranks.
"""

from typing import NamedTuple

GROUP_SIZE = 8


class Hop(NamedTuple):
    """One rank's part in one round. Every rank has the same number of rounds, some of them empty."""

    send_to: tuple[int, ...] = ()
    receive_from: tuple[int, ...] = ()
    final: bool = False
    """Whether what arrives is the result, rather than something to merge with this rank's own."""


def schedule(rank: int, size: int) -> list[Hop]:
    if size <= GROUP_SIZE:
        others = tuple(peer for peer in range(size) if peer != rank)
        return [Hop(others, others)] if others else []
    leaders = range(0, size, GROUP_SIZE)
    doublings = len(leaders).bit_length() - 1
    # Doubling needs a power of two, so the first few leaders pair up, and one of each pair acts for both.
    paired = leaders[: 2 * (len(leaders) - 2**doublings)]
    doubling = [*paired[::2], *leaders[len(paired) :]]

    first = rank - rank % GROUP_SIZE
    inward = [_collect(rank, range(first, min(first + GROUP_SIZE, size)))]
    if paired:
        first = rank - rank % (2 * GROUP_SIZE)
        inward.append(_collect(rank, range(first, size, GROUP_SIZE)[:2]) if rank in paired else Hop())
    across = [Hop()] * doublings
    if rank in doubling:
        partners = [(doubling[doubling.index(rank) ^ (1 << bit)],) for bit in range(doublings)]
        across = [Hop(partner, partner) for partner in partners]
    return inward + across + [Hop(hop.receive_from, hop.send_to, final=True) for hop in reversed(inward)]


def _collect(rank: int, members: range) -> Hop:
    return Hop(receive_from=tuple(members[1:])) if rank == members[0] else Hop(send_to=(members[0],))


def peers(hops: list[Hop]) -> list[int]:
    """In order of first use, which is an order in which all ranks can connect without deadlock."""
    return list(dict.fromkeys(peer for hop in hops for peer in hop.send_to + hop.receive_from))
