"""Which collective, and which bucket size, suit the ranks at hand."""

import math
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from gradslab.bucket_sizes import DEVICE_BUCKET_MB, untimed_bucket_mb
from gradslab.comm.backend import BackendCollective
from gradslab.comm.channel import Channel
from gradslab.comm.compressed import CompressedCollective
from gradslab.comm.control import Control
from gradslab.comm.fused import fastest_codec
from gradslab.comm.grouped import GroupedCollective
from gradslab.comm.hierarchical import HierarchicalCollective
from gradslab.comm.protocol import Collective, Solo
from gradslab.comm.ring import RingCollective
from gradslab.comm.shm.collective import ShmCollective
from gradslab.comm.shm.sockets import SharedMemoryUnavailable
from gradslab.errors import UsageError

COLLECTIVES = ("auto", "backend", "ring", "shm", "hierarchical")
MIB = 1 << 20


def _best(control: Control, channel: Channel, compressed: bool) -> str:
    if not channel.is_gloo or channel.device.type != "cpu":
        return "backend"
    if len(control.hosts) == 1:
        return "ring" if compressed else "shm"
    return "ring" if len(control.hosts) == control.size else "hierarchical"


def choose_collective(
    name: str, compression: str | None, control: Control, channel: Channel, timeout: timedelta
) -> tuple[Collective, str]:
    """The collective, and why it is not the expected one (else ""). Called by all ranks together."""
    codec, note = fastest_codec(compression, channel.device) if compression else None, ""
    if name == "auto":
        name = _best(control, channel, codec is not None)
    if codec is not None and channel.device.type != "cpu" and not channel.is_gloo:
        return CompressedCollective(channel, control.hosts, codec), note
    if name in ("shm", "hierarchical"):
        try:
            if channel.device.type != "cpu":
                raise SharedMemoryUnavailable(f"the model is on {channel.device.type}")
            if name == "shm" and len(control.hosts) > 1:
                raise SharedMemoryUnavailable(f"the ranks are on {len(control.hosts)} hosts")
            if codec is not None and len(control.hosts) == 1:
                warnings.warn(
                    f"{name} on one host has no wire to compress: gradients stay exact.", stacklevel=2
                )
                codec = None
            if name == "shm":
                return ShmCollective(control, timeout), note
            return HierarchicalCollective(control, channel, codec, timeout), note
        except SharedMemoryUnavailable as reason:
            name = "ring" if channel.is_gloo and channel.device.type == "cpu" else "backend"
            note = f"no shared memory: {reason}"
            warnings.warn(f"All ranks fall back to the {name} collective ({note}).", stacklevel=2)
    if name == "backend" and codec is None:
        return BackendCollective(channel), note
    if channel.is_gloo and channel.device.type != "cpu":
        raise UsageError(
            f"The ring and compression need send and receive, which gloo lacks on {channel.device.type}. "
            "Use the device's own back end, or collective='backend' without compression."
        )
    if name == "backend":
        note = "the back end's own all-reduce cannot sum narrow values in fp32"
    return RingCollective(channel, codec), note


def ranks_in_group(wanted: int | str | None, hosts: list[list[int]]) -> int:
    """What `shard_group_size` comes to."""
    ranks = [rank for host in hosts for rank in host]
    if wanted == "host":
        if len(set(map(len, hosts))) > 1 or ranks != sorted(ranks):
            raise UsageError(
                f"shard_group_size='host' needs equally many consecutive ranks on each host, but they have "
                f"{', '.join(map(str, hosts))}. Give a number, or None."
            )
        return len(hosts[0])
    if len(ranks) % int(wanted or 1):
        raise UsageError(f"shard_group_size is {wanted}. Give a divisor of the rank count, {len(ranks)}.")
    return int(wanted or len(ranks))


def choose_grouped(
    name: str, compression: str | None, size: int, control: Control, channel: Channel, timeout: timedelta
) -> tuple[Collective, str]:
    """As `choose_collective`, for groups of `size` ranks. Only what crosses between them is compressed."""
    codec = fastest_codec(compression, channel.device) if compression else None
    note, on_cpu = "", channel.device.type == "cpu"
    groups = tuple(range(first, first + size) for first in range(0, control.size, size))
    replicas = tuple(range(position, control.size, size) for position in range(size))
    group, position = divmod(control.rank, size)
    if channel.is_gloo and not on_cpu:
        raise UsageError(
            f"shard_group_size needs send and receive, which gloo lacks on {channel.device.type}. Use the "
            "device's own back end."
        )
    within: Collective | None = Solo() if size == 1 else None
    across: Collective
    if not channel.is_gloo and name != "ring" and control.size == dist.get_world_size():
        within, between = within or BackendCollective(channel.divided(groups)), channel.divided(replicas)
        apart = [[rank] for rank in range(len(groups))]
        across = CompressedCollective(between, apart, codec) if codec else BackendCollective(between)
        return GroupedCollective(within, across, position, size, channel.device), note
    local = all(any(set(each) <= set(host) for host in control.hosts) for each in groups)
    if within is None and on_cpu and local and name in ("auto", "shm", "hierarchical"):
        try:
            within = ShmCollective(control, timeout, groups[group])
        except SharedMemoryUnavailable as reason:
            note = f"no shared memory: {reason}"
            warnings.warn(f"All ranks fall back to the ring collective ({note}).", stacklevel=2)
    within = within or RingCollective(channel, None, groups[group])
    across = RingCollective(channel, codec, replicas[position])
    return GroupedCollective(within, across, position, size, channel.device), note


def describe_collective(collective: Collective, note: str, compression: str | None) -> str:
    wire = f", {compression} on the wire" if compression and collective.lossy else ""
    return collective.name + (f" ({note})" if note else "") + wire


def measure_link(control: Control, collective: Collective, device: torch.device) -> tuple[float, float]:
    """Seconds for an empty all-reduce, and bytes a second of a large one. The same on all ranks."""

    def seconds(size: int) -> float:
        tensor, timings = torch.zeros(size // 4, dtype=torch.float32, device=device), []
        for _ in range(3):
            start = time.perf_counter()
            control.wait(collective.all_reduce(tensor).wait)
            tensor[0].item()  # waits for the device
            timings.append(time.perf_counter() - start)
        return min(timings)

    timings = control.gather_json([seconds(64 * control.size), seconds(2 * MIB)])
    latency, large = (max(column) for column in zip(*timings, strict=True))
    return latency, 2 * MIB / max(large - latency, large / 10)


def bucket_mb_for_link(latency_s: float, bytes_per_s: float, model_bytes: int) -> float:
    """The power of two that about minimises the cost of many buckets plus the delay of one large one."""
    best = math.sqrt(model_bytes * latency_s * bytes_per_s) / MIB
    return 2.0 ** min(max(round(math.log2(max(best, 1e-9))), 0), 6)


def choose_bucket_mb(
    control: Control, collective: Collective, device: torch.device, model_bytes: int, pooled: bool = False
) -> float:
    """`pooled`: the buckets take turns in a few buffers, so that their size is memory."""
    if device.type != "cpu":
        timed = control.size > 1 and model_bytes > DEVICE_BUCKET_MB * MIB
        size = bucket_mb_for_link(*measure_link(control, collective, device), model_bytes) if timed else 0
        return max(size, DEVICE_BUCKET_MB)
    # On one host's CPUs there is no link, and a timing would make results differ from run to run.
    if len(control.hosts) == 1 or model_bytes <= 4 * MIB:
        return untimed_bucket_mb(device.type, pooled) if len(control.hosts) == 1 else 1.0
    return bucket_mb_for_link(*measure_link(control, collective, device), model_bytes)
