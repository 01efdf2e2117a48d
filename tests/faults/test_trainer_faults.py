"""Faults through the real trainer, with and without torchrun."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks import chaos
from tests.ranks import Job, free_port

ROOT = Path(__file__).parents[2]


def wait_until(condition, explain, deadline=60):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, explain()
        time.sleep(0.01)


def test_seeded_kills_end_bit_equal(tmp_path):
    counts = chaos.chaos(kills=3, seed=1, root=tmp_path)
    assert counts["kills"] == 3 and counts["runs"] >= 1
    (tmp_path / "run-0" / "latest_checkpointed_iteration.txt").write_text("27")
    with pytest.raises(chaos.Failure):
        chaos.check_equal(tmp_path / "run-0", tmp_path / "unbroken-1")


@pytest.mark.parametrize(
    ("flags", "victim", "number", "words", "within_s"),
    [
        ("--DDP-impl torch", 0, signal.SIGKILL, "died", 2),
        ("--distributed-timeout-seconds 4", 0, signal.SIGSTOP, "is frozen", 14),
    ],
)
def test_the_trainer_names_the_rank(flags, victim, number, words, within_s):
    arguments = f"{chaos.TINY_GPT} --train-iters 100000 {flags}".split()
    with Job(3, chaos.pretrain, arguments, start_group=False) as job:
        wait_until(lambda: job.stdout(2).count("lm loss:") > 2, job.output)
        os.kill(job.processes[victim].pid, number)
        assert job.wait(within_s, ranks=[1, 2]) == [1, 1], job.output()
        for rank in (1, 2):
            assert re.search(rf"rank {victim} \(host .*\) {words}.* at step \d+, phase \w", job.stderr(rank))
            assert "Traceback" not in job.stderr(rank)


@contextmanager
def torchrun(log, *arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with open(log, "a") as output:
        command = [sys.executable, "-m", "torch.distributed.run", *arguments]
        agent = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=ROOT, env=environment)
    try:
        yield agent
    finally:
        kill_tree(agent)


def kill_tree(agent):
    with suppress(psutil.NoSuchProcess):
        for process in [agent, *agent.children(recursive=True)]:
            process.kill()
    agent.wait()


def test_torchrun_restarts_after_a_death_and_the_result_is_bit_equal(tmp_path):
    log, flags = tmp_path / "run.log", "--collective shm --use-distributed-optimizer"

    def start(name):
        launcher = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {free_port()}"
        trainer = ["pretrain_gpt.py", *chaos.arguments(flags, tmp_path / name)]
        return torchrun(tmp_path / f"{name}.log", *launcher.split(), *trainer)

    with start("unbroken") as unbroken, start("run") as agent:
        wait_until(lambda: "iter_0000006" in log.read_text(), log.read_text)
        next(rank for rank in agent.children() if rank.environ()["RANK"] == "0").kill()
        assert agent.wait(120) == unbroken.wait(120) == 0, log.read_text()
    assert (
        re.search(r"on rank 1: rank 0 \(host .*\) died", log.read_text())
        and "Resumed from" in log.read_text()
    )
    chaos.check_equal(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.skipif(not os.environ.get("GRADSLAB_SLOW_TESTS"), reason="set GRADSLAB_SLOW_TESTS=1 to run it")
def test_an_elastic_job_goes_on_with_fewer_ranks_and_then_with_more(tmp_path, monkeypatch):
    # Otherwise torchrun never tells a host that joins late where the store is.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    log, run = tmp_path / "log", tmp_path / "run"
    command = [
        *f"--nnodes 1:2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}".split(),
        *("--local-addr", "127.0.0.1", "--rdzv-conf", "last_call_timeout=1,keep_alive_interval=1"),
        *("pretrain_gpt.py", *chaos.arguments("--train-iters 100000 --save-interval 10", run)),
    ]

    def await_run(ranks):
        """Waits for a new start on that many ranks, and for its first checkpoint. Returns where it began."""
        seen = len(starts(run))
        wait_until(lambda: starts(run)[seen:] and starts(run)[-1]["ranks"] == ranks, log.read_text)
        begun = starts(run)[-1]["start_iteration"]
        wait_until(lambda: f"iter_{begun + 10:07d} in" in log.read_text(), log.read_text)
        return begun

    with torchrun(log, *command):
        await_run(1)
        with torchrun(log, *command):
            grown = await_run(2)
        shrunk = await_run(1)
        assert re.search(r"rank \d \(host .*\) died", log.read_text())
        with torchrun(log, *command):
            assert await_run(2) > shrunk > grown > 0


def starts(run):
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [json.loads(line) for line in lines if '"ranks"' in line and '"start_iteration"' in line]
