"""Gives all replicas the first one's weights. What is equal already does not cross the link."""

from collections.abc import Iterable

import torch

from gradslab.ddp.checksums import checksums
from gradslab.diloco.replicas import Replicas
from gradslab.diloco.weights import OwnWeights


def held_checksums(weights: OwnWeights, tensors: Iterable[torch.Tensor]) -> list[int]:
    flats = []
    for tensor in tensors:
        with weights.held(tensor) as shard:
            flats.append(shard.data)
    return checksums(flats)


@torch.no_grad()
def equalize(weights: OwnWeights, replicas: Replicas, buffers: bool) -> None:
    tensors = [*weights.parameters, *weights.frozen.values(), *(weights.buffers() if buffers else ())]
    rows = replicas.gather(held_checksums(weights, tensors))
    unlike = {
        number
        for rank, row in enumerate(rows)
        for number, checksum in enumerate(row)
        if checksum != rows[rank % replicas.size][number]
    }
    differing = [tensors[number] for number in sorted(unlike)]
    replicas.broadcast([tensor for tensor in differing if not weights.is_sharded(tensor)], 0)
    for parameter in filter(weights.is_sharded, differing):
        with weights.held(parameter) as shard:
            whole = shard.data.new_zeros(parameter.numel(), dtype=weights.dtype)
            own = whole[shard.extent.offset :][: shard.extent.length]
            if weights.is_first_holder(sharded=True):
                own.copy_(shard.data)
            replicas.wait(replicas.within.all_reduce(whole))
            replicas.broadcast([whole], 0)
            shard.data.copy_(own)
    if differing:
        weights.written()
