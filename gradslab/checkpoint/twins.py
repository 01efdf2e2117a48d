"""With shard_group_size, several ranks hold the same shard. They must agree, and one of them writes it."""

import zlib
from collections import defaultdict
from typing import Any

from gradslab.agreement import name_ranks
from gradslab.checkpoint.chunks import Chunk
from gradslab.ddp.checksums import checksums
from gradslab.errors import ReplicaError


def describe(chunks: list[Chunk]) -> list[Any]:
    sums = checksums([chunk.data for chunk in chunks])
    return [(chunk.key, chunk.start, checksum) for chunk, checksum in zip(chunks, sums, strict=True)]


def to_write(chunks: list[Chunk], described: list[list[Any]], rank: int, remedy: str) -> list[Chunk]:
    """This rank's part of `chunks`, given what every rank has said of its own."""
    holders: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
    for holder, row in enumerate(described):
        for key, start, checksum in row:
            holders[key, start][holder] = checksum
    for (key, _), sums in holders.items():
        if len(set(sums.values())) > 1:
            raise ReplicaError(f"The replicas on {name_ranks(sums)} differ in their shard of {key}. {remedy}")

    def writer(chunk: Chunk) -> int:
        ranks = list(holders[chunk.key, chunk.start])
        return ranks[zlib.crc32(chunk.key.encode()) % len(ranks)]

    return [chunk for chunk in chunks if writer(chunk) == rank]
