"""DiLoCo in the trainer, the scale model, the report and the benchmarks."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import gradslab
from gradslab import UsageError, World, predict_step
from gradslab.bench import to_loss
from gradslab.bench.summary import summarize
from gradslab.bench.workloads import WORKLOADS, Job
from gradslab.report.advice import advise
from gradslab.trainer.config.flags import parse
from gradslab.trainer.loop.replica import Replica
from gradslab.trainer.trained import load_trained
from tests.core.support import rank
from tests.diloco.simulation import assert_equal
from tests.ranks import Job as Ranks
from tests.test_report import write
from tests.test_scale_model import JOB
from tests.trainer.harness import CPU, column, command, metrics, pretrain, resolved

SMALL = "--num-layers 1 --hidden-size 16 --micro-batch-size 3 --mock-data --vocab-size 32 --eval-interval 100"
RUN = f"{SMALL} --train-iters 8 --log-interval 1 --diloco-interval 4 --diloco-fragments 2"


def check_resuming(folder, flags):
    """It stops with a fragment in flight. Evaluating on the way changes nothing."""
    assert pretrain(RUN, flags, "--save", folder / "whole") == 0
    assert pretrain(RUN, flags, "--save", folder / "parts", "--exit-interval 6 --eval-interval 3") == 0
    assert pretrain(RUN, flags, "--save", folder / "parts", "--load", folder / "parts") == 0
    assert_equal(gradslab.open_weights(folder / "parts"), gradslab.open_weights(folder / "whole"))


def check_nothing_else_crosses(folder):
    """With one fragment, steps 1 to 3 are each replica's alone."""
    calls, backward, all_sum = [], Replica.backward, World.all_sum

    def noting(name, method):
        return lambda *args: calls.append(name) or method(*args)

    flags = "--diloco-fragments 1 --log-params-norm --calculate-per-token-loss --eod-mask-loss --eval-iters 0"
    with (
        mock.patch.object(Replica, "backward", noting("step", backward)),
        mock.patch.object(World, "all_sum", noting("sum", all_sum)),
        mock.patch.object(World, "all_gather_json", noting("gather", World.all_gather_json)),
    ):
        assert pretrain(RUN, flags, "--run-dir", folder) == 0
    assert calls[calls.index("step") :] == (["step"] * 4 + ["sum", "gather"]) * 2


def check_a_nan_in_one_replica(folder):
    backward, fired = Replica.backward, []

    def spoil(replica, *args):
        total = backward(replica, *args)
        fired.append(True)
        if len(fired) % 4 == 2 and rank() == 0:
            replica.module.embedding.weight.grad[0] = torch.nan
        return total

    with mock.patch.object(Replica, "backward", spoil):
        assert pretrain(RUN, "--no-check-for-nan-in-loss-and-grad --run-dir", folder) == 0
        assert pretrain(RUN) == 1
    assert len(fired) == 8 + 4


def measure(name, contenders):
    WORKLOADS[name] = replace(WORKLOADS[name], layers=1, width=64, sequences=1, lr=0.03)
    job = Job(name, contenders, "cpu", rounds=1, steps=1, output="", small=True)
    return to_loss.measure_to_loss(job, gradslab.init("cpu")) | {
        "workload": name,
        "ranks": 2,
        "device": "cpu",
    }


def two_ranks(folder):
    check_resuming(folder, "--grad-compression int8 --bf16")
    flags = (
        f"{SMALL} --eval-iters 1 --skip-train --bf16 --load {folder / 'whole'} --run-dir {folder / 'plain'}"
    )
    assert pretrain(flags) == 0
    check_nothing_else_crosses(folder / "quiet")
    check_a_nan_in_one_replica(folder / "nan")
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    with mock.patch.object(to_loss, "_EVALUATE_EVERY", 4), mock.patch.object(to_loss, "_WARM_UP", 1):
        return measure("to-loss", ["torch-powersgd-4", "torch-post-local-4", "diloco-int8-2-1-0.5"])


def test_two_replicas(tmp_path):
    with Ranks(2, two_ranks, tmp_path) as job:
        assert job.wait(stop_at_failure=True) == [0, 0], job.output()
        skipped = "Iteration 2 is skipped in replica 0: the gradients are not finite on rank 0."
        assert skipped in job.stdout(1) and f"{skipped} The run stops" in job.stderr(1)
        race = job.result(0)
    assert column(tmp_path / "parts")[-2:] == column(tmp_path / "whole")[-2:]
    # The run's own last evaluation was of the weights that a run without DiLoCo loads.
    assert column(tmp_path / "plain", kind="test") == column(tmp_path / "whole", kind="test") != []
    exported = load_trained(parse(["--load", str(tmp_path / "whole")]), CPU, "fp32").model  # as generate's
    assert_equal(exported.state_dict(), gradslab.open_weights(tmp_path / "whole"))
    assert all(loss < 10 for loss in column(tmp_path / "nan") + column(tmp_path / "nan", kind="valid"))
    parameters = metrics(tmp_path / "quiet", "run")[0]["parameters"]
    assert column(tmp_path / "quiet", "bytes_sent", "diloco") == [2 * (4 * parameters + 8)]
    assert "not reached" not in summarize(race | {"gbit": 1})
    for row in race["contenders"].values():
        (before, *_), (after, _, loss) = row["runs"][0]["curve"][-2:]
        assert before < row["runs"][0]["steps"] <= after and loss <= race["target"]


def test_the_flags():
    assert resolved(ranks=2).diloco is None
    config = resolved("--diloco-interval 25 --grad-compression int8 --diloco-replica-size 2", ranks=4)
    assert (config.diloco.compression, config.parallel.compression) == ("int8", None)
    assert (config.parallel.sharding_strategy, config.shard_group_size) == ("optim", 2)
    for interval in (8, 9):
        resolved(f"--train-iters 8 --diloco-interval {interval}", notices=(notices := []))
        assert ("stay untrained" in str(notices)) == (interval == 9)
    for flags, message in (
        ("--diloco-delay 2", "needs --diloco-interval"),
        ("--diloco-interval 4 --DDP-impl torch", "Remove one"),
        ("--diloco-interval 4 --diloco-replica-size 3", "do not divide"),
        ("--diloco-interval 4 --diloco-fragments 5", "fragments is 5"),
    ):
        with pytest.raises(UsageError, match=message):
            resolved(flags, ranks=4)


def test_a_dry_run_plans_for_hosts_as_replicas(capsys):
    plan = (
        "pretrain --dry-run --device cpu --hosts 2 --nproc-per-node 4 --device-tflops 0.01 --bandwidth-gbit 1"
    )
    assert command(plan) == command(plan, "--diloco-interval 100") == 0
    exact, apart = capsys.readouterr().out.split("model: ")[1:]
    assert "between 2 replica(s) of 4 rank(s)" in apart and "DiLoCo" not in exact
    assert "which 0 ms is exposed" in apart and "which 0 ms is exposed" not in exact


def test_the_prediction():
    job, transfer_s = JOB | {"diloco_interval": 20}, 3.2 * 1514 / 1448
    assert predict_step(**job).bytes_per_host == 4 * 10**8 // 20
    assert predict_step(**job).step_s == pytest.approx(0.34)
    assert predict_step(**job, diloco_delay=0).exposed_s == pytest.approx(transfer_s / 20)
    assert predict_step(**job, diloco_fragments=1).exposed_s == pytest.approx((transfer_s - 0.34) / 20)
    slow = job | {"bandwidth_gbit": 0.1, "diloco_delay": 10}
    assert predict_step(**slow).step_s == pytest.approx(10 * transfer_s / 20)
    wide = job | {"hosts": 4, "ranks_per_host": 8, "compression": "int8"}
    assert predict_step(**wide).bytes_per_host == pytest.approx(1.5 * 1.016e8 / 20, rel=1e-3)
    with pytest.raises(UsageError, match="replicas of 3 ranks"):
        predict_step(**wide, diloco_replica_size=3)


def test_the_advice(tmp_path):
    def flags(settings, exposed_ms, updates):
        settings |= {"ddp_impl": "local", "overlap": True, "compile": True}
        header = {"kind": "run", "ranks": 2, "hosts": 2, "device": "cpu", "settings": settings}
        steps = [
            {"kind": "train", "iteration": i, "step_ms": 100, "optimizer_ms": ms}
            for i, ms in enumerate(updates, 1)
        ]
        run = write(tmp_path, header, *steps, {"kind": "buckets", "exposed_ms": exposed_ms})
        return [advice.flag for advice in advise(run)]

    assert flags({"compression": "int8"}, 50, [1]) == ["--diloco-interval 25"]
    assert flags({"compression": "int8"}, 10, [1]) == []
    diloco = {"diloco": {"interval": 25, "fragments": 5, "delay": 1}}
    assert flags(diloco, 0, [20, 20, 20, 90] * 5) == ["--grad-compression int8", "--diloco-delay 2"]
    assert flags(diloco, 0, [20] * 20) == []
