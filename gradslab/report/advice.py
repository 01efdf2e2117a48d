"""The one or two flags most likely to speed a run up, ranked by the share of a step they could save."""

from dataclasses import dataclass

from gradslab.report.runs import Run, number

_WORTH_SAYING = 0.03


@dataclass(frozen=True)
class Advice:
    flag: str
    reason: str
    share: float


def advise(run: Run) -> list[Advice]:
    settings, step_ms = run.settings, run.typical("train", "step_ms")
    if not step_ms > 0:
        return []
    ranks, hosts = number(run.header, "ranks"), number(run.header, "hosts")
    waiting = run.typical("buckets", "exposed_ms") / step_ms
    updating = run.typical("train", "optimizer_ms") / step_ms
    waits = f"{waiting:.0%} of a step is spent waiting for gradients"
    compressed, local = bool(settings.get("compression")), settings.get("ddp_impl") == "local"
    on_cpu, micro_batches = str(run.header.get("device")).startswith("cpu"), number(settings, "micro_batches")
    # Shares that are not measured are rough, typical savings.
    candidates = [
        (ranks > 1 and not local, "--DDP-impl local", "torch's DDP cannot shard the optimizer's work", 0.2),
        (
            ranks > 1 and local and not settings.get("sharded") and not compressed,
            "--use-distributed-optimizer",
            f"every rank repeats the whole update, which takes {updating:.0%} of a step",
            updating * (1 - 1 / ranks) if ranks > 1 else 0,
        ),
        (local and not settings.get("overlap"), "--overlap-grad-reduce", waits, waiting * 0.8),
        (
            hosts > 1 and not compressed,
            "--grad-compression int8",
            f"{waits}; this rounds them slightly",
            waiting * 0.7,
        ),
        (
            local
            and hosts == 1
            and on_cpu
            and ranks > 1
            and not compressed
            and "shm" not in str(settings.get("collective")),
            "--collective shm",
            f"the ranks share a host, and {waits}",
            waiting * 0.9,
        ),
        (
            settings.get("recompute") not in (None, False, "none", ""),
            "drop --recompute-granularity",
            "backward repeats forward work; do this if the memory allows",
            0.25 if "full" in str(settings.get("recompute")) else 0.05,
        ),
        (
            not on_cpu and settings.get("dtype") in ("fp32", "float32"),
            "--bf16",
            "the device is faster in 16 bits",
            0.4,
        ),
        (
            micro_batches > 1,
            f"--micro-batch-size {number(settings, 'micro_batch_size') * micro_batches:g}",
            "one large pass is faster than several small ones; do this if the memory allows",
            0.06,
        ),
        (
            not settings.get("compile"),
            "--compile",
            "it fuses the model's small operations, and pays off in a long run",
            0.05,
        ),
    ]
    found = [Advice(*rest) for applies, *rest in candidates if applies and rest[2] >= _WORTH_SAYING]  # type: ignore
    return sorted(found, key=lambda advice: -advice.share)[:2]
