"""What the memory estimate counts on accelerators, which need not be present for it."""

import pytest
import torch

from gradslab.trainer.plan.estimate import COMMUNICATOR, estimate
from tests.trainer.harness import resolved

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


@pytest.mark.parametrize(
    ("line", "quadratic"),
    [
        ("--bf16 --num-key-value-heads 4", False),
        ("--bf16 --num-key-value-heads 4 --reset-attention-mask", True),
        ("--num-key-value-heads 4", True),
        ("", False),
    ],
)
def test_grouped_queries_keep_whole_attention_weights_in_fp32_or_with_a_mask(line, quadratic):
    activations = on_gpu(f"--family llama {line}", length=8192)[1]["activations"]
    assert (activations > 12 * 16 * 8192**2 * 4) == quadratic
