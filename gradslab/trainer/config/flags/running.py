"""The flags around a run: starting it, saving it, stopping it and watching it."""

from gradslab.arguments import amount, count_to, folder, index, limit, number, path, positive, processes
from gradslab.trainer.config.dialects import DIALECTS, HEAD
from gradslab.trainer.config.flags.declare import OneOf, option, switch, switch_off

_speed = number("a number from 0.000001", lambda value: value >= 1e-6)
_memory = number("a number from 0.001 to 1000000", lambda value: 0.001 <= value <= 1e6)
_tokens = number("a whole number, 0 or more", lambda value: value >= 0, 2**31 - 1, whole=True)

DIALECT = [
    option("--dialect", OneOf(*DIALECTS), HEAD.name, "Whose rules apply where versions differ."),
    option("--family", OneOf("gpt", "llama"), "gpt", "The default model; pretrain_llama.py sets llama."),
    switch("--data-parallel-only", "Run a tensor-, pipeline- or context-parallel script on whole replicas."),
]

LAUNCH = [
    option("--nproc-per-node --nproc_per_node", processes, None, "Start this many ranks through torchrun."),
    option("--max-restarts", index, 0, "With that, restart from the last checkpoint after a failure."),
    switch("--dry-run", "Print the model, the batches and the memory, and stop."),
    option(
        "--hosts",
        count_to(2**20),
        None,
        "With --dry-run: plan for this many hosts and predict the step time.",
    ),
    option("--bandwidth-gbit", _speed, None, "With --dry-run: each host's link, in Gbit/s; else 10."),
    option("--latency-ms", amount, None, "With --dry-run: the link's one-way latency; else 0.1."),
    option("--device-tflops", _speed, None, "With --dry-run: a rank's sustained TFLOP/s; else measured."),
    option(
        "--device-memory-gb", _memory, None, "With --dry-run: a device's memory in GiB; else what is free."
    ),
    switch_off("--no-memory-check", "memory_check", "Start even if the run seems not to fit."),
]

CHECKPOINTS = [
    option("--save", folder, None, "Folder for checkpoints."),
    option("--save-interval --persistent-save-interval", limit, None, "Iterations between checkpoints."),
    option("--keep-last", limit, None, "Delete all but this many of the newest checkpoints."),
    option("--save-retain-interval", limit, None, "Keep only the newest, and multiples of this iteration."),
    switch("--async-save", "Write checkpoints in the background."),
    switch_off("--no-save-optim", "save_optim", "Leave out the optimizer and the schedule."),
    switch_off("--no-save-rng", "save_rng", "Leave out the random generators."),
    option("--load", path, None, "Folder to resume from; a fresh start if it has no checkpoint."),
    option("--pretrained-checkpoint", path, None, "Take the weights from here while --load has nothing."),
    switch("--enable-hf2mg-convert", "--load is a Hugging Face model: the same as --init-from-hf."),
    option(
        "--patch-tokenizer-type",
        OneOf("Qwen2Tokenizer", "Qwen3Tokenizer"),
        None,
        "--load holds a Hugging Face tokenizer.",
    ),
    option("--ckpt-step", index, None, "Load this iteration rather than the newest."),
    switch("--finetune", "Load only the weights, and count from 0."),
    switch_off("--no-load-optim", "load_optim", "Start the optimizer and the warm-up afresh."),
    switch_off("--no-load-rng", "load_rng", "Start the random generators afresh."),
    switch("--use-checkpoint-args", "Take the model and its tokenizer from the checkpoint."),
    switch(
        "--override-opt_param-scheduler --override-opt-param-scheduler --override-lr-scheduler",
        "On resuming, the command line's schedule wins.",
        "override_schedule",
    ),
    switch(
        "--use-checkpoint-opt_param-scheduler --use-checkpoint-opt-param-scheduler"
        " --use-checkpoint-lr-scheduler",
        "On resuming, the checkpoint's schedule wins.",
        "use_checkpoint_schedule",
    ),
    switch("--exit-on-missing-checkpoint", "Stop rather than start afresh."),
    option("--exit-interval", limit, None, "Save and stop at a multiple of this iteration."),
    option("--exit-duration-in-mins", positive, None, "Save and stop after this long."),
    switch("--exit-signal-handler", "Save and stop on SIGTERM, as on Ctrl-C."),
]

LOGGING = [
    option("--log-interval", limit, 100, "Iterations between log lines.", announce=True),
    switch("--log-throughput", "Log TFLOP/s per rank."),
    option("--peak-tflops", _speed, None, "A rank's peak, for model FLOPs utilisation; else a known GPU's."),
    switch("--log-params-norm", "Log the norm of the weights."),
    switch("--log-num-zeros-in-grad", "Log how many gradient entries are zero."),
    option("--run-dir", folder, None, "Folder for metrics.jsonl and traces; --tensorboard-dir, else --save."),
    option("--tensorboard-dir", folder, None, "Folder for TensorBoard's events."),
    option("--tensorboard-log-interval", limit, 1, "Iterations between TensorBoard writes."),
    switch("--log-timers-to-tensorboard", "Add the iteration time."),
    switch("--log-batch-size-to-tensorboard", "Add the batch size, as the megatron dialect always does."),
    switch("--log-world-size-to-tensorboard", "Add the number of ranks."),
    switch("--log-validation-ppl-to-tensorboard", "Add the validation perplexity."),
    switch("--log-memory-to-tensorboard", "Add memory use."),
    switch_off(
        "--no-log-loss-scale-to-tensorboard --disable-log-loss-scale-to-tensorboard",
        "log_loss_scale_to_tensorboard",
        "Leave out the loss scale.",
    ),
    option("--wandb-project", str, None, "Send the scalars to this Weights & Biases project."),
    option("--wandb-exp-name --wandb-name", str, None, "The run's name, there and in reports."),
    option("--wandb-entity", str, None, "The team there."),
    option("--wandb-save-dir", folder, None, "Its local folder; else the run folder."),
    switch("--profile", "Write a trace for Perfetto, with the buckets marked."),
    option("--profile-step-start", index, 10, "Start the trace after this many iterations."),
    option("--profile-step-end", limit, 12, "End it after this many."),
    option("--profile-ranks", index, (), "Ranks to trace; else all.", nargs="+"),
    switch("--profile-with-stack", "Record Python stacks in the trace."),
    switch("--profile-with-memory", "Record allocations in the trace."),
    option("--sample-tokens", _tokens, 0, "At the end, print this many generated tokens."),
    option("--sample-prompt", str, "", "The text that they continue."),
]
