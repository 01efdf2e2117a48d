"""Says what a run is going to be, and whether it fits."""

from collections.abc import Iterator

import torch

from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.parser import CORE
from gradslab.trainer.config.flags.training import STRATEGIES
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.model.precision import needs_widening
from gradslab.trainer.plan.advice import least_that_fits, need_of, savings, with_strategy
from gradslab.trainer.plan.estimate import estimate

_SHARDED = {
    "no_shard": "replicated optimizer",
    "optim": "sharded optimizer",
    "optim_grads": "sharded optimizer and gradients",
    "optim_grads_params": "sharded optimizer and gradients and weights",
}


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def row(label: str, text: str) -> str:
    return f"{label + ':':<13}{text}"


def describe(
    config: TrainConfig, flags: Flags, tokenizer: str, device: torch.device, local_ranks: int
) -> str:
    model, batch, schedule = config.model, config.batch, config.schedule
    sizes = batch.sizes
    growth = f", growing from {sizes.at(0)}" if sizes.at(0) != sizes.final else ""
    warmup = (
        sizes.iterations(int(schedule.warmup_samples))
        if sizes.steps
        else schedule.warmup_samples / sizes.final
    )
    samples = sizes.samples(batch.train_iters) if sizes.steps else batch.train_samples
    memory = estimate(config, device, local_ranks)
    kinds = ", ".join(f"{kind} {size_text(size)}" for kind, size in memory.items() if size)
    rows = {
        "model": (
            f"{model.parameters:,} parameters: {model.num_layers} layers, hidden size {model.hidden_size},"
            f" {model.num_heads} heads of {model.head_size}, {model.num_kv_heads} key/value heads"
            f" ({config.dialect.name} dialect)"
        ),
        "layers": model.describe_layers(),
        "vocabulary": f"{model.vocab_size} ids of {tokenizer} in {model.padded_vocab_size} rows",
        "batch": (
            f"{sizes.final} = {batch.micro_batch_size} samples x {batch.ranks} rank(s) x"
            f" {batch.micro_batches(sizes.final)} micro-batch(es){growth}, of {config.data.seq_length} tokens"
        ),
        "schedule": (
            f"{batch.train_iters:,} iterations, {samples * config.data.seq_length:,} tokens;"
            f" {config.optimizer.optimizer}, rate {schedule.lr:g} to {schedule.min_lr:g}"
            f" ({schedule.decay_style}), warm-up {warmup:g} iterations"
        ),
        "execution": ", ".join(_execution(config, device)),
        "memory": f"{size_text(sum(memory.values()))} per rank: {kinds}",
        "defaults": " ".join(_defaults(config, flags)),
    }
    return "\n".join(row(label, text) for label, text in rows.items() if text)


def _execution(config: TrainConfig, device: torch.device) -> Iterator[str]:
    compute, parallel = config.compute, config.parallel
    yield f"{compute.dtype} on {device.type}"
    if needs_widening(compute.dtype, device):
        yield f"matrix products in fp32 (this CPU has no native {compute.dtype})"
    if compute.tf32 and device.type == "cuda":
        yield "TF32 products"
    if compute.dtype != "fp32":
        yield f"{'fp32' if parallel.fp32_gradients else compute.dtype} gradients"
    yield f"--DDP-impl {parallel.ddp_impl}"
    if parallel.ddp_impl == "local":
        yield "contiguous buffers" if parallel.contiguous else "no buffers"
    if diloco := config.diloco:
        yield (
            f"DiLoCo every {diloco.schedule.interval} steps between"
            f" {config.batch.ranks // diloco.replica_size} replica(s) of {diloco.replica_size} rank(s)"
            + f" in {diloco.compression}"
            * bool(diloco.compression)
        )
    if config.replica_ranks > 1:
        groups = f" in groups of {config.shard_group_size} ranks" * (parallel.instances > 1)
        yield _SHARDED[parallel.sharding_strategy] + groups
        yield "reduction overlapped" if parallel.overlap_grad_reduce else "reduction after backward"
    if parallel.compression:
        yield f"{parallel.compression} on the wire"
    if compute.recompute_granularity:
        yield f"{compute.recompute_granularity} recomputation"
    if compute.compile:
        yield "compiled"


def _defaults(config: TrainConfig, flags: Flags) -> Iterator[str]:
    """The flags that were left out and that a Megatron script would have set."""
    shape = ("num_layers", "hidden_size", "num_attention_heads")
    given = {*flags.given, *(shape if flags.init_from_hf or flags.use_checkpoint_args else ())}
    values = {flag.key: getattr(flags, flag.key) for flag in CORE if flag.announce}
    values |= {"micro_batch_size": config.batch.micro_batch_size}
    values |= {"global_batch_size": config.batch.sizes.final}
    values |= {"max_position_embeddings": config.model.max_positions}
    values |= {} if flags.train_samples else {"train_iters": config.batch.train_iters}
    return (f"--{key.replace('_', '-')} {value}" for key, value in values.items() if key not in given)


def describe_strategies(config: TrainConfig, device: torch.device, local_ranks: int) -> str:
    needs = {name: need_of(with_strategy(config, name), device, local_ranks) for name in STRATEGIES}
    return row("by strategy", ", ".join(f"{name} {size_text(need)}" for name, need in needs.items()))


def shortage(config: TrainConfig, device: torch.device, local_ranks: int, free: int) -> str | None:
    """Why the run cannot fit in `free` bytes a rank, and what would help. None if it fits."""
    need = need_of(config, device, local_ranks)
    if need <= free:
        return None
    saved = {edit: need - need_of(less, device, local_ranks) for edit, less in savings(config)}
    ranked = sorted(saved.items(), key=lambda item: -item[1])
    advice = [f"{edit} saves {size_text(size)}" for edit, size in ranked if size > need / 100]
    fitting = least_that_fits(config, device, local_ranks, free)
    state = need - estimate(config, device, local_ranks)["activations"]
    if state > free and not fitting:
        advice.append(
            f"a smaller --num-layers or --hidden-size: all but activations takes {size_text(state)}"
        )
    return (
        f"The run does not fit: each rank needs about {size_text(need)} of {device.type} memory, and"
        f" {size_text(free)} is free for it.\n"
        + (f"It would fit, in {size_text(fitting[1])}, with: {fitting[0]}\n" if fitting else "")
        + "Each of these would help:\n  "
        + "\n  ".join(advice or ["a shorter --seq-length"])
        + "\n--dry-run shows the need of any set of flags, and --no-memory-check starts regardless."
    )
