"""Chooses a model's collective, gradient store and reducer by its options. All ranks call these together."""

import sys
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

import torch
from torch import nn

from gradslab.bucket_sizes import untimed_bucket_mb
from gradslab.comm import choose
from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.comm.protocol import Collective, Solo
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.frozen import share_frozen
from gradslab.ddp.layout import EvenSlices
from gradslab.ddp.meta.start import Start
from gradslab.ddp.options import Options
from gradslab.ddp.pooled_queue import PooledQueue
from gradslab.ddp.pooled_store import PooledStore
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.replicas import ReplicaWatch
from gradslab.ddp.sharded.params import ShardedParams, agree_on_units
from gradslab.ddp.sharded.units import Division
from gradslab.ddp.sharding_reducer import ShardingReducer
from gradslab.ddp.status import union
from gradslab.ddp.store import GradStore, PerParameterStore
from gradslab.ddp.structure import (
    Structure,
    averaged_parameters,
    lookup_tables,
    rank_local_parameters,
    sparse_tables,
)
from gradslab.runtime import as_timeout, group_device


class Connection(NamedTuple):
    device: torch.device
    timeout: timedelta
    channel: Channel | None
    collective: Collective
    note: str
    """Why the collective is not the expected one, if it is not."""


class Parts(NamedTuple):
    reducer: BucketReducer
    shards: ShardedParams | None
    bucket_cap_mb: float
    cap_bytes: int


def connect(options: Options, control: Control, device: torch.device | None) -> Connection:
    device = device or (group_device(control.group) if control.size > 1 else torch.device("cpu"))
    timeout = control.timeout if options.timeout is None else as_timeout(options.timeout)
    group_size = choose.ranks_in_group(options.shard_group_size, control.hosts) if control.size > 1 else 1
    channel = Channel(control, device, timeout) if control.size > 1 else None
    name, compression = options.collective, options.compression
    if isinstance(name, Collective):
        chosen = name, ""
    elif channel is None:
        chosen = Solo(), ""
    elif group_size < control.size:
        chosen = choose.choose_grouped(name, compression, group_size, control, channel, timeout)
    else:
        chosen = choose.choose_collective(name, compression, control, channel, timeout)
    return Connection(device, timeout, channel, *chosen)


def _choose_cap_mb(
    options: Options, control: Control, connection: Connection, trained: list[nn.Parameter], pooled: bool
) -> float:
    if options.bucket_cap_mb:
        return options.bucket_cap_mb
    if pooled and options.shards_weights:  # Nothing is timed, so that a model's units are always the same.
        return untimed_bucket_mb(connection.device.type, shards_gradients=True, shards_weights=True)
    least = 4 if options.accumulate_allreduce_grads_in_fp32 else 1
    size = sum(parameter.numel() * max(parameter.itemsize, least) for parameter in trained)
    return choose.choose_bucket_mb(control, connection.collective, connection.device, size, pooled)


def _make_store(
    named: dict[str, nn.Parameter],
    options: Options,
    control: Control,
    collective: Collective,
    units: Division | None,
    sparse: list[int],
) -> GradStore:
    widen = options.accumulate_allreduce_grads_in_fp32
    if options.shards_gradients and control.size > 1:
        ownership = EvenSlices.in_groups(control.rank, control.size, collective.group_size)
        return PooledStore(named, ownership, widen, sparse, collective, units.groups if units else None)
    if options.use_contiguous_buffers:
        store = FlatStore(named, control.size, widen, sparse, collective)
        if options.frees_kept_gradients:
            store.watch_kept()
        return store
    return PerParameterStore(named, control.size, widen, sparse)


def assemble(
    module: nn.Module,
    options: Options,
    coordinator: Coordinator,
    connection: Connection,
    start: Start,
    handle: object,
) -> Parts:
    """Sharded weights keep `handle` alive."""
    control, (device, timeout, channel, collective, _) = coordinator.control, connection
    named, pooled = averaged_parameters(module), options.shards_gradients and control.size > 1
    parameters = list(named.values())
    mask = union(control.gather_json(bytes(p.requires_grad for p in parameters).hex()))
    cap_mb = _choose_cap_mb(options, control, connection, list(compress(parameters, mask)), pooled)
    cap_bytes, units = int(min(cap_mb * choose.MIB, sys.maxsize)), None
    if pooled and options.shards_weights and named:
        units = agree_on_units(module, named, mask, cap_bytes, options.bucket_cap_mb is not None, control)
    else:
        start.fill_rest()
    if pooled and units is None:
        frozen = [parameter for parameter, trains in zip(parameters, mask, strict=True) if not trains]
        share_frozen(frozen, collective.within_group, control)
    sparse = sparse_tables(module, parameters) if units is None else []
    store = _make_store(named, options, control, collective, units, sparse)
    store.add_buckets([index for index, trains in enumerate(mask) if trains], cap_bytes)
    tables = set(control.gather_json(lookup_tables(module, store.parameters))[0])
    any_rank_local = any(control.gather_json(bool(rank_local_parameters(module))))
    reducer = (ShardingReducer if pooled else BucketReducer)(
        store,
        (PooledQueue if pooled else BucketQueue)(collective, control, device, tables),
        coordinator,
        Structure(module, named, units is not None, any_rank_local),
        ReplicaWatch(coordinator, module, store, device, options.replica_check_interval),
        channel,
        options,
        device,
        cap_bytes,
        timeout,
    )
    shards = None
    if units is not None and isinstance(reducer, ShardingReducer):
        shards = ShardedParams(module, units, reducer, coordinator, start.fill, timeout, handle)
    return Parts(reducer, shards, cap_mb, cap_bytes)
