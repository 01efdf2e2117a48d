"""The one or two flags most likely to speed a run up, ranked by the share of a step they could save."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradslab.report.runs import Run, number, table

_WORTH_SAYING = 0.03
_WORTH_DILOCO = 0.3
"""Of a step, spent waiting in spite of compression."""


@dataclass(frozen=True)
class Advice:
    flag: str
    reason: str
    share: float


def advise(run: Run) -> list[Advice]:
    if not run.typical("train", "step_ms") > 0:
        return []
    every = (*_on_communication(run), *_on_data(run), *_on_computing(run))
    found = [each for each in every if each.share >= _WORTH_SAYING]
    return sorted(found, key=lambda advice: -advice.share)[:2]


def _on_cpu(run: Run) -> bool:
    return str(run.header.get("device")).startswith("cpu")


def _share(run: Run, kind: str, key: str) -> float:
    """Of a step. NaN for an accelerator that was timed by the host's clock, as older versions did."""
    measured = _on_cpu(run) or run.header.get("clock") == "device"
    return run.typical(kind, key) / run.typical("train", "step_ms") if measured else math.nan


def _on_communication(run: Run) -> Iterator[Advice]:
    settings, ranks, hosts = run.settings, number(run.header, "ranks"), number(run.header, "hosts")
    if not ranks > 1:
        return
    if settings.get("diloco"):
        yield from _on_diloco(run)
        return
    updating = _share(run, "train", "optimizer_ms")
    repeats = f"every rank repeats the whole update, which takes {updating:.0%} of a step"
    if settings.get("ddp_impl") != "local":
        if _on_cpu(run):  # shared memory helps too, by an amount that this run cannot show
            yield Advice("--DDP-impl local", "torch's DDP cannot shard the optimizer's work", 0.2)
        else:
            yield Advice("--DDP-impl local", repeats, updating * (1 - 1 / ranks))
        return
    waiting = _share(run, "buckets", "exposed_ms")
    waits = f"{waiting:.0%} of a step is spent waiting for gradients"
    if not settings.get("overlap"):
        yield Advice("--overlap-grad-reduce", waits, waiting * 0.8)
    # It changes the arithmetic, so it comes only where rounding is not, or would not be, enough.
    left = waiting if settings.get("compression") else waiting * (1 - _saved_by_int8(run))
    if hosts > 1 and left >= _WORTH_DILOCO * (1 - waiting + left):
        reason = f"{waits}; with this the hosts share their weights now and then, which changes the result"
        flag = "--diloco-interval 25" + " --grad-compression int8" * (not settings.get("compression"))
        yield Advice(flag, reason, left)
    if settings.get("compression"):
        return
    if not settings.get("sharded"):
        yield Advice("--use-distributed-optimizer", repeats, updating * (1 - 1 / ranks))
    if hosts > 1:
        # Alone, the flag would turn the sharding off.
        flag = "--grad-compression int8" + " --use-distributed-optimizer" * bool(settings.get("sharded"))
        yield Advice(flag, f"{waits}; this rounds them slightly", waiting * _saved_by_int8(run))
    elif _on_cpu(run) and "shm" not in str(settings.get("collective")):
        yield Advice("--collective shm", f"the ranks share a host, and {waits}", waiting * 0.9)


def _on_diloco(run: Run) -> Iterator[Advice]:
    """A wait for a fragment lengthens some updates. The quickest ones show what an update itself takes."""
    steps, updates = (
        [value for value in run.series("train", key)[1][1:] if value >= 0]
        for key in ("step_ms", "optimizer_ms")
    )
    if not (updates and sum(steps) > 0):
        return
    waiting = (sum(updates) - sorted(updates)[len(updates) // 10] * len(updates)) / sum(steps)
    waits = f"{waiting:.0%} of the time goes on DiLoCo's exchanges"
    interval, delay = (number(table(run.settings, "diloco"), key) for key in ("interval", "delay"))
    if not run.settings.get("compression"):
        yield Advice("--grad-compression int8", f"{waits}; this rounds them slightly", waiting * 0.7)
    if delay + 1 < interval:
        yield Advice(f"--diloco-delay {delay + 1:g}", f"{waits}; this hides more of them", waiting * 0.3)
    if interval >= 1:
        flag = f"--diloco-interval {2 * interval:g}"
        yield Advice(flag, f"{waits}; this halves them, and may raise the loss", waiting * 0.25)


def _saved_by_int8(run: Run) -> float:
    """The share of the wait. One copy still crosses between hosts, at a little over a byte a parameter."""
    buckets = run.last("buckets").get("buckets")
    sent = sum(number(bucket, "bytes") for bucket in buckets) if isinstance(buckets, list) else math.nan
    sixteen_bits = sent < 3 * number(run.header, "parameters")
    return 0.4 if sixteen_bits else 0.7


def _on_data(run: Run) -> Iterator[Advice]:
    lost = _share(run, "train", "data_ms")
    yield Advice("--data-path on faster storage", f"{lost:.0%} of a step is lost waiting for data", lost)


def _on_computing(run: Run) -> Iterator[Advice]:
    """These shares are not measured. They are rough, typical savings."""
    settings, if_it_fits = run.settings, "do this if the memory allows"
    if recompute := settings.get("recompute"):
        reason = f"backward repeats forward work; {if_it_fits}"
        yield Advice("drop --recompute-granularity", reason, 0.25 if recompute == "full" else 0.05)
    if not _on_cpu(run) and settings.get("dtype") == "fp32":
        yield Advice("--bf16", "the device is faster in 16 bits", 0.4)
    if (micro_batches := number(settings, "micro_batches")) > 1:
        flag = f"--micro-batch-size {number(settings, 'micro_batch_size') * micro_batches:g}"
        yield Advice(flag, f"one large pass is faster than several small ones; {if_it_fits}", 0.06)
    if not settings.get("compile"):
        yield Advice("--compile", "it fuses the model's small operations, and pays off in a long run", 0.05)
