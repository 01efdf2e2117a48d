"""`gradslab selftest` passes where all is well, and fails where something is really broken."""

import os
import subprocess
import sys

import pytest
import torch

from gradslab import DistributedOptimizer
from gradslab.cli import main
from gradslab.selftest.checks import CHECKS
from tests import gpu_check
from tests.marks import exhaustive
from tests.ranks import Job


def verdicts(output):
    rows = (line.split() for line in output.splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1 and row[0] in CHECKS}


def as_ranks(function, *args, **options):
    """As under torchrun. Returns the ranks' statuses, and the table."""
    with Job(2, function, *args, start_group=False, device="sim", **options) as job:
        assert job.wait(200, stop_at_failure=True) == [0, 0], job.output()
        assert not job.stdout(1)
        return [job.result(0), job.result(1)], job.stdout(0)


def test_on_the_cpu_it_starts_its_own_ranks(capsys):
    assert main(["selftest", "zero3", "waits", "--device=cpu"]) == 0
    output = capsys.readouterr().out
    assert verdicts(output) == {"zero3": "ok", "waits": "skipped"}
    assert "2 ranks over gloo" in output and f"torch {torch.__version__}" in output


@pytest.mark.exhaustive
def test_every_check_on_the_cpu(capsys):
    assert main(["selftest", "--device=cpu"]) == 0
    assert verdicts(capsys.readouterr().out) == dict.fromkeys(CHECKS, "ok") | {"waits": "skipped"}


@pytest.mark.parametrize(("rules", "devices"), [("nccl", "1"), exhaustive("ascend", "2")])
def test_on_the_simulated_device(rules, devices):
    statuses, output = as_ranks(main, ["selftest"], rules=rules, env={"SIMDEV_DEVICES": devices})
    assert statuses == [0, 0] and verdicts(output) == dict.fromkeys(CHECKS, "ok"), output
    assert ("sharing devices" in output) == (devices == "1")


def with_faults():
    clip = DistributedOptimizer.clip_grad_norm_
    DistributedOptimizer.clip_grad_norm_ = lambda optimizer, limit: clip(optimizer, 2 * limit).item()
    if os.environ["RANK"] == "1":
        torch.sim.set_rng_state = lambda state, device: None
    return main(["selftest", "stock-optimizer", "fp32", "bf16", "resume", "waits"])


def test_a_wrong_clip_a_lost_generator_and_a_wait_are_found():
    statuses, output = as_ranks(with_faults)
    failed = dict.fromkeys(("fp32", "bf16", "resume", "waits"), "FAILED")
    assert statuses == [1, 1] and verdicts(output) == {"stock-optimizer": "ok"} | failed, output
    assert "test_selftest.py:" in output


CRASH = """
import os
if os.environ.get("RANK") == "1":
    import gradslab
    gradslab.save_checkpoint = lambda *args, **options: os.abort()
"""


def test_it_goes_on_after_a_crash_and_keeps_its_deadline(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(CRASH)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{gpu_check.ROOT}")
    assert main(["selftest", "resume", "fp32", "--device=cpu"]) == 1
    output = capsys.readouterr().out
    assert verdicts(output) == {"resume": "FAILED", "fp32": "ok"} and "in check_resume" in output
    assert main(["selftest", "fp32", "--device=cpu", "--timeout=0.01"]) == 1
    assert "--timeout ran out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("fp64", "Unknown check 'fp64'"),
        ("--nproc-per-node=0", "above 0"),
        ("--timeout=nan", "above 0"),
        ("--device=abacus", "Unknown device"),
        ("--backend=mpi", "does not serve"),
        (f"--folder={__file__}", "is not a folder"),
    ],
)
def test_a_wrong_flag_is_named(flag, says, capsys):
    assert main(["selftest", flag]) == 2
    assert says in capsys.readouterr().err


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "gradslab", "selftest", "--help"]
    done = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True, check=True, timeout=60)
    assert "--nproc-per-node" in done.stdout and "torch" not in done.stderr


def test_gpu_check_has_hard_limits_and_goes_on_after_a_failure(monkeypatch, capsys):
    for half in ("core", "trainer"):
        assert sum(limit + gpu_check.GRACE_S for _, limit, _ in gpu_check.parts("cuda", half)) < 9 * 60 - 10
    parts = [("a", 60, [["true"], ["false"]]), ("b", 0.1, [["sleep", "600"]]), ("c", 60, [["true"]])]
    monkeypatch.setattr(gpu_check, "parts", lambda device, half: parts)
    assert gpu_check.main() == 1
    summary = capsys.readouterr().out.partition("== summary\n")[2]
    assert [line.split()[1] for line in summary.splitlines()] == ["FAILED", "OUT", "ok"]
