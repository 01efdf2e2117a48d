"""The benchmark's bookkeeping, on a small model. No time is asserted."""

import json
from dataclasses import replace

import pytest

from gradslab import init
from gradslab.bench import worker
from gradslab.bench.summary import summarize
from gradslab.bench.workloads import WORKLOADS, Job
from gradslab.cli import main
from tests.core.test_collectives import pretend_hosts
from tests.ranks import run_ranks


def measure(name):
    pretend_hosts([0, int(WORKLOADS[name].link)])
    WORKLOADS[name] = replace(WORKLOADS[name], layers=1, width=64, sequences=1)
    job = Job(name, ["lone", "torch-4", "local-int8", "sharded-overlap"], "cpu", rounds=2, steps=2, output="")
    return worker.measure_training(job, init("cpu")) | {
        "workload": name,
        "ranks": 2,
        "device": "cpu",
        "gbit": 1,
    }


@pytest.mark.parametrize(("name", "steps"), [("host", 3 + 4), ("link", 3 + 6)])
def test_contenders_take_the_same_steps_and_a_wrong_loss_is_noticed(name, steps):
    result = run_ranks(2, measure, name)[0]
    rows = result["contenders"]
    assert {(len(row["losses"]), len(row["seconds"])) for row in rows.values()} == {(steps, 2)}
    assert "NO" not in summarize(result)
    assert [row["losses_agree"] for row in rows.values()] == [None, True, None, True]
    assert bool(rows["sharded-overlap"].get("predicted_ms")) == (name == "link")
    rows["sharded-overlap"]["losses"][-1] *= 1.01
    assert "NO" in summarize(result)


def measure_trainer():
    WORKLOADS["trainer"] = replace(
        WORKLOADS["trainer"], layers=1, width=32, length=16, vocabulary=384, micro_batches=2, lr=0.01
    )
    job = Job("trainer", ["torch-4", "trainer"], "cpu", rounds=1, steps=2, output="")
    return worker.measure_trainer(job, init("cpu")) | {"workload": "trainer", "ranks": 2, "device": "cpu"}


def test_the_trainer_and_its_peer_take_the_same_steps():
    result = run_ranks(2, measure_trainer)[0]
    theirs, ours = (row["losses"] for row in result["contenders"].values())
    assert len(ours) == 6 and ours == pytest.approx(theirs, rel=1e-5) and ours[-1] < ours[0] - 0.1
    assert summarize(result).endswith(" -")
    row = result["contenders"]["trainer"]
    result["peak_tflops"] = 4 * result["flops_per_rank"] / row["seconds"][0] / 1e12
    assert summarize(result).endswith(" 25.0%")


def test_one_rank_beside_plain_pytorch(tmp_path):
    assert main(["bench", "step", "--small", "--rounds=1", "--steps=1", f"--json={tmp_path / 'out'}"]) == 0
    (result,) = json.loads((tmp_path / "out").read_text())
    assert (result["ranks"], result["baseline"]) == (1, "lone")
    assert [row["losses_agree"] for row in result["contenders"].values()] == [True] * 3


def test_an_unknown_workload_or_contender_is_named(capsys):
    assert main(["bench", "hots"]) == main(["bench", "host", "--contenders", "ours"]) == 2
    errors = capsys.readouterr().err
    assert "Unknown workload 'hots'" in errors and "Unknown contender 'ours'" in errors
