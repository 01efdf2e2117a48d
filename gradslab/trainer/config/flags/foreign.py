"""Upstream's flags that cannot be honoured, each with the edit to make."""

from gradslab.trainer.config.flags.declare import Flag, refuse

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

_DEEPSPEED = (
    "Remove it, give the batch size, optimizer and precision as flags, and add --dialect megatron-deepspeed."
)
_SHARDING = "Remove it, and say what to shard with --data-parallel-sharding-strategy."
_OUTER = "Remove it; --num-distributed-optimizer-instances 1 shards everything over all ranks."
_NARROW = "Remove it, and use --bf16."
_STATES = "Remove it; masters and moments stay in fp32, and --reuse-fp32-param saves memory exactly."
_DOCUMENTS = "Remove it, and give the data as a stream of documents."
_DISTILLATION = "Remove it; there is no distillation."
_OWN_TOKENS = "Remove it, and save the tokenizer with these settings as a Hugging Face folder."


def _each(edit: str, names: str, *neutral: str) -> list[Flag]:
    return [refuse(name, edit, *neutral) for name in names.split()]


def _tuning(key: str, names: str) -> list[Flag]:
    return [refuse(name, "Remove it.", beside=key) for name in names.split()]


_PARALLELISM = [
    *MODEL_PARALLEL,
    *_each("Remove it.", "--ds-sequence-parallel-size --tensor-parallel-num-weight-shards", "1"),
    *_each("Remove it.", "--hybrid-context-parallel --fake-process-group"),
    refuse("--noop-layers", "Remove it, and lower --num-layers by the number of layers that it names."),
    *_each(_DEEPSPEED, "--deepspeed --deepspeed_config"),
    refuse("--deepspeed-activation-checkpointing", "Use --recompute-granularity full."),
    refuse("--zero-stage", _SHARDING, "0", "0.0"),
    *_each(_SHARDING, "--fsdp2-config-path --layerzero"),
    refuse("--enable-full-sharding-in-hsdp", _OUTER),
    refuse("--outer-dp-sharding-strategy", _OUTER, "no_shard"),
    refuse("--num-experts", "Remove it to train a dense model; there are no experts.", "1"),
    *_tuning("num_experts", "--moe-aux-loss-coeff --moe-router-load-balancing-type --moe-router-topk"),
    *_tuning("num_experts", "--norm-topk-prob --topk --expert-interval --mlp-type --create-moe-param-group"),
    refuse("--ai-framework", "Remove it; gradslab runs on PyTorch.", "pytorch"),
]

_PRECISION = [
    *_each(_NARROW, "--fp8-format --fp8-param-gather --fp4-format --te-precision-config-file"),
    *_tuning(
        "fp8_format",
        "--fp8-amax-compute-algo --fp8-amax-history-len --fp8-recipe --fp8-margin --first-last-layers-bf16"
        " --num-layers-at-start-in-bf16 --num-layers-at-end-in-bf16 --keep-fp8-transpose-cache"
        " --reuse-grad-buf-for-mxfp8-param-ag",
    ),
    *_each(_STATES, "--use-precision-aware-optimizer --o2-optimizer --quant-states"),
    *_each(_STATES, "--main-params-dtype --exp-avg-dtype --exp-avg-sq-dtype", "fp32"),
    refuse("--main-grads-dtype", "Remove it; --grad-reduce-in-bf16 keeps gradients in bf16.", "fp32"),
    *_each("Use --grad-reduce-in-bf16.", "--o2-gradient --quant-grads"),
]

_TRAINING = [
    *_each(
        "Remove it; the gains of norms are not decayed.",
        "--apply-wd-to-qk-layernorm --no-weight-decay-cond-type",
    ),
    refuse("--muon-scalar-optimizer", "Remove it; AdamW takes the parameters that muon leaves.", "adam"),
    refuse("--goldfish-loss", "Remove it; the loss counts every token that is not masked."),
    *_tuning("goldfish_loss", "--goldfish-k --goldfish-h"),
    *_each(_DISTILLATION, "--export-kd-cfg --export-kd-teacher-load --logits-load-dir --kd --load-teacher"),
    *_each("Remove it; it is for NVIDIA's ModelOpt.", "--export-te-mcore-model --enable-gpt-oss"),
    *_each("Remove it; every weight is trained.", "--freeze-all-layers --lora-target-modules"),
    *_each("Remove it; every iteration is run in full.", "--iterations-to-skip --random-ltd"),
    refuse("--error-injection-rate", "Remove it; it makes Megatron's own checks fail on purpose.", "0"),
    *_tuning("error_injection_rate", "--error-injection-type"),
    refuse("--attention-mask-type", "Remove it; --reset-attention-mask keeps documents apart.", "causal"),
]

DATA = [
    refuse("--dataset", _DOCUMENTS, "MMAP"),
    refuse("--train-mode", _DOCUMENTS, "pretrain"),
    refuse("--handler-name", _DOCUMENTS, "GeneralPretrainHandler", ""),
    *_each(_DOCUMENTS, "--is-instruction-dataset --sft --stage --prompt-type --pack --neat-pack --map-keys"),
    refuse("--fim-data", "Remove it, and rearrange the documents before they are tokenized."),
    *_tuning("fim_data", "--fim-rate --fim-spm-rate"),
    refuse("--dataloader-inter-document-masking", "Use --reset-attention-mask --reset-position-ids."),
    *_each(
        "Remove it; samples come in Megatron's usual order.",
        "--no-shuffle --train-data-exact-num-epochs --data-efficiency-curriculum-learning",
    ),
    refuse("--mid-level-dataset-surplus", "Remove it; a blend's members are 0.5% longer.", "0.005"),
    refuse("--phase-transition-iterations", "Remove it, and start each phase from the last with --finetune."),
    *_each(
        "Remove it to validate on the blend, and use --skip-train to evaluate each set alone.",
        "--multiple-validation-sets --validation-set-names",
    ),
    refuse("--enable-msc", "Remove it, and give paths on a mounted file system."),
    refuse("--allow-ambiguous-pad-tokens", "Remove it; --eod-mask-loss masks the ends of documents."),
    refuse("--vocab-extra-ids", _OWN_TOKENS, "0"),
    *_each(
        _OWN_TOKENS,
        "--tokenizer-special-tokens --tokenizer-metadata --tokenizer-kwargs --tokenizer-sentencepiece-legacy"
        " --tokenizer-hf-no-include-special-tokens",
    ),
    refuse(
        "--no-tokenizer-sentencepiece-ignore-extra-whitespaces"
        " --disable-tokenizer-sentencepiece-ignore-extra-whitespaces",
        _OWN_TOKENS,
    ),
    refuse("--null-tokenizer-eod-id", "Remove it; NullTokenizer's last id ends a document."),
    refuse("--null-tokenizer-pad-id", "Remove it; NullTokenizer has no pad id.", "-1"),
]

_RUNNING = [
    refuse("--data-impl --dataset-impl", "Preprocess the corpus again, and remove it.", "mmap", "infer"),
    *_each(
        "Use --exit-signal-handler, and send SIGTERM to save and stop.", "--trigger-path --kill-switch-file"
    ),
    refuse("--exit-signal", "Remove it, and send SIGTERM.", "SIGTERM"),
    *_each(
        "Use --save-interval with --save-retain-interval.",
        "--non-persistent-save-interval --non-persistent-ckpt-type --replication",
    ),
    *_tuning(
        "non_persistent_ckpt_type",
        "--non-persistent-global-ckpt-dir --non-persistent-local-ckpt-dir --non-persistent-local-ckpt-algo",
    ),
    *_tuning("replication", "--replication-jump --replication-factor"),
    *_each(
        "Remove it; --load reads Megatron's checkpoints as they are, and gradslab export converts.",
        "--ckpt-convert-format --ckpt-convert-save --ckpt-convert-update-legacy-dist-opt-format",
    ),
    *_each("Remove it; --finetune counts from 0.", "--override-ckpt-iteration --reset-iteration"),
    refuse("--load-main-params-from-ckpt", "Remove it; without the optimizer, masters start as the weights."),
    refuse(
        "--no-use-tokenizer-model-from-checkpoint-args --disable-use-tokenizer-model-from-checkpoint-args",
        "Remove it; a tokenizer that the flags name takes precedence.",
    ),
    refuse("--no-load-lr-state", "Use --override-opt_param-scheduler, or --no-load-optim."),
    refuse("--load-tag", "Use --ckpt-step."),
    refuse("--universal-checkpoint", "Convert it to a Hugging Face folder, and use --init-from-hf."),
    refuse("--yaml-cfg", "Give the file's settings as flags."),
    refuse("--decoder-seq-length", "Use --seq-length."),
    refuse("--batch-size", "Use --micro-batch-size."),
    refuse("--warmup", "Use --lr-warmup-fraction."),
    refuse("--model-parallel-size", "Use --tensor-model-parallel-size, with --data-parallel-only."),
]

REFUSED = [*_PARALLELISM, *_PRECISION, *_TRAINING, *DATA, *_RUNNING]
