"""With shard_group_size or DTensors, several ranks hold a shard. They must agree, and one writes it."""

import zlib
from collections import defaultdict
from typing import Any

from gradslab.agreement import name_ranks, some
from gradslab.checkpoint.chunks import Chunk
from gradslab.ddp.checksums import checksums
from gradslab.errors import ReplicaError


def describe(chunks: list[Chunk]) -> list[Any]:
    sums = checksums([chunk.data for chunk in chunks])
    return [
        (chunk.key, chunk.start, len(chunk.data), checksum)
        for chunk, checksum in zip(chunks, sums, strict=True)
    ]


def to_write(
    chunks: list[Chunk], described: list[list[Any]], rank: int, drifted: list[str], remedy: str
) -> list[Chunk]:
    """This rank's part of `chunks`, given what every rank has said of its own.

    Tensor-parallel ranks may shard a replicated parameter's state in different places. Such shards cannot be
    compared, so they are joined only if no weights have `drifted`.
    """
    holders: dict[tuple[str, int, int], dict[int, int]] = defaultdict(dict)
    for holder, row in enumerate(described):
        for key, start, length, checksum in row:
            holders[key, start, length][holder] = checksum
    covered: dict[str, int] = defaultdict(int)
    skipped: dict[tuple[str, int, int], int] = {}
    for (key, start, length), sums in sorted(holders.items(), key=lambda each: (each[0][1], -each[0][2])):
        if len(set(sums.values())) > 1:
            raise ReplicaError(f"The replicas on {name_ranks(sums)} differ in their shard of {key}. {remedy}")
        if covered[key] > start and drifted:
            raise ReplicaError(
                f"The ranks differ in {some(drifted)}, and their shards of {key} cannot be stored by rank. "
                "Nothing was saved. Make the replicated weights equal, or pass shard=False."
            )
        ranks, skip = list(sums), max(covered[key] - start, 0)
        if ranks[zlib.crc32(key.encode()) % len(ranks)] == rank and skip < max(length, 1):
            skipped[key, start, length] = skip
        covered[key] = max(covered[key], start + length)
    return [
        chunk._replace(start=chunk.start + skip, data=chunk.data[skip:])
        for chunk in chunks
        if (skip := skipped.get((chunk.key, chunk.start, len(chunk.data)), -1)) >= 0
    ]
