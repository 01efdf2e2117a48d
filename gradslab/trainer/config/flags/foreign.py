"""Megatron's and AscendSpeed's flags that have no work to do here, and those that cannot be honoured."""

from gradslab.trainer.config.flags.declare import Flag, hint, refuse

_HINTS = {
    "Picks a kernel or a code path; at most the rounding differs.": """
        --use-flash-attn --attention-backend --transformer-impl --use-mcore-models --use-legacy-models
        --use-fused-rmsnorm --use-fused-rotary-pos-emb --use-fused-swiglu --mlp-layer-fusion
        --cross-entropy-loss-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --no-rope-fusion --triangle-attn --triangle-block-size
        --attention-softmax-in-fp32 --no-attention-softmax-in-fp32 --no-query-key-layer-scaling
        --query-key-layer-scaling --apply-query-key-layer-scaling""",
    "Tunes tensor parallelism, pipelines or NCCL.": """
        --sequence-parallel --no-pipeline-parallel --no-async-tensor-model-parallel-allreduce
        --use-ascend-mc2 --use-nccl-ub""",
    "Tunes memory; --dry-run shows the need, and --recompute-granularity lowers it.": """
        --auto-recompute-device-size --recomputation-layer-num --release-fp32-grad --manual-gc
        --manual-gc-interval --empty-unused-memory-level --init-model-with-meta-device
        --use-cpu-initialization""",
    "Tunes data loading; each rank reads memory-mapped files itself.": """
        --num-workers --num-dataset-builder-threads --no-create-attention-mask-in-dataloader
        --no-mmap-bin-files --tiktoken-pattern""",
    "Picks a checkpoint container; gradslab writes its own, on torch.distributed.checkpoint.": """
        --ckpt-format --dist-ckpt-format --use-dist-ckpt --dist-ckpt-optim-fully-reshardable""",
    "Tunes logging or profiling; see --profile and metrics.jsonl.": """
        --timing-log-level --timing-log-option --no-barrier-with-level-1-timing --logging-level
        --log-progress --log-optimizer-states-to-tensorboard --tensorboard-queue-size --profile-level
        --profile-with-cpu --save-save-path --record-memory-history""",
}
HINTS = [hint(name, reason) for reason, names in _HINTS.items() for name in names.split()]

OF_OTHER_PROGRAMS = {
    **dict.fromkeys(
        ("--nnodes", "--node-rank", "--master-addr", "--master-port", "--rdzv-backend", "--rdzv-endpoint"),
        "is torchrun's. Put it before the script: torchrun FLAGS pretrain_gpt.py ...",
    ),
    **dict.fromkeys(
        ("--input", "--encoding", "--json-keys", "--append-eod", "--output-prefix", "--skip-missing-text"),
        "belongs to gradslab preprocess. Run that first, and give its output to --data-path.",
    ),
}

_REPLICATE = "Set it to 1, or add --data-parallel-only to train whole replicas on the same global batch."
MODEL_PARALLEL_SIZES = [
    refuse("--tensor-model-parallel-size", _REPLICATE, "1"),
    refuse("--pipeline-model-parallel-size", _REPLICATE, "1"),
    refuse("--context-parallel-size", _REPLICATE, "1"),
]
MODEL_PARALLEL = [
    *MODEL_PARALLEL_SIZES,
    refuse("--expert-model-parallel-size", _REPLICATE, "1"),
    refuse("--num-layers-per-virtual-pipeline-stage", "Remove it, or add --data-parallel-only."),
    refuse("--context-parallel-algo", "Remove it.", beside="context_parallel_size"),
]

_DEEPSPEED = "Remove it, and give the batch size, optimizer and precision as flags."
_SHARDING = "Remove it; weights stay whole, and the optimizer is sharded by default."


def _tuning(key: str, *names: str) -> list[Flag]:
    return [refuse(name, "Remove it.", beside=key) for name in names]


REFUSED = [
    *MODEL_PARALLEL,
    refuse("--deepspeed", _DEEPSPEED),
    refuse("--deepspeed_config", _DEEPSPEED),
    refuse("--deepspeed-activation-checkpointing", "Use --recompute-granularity full."),
    refuse("--zero-stage", _SHARDING, "0", "0.0"),
    refuse("--use-megatron-fsdp", _SHARDING),
    refuse("--use-torch-fsdp2", _SHARDING),
    refuse("--data-parallel-sharding-strategy", _SHARDING, "no_shard"),
    *_tuning("use_megatron_fsdp", "--fsdp-double-buffer", "--fsdp-manual-registration"),
    refuse("--fsdp2-config-path", _SHARDING),
    refuse("--fp8-format", "Remove it, and use --bf16."),
    refuse("--fp8-param-gather", "Remove it, and use --bf16."),
    *_tuning("fp8_format", "--fp8-amax-compute-algo", "--fp8-amax-history-len"),
    refuse("--use-precision-aware-optimizer", "Remove it; --reuse-fp32-param saves memory exactly."),
    refuse("--main-grads-dtype", "Remove it; --grad-reduce-in-bf16 keeps gradients in bf16.", "fp32"),
    refuse("--num-experts", "Remove it to train a dense model; there are no experts.", "1"),
    *_tuning("num_experts", "--moe-aux-loss-coeff", "--moe-router-load-balancing-type", "--moe-router-topk"),
    refuse("--data-impl --dataset-impl", "Preprocess the corpus again, and remove it.", "mmap", "infer"),
    refuse("--is-instruction-dataset", "Remove it, and give the data as a stream of documents."),
    refuse("--trigger-path", "Use --exit-signal-handler, and send SIGTERM to save and stop."),
    refuse("--save-retain-interval", "Use --keep-last."),
    refuse("--yaml-cfg", "Give the file's settings as flags."),
    refuse("--batch-size", "Use --micro-batch-size."),
    refuse("--warmup", "Use --lr-warmup-fraction."),
    refuse("--model-parallel-size", "Use --tensor-model-parallel-size, with --data-parallel-only."),
]
