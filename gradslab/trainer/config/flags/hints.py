"""Upstream's flags that have no work to do here. None changes what is learned, apart from rounding."""

from gradslab.trainer.config.flags.declare import hint

_TUNING = {
    "Picks a kernel or a code path; at most the rounding differs.": """
        --use-flash-attn --attention-backend --transformer-impl --use-mcore-models --use-legacy-models
        --use-fused-rmsnorm --use-fused-rotary-pos-emb --use-fused-swiglu --mlp-layer-fusion
        --cross-entropy-loss-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
        --no-bias-dropout-fusion --no-rope-fusion --triangle-attn --triangle-block-size
        --attention-softmax-in-fp32 --no-attention-softmax-in-fp32 --no-query-key-layer-scaling
        --query-key-layer-scaling --apply-query-key-layer-scaling --no-persist-layer-norm
        --cross-entropy-fusion-impl --use-te-activation-func --fused-single-qkv-rope --fused-residual-rmsnorm
        --flash-attention-version --use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton
        --use-flash-attn-builder --use-fusion-attn-v2 --sparse-mode --shape-order
        --use-transformer-engine-op-fuser --use-grouped-gemm-for-dense-mlp --use-fused-weighted-squared-relu
        --disable-jit-fuser --disable-bf16-reduced-precision-matmul --output-logit-dtype
        --batch-invariant-mode --batch-invariant-backend --loss-compute-mode --loss-chunk-size
        --mlp-chunks-for-training --enable-experimental --te-rng-tracker --no-initialization --lazy-mpu-init
        --ds_fused_adam --cpu_torch_adam --muon-use-syrk --no-use-layer-wise-param-layout""",
    "Captures CUDA graphs; see --compile.": """
        --enable-cuda-graph --external-cuda-graph --cuda-graph-impl --cuda-graph-scope --cuda-graph-modules
        --cuda-graph-warmup-steps --optimizer-cuda-graph --delay-offload-until-cuda-graph""",
    "Tunes tensor parallelism.": """
        --sequence-parallel --no-async-tensor-model-parallel-allreduce --tp-comm-overlap --tp-comm-overlap-cfg
        --tp-comm-overlap-rs-dgrad --tp-comm-bootstrap-backend --no-tp-comm-bulk-wgrad --no-tp-comm-bulk-dgrad
        --no-tp-comm-overlap-ag --no-tp-comm-overlap-rs --no-tp-comm-split-ag --no-tp-comm-split-rs
        --no-clone-scatter-output-in-embedding --distribute-saved-activations --symmetric-ar-type
        --muon-tp-mode
        --distribute-checkpointed-activations --expert-tensor-parallel-size --use-tp-pp-dp-mapping
        --use-ascend-mc2 --use-ascend-coc --coc-fused-kernel --coc-mode --coc-parallel-num --tp-2d --tp-x
        --tp-y --enable-overlap-ag-with-matmul --enable-overlap-matmul-with-rs
        --enable-backward-overlap-ag-with-matmul --unaligned-linear""",
    "Lays out or schedules a pipeline.": """
        --no-pipeline-parallel --num-layer-list --pipeline-num-transformer-layers
        --decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers
        --pipeline-model-parallel-layout --num-virtual-stages-per-pipeline-rank
        --microbatch-group-size-per-virtual-pipeline-stage --account-for-embedding-in-pipeline-split
        --account-for-loss-in-pipeline-split --standalone-embedding-stage --overlap-p2p-communication
        --no-overlap-p2p-communication --overlap-p2p-communication-warmup-flush --use-ring-exchange-p2p
        --no-scatter-gather-tensors-in-pipeline --pipeline-model-parallel-comm-backend
        --defer-embedding-wgrad-compute --wgrad-deferral-limit --delay-wgrad-compute --no-align-grad-reduce
        --no-align-param-gather --variable-seq-lengths --optimize-send-recv-comm --schedules-method
        --dualpipev-dw-detach --recompute-in-bubble --recompute-in-advance --enable-zbh1-pipeline
        --enable-zbh1-exact-semantics --enable-recompute-layers-per-pp-rank""",
    "Tunes context parallelism.": """
        --cp-comm-type --hierarchical-context-parallel-sizes --max-seqlen-per-dp-cp-rank
        --use-cp-send-recv-overlap --use-fused-ring-attention-update --kv-head-repeat-before-uly-alltoall
        --ulysses-degree-in-cp --use-ulysses-allgather-kv --cp-window-size --megatron-cp-in-bnsd
        --context-parallel-kv-cache-policy --context-parallel-cache-interval""",
    "Tunes Megatron's buckets or NCCL; see --bucket-cap-mb and --collective.": """
        --ddp-bucket-size --ddp-num-buckets --ddp-pad-buckets-for-high-nccl-busbw --ddp-average-in-collective
        --ddp-reduce-scatter-with-fp32-accumulation --ddp-param-name-patterns-for-fp32-local-accumulation
        --no-gradient-reduce-div-fusion --overlap-param-gather-with-optimizer-step --param-and-grad-buffer-pad
        --reset-bucket-group-order --async-log-allreduce
        --create-all-gather-group --use-nccl-ub --disable-symmetric-registration --use-sharp
        --sharp-enabled-group --nccl-communicator-config-path --high-priority-stream-groups
        --disable-gloo-process-groups --distributed-timeout-seconds-after-init --train-sync-interval""",
    "Tunes Megatron's FSDP or DeepSpeed; sharding here needs no tuning.": """
        --megatron-fsdp-version --megatron-fsdp-main-params-dtype --megatron-fsdp-main-grads-dtype
        --megatron-fsdp-grad-comm-dtype --megatron-fsdp-enable-fine-grained-param-gather
        --megatron-fsdp-max-pool-double-buffer --fsdp-db-use-persist-buf-on-alloc-fail
        --suggested-communication-unit-size --fsdp-double-buffer --fsdp-manual-registration
        --fsdp-memory-compatibility
        --no-strict-fsdp-dtensor-load --layerzero-config --zero-reduce-scatter --zero-contigious-gradients
        --zero-reduce-bucket-size --zero-allgather-bucket-size --remote-device --use-pin-memory
        --partition-activations --contigious-checkpointing --checkpoint-in-cpu --synchronize-each-layer""",
    "Tunes an optimizer that --optimizer refuses.": """
        --lion-beta1 --lion-beta2 --ademamix-alpha
        --ademamix-beta3 --ademamix-alpha-warmup --ademamix-beta3-warmup --ema-decay""",
    "Tunes memory; --dry-run shows the need, and --recompute-granularity lowers it.": """
        --auto-recompute-device-size --recomputation-layer-num --release-fp32-grad --manual-gc
        --manual-gc-interval --no-manual-gc-eval --empty-unused-memory-level
        --use-cpu-initialization --recompute-modules --recompute-activation-function
        --recompute-activation-function-num-layers --recompute-norm --recompute-norm-num-layers
        --swap-attention --swap-modules --swap-layer-input --smart-swap --swap-optimizer
        --swap-optimizer-times --virtual-optimizer --cpu-optimizer --optimizer-cpu-offload
        --optimizer-offload-fraction --use-torch-optimizer-for-cpu-offload --overlap-cpu-optimizer-d2h-h2d
        --no-pin-cpu-grads --no-pin-cpu-params --cpu-offloading-num-layers
        --cpu-offloading-retain-pinned-cpu-buffers --fine-grained-activation-offloading --offload-modules
        --min-offloaded-tensor-size --activation-offload-fraction --delta-offload-bytes-across-pp-ranks
        --fine-grained-offloading-max-inflight-offloads --attention-mask-on-cpu""",
    "Tunes data loading; each rank reads memory-mapped files itself.": """
        --num-workers --num-dataset-builder-threads --no-create-attention-mask-in-dataloader
        --no-mmap-bin-files --mmap-warmup --no-shared-storage --enable-share-memory --workers --n-subs
        --dataloader-fast-cache-load --dataloader-defer-npy-index-mmap --per-dataset-sequences-path
        --object-storage-cache-path --disable-msc --use-gigatoken""",
    "Is for padded samples, chats or a tokenizer that is refused.": """
        --tokenizer-padding-side --max-padding-length --chat-template --tiktoken-pattern
        --tiktoken-num-special-tokens""",
    "Picks a checkpoint container, or tunes its writer or reader; gradslab writes its own.": """
        --ckpt-format --dist-ckpt-format --use-dist-ckpt --auto-detect-ckpt-format --dist-ckpt-strictness
        --dist-ckpt-optim-fully-reshardable --distrib-optim-fully-reshardable-mem-efficient
        --dist-ckpt-workers --dist-ckpt-save-pre-mcore-014 --ckpt-assume-constant-structure
        --ckpt-fully-parallel-save --no-ckpt-fully-parallel-save --ckpt-fully-parallel-save-process-group
        --ckpt-fully-parallel-load --ckpt-fully-parallel-load-exchange-algo
        --ckpt-fully-parallel-load-per-rank-objects --ckpt-fully-parallel-load-process-group
        --ckpt-pg-tensors-cache-path --ckpt-pg-tensors-cache-create --ckpt-drop-redundant-extra-state
        --no-ckpt-load-validate-sharding-integrity --use-persistent-ckpt-worker --async-strategy
        --async-ckpt-use-cpu-shm --async-ckpt-cpu-priority --async-ckpt-io-priority
        --use-mp-args-from-checkpoint-args --no-save-tokenizer-assets --verify-integrity""",
    "Tunes the conversion of a Hugging Face model, which is read in place by its config.json.": """
        --model-type-hf --mg-save-dir --save-layer-by-layer --hf-cfg-dir""",
    "Tunes logging or profiling; see --profile and metrics.jsonl.": """
        --timing-log-level --timing-log-option --no-barrier-with-level-1-timing --logging-level
        --log-progress --log-optimizer-states-to-tensorboard --no-log-learnig-rate-to-tensorboard
        --tensorboard-queue-size --log-memory-interval --log-device-memory-used --log-energy
        --log-max-attention-logit --log-straggler --straggler-ctrlr-port --straggler-minmax-count
        --disable-straggler-on-startup --config-logger-dir --dump-param-to-param-group-map --op-cal-tflops
        --profile-level --profile-with-cpu --profile-save-path --save-save-path --profile-export-type
        --profile-data-simplification --profile-record-shapes --profile-backward --use-pytorch-profiler
        --pytorch-profiler-collect-shapes --pytorch-profiler-collect-callstack
        --pytorch-profiler-collect-chakra --record-shapes --nvtx-ranges --record-memory-history
        --memory-snapshot-path --run-workload-inspector-server --no-one-logger --one-logger-project
        --one-logger-run-name --one-logger-async --app-tag-run-name --app-tag-run-version --otel-enabled
        --otel-service-name --otel-span-groups --flight-recorder-dump-path --flight-recorder-trace-buffer-size
        --flight-recorder-include-stack-trace --no-flight-recorder-dump-on-timeout
        --no-flight-recorder-include-only-active --no-flight-recorder-extra-dump-on-exec""",
    "Tunes Megatron's checks of itself and of the hardware.": """
        --rerun-mode --result-rejected-tracker-filename --test-mode --gpu-sniff-test-interval
        --calc-ft-timeouts --ft-num-warmup-iters --adlr-autoresume-interval
        --exit-signal-handler-for-dataloader --exit-signal-handler-for-training""",
}

# A user may be counting on these, so the notice says what happens instead.
_TOLD = {
    "Nothing is exported during the run; gradslab export turns a checkpoint into a Hugging Face folder.": """
        --enable-mg2hf-convert --only-convert-last-checkpoint --hf-save-dir""",
    "Raw text is tokenized in memory, or into --data-cache-path.": "--output-prefix",
    "MPI's and Slurm's variables are always read.": "--use-mpi",
    "A tokenizer's own code is never run.": "--trust-remote-code",
    "The global batch never shrinks; one that the ranks cannot share is refused.": """
        --decrease-batch-size-if-needed""",
    "Only losses and gradients that are not finite are reported.": """
        --check-for-spiky-loss --check-for-large-grads""",
    "A failed job is restarted only by --max-restarts.": """
        --enable-ft-package --inprocess-restart --adlr-autoresume""",
    "Only checkpoints are saved.": """
        --save-params-interval --save-activations-interval --save-wgrads-interval --save-dgrads-interval
        --npu-datadump""",
}

_ALSO_DISABLE = (
    "--no-tp-comm- --no-clone- --no-align-grad- --no-manual-gc- --no-flight- --no-strict- --no-ckpt-load-"
    " --no-save-tokenizer-"
)
"""Megatron generates a --disable- spelling for the flags that start so."""


def _spelled(name: str) -> str:
    return f"{name} --disable-{name[5:]}" if name.startswith(tuple(_ALSO_DISABLE.split())) else name


HINTS = [
    hint(_spelled(name), reason, told=table is _TOLD)
    for table in (_TUNING, _TOLD)
    for reason, names in table.items()
    for name in names.split()
]
