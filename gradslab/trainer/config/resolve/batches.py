"""Batch arithmetic, the run's length, and the schedule in samples."""

import math
import re
from collections.abc import Sequence

from gradslab.errors import UsageError
from gradslab.tensors import round_up
from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.parser import model_parallel_sizes
from gradslab.trainer.config.flags.training import LARGEST_BATCH
from gradslab.trainer.config.resolve.common import Notify, at_most_one, fill
from gradslab.trainer.config.schedule import BatchSizes, Schedule
from gradslab.trainer.config.schema import BatchConfig

DEFAULT_ITERATIONS = 1000
_AMOUNT = r"(\d{1,18}(?:\.\d*)?(?:e\+?[01]?\d)?)([KMBT]?)"
_STEP = re.compile(f"{_AMOUNT}:{_AMOUNT}", re.IGNORECASE)
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def resolve_batches(flags: Flags, ranks: int, notify: Notify, resumed: dict | None = None) -> BatchConfig:
    """`resumed` is the checkpoint's record of the run, whose global batch outlives a change of ranks."""
    at_most_one(flags, "train_iters", "train_samples")
    at_most_one(flags, "rampup_batch_size", "step_batch_size_schedule")
    moved = resumed is not None and resumed["ranks"] != ranks
    replicas = max(1, ranks // math.prod(model_parallel_sizes(flags)))
    default = flags.micro_batch_size * replicas
    if resumed and resumed["micro_batch_flag"] == flags.micro_batch_size:
        default = resumed["global_batch_size"]
        moved = moved or resumed["micro_batch_size"] != flags.micro_batch_size
    nominal = flags.global_batch_size or default
    sizes = _sizes(flags, nominal, notify)
    samples = flags.train_samples or (flags.train_iters or DEFAULT_ITERATIONS) * nominal
    iterations = flags.train_iters or sizes.iterations(samples)
    if iterations < 1:
        raise UsageError(f"--train-samples {samples} is less than one batch of {sizes.at(0)}. Raise it.")
    micro = _micro_batch_size(flags, sizes, ranks, moved or flags.data_parallel_only, notify)
    evaluated = flags.eval_global_batch_size
    if sizes.steps and not evaluated:
        evaluated = round_up(nominal, ranks)
        if evaluated != nominal:
            notify(f"An evaluation's batches have {evaluated} samples, not {nominal}, for {ranks} ranks.")
    return fill(
        BatchConfig,
        flags,
        global_batch_size=nominal,
        micro_batch_size=micro,
        eval_global_batch_size=evaluated,
        eval_micro_batch_size=_eval_micro_batch_size(flags, evaluated, sizes, micro, ranks),
        eval_iters=max(flags.eval_iters, 0),
        sizes=sizes,
        ranks=ranks,
        train_iters=iterations,
        train_samples=samples,
    )


def _sizes(flags: Flags, nominal: int, notify: Notify) -> BatchSizes:
    key = next((key for key in ("rampup_batch_size", "step_batch_size_schedule") if key in flags.given), None)
    if key is None:
        return BatchSizes(nominal)
    if not flags.train_samples and not (flags.train_iters and key == "step_batch_size_schedule"):
        raise UsageError(f"{flags.spellings[key]} needs the run's length in samples. Give --train-samples.")
    if key == "step_batch_size_schedule":
        steps = _steps(flags.step_batch_size_schedule, flags.seq_length)
        if flags.global_batch_size not in (None, steps[-1][1]):
            raise UsageError(
                "--step-batch-size-schedule ends at another size than --global-batch-size. Keep one."
            )
        if nominal != steps[-1][1] and (flags.train_iters or flags.lr_warmup_iters or flags.lr_decay_iters):
            notify(
                f"As in Megatron, the learning rate's lengths in iterations count {nominal} samples each,"
                " whatever --step-batch-size-schedule says. Give them in samples, with --train-samples."
            )
        return BatchSizes(steps[-1][1], steps=steps)
    first, increment, length = flags.rampup_batch_size
    if first > nominal or (nominal - first) % increment:
        raise UsageError(
            f"--rampup-batch-size cannot get from {first} to the global batch size {nominal} in steps of"
            f" {increment}. Change the first size or the increment."
        )
    if DIALECTS[flags.dialect] is HEAD:
        notify("--rampup-batch-size ramps as in Megatron 23.06. Current Megatron ignores the flag.")
    return BatchSizes(nominal, ramp=(first, increment, length))


def _steps(text: str, seq_length: int) -> tuple[tuple[int, int], ...]:
    matches = [_STEP.fullmatch(word) for word in text.replace(",", " ").split()]
    steps = sorted(
        (_amount(*match.group(1, 2)) // seq_length, _amount(*match.group(3, 4))) for match in matches if match
    )
    if not steps or None in matches or steps[0][0] != 0 or len(dict(steps)) < len(steps):
        raise UsageError(
            f"--step-batch-size-schedule {text!r} should be TOKENS:SIZE pairs that start at 0 and are at"
            ' least a sample apart, such as "0:768 250B:1536".'
        )
    if not all(0 < size <= LARGEST_BATCH for _, size in steps):
        raise UsageError(f"The sizes in --step-batch-size-schedule must be from 1 to {LARGEST_BATCH:,}.")
    return tuple(steps)


def _amount(digits: str, unit: str) -> int:
    return int(float(digits) * _UNITS[unit.upper()])  # cut off, not rounded, as in Megatron


def _largest_share(sizes: Sequence[int], ranks: int, most: int) -> int:
    """The largest micro-batch up to `most` with which the ranks can share each size, or 0."""
    share, left_over = divmod(math.gcd(*sizes), ranks)
    return 0 if left_over else next(size for size in range(min(most, share), 0, -1) if share % size == 0)


def _eval_micro_batch_size(flags: Flags, size: int | None, sizes: BatchSizes, micro: int, ranks: int) -> int:
    fitting = _largest_share(
        [size] if size else sizes.every_size(), ranks, flags.eval_micro_batch_size or micro
    )
    if size and not fitting:
        raise UsageError(
            f"{ranks} ranks cannot share --eval-global-batch-size {size}. Use {round_up(size, ranks)}."
        )
    return fitting


def _micro_batch_size(flags: Flags, sizes: BatchSizes, ranks: int, may_shrink: bool, notify: Notify) -> int:
    micro = flags.micro_batch_size
    uneven = next((size for size in sizes.every_size() if size % (micro * ranks)), None)
    if uneven is None:
        return micro
    fitting = _largest_share(sizes.every_size(), ranks, micro)
    if fitting and (may_shrink or "micro_batch_size" not in flags.given):
        notify(
            f"The micro-batch size is {fitting}, not {micro}, to share the global batch among {ranks} ranks."
        )
        return fitting
    raise UsageError(
        f"A global batch of {uneven} is not a multiple of --micro-batch-size {micro} x {ranks} rank(s). Use"
        f" --global-batch-size {round_up(uneven, micro * ranks)}"
        + (f", or --micro-batch-size {fitting}." if fitting else ", or another number of ranks.")
    )


def resolve_schedule(flags: Flags, batch: BatchConfig) -> Schedule:
    at_most_one(flags, "lr_decay_iters", "lr_decay_samples")
    at_most_one(flags, "lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
    at_most_one(flags, "lr_wsd_decay_iters", "lr_wsd_decay_samples")

    def length(name: str) -> float:
        tokens, samples, iters = (
            flags.given.get(f"{name}_{unit}", 0) for unit in ("tokens", "samples", "iters")
        )
        return tokens / flags.seq_length or samples or iters * batch.global_batch_size

    decay = length("lr_decay") or batch.train_samples
    warmup = length("lr_warmup") or (flags.lr_warmup_fraction or 0) * decay
    if warmup >= decay:
        size = batch.global_batch_size
        raise UsageError(
            f"The warm-up ({warmup / size:g} iterations) must end before the decay does ({decay / size:g})."
            " Shorten it, or raise --train-iters or --lr-decay-iters, which include it."
        )
    _check_rates(flags, length("lr_wsd_decay"))
    varying = flags.weight_decay_incr_style != "constant"
    return Schedule(
        lr=flags.lr,
        min_lr=flags.min_lr,
        decay_samples=decay,
        decay_style=flags.lr_decay_style,
        warmup_samples=warmup,
        warmup_init=flags.lr_warmup_init,
        wsd_decay_samples=length("lr_wsd_decay") or None,
        wsd_decay_style=flags.lr_wsd_decay_style,
        warmup_by_tokens=bool(flags.lr_warmup_tokens),
        decay_by_tokens=bool(flags.lr_decay_tokens),
        start_weight_decay=flags.start_weight_decay if varying else flags.weight_decay,
        end_weight_decay=flags.end_weight_decay if varying else flags.weight_decay,
        weight_decay_style=flags.weight_decay_incr_style,
        weight_decay_samples=batch.train_samples if varying else 1,
    )


def _check_rates(flags: Flags, final_decay: float) -> None:
    for flag, rate in (("--min-lr", flags.min_lr), ("--lr-warmup-init", flags.lr_warmup_init)):
        if rate > flags.lr:
            raise UsageError(f"{flag} {rate:g} is above --lr {flags.lr:g}. Lower it.")
    if flags.lr_decay_style == "WSD" and not final_decay:
        raise UsageError("--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples.")
    ends_given = [end is not None for end in (flags.start_weight_decay, flags.end_weight_decay)]
    if ends_given != [flags.weight_decay_incr_style != "constant"] * 2:
        raise UsageError(
            "--start-weight-decay, --end-weight-decay and --weight-decay-incr-style linear or cosine go"
            " together. Give all three, or only --weight-decay."
        )
