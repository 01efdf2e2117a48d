"""Predicts a step's time on hosts that one does not have, by playing its buckets over an ideal link."""

from dataclasses import dataclass

from gradslab.bucket_sizes import DEVICE_BUCKET_MB
from gradslab.comm.choose import MIB, bucket_mb_for_link
from gradslab.comm.codecs import CODECS
from gradslab.comm.topology import schedule
from gradslab.diloco.prediction import between_replicas, exposed_per_step
from gradslab.diloco.settings import Schedule
from gradslab.errors import UsageError

_PAYLOAD_SHARE = 1448 / 1514
"""Of an Ethernet frame, under TCP."""
_CPU_EXCHANGES = 4
"""The most status exchanges in a step. Accelerators make one, and two tiny all-gathers for the norm."""


@dataclass(frozen=True)
class Prediction:
    step_s: float
    exposed_s: float
    """The part of the step spent waiting for the network."""
    bytes_per_host: int
    """Sent by each host in a step."""


def predict_step(
    parameters: int,
    gradient_bytes_per_parameter: int,
    forward_s: float,
    backward_s: float,
    optimizer_s: float,
    hosts: int,
    ranks_per_host: int,
    bandwidth_gbit: float,
    latency_ms: float,
    sharded: bool,
    compression: str | None = None,
    micro_batches: int = 1,
    *,
    weight_bytes_per_parameter: int | None = None,
    edge_share: float = 0.0,
    edge_density: float = 1.0,
    cpu_s_per_gb: float = 0.0,
    accelerator: bool = False,
    sharding_strategy: str | None = None,
    shard_group_size: int | None = None,
    diloco_interval: int | None = None,
    diloco_replica_size: int | None = None,
    diloco_fragments: int | None = None,
    diloco_delay: int | None = None,
) -> Prediction:
    """`forward_s` and `backward_s` are one micro-batch's on a lone rank; `optimizer_s` is unsharded.

    `edge_share` is the share of the parameters, such as an input embedding, whose gradient comes at the very
    end of backward and whose weights forward needs at once. `edge_density` is the share of its rows that a
    step sends. `cpu_s_per_gb` is the computing time that a rank loses for each GB it sends and receives,
    where the network and the codec share its cores. With `accelerator`, NCCL or HCCL carries the data.
    With `sharded`, `sharding_strategy` and `shard_group_size` are LocalDDP's. With `diloco_interval`, the
    `diloco_` arguments and `compression` are DiLoCo's, and the result is the mean over an interval.
    """
    if hosts < 1 or ranks_per_host < 1 or not bandwidth_gbit > 0 or not latency_ms >= 0:
        raise UsageError(
            "A prediction needs at least one host and rank, a positive bandwidth and a latency of 0 or more."
        )
    ranks = hosts * ranks_per_host
    if diloco_interval is not None:
        turns = Schedule.checked(diloco_interval, diloco_fragments, diloco_delay)
        size = diloco_replica_size or (ranks_per_host if hosts > 1 else 1)
        if size < 1 or ranks % size or max(size, ranks_per_host) % min(size, ranks_per_host):
            raise UsageError(
                f"Cannot predict replicas of {size} ranks on {hosts} host(s) of {ranks_per_host}. Give a "
                "divisor of a host's ranks, or a whole number of hosts that divides them."
            )
        inner = predict_step(
            *(parameters, gradient_bytes_per_parameter, forward_s, backward_s, optimizer_s),
            *(max(size // ranks_per_host, 1), min(size, ranks_per_host), bandwidth_gbit, latency_ms),
            *(sharded, None, micro_batches),
            weight_bytes_per_parameter=weight_bytes_per_parameter,
            edge_share=edge_share,
            edge_density=edge_density,
            cpu_s_per_gb=cpu_s_per_gb,
            accelerator=accelerator,
            sharding_strategy=sharding_strategy,
            shard_group_size=shard_group_size,
        )
        wire_bytes = CODECS[compression].size(parameters) if compression else 4 * parameters
        sent, hops = between_replicas(wire_bytes, ranks // size, size, ranks_per_host, bool(compression))
        transfer_s = sent / turns.fragments / (bandwidth_gbit * 1e9 / 8 * _PAYLOAD_SHARE)
        lost_s = sent / turns.interval * cpu_s_per_gb / 1e9
        lost_s += exposed_per_step(turns, inner.step_s + lost_s, transfer_s, hops * latency_ms / 1e3)
        total = inner.bytes_per_host + round(sent / turns.interval)
        return Prediction(inner.step_s + lost_s, inner.exposed_s + lost_s, total)
    sharded = sharded and ranks > 1
    owners = (shard_group_size or ranks) if sharded else 1
    update_s = optimizer_s / owners
    compute_s = micro_batches * (forward_s + backward_s) + update_s
    if hosts == 1:
        return Prediction(compute_s, 0.0, 0)
    rate, latency_s = bandwidth_gbit * 1e9 / 8 * _PAYLOAD_SHARE, latency_ms / 1e3
    # gradslab's collectives go among the hosts. The back end's ring goes through every rank.
    exact_share = (ranks - 1) / ranks if accelerator else (hosts - 1) / hosts
    share = (hosts - 1) / hosts if compression else exact_share
    gradient_bytes = parameters * gradient_bytes_per_parameter
    wire_bytes = CODECS[compression].size(parameters) if compression else gradient_bytes
    sent_share = 1 - edge_share * (1 - edge_density)
    # Groups are replicas of each other. Within a host, their gathers cross no link.
    group_hosts = max(owners // ranks_per_host, 1)
    across = 1.0 if owners == ranks else (1 - 1 / group_hosts) / exact_share
    reduced = wire_bytes * sent_share * share * (2 - across)
    weight_bytes = parameters * (weight_bytes_per_parameter or gradient_bytes_per_parameter)
    gathered = weight_bytes * exact_share * across
    # One pass round the ring. Chunks are pipelined, so a bucket pays it once however long it is.
    ring_s = (hosts - 1) * latency_s
    pass_s = latency_s if compression else ring_s  # compressed chunks go straight to their owners
    bucket_mb = bucket_mb_for_link(2 * pass_s, rate / (2 * share), gradient_bytes)
    buckets = max(1, round(gradient_bytes / MIB / max(bucket_mb, DEVICE_BUCKET_MB * accelerator)))
    # Rank 0 takes part in every hop of a status exchange.
    hops = sum(max(hop.send_to + hop.receive_from) >= ranks_per_host for hop in schedule(0, ranks))
    control_s = hops * latency_s + 2 * ring_s if accelerator else _CPU_EXCHANGES * hops * latency_s
    weights_too = sharded and sharding_strategy == "optim_grads_params"
    reductions = micro_batches if weights_too or (sharded and sharding_strategy == "optim_grads") else 1
    gathers = micro_batches if weights_too else 1
    step_s = (micro_batches - reductions) * backward_s + (micro_batches - gathers) * forward_s + control_s
    in_backward, late_share = reduced + gathered * weights_too, edge_share * edge_density / sent_share
    for times, work_s, sent, delay_s, edge in (
        (reductions, backward_s, in_backward, (2 - sharded) * pass_s, late_share),
        (gathers, forward_s + update_s / gathers, gathered, sharded * ring_s, edge_share),
    ):
        step_s += times * _overlapped(work_s + sent * cpu_s_per_gb / 1e9, sent / rate, delay_s, buckets, edge)
    return Prediction(step_s, step_s - compute_s, round(reductions * in_backward + gathers * gathered))


def _overlapped(work_s: float, transfer_s: float, delay_s: float, buckets: int, edge_share: float) -> float:
    """Time until both end, when buckets come evenly through the work and the edge comes with its end."""
    free_at = 0.0
    for bucket in range(1, buckets + 1):
        free_at = max(free_at, work_s * bucket / buckets) + transfer_s * (1 - edge_share) / buckets + delay_s
    return free_at + transfer_s * edge_share
