"""The flags that say how long, how fast and in what precision the model learns."""

from gradslab.arguments import (
    amount,
    capped,
    count_to,
    fraction,
    index,
    length,
    limit,
    number,
    positive,
)
from gradslab.diloco.settings import MIXING, MOST_FRAGMENTS, OUTER_LR, OUTER_MOMENTUM
from gradslab.trainer.config.flags.declare import OneOf, option, switch, switch_off

LARGEST_BATCH = 10**7
_batch = count_to(LARGEST_BATCH)
_iterations_or_off = number("a whole number, 0 or more", lambda value: value >= -1, 10**18, whole=True)

BATCHES = [
    option("--micro-batch-size", _batch, 4, "Samples in one rank's forward pass.", announce=True),
    option("--global-batch-size", _batch, None, "Samples in an update; micro-batch x ranks."),
    option("--rampup-batch-size", length, None, "First size, increment, and samples to ramp over.", nargs=3),
    option("--step-batch-size-schedule", str, None, 'Sizes by token count, as in "0:768 250B:1536".'),
    option("--train-iters", length, None, "Length of the run; 1000 when no length is given."),
    option("--train-samples", length, None, "Length of the run in samples."),
    option("--train-tokens", limit, None, "Also stop at this many tokens."),
    switch("--calculate-per-token-loss", "Average over the unmasked tokens of the whole global batch."),
    option("--eval-interval", limit, 1000, "Iterations between validations.", announce=True),
    option(
        "--eval-iters", _iterations_or_off, 100, "Batches in an evaluation; 0 or -1 for none.", announce=True
    ),
    option("--eval-global-batch-size", _batch, None, "Samples in such a batch; the global batch size."),
    option("--eval-micro-batch-size", _batch, None, "Samples in its forward passes; the micro-batch size."),
    option("--start-eval-at-iter", index, 0, "No validation before this iteration."),
    switch("--full-validation", "Each validation covers the whole validation set once."),
    switch("--skip-train", "Only evaluate."),
]

_CURVES = OneOf("linear", "cosine", "constant", "inverse-square-root", "WSD")
_FINAL_CURVES = OneOf("exponential", "linear", "cosine", "minus_sqrt", **{"1-sqrt": "minus_sqrt"})
_OPTIMIZERS = OneOf("adam", "sgd", "muon", fused_adam="adam", dist_muon="muon")
_MUON_SCALES = OneOf("spectral", "unit_rms_norm", "shape_scaling")
_MUON_COEFFICIENTS = OneOf("simple", "quintic", "polar_express", "cans", "aol", "deepseekv4")

MUON = [
    option("--muon-momentum", fraction, 0.9, "Momentum of muon."),
    switch("--muon-nesterov --muon-use-nesterov", "Use Nesterov's form of it."),
    switch_off("--muon-no-split-qkv", "muon_split_qkv", "Orthogonalise queries, keys and values as one."),
    option("--muon-scale-mode", _MUON_SCALES, "spectral", "How an update is scaled for its matrix's shape."),
    option("--muon-extra-scale-factor", positive, 1.0, "A further factor on every update."),
    option("--muon-num-ns-steps", count_to(1000), 5, "Newton-Schulz iterations."),
    option("--muon-coefficient-type", _MUON_COEFFICIENTS, "quintic", "Their coefficients."),
    option("--muon-fp32-matmul-prec", OneOf("low", "medium", "high"), "medium", "Their precision."),
]

OPTIMIZER = [
    option("--optimizer", _OPTIMIZERS, "adam", "adam is AdamW; muon leaves it all but the blocks' matrices."),
    option("--adam-beta1", fraction, 0.9, "Decay of the first moment."),
    option("--adam-beta2", fraction, 0.999, "Decay of the second moment."),
    option("--adam-eps", positive, 1e-8, "Constant in Adam's denominator."),
    option("--sgd-momentum", fraction, 0.9, "Momentum of sgd."),
    *MUON,
    option("--clip-grad", amount, 1.0, "Cap on the global gradient norm; 0 for none."),
    option("--lr", amount, 3e-4, "Peak learning rate.", announce=True),
    option("--min-lr", amount, 0.0, "Learning rate after the decay."),
    option("--decoupled-lr", amount, None, "Peak rate of the embedding and output matrices."),
    option("--decoupled-min-lr", amount, None, "Their rate after the decay; --min-lr."),
    option("--lr-decay-style", _CURVES, "linear", "Curve of the decay.", announce=True),
    option("--lr-decay-iters", limit, None, "Where the decay ends, warm-up included; the run's end."),
    option("--lr-decay-samples", limit, None, "The same in samples."),
    option("--lr-decay-tokens", limit, None, "The same in tokens."),
    option("--lr-warmup-fraction", fraction, None, "Warm-up as a share of the decay's length."),
    option("--lr-warmup-iters", index, 0, "Warm-up in iterations."),
    option("--lr-warmup-samples", index, 0, "Warm-up in samples."),
    option("--lr-warmup-tokens", index, 0, "Warm-up in tokens."),
    option("--lr-warmup-init", amount, 0.0, "Rate at the start of the warm-up."),
    option("--lr-wsd-decay-iters", length, None, "Length of WSD's final decay."),
    option("--lr-wsd-decay-samples", length, None, "The same in samples."),
    option("--lr-wsd-decay-style", _FINAL_CURVES, "exponential", "Curve of WSD's final decay."),
    option("--weight-decay", amount, 0.01, "Decoupled decay of the matrices."),
    option("--weight-decay-incr-style", OneOf("constant", "linear", "cosine"), "constant", "Its curve."),
    option("--start-weight-decay", amount, None, "Decay at the start of that curve."),
    option("--end-weight-decay", amount, None, "Decay at its end."),
]

PRECISION = [
    switch("--bf16", "bfloat16 weights, with fp32 masters and gradients."),
    switch("--fp16", "float16 weights, with fp32 masters and gradients, and a loss scale."),
    option("--loss-scale", positive, None, "A fixed loss scale, in place of the dynamic one."),
    option("--initial-loss-scale", positive, 2**32, "First value of the dynamic scale."),
    option("--min-loss-scale", positive, 1.0, "Its floor."),
    option("--loss-scale-window", limit, 1000, "Clean steps before it doubles."),
    option("--hysteresis", capped(limit, 2**31 - 1), 2, "Overflows before it halves."),
    switch("--accumulate-allreduce-grads-in-fp32", "Sum and reduce 16-bit weights' gradients in fp32."),
    switch("--grad-reduce-in-bf16", "With --bf16, keep the gradients in bf16."),
    switch("--reuse-fp32-param", "With --bf16, store only the 16 bits of each master that bf16 lacks."),
    switch_off("--no-check-for-nan-in-loss-and-grad", "check_for_nan", "Skip a step with a NaN, and go on."),
    option("--recompute-granularity", OneOf("full", "selective"), None, "Redo blocks, or only attention."),
    switch("--checkpoint-activations", "The same as full.", "recompute_granularity", "full", None),
    switch("--recompute-activations", "The same as selective.", "recompute_granularity", "selective", None),
    option(
        "--recompute-method --activations-checkpoint-method",
        OneOf("uniform", "block"),
        "uniform",
        "Redo all layers in chunks, or only the first ones.",
    ),
    option("--recompute-num-layers --checkpoint-num-layers", limit, 1, "Layers in a chunk, or to redo."),
    switch(
        "--deterministic-mode --npu-deterministic", "Use only kernels that give the same bits in every run."
    ),
    switch("--compile", "Run each block and the loss through torch.compile."),
    switch("--tf32", "On CUDA, round the operands of fp32 matrix products to TF32."),
]

_COLLECTIVES = OneOf("auto", "backend", "ring", "shm", "hierarchical")
STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
"""From the least sharding to the most."""

PARALLELISM = [
    option("--DDP-impl", OneOf("local", "torch"), "local", "LocalDDP, or PyTorch's own."),
    option("--collective", _COLLECTIVES, "auto", "How gradients travel."),
    option("--grad-compression", OneOf("none", "bf16", "fp16", "int8"), "none", "Narrow them on the wire."),
    option(
        "--bucket-cap-mb",
        capped(positive, 2**30),
        None,
        "Bucket size in MiB; chosen for the model and the link.",
    ),
    switch("--use-contiguous-buffers-in-ddp", "Flat gradient buffers.", "contiguous", default=True),
    switch_off(
        "--no-contiguous-buffers-in-local-ddp --no-contigous-buffers-in-local-ddp",
        "contiguous",
        "Keep gradients per parameter.",
    ),
    switch(
        "--use-distributed-optimizer",
        "Shard the optimizer; on where it applies, unless gradients are compressed.",
        "shard",
        default=None,
    ),
    switch_off("--no-use-distributed-optimizer --no-distributed-optimizer", "shard", "Keep it whole.", None),
    option(
        "--data-parallel-sharding-strategy",
        OneOf(*STRATEGIES),
        None,
        "Shard nothing, the optimizer, the gradients too, or the weights too; else as the flags above say.",
        "sharding_strategy",
    ),
    switch("--use-megatron-fsdp --use-custom-fsdp", "Shard by that strategy; else optim_grads_params."),
    switch("--use-torch-fsdp2", "Shard by optim_grads_params, with gradslab's own code."),
    switch_off(
        "--torch-fsdp2-no-reshard-after-forward",
        "reshard_after_forward",
        "With that, by optim_grads instead.",
    ),
    option(
        "--num-distributed-optimizer-instances",
        limit,
        1,
        "Shard within this many groups of consecutive ranks, which are replicas of each other.",
    ),
    switch("--init-model-with-meta-device", "Set the weights one at a time; always so if they are sharded."),
    switch("--overlap-grad-reduce", "Reduce gradients during backward.", default=True),
    switch_off("--no-overlap-grad-reduce", "overlap_grad_reduce", "Reduce them after backward."),
    switch("--overlap-param-gather", "Gather sharded weights during the next forward.", default=True),
    switch_off("--no-overlap-param-gather", "overlap_param_gather", "Gather them within the step."),
    switch_off("--no-share-weights", "share_weights", "Private weights for each rank of a host.", None),
    switch_off("--no-gradient-accumulation-fusion", "fuse_gradients", "Compute gradients into temporaries."),
    switch("--data-parallel-random-init", "Seed each rank differently; weights are still rank 0's."),
    option(
        "--replica-check-interval --check-weight-hash-across-dp-replicas-interval",
        index,
        256,
        "Most iterations between comparisons of the ranks' weights; 0 for none.",
    ),
    option(
        "--diloco-interval", limit, None, "Use DiLoCo: replicas share their changes once in so many steps."
    ),
    option("--diloco-replica-size", limit, None, "Ranks in a replica; a host's, or 1 if there is one host."),
    option(
        "--diloco-fragments", limit, None, f"Parts that take turns; the interval, up to {MOST_FRAGMENTS}."
    ),
    option("--diloco-delay", index, None, "Steps taken while a fragment travels; else 1."),
    option("--diloco-outer-lr", positive, OUTER_LR, "The rate at which the mean change is applied."),
    option("--diloco-outer-momentum", fraction, OUTER_MOMENTUM, "Its Nesterov momentum."),
    option("--diloco-mixing", fraction, MIXING, "How much of its own weights a replica keeps in a merge."),
    option("--device", str, None, "cpu, cuda or npu; the accelerator when there is one."),
    option("--distributed-backend", str, None, "nccl means the device's own: HCCL on NPUs, gloo on CPUs."),
    option(
        "--distributed-timeout-minutes", capped(positive, 10**7), 10, "How long to wait for a silent rank."
    ),
    option(
        "--distributed-timeout-seconds",
        capped(positive, 6 * 10**8),
        None,
        "The same in seconds, which takes precedence.",
    ),
    option("--local-rank --local_rank", index, None, "Added by launchers; LOCAL_RANK takes precedence."),
]
