"""Megatron's log lines, field for field, so that scripts which parse them keep working."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.utilization import utilization


@dataclass(frozen=True)
class Step:
    """One iteration, as the logs see it."""

    iteration: int
    consumed_samples: int
    batch_size: int
    lr: float
    """The rate that the next update will use."""
    loss_scale: float
    grad_norm: float
    skipped: bool
    nonfinite_ranks: tuple[int, ...]
    step_ms: float
    data_ms: float
    optimizer_ms: float
    zero_gradients: int | None = None
    params_norm: float | None = None
    loss: float = math.nan
    """Over all ranks."""


def tflops_per_rank(config: TrainConfig, samples: int, seconds: float) -> float:
    """AscendSpeed counts the masked half of attention and the recomputed forward; Megatron counts neither."""
    ascendspeed = config.dialect.ascendspeed
    passes = 4 if ascendspeed and config.compute.recompute_granularity == "full" else 3
    flops = passes * samples * config.model.forward_flops(config.data.seq_length, causal=not ascendspeed)
    return flops / seconds / config.batch.ranks / 1e12


def training_line(config: TrainConfig, steps: Sequence[Step], peak_tflops: float | None = None) -> str:
    """The line for the iterations since the last one."""
    last, head, ascendspeed = steps[-1], config.dialect.head, config.dialect.ascendspeed
    seconds = sum(step.step_ms for step in steps) / len(steps) / 1000
    losses = [step.loss for step in steps if not step.skipped]
    loss = sum(losses) / max(len(losses), 1)
    tflops = tflops_per_rank(config, last.batch_size, seconds)
    tokens = sum(step.batch_size for step in steps) / len(steps) * config.data.seq_length
    used = utilization(config, tokens / seconds, peak_tflops)
    fields: list[tuple[str, str, float | None]] = [
        ("consumed samples", "12d", last.consumed_samples),
        ("consumed tokens", "12d", last.consumed_samples * config.data.seq_length if ascendspeed else None),
        ("elapsed time per iteration (ms)", ".1f", seconds * 1000),
        ("throughput per GPU (TFLOP/s/GPU)", ".1f", tflops if config.log.log_throughput else None),
        ("learning rate", ".6E" if head else ".3E", last.lr),
        ("global batch size", "5d", last.batch_size),
        ("lm loss", ".6E", loss if loss > 0 else None),
        ("loss scale", ".1f", last.loss_scale),
        ("grad norm", ".3f", None if last.skipped else last.grad_norm),
        ("num zeros", "" if head else ".1f", last.zero_gradients),
        ("params norm", ".3f", last.params_norm),
        ("actual seqlen", "5d", config.data.seq_length if ascendspeed else None),
        ("number of skipped iterations", "3d", len(steps) - len(losses)),
        ("number of nan iterations", "3d", sum(s.skipped and not math.isfinite(s.loss) for s in steps)),
        ("samples per second", ".3f", last.batch_size / seconds if ascendspeed else None),
        ("TFLOPs", ".2f", tflops if ascendspeed else None),
        ("MFU (%)", ".1f", used and 100 * used),  # ours, so it comes last
    ]
    stamp = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}]" if head else ""
    shown = "".join(f" {label}: {value:{form}} |" for label, form, value in fields if value is not None)
    return f"{stamp} iteration {last.iteration:8d}/{config.batch.train_iters:8d} |{shown}"


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


def evaluation_lines(config: TrainConfig, which: str, iteration: int, loss: float, final: bool) -> str:
    moment = f"iteration {iteration}"
    name = "validation" if which == "valid" else "test"
    if final and config.dialect.head:
        moment += f" on {name} set"
    elif final and config.dialect.ascendspeed:
        moment = f"the end of training for {'val' if which == 'valid' else 'test'} data"
    elif final:
        moment += f" on {config.batch.eval_samples}-sample draw from {name} set"
    line = (
        f" validation loss at {moment} | lm loss value: {loss:.6E} | lm loss PPL: {perplexity(loss):.6E} | "
    )
    rule = "-" * (len(line) + 1)
    return f"{rule}\n{line}\n{rule}"
