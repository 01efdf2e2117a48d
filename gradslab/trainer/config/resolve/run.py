"""Puts the whole config together, and picks the fastest exact way to run it."""

from dataclasses import replace

from gradslab.data import Tokenizer, build_tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.dialects import DIALECTS
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.flags.notices import flag_notices
from gradslab.trainer.config.resolve.batches import resolve_batches, resolve_schedule
from gradslab.trainer.config.resolve.common import Notify, at_most_one, fill
from gradslab.trainer.config.resolve.data import resolve_data, resolve_tokenizer
from gradslab.trainer.config.resolve.diloco import resolve_diloco
from gradslab.trainer.config.resolve.settle import settle_documents, settle_model
from gradslab.trainer.config.resolve.sharding import resolve_sharding
from gradslab.trainer.config.schema import (
    CheckpointConfig,
    ComputeConfig,
    LogConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    TrainConfig,
)
from gradslab.trainer.conversion.importing import read_config


def resolve(
    flags: Flags, ranks: int, notify: Notify, saved: dict | None = None, local_ranks: int | None = None
) -> tuple[TrainConfig, Tokenizer]:
    """`saved` is the trainer's record in the checkpoint that the run will load."""
    for notice in flag_notices(flags):
        notify(notice)
    _check_companions(flags)
    # Not refused: scripts that only measure speed keep the one flag and drop the other.
    saving = ("save_interval", "save_retain_interval", "async_save")
    if not flags.save and (idle := [key for key in saving if key in flags.given]):
        notify(f"Nothing will be saved: {flags.spellings[idle[0]]} needs --save.")
    batch = resolve_batches(flags, ranks, notify, None if flags.finetune else saved)
    schedule = resolve_schedule(flags, batch)
    diloco = resolve_diloco(flags, ranks, local_ranks or ranks, batch.train_iters, notify)
    if diloco is None:
        parallel = _parallel(flags, ranks, notify)
    else:  # Only what crosses between replicas is compressed.
        parallel = _parallel(flags.without("grad_compression"), diloco.replica_size, notify)
    adopted = saved if flags.use_checkpoint_args else None
    imported = read_config(flags.init_from_hf) if flags.init_from_hf and not adopted else None
    tokenizer_config = resolve_tokenizer(flags, adopted and adopted["tokenizer"])
    if saved:  # versions of Megatron differ in this, and the checkpoint's run decides
        tokenizer_config = replace(tokenizer_config, null_adds_eod=saved["tokenizer"]["null_adds_eod"])
    tokenizer = build_tokenizer(tokenizer_config)
    defined = ModelConfig.from_json(adopted["model"]) if adopted else imported
    source = (flags.load or flags.pretrained_checkpoint) if adopted else flags.init_from_hf
    model = settle_model(flags, tokenizer, defined, source, notify)
    batch = settle_documents(batch, model, flags, notify)
    if flags.seq_length > model.max_positions:
        raise UsageError(
            f"--seq-length {flags.seq_length} is above the model's {model.max_positions} positions."
            " Lower it, or raise --max-position-embeddings."
        )
    run_dir = flags.run_dir or flags.tensorboard_dir or flags.save
    config = TrainConfig(
        dialect=DIALECTS[flags.dialect],
        model=model,
        init_from_hf=flags.init_from_hf,
        compute=fill(ComputeConfig, flags, dtype="bf16" if flags.bf16 else "fp16" if flags.fp16 else "fp32"),
        tokenizer=tokenizer_config,
        data=resolve_data(flags, notify),
        batch=batch,
        schedule=schedule,
        optimizer=fill(OptimizerConfig, flags),
        parallel=parallel,
        diloco=diloco,
        checkpoint=fill(CheckpointConfig, flags),
        log=fill(LogConfig, flags, run_dir=run_dir, profile_ranks=tuple(flags.profile_ranks)),
    )
    return config, tokenizer


_NEEDS = {
    "reuse_fp32_param": "bf16",
    "grad_reduce_in_bf16": "bf16",
    "decoupled_min_lr": "decoupled_lr",
    "ckpt_step": "load",
    "use_checkpoint_args": "load",
    "exit_on_missing_checkpoint": "load",
    "keep_last": "save",
    "hosts": "dry_run",
    "bandwidth_gbit": "dry_run",
    "latency_ms": "dry_run",
    "device_tflops": "dry_run",
    "device_memory_gb": "dry_run",
}


def _check_companions(flags: Flags) -> None:
    at_most_one(flags, "bf16", "fp16")
    at_most_one(flags, "accumulate_allreduce_grads_in_fp32", "grad_reduce_in_bf16")
    at_most_one(flags, "override_schedule", "use_checkpoint_schedule")
    for key, needed in _NEEDS.items():
        met = needed in flags.given or (needed == "load" and flags.pretrained_checkpoint)
        if key in flags.given and not met:
            raise UsageError(
                f"{flags.spellings[key]} needs --{needed.replace('_', '-')}. Add that, or remove it."
            )
    if flags.profile and flags.profile_step_end <= flags.profile_step_start:
        raise UsageError("--profile-step-end must be above --profile-step-start.")
    if flags.fp16 and flags.min_loss_scale > flags.initial_loss_scale:
        raise UsageError("--min-loss-scale is above --initial-loss-scale. Lower it.")


def _parallel(flags: Flags, ranks: int, notify: Notify) -> ParallelConfig:
    local = flags.ddp_impl == "local"
    if not local and flags.given.get("replica_check_interval"):
        notify(f"{flags.spellings['replica_check_interval']} has no effect with --DDP-impl torch.")
    narrow = flags.bf16 or flags.fp16
    if not local and flags.grad_compression == "int8" and flags.save:
        notify("With --DDP-impl torch, int8's error feedback is not saved, so resuming is not bit-exact.")
    if not local and narrow:
        if flags.accumulate_allreduce_grads_in_fp32:
            raise UsageError("--accumulate-allreduce-grads-in-fp32 needs --DDP-impl local. Change one.")
        notify(
            f"With --DDP-impl torch, gradients are summed and reduced in {'bf16' if flags.bf16 else 'fp16'}."
        )
    asked = flags.accumulate_allreduce_grads_in_fp32 or flags.bf16 or (flags.fp16 and flags.contiguous)
    fp32_gradients = local and asked and not flags.grad_reduce_in_bf16
    if fp32_gradients and not flags.contiguous:
        notify("Accumulating gradients in fp32 needs contiguous buffers, so they stay on.")
    contiguous = flags.contiguous or fp32_gradients
    strategy, instances = resolve_sharding(flags, ranks, contiguous, notify)
    return fill(
        ParallelConfig,
        flags,
        compression=None if flags.grad_compression == "none" else flags.grad_compression,
        contiguous=contiguous,
        overlap_grad_reduce=flags.overlap_grad_reduce or not local,
        fp32_gradients=fp32_gradients,
        sharding_strategy=strategy,
        instances=instances,
    )
