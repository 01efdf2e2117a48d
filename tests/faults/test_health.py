"""The monitor alone, around plain torch.distributed collectives."""

import atexit
import ctypes
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from gradslab.health import start_monitor
from tests.faults.faults import assert_named, strike, struck_at
from tests.ranks import Job, run_ranks


def start(timeout_s, exit_on_failure=True):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    monitor = start_monitor(timeout_s=timeout_s, exit_on_failure=exit_on_failure)
    dist.barrier()
    return monitor


def loop_until_fault(fault, victim, timeout_s, survivors_compute=False):
    monitor = start(timeout_s)
    for step in range(1, 5):
        monitor.mark(step, "forward")
        if step == 3 and dist.get_rank() == victim:
            monitor.mark(phase="backward")
            strike(fault)
        while step == 3 and survivors_compute:
            sum(range(1000))
        try:
            dist.all_reduce(torch.ones(8))
        except RuntimeError as error:
            raise monitor.explain(error) or error from None


@pytest.mark.parametrize(
    ("size", "victim", "fault", "survivors_compute"),
    [(3, 0, "kill", True), (7, 4, "kill", False), (3, 0, "kill-with-child", False)],
)
def test_a_death_is_named_within_two_seconds(size, victim, fault, survivors_compute):
    with Job(size, loop_until_fault, fault, victim, 60, survivors_compute, start_group=False) as job:
        assert_named(job, victim, "died; last seen at step 3, phase backward", within_s=2)


@pytest.mark.parametrize(
    ("size", "victim", "fault", "words"),
    [
        (3, 0, "stop", "is frozen or unreachable"),
        (5, 4, "hang", "in strike (faults.py:"),
    ],
)
def test_a_freeze_is_named_after_the_timeout(size, victim, fault, words):
    with Job(size, loop_until_fault, fault, victim, 1.5, start_group=False) as job:
        assert_named(job, victim, words, "at step 3, phase backward", within_s=11.5)
        assert time.time() - struck_at(job, victim) > 1.0


def test_sigterm_to_one_rank_is_named():
    with Job(3, loop_until_fault, "terminate", 2, 60, start_group=False) as job:
        assert_named(job, 2, "was stopped by SIGTERM", within_s=2)
        assert job.wait(10, ranks=[2]) == [128 + signal.SIGTERM]


def explain_own_timeout(fault):
    monitor = start(600, exit_on_failure=False)
    impatient = dist.new_group(timeout=timedelta(seconds=1))
    monitor.mark(7, "data")
    if dist.get_rank() == 1:
        strike(fault)
    with pytest.raises(RuntimeError) as failure:
        dist.all_reduce(torch.ones(8), group=impatient)
    explanation = monitor.explain(failure.value)
    monitor.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gradslab-health")]
    return str(explanation)


@pytest.mark.parametrize("fault", ["hang", "stop"])
def test_a_collective_with_a_shorter_timeout_is_explained(fault):
    with Job(3, explain_own_timeout, fault, start_group=False) as job:
        assert job.wait(30, ranks=[0, 2]) == [0, 0], job.output()
        for rank in (0, 2):
            assert job.result(rank).startswith("rank 1 (host")
            assert "is frozen" in job.result(rank) and "step 7, phase data" in job.result(rank)


def raise_on_one_rank():
    monitor = start(60)
    monitor.mark(2, "data")
    if dist.get_rank() == 0:
        time.sleep(600)
    try:
        raise ValueError("a bad batch")
    except ValueError:
        atexit._run_exitfuncs()  # What the interpreter would do next.
    strike("exit")


def test_an_uncaught_exception_is_passed_on():
    with Job(2, raise_on_one_rank, start_group=False) as job:
        assert job.wait(30) == [1, 0], job.output()
        assert "rank 1 (host" in job.stderr(0) and "died of ValueError: a bad batch" in job.stderr(0)


def leave_early():
    monitor = start(60)
    monitor.mark(4, "data")
    if dist.get_rank() == 2:
        monitor.close()
        strike("exit")
    try:
        dist.all_reduce(torch.ones(8))
    except RuntimeError as error:
        monitor.explain(error)


def test_a_rank_that_leaves_too_soon_is_named():
    with Job(3, leave_early, start_group=False) as job:
        assert_named(job, 2, "exited while others still needed it; last seen at step 4", within_s=2)


def slow_then_busy():
    monitor = start(2.0)
    monitor.mark(1, "forward")
    time.sleep(1.3 * (dist.get_rank() == 2))
    dist.all_reduce(torch.ones(1))
    monitor.mark(2, "compile")
    time.sleep(2.5 + 0.1 * dist.get_rank())
    ctypes.PyDLL(None).usleep(2_500_000)  # Holds the GIL, so that the heartbeats stop too.
    dist.all_reduce(torch.ones(1))
    assert monitor.explain(RuntimeError("shapes cannot be multiplied")) is None
    time.sleep(0.4 * dist.get_rank())
    monitor.close()


def test_slow_busy_and_finished_ranks_are_left_alone():
    with Job(3, slow_then_busy, start_group=False) as job:
        assert job.wait(40) == [0, 0, 0], job.output()
        (line,) = job.stderr(0).splitlines()
        assert line.startswith("gradslab: rank 2 (host") and "straggler" in line and "step 1" in line
        assert job.stderr(1) == job.stderr(2) == ""


def restart_monitor():
    counts = []
    for _ in range(6):
        monitor = start_monitor(timeout_s=60, exit_on_failure=True)
        assert start_monitor() is monitor
        monitor.close()
        time.sleep(0.05)
        counts.append((len(os.listdir("/proc/self/fd")), threading.active_count()))
    return counts, signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_closing_gives_everything_back():
    for counts, sigterm_restored in run_ranks(3, restart_monitor):
        assert min(counts[3:]) <= counts[0] and sigterm_restored
