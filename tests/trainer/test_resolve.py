from dataclasses import asdict

import pytest
import torch

from gradslab import UsageError
from gradslab.trainer.plan.estimate import estimate
from tests.trainer.harness import resolved

SHAPE = "--hidden-size 512 --num-attention-heads 8"
AS08, AS12, M2306 = (
    f"--dialect {n}" for n in ("ascendspeed-2023-08", "ascendspeed-2023-12", "megatron-23.06")
)
GPT = {"activation": "gelu_tanh", "ffn_hidden_size": 2048, "bias": True, "tied": True, "hidden_dropout": 0.1}
GATED = {"activation": "swiglu", "ffn_hidden_size": 2048, "bias": False, "tied": False, "hidden_dropout": 0}
LEARNED = {"normalization": "LayerNorm", "position_table": True, "rotary_size": 0}
ROPE = {"normalization": "RMSNorm", "position_table": False, "rotary_size": 64}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", GPT | LEARNED),
        (M2306, GPT | LEARNED),
        (AS08, GPT | LEARNED),
        (f"{AS08} --family llama --hidden-dropout 0.1", GATED | ROPE),
        (AS12, GATED | LEARNED),
        (f"{AS12} --family llama", GATED | LEARNED),
        (f"{AS12} --no-add-gate --add-bias-linear", {"activation": "gelu_tanh", "bias": True}),
        ("--family llama", GATED | ROPE | {"ffn_hidden_size": 1344}),
        ("--disable-bias-linear", {"activation": "gelu"}),
        ("--no-bias-gelu-fusion", {"activation": "gelu", "bias": True}),
        ("--swiglu --ffn-hidden-size 1000", {"ffn_hidden_size": 1000}),
        (f"{M2306} --swiglu --ffn-hidden-size 1000", {"ffn_hidden_size": 1344}),
        (
            "--use-rotary-position-embeddings --rotary-percent 0.5",
            {"position_table": False, "rotary_size": 32},
        ),
        (f"{M2306} --use-rotary-position-embeddings", {"position_table": True, "rotary_size": 64}),
        (f"{M2306} --use-rotary-position-embeddings --no-position-embedding", {"position_table": False}),
        (
            "--dialect megatron-deepspeed --use-rotary-position-embeddings --swiglu --ffn-hidden-size 1000",
            {"position_table": False, "ffn_hidden_size": 1000},
        ),
        ("--dialect mindspeed-llm --tokenizer-type NullTokenizer --vocab-size 128", {"vocab_size": 129}),
        ("--num-query-groups 2", {"num_kv_heads": 8}),
        ("--group-query-attention --num-query-groups 2", {"num_kv_heads": 2}),
        ("--num-key-value-heads 4", {"num_kv_heads": 4}),
        ("--tokenizer-type NullTokenizer --vocab-size 128", {"vocab_size": 128, "padded_vocab_size": 128}),
        (f"{M2306} --tokenizer-type NullTokenizer --vocab-size 128", {"padded_vocab_size": 256}),
        ("--tensor-model-parallel-size 8 --data-parallel-only", {"padded_vocab_size": 1024}),
    ],
)
def test_the_same_flags_build_each_dialects_model(line, expected):
    model = asdict(resolved(SHAPE, line).model)
    assert {key: model[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "shard", "contiguous", "fp32_gradients", "notice"),
    [
        ("", True, True, False, None),
        ("--no-use-distributed-optimizer", False, True, False, None),
        ("--no-contigous-buffers-in-local-ddp", False, False, False, None),
        ("--DDP-impl torch", False, True, False, None),
        ("--bf16", True, True, True, None),
        ("--fp16", True, True, True, None),
        ("--bf16 --grad-reduce-in-bf16", True, True, False, None),
        ("--bf16 --DDP-impl torch", False, True, False, "reduced in bf16"),
        (
            "--accumulate-allreduce-grads-in-fp32 --no-contiguous-buffers-in-local-ddp",
            True,
            True,
            True,
            "stay on",
        ),
    ],
)
def test_the_fastest_exact_configuration_is_the_default(line, shard, contiguous, fp32_gradients, notice):
    notices = []
    parallel = resolved(line, ranks=2, notices=notices).parallel
    assert (parallel.shard, parallel.contiguous, parallel.fp32_gradients) == (
        shard,
        contiguous,
        fp32_gradients,
    )
    assert parallel.overlap_grad_reduce and parallel.overlap_param_gather and not parallel.compression
    assert [notice in text for text in notices] == ([True] if notice else [])


@pytest.mark.parametrize(("line", "shard"), [("", False), ("--use-distributed-optimizer", True)])
def test_compression_shards_only_when_asked(line, shard):
    assert resolved("--grad-compression int8", line, ranks=2).parallel.shard == shard


@pytest.mark.parametrize(
    ("line", "ranks", "stored_once"),
    [
        ("", 2, True),
        ("", 4, False),
        ("--collective hierarchical", 2, False),
        ("--no-share-weights", 2, False),
        ("--grad-compression int8 --use-distributed-optimizer", 2, False),
    ],
)
def test_the_estimate_shares_weights_only_where_the_run_does(line, ranks, stored_once):
    config = resolved(line, ranks=ranks)
    weights = estimate(config, torch.device("cpu"), local_ranks=2)["weights"]
    assert weights == config.model.parameters * (2 if stored_once else 4)


@pytest.mark.parametrize(("line", "size", "micro"), [("--global-batch-size 16", 16, 2), ("", 8, 1)])
def test_data_parallel_only_keeps_the_global_batch(line, size, micro):
    script = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --micro-batch-size 4"
    batch = resolved(script, line, "--data-parallel-only", ranks=8).batch
    assert (batch.sizes.final, batch.micro_batch_size) == (size, micro)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--micro-batch-size 4 --global-batch-size 12", "--global-batch-size 16, or --micro-batch-size 3"),
        ("--micro-batch-size 1 --global-batch-size 3", "another number of ranks"),
        ("--hidden-size 30", "not a multiple of --num-attention-heads"),
        ("--num-key-value-heads 3", "not a multiple of --num-key-value-heads"),
        ("--seq-length 64 --max-position-embeddings 32", "raise --max-position-embeddings"),
        ("--bf16 --fp16", "exclude each other"),
        ("--train-iters 5 --train-samples 50", "exclude each other"),
        ("--lr-warmup-iters 5 --lr-warmup-fraction 0.1", "exclude each other"),
        ("--train-iters 5 --lr-warmup-iters 5", "must end before the decay"),
        ("--lr 1e-4 --min-lr 1e-3", "above --lr"),
        ("--lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--start-weight-decay 0.1", "go together"),
        ("--reuse-fp32-param", "needs --bf16"),
        ("--use-distributed-optimizer --DDP-impl torch", "does not work with --DDP-impl torch"),
        ("--rampup-batch-size 8 8 100", "Give --train-samples"),
        ("--rampup-batch-size 8 16 100 --global-batch-size 32 --train-samples 999", "in steps of 16"),
        ("--step-batch-size-schedule 5K:8 --train-samples 999", "start at 0"),
        ("--step-batch-size-schedule 0:9T --train-samples 999", "must be from 1"),
        ("--eval-global-batch-size 3", "cannot share"),
        ("--json-keys title body", "one field"),
        ("--pad-vocab-size-to 100", "below the tokenizer's 257"),
        ("--family llama --kv-channels 7", "pairs of dimensions"),
        ("--tensor-model-parallel-size two --data-parallel-only", "expected a whole number"),
    ],
)
def test_flags_that_do_not_fit_together_are_explained(line, says):
    with pytest.raises(UsageError, match=says):
        resolved(line, ranks=2)
