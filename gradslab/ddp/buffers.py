"""Broadcasts all of a module's buffers at the start of a forward, as torch's DDP does."""

import zlib

from torch import nn

from gradslab.ddp.consistency import first_difference
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.status import SyncPoint
from gradslab.ddp.structure import describe, replicated_buffers
from gradslab.errors import ReplicaError


def share_buffers(module: nn.Module, reducer: BucketReducer, source: int) -> None:
    """Called by all ranks. They meet first, since a broadcast that one of them misses would hang."""
    named = replicated_buffers(module)
    kinds = zlib.crc32(str([(buffer.shape, buffer.dtype) for buffer in named.values()]).encode())
    if reducer.exchange(SyncPoint.BUFFERS, kinds).differ("value"):
        lines = [f"{name} is {describe(buffer)}" for name, buffer in named.items()]
        raise ReplicaError(
            f"A buffer of the model differs between the ranks ({first_difference(reducer.control, lines)}). "
            "Put caches on DDP's ignore list, or pass broadcast_buffers=False."
        )
    if reducer.channel is not None:
        reducer.channel.broadcast(list(named.values()), source)
