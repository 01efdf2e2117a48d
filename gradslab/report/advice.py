"""The one or two flags most likely to speed a run up, ranked by the share of a step they could save."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradslab.report.runs import Run, number

_WORTH_SAYING = 0.03


@dataclass(frozen=True)
class Advice:
    flag: str
    reason: str
    share: float


def advise(run: Run) -> list[Advice]:
    if not run.typical("train", "step_ms") > 0:
        return []
    found = [each for each in (*_on_communication(run), *_on_computing(run)) if each.share >= _WORTH_SAYING]
    return sorted(found, key=lambda advice: -advice.share)[:2]


def _on_cpu(run: Run) -> bool:
    return str(run.header.get("device")).startswith("cpu")


def _on_communication(run: Run) -> Iterator[Advice]:
    settings, step_ms = run.settings, run.typical("train", "step_ms")
    ranks, hosts = number(run.header, "ranks"), number(run.header, "hosts")
    if not ranks > 1:
        return
    if settings.get("ddp_impl") != "local":
        yield Advice("--DDP-impl local", "torch's DDP cannot shard the optimizer's work", 0.2)
        return
    waiting = run.typical("buckets", "exposed_ms") / step_ms
    waits = f"{waiting:.0%} of a step is spent waiting for gradients"
    if not settings.get("overlap"):
        yield Advice("--overlap-grad-reduce", waits, waiting * 0.8)
    if settings.get("compression"):
        return
    if not settings.get("sharded"):
        updating = run.typical("train", "optimizer_ms") / step_ms
        reason = f"every rank repeats the whole update, which takes {updating:.0%} of a step"
        yield Advice("--use-distributed-optimizer", reason, updating * (1 - 1 / ranks))
    if hosts > 1:
        yield Advice("--grad-compression int8", f"{waits}; this rounds them slightly", waiting * 0.7)
    elif _on_cpu(run) and "shm" not in str(settings.get("collective")):
        yield Advice("--collective shm", f"the ranks share a host, and {waits}", waiting * 0.9)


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
