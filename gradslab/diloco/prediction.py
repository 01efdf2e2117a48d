"""How long DiLoCo's fragments hold a replica up on an ideal link."""

from gradslab.diloco.settings import Schedule

_INTERVALS = 4


def between_replicas(
    wire_bytes: int, replicas: int, size: int, ranks_per_host: int, compressed: bool
) -> tuple[float, int]:
    """The bytes that leave a host in an interval, and the hops of one fragment."""
    on_host, shards = max(ranks_per_host // size, 1), min(ranks_per_host / size, 1)
    if replicas == on_host:
        return 0.0, 0
    if compressed:  # straight to the owners and back
        return 2 * wire_bytes * shards * on_host * (replicas - on_host) / replicas, 2
    return 2 * wire_bytes * shards * (replicas - 1) / replicas, 2 * (replicas // on_host - 1)


def exposed_per_step(schedule: Schedule, step_s: float, transfer_s: float, latency_s: float) -> float:
    """`transfer_s` is the link's time for one fragment, and `latency_s` comes on top without using it."""
    interval, count = schedule.interval, schedule.fragments
    sends = [number * interval // count for number in range(1, _INTERVALS * count + 1)]
    # After a step, one fragment leaves before another is waited for.
    events = sorted([(step, False) for step in sends] + [(step + schedule.delay, True) for step in sends])
    waited = free_at = counted = 0.0
    arrivals: dict[int, float] = {}
    for step, waits in events:
        now = step * step_s + waited
        if not waits:
            free_at = max(free_at, now) + transfer_s
            arrivals[step + schedule.delay] = free_at + latency_s
            continue
        waited += (wait := max(arrivals[step] - now, 0.0))
        # The first intervals find the link idle, and the last has nothing behind it.
        counted += wait * ((_INTERVALS - 2) * interval < step <= (_INTERVALS - 1) * interval)
    return counted / interval
