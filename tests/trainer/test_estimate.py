"""What the memory estimate counts, also on accelerators, which need not be present for it."""

import pytest
import torch

from gradslab.trainer.loop.replica import _wrap
from gradslab.trainer.model.gpt import build_model
from gradslab.trainer.plan.estimate import COMMUNICATOR, estimate
from tests.ranks import run_ranks
from tests.trainer.harness import CPU, resolved

SHAPE = (
    "--num-layers 12 --hidden-size 1024 --num-attention-heads 16 --micro-batch-size 1 --attention-dropout 0"
)


def on_gpu(line, ranks=1, length=16):
    config = resolved(f"{SHAPE} --seq-length {length} {line}", ranks=ranks)
    return config.model.parameters, estimate(config, torch.device("cuda"), ranks)


@pytest.mark.parametrize(
    ("line", "ranks", "count"),
    [("--DDP-impl local", 2, 1), ("--DDP-impl local", 1, 0), ("--DDP-impl torch", 2, 0)],
)
def test_a_model_with_its_own_communicator_pays_for_it(line, ranks, count):
    assert on_gpu(line, ranks)[1]["runtime"] == count * COMMUNICATOR


@pytest.mark.parametrize(("line", "kept", "temporary"), [("", 12, 8), ("--reuse-fp32-param", 10.5, 16)])
def test_the_updates_temporaries_count_only_beyond_the_activations(line, kept, temporary):
    parameters, small = on_gpu(f"--bf16 {line}")
    assert small["optimizer"] + small["activations"] == parameters * kept + temporary * 2**25
    parameters, large = on_gpu(f"--bf16 {line}", length=4096)
    assert large["optimizer"] == parameters * kept


@pytest.mark.parametrize("line", ["--bf16", "--bf16 --reset-attention-mask", "", "--sliding-window 1024"])
def test_attention_takes_memory_in_proportion_to_the_length(line):
    line += " --family llama --num-key-value-heads 4"
    short, long = (on_gpu(line, length=length)[1]["activations"] for length in (8192, 16384))
    assert 1.9 < long / short <= 2


@pytest.mark.parametrize("line", ["--bf16", ""])
def test_a_large_vocabulary_costs_under_a_quarter_of_whole_fp32_logits(line):
    small, large = (on_gpu(f"{line} --pad-vocab-size-to {ids}", length=4096)[1] for ids in (512, 131072))
    assert 1 < (large["activations"] - small["activations"]) / (131072 * 4096) <= 12 / 4


def gradient_bytes(*lines):
    """For each line, what this rank's wrapper holds and what was estimated."""
    pairs = []
    for line in lines:
        config = resolved("--num-attention-heads 4 --seq-length 16", line, ranks=2)
        model = _wrap(build_model(config.model, config.compute, CPU), config, None)
        pool = model.reducer._reducer.store.pool.nbytes
        pairs.append((4 * config.model.parameters // 2 + pool, estimate(config, CPU, 2)["gradients"]))
    return pairs


def test_the_pool_of_sharded_gradients_is_the_wrappers():
    lines = [
        "--num-layers 10 --hidden-size 256 --data-parallel-sharding-strategy optim_grads",
        "--num-layers 10 --hidden-size 64 --use-megatron-fsdp --collective ring --bf16",
        "--num-layers 40 --hidden-size 32 --use-megatron-fsdp",
        "--num-layers 3 --hidden-size 64 --use-megatron-fsdp",
        "--num-layers 10 --hidden-size 64 --use-megatron-fsdp --bucket-cap-mb 0.1",
    ]
    for line, (held, estimated) in zip(lines, run_ranks(2, gradient_bytes, *lines)[0], strict=True):
        assert 0.96 < estimated / held < 1.08, line
