"""The trainer under each sharding strategy, and what --dry-run says of them."""

import os
import re
from contextlib import redirect_stdout
from io import StringIO

import pytest

from gradslab.errors import UsageError
from tests.ranks import run_ranks
from tests.trainer.harness import NO_DROPOUT, column, command, pretrain, resolved, train
from tests.trainer.test_commands import MANUAL

STRATEGY = "--data-parallel-sharding-strategy"
SLOW = bool(os.environ.get("GRADSLAB_SLOW_TESTS"))


@pytest.mark.parametrize(
    ("line", "strategy", "group"),
    [
        ("", "optim", 8),
        ("--use-megatron-fsdp", "optim_grads_params", 8),
        (f"--use-custom-fsdp --use-distributed-optimizer {STRATEGY} optim_grads", "optim_grads", 8),
        (f"--use-megatron-fsdp --use-distributed-optimizer {STRATEGY} no_shard", "no_shard", 1),
        (f"--use-distributed-optimizer {STRATEGY} no_shard", "optim", 8),
        (f"{STRATEGY} no_shard", "no_shard", 1),
        (f"{STRATEGY} optim_grads --grad-compression int8", "optim_grads", 8),
        (f"--use-torch-fsdp2 {STRATEGY} optim", "optim_grads_params", 8),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", "optim_grads", 8),
        ("--use-megatron-fsdp --num-distributed-optimizer-instances 2", "optim_grads_params", 4),
        ("--num-distributed-optimizer-instances 3", "optim", 8),
        ("--num-distributed-optimizer-instances 8", "no_shard", 1),
    ],
)
def test_megatrons_flags_choose_the_strategy(line, strategy, group):
    config = resolved(line, ranks=8)
    assert (config.parallel.sharding_strategy, config.shard_group_size) == (strategy, group)


@pytest.mark.parametrize("other", ["--use-torch-fsdp2", "--DDP-impl torch", "--no-use-distributed-optimizer"])
def test_flags_that_contradict_the_sharding_are_named(other):
    with pytest.raises(UsageError, match=f"--use-megatron-fsdp .*{other}"):
        resolved("--use-megatron-fsdp", other, ranks=2)


@pytest.mark.parametrize(("memory", "least"), [(32, "optim_grads_params"), (110, "optim_grads")])
def test_the_manuals_model_is_told_the_least_sharding_that_fits(memory, least, capsys):
    line = f"{MANUAL} --global-batch-size 32 --dry-run --device cuda --nproc-per-node 8"
    line += f" --device-memory-gb {memory}"
    assert command("pretrain", line) == 0
    output = capsys.readouterr().out
    needs = list(map(float, re.findall(r"([\d.]+) GiB", re.search("by strategy:.*", output)[0])))
    assert len(needs) == 4 and needs == sorted(set(needs), reverse=True)
    flags = re.search("It would fit, .* with: (.*)", output)[1]
    assert f"{STRATEGY} {least} " in f"{flags} "
    assert command("pretrain", line, flags) == 0
    assert "The run fits" in capsys.readouterr().out


def logs_of(*lines):
    """What the last rank prints in each run."""
    logs = []
    for line in lines:
        with redirect_stdout(StringIO()) as log:
            assert pretrain(line) == 0, line
        logs.append(log.getvalue())
    return logs


def figures(folder, log):
    norms = list(map(float, re.findall(r"params norm: ([\d.]+)", log)))
    return column(folder), column(folder, "grad_norm"), column(folder, kind="valid"), norms


def assert_ends_alike(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours and ours == pytest.approx(theirs[-len(ours) :], rel=tolerance)


COMMON = f"{NO_DROPOUT} --train-iters 4 --lr 3e-3 --log-params-norm --log-interval 1 --sample-tokens 3"


@pytest.mark.parametrize(
    ("ranks", "device", "line"),
    [
        (3, "cpu", "--optimizer muon --micro-batch-size 4 --full-validation --split 99,1,0"),
        *[
            (2, "sim", "--optimizer muon --muon-fp32-matmul-prec high --family llama"),
            (4, "cpu", "--num-distributed-optimizer-instances 2 --micro-batch-size 1"),
            (
                4,
                "sim",
                "--num-distributed-optimizer-instances 2 --micro-batch-size 1 --optimizer muon --bf16",
            ),
            (2, "cpu", "--compile"),
            (2, "cpu", "--bf16 --reuse-fp32-param --optimizer muon"),
            (3, "sim", "--fp16 --initial-loss-scale 1024 --calculate-per-token-loss --eod-mask-loss"),
            (3, "cpu", "--optimizer sgd --recompute-granularity selective --log-num-zeros-in-grad"),
        ]
        * SLOW,
    ],
)
def test_each_strategy_trains_evaluates_and_resumes_as_one_process(ranks, device, line, tmp_path, documents):
    resumed = f"--load {tmp_path / 'first'} --ckpt-step 2"
    runs = {
        "first": "--use-megatron-fsdp --save-interval 2 --async-save",
        "grads": f"{STRATEGY} optim_grads --init-model-with-meta-device {resumed}",
        "params": f"--use-torch-fsdp2 --recompute-granularity full {resumed}",
    }
    common = f"{COMMON} {documents} {line}"
    expected = figures(
        tmp_path / "plain", *logs_of(f"{common} --save {tmp_path / 'plain'} --save-interval 1")
    )
    lines = [f"{common} --device {device} {more} --save {tmp_path / name}" for name, more in runs.items()]
    if device == "sim":  # Its generator gives other initial weights.
        lines[0] += f" --load {tmp_path / 'plain'} --ckpt-step 1"
    logs = run_ranks(ranks, logs_of, *lines, device=device)[-1]
    for name, log in zip(runs, logs, strict=True):
        assert_ends_alike(figures(tmp_path / name, log), expected, 1e-2 if "16" in line else 1e-4)
    assert "gradients and weights" in logs[0]
    assert column(tmp_path / "params", "grad_norm") == column(tmp_path / "first", "grad_norm")[-2:]
    assert command("generate --device cpu --tokens 3 --load", tmp_path / "first") == 0


@pytest.mark.skipif(not SLOW, reason="Transformers loads slowly on each rank")
def test_an_export_of_sharded_weights_starts_a_sharded_run(tmp_path):
    pytest.importorskip("transformers")
    train(f"--train-iters 1 --family llama --use-megatron-fsdp --save {tmp_path / 'run'}", ranks=2)
    assert command("export --load", tmp_path / "run", "--out", tmp_path / "hf") == 0
    line = f"{COMMON} --family llama --init-from-hf {tmp_path / 'hf'} --run-dir"
    expected = figures(tmp_path / "a", *logs_of(f"{line} {tmp_path / 'a'}"))
    logs = run_ranks(2, logs_of, f"{line} {tmp_path / 'b'} --use-megatron-fsdp")[-1]
    assert_ends_alike(figures(tmp_path / "b", *logs), expected)
