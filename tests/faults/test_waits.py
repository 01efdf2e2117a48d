"""Waits on other ranks beside forks, threads and suspension, and their timeouts."""

import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradslab
from gradslab import CommunicationError, UsageError
from gradslab.comm import control as control_module
from gradslab.comm.channel import Channel
from gradslab.comm.choose import choose_collective
from gradslab.health import start_monitor
from gradslab.runtime import all_gather_json, as_timeout
from tests.core.support import rank, ranks
from tests.ranks import Job, run_ranks

COLLECTIVES = ("backend", "ring", "shm", "hierarchical")


def open_waits(seconds):
    """Each kind of wait, on connections of its own, and a tensor for each collective."""
    timeout, waits = timedelta(seconds=seconds), {}
    for name in COLLECTIVES:
        control = control_module.Control(dist.group.WORLD)
        collective, _ = choose_collective(
            name, None, control, Channel(control, torch.device("cpu"), timeout), timeout
        )
        tensor = collective.allocate(600, torch.float32, torch.device("cpu"))
        waits[name] = lambda c=control, k=collective, t=tensor: c.wait(lambda: k.all_reduce(t).wait())
    local = control_module.Control(dist.group.WORLD)
    control_module.host_key = lambda: str(rank())
    remote = control_module.Control(dist.group.WORLD)
    waits["local status"] = lambda: local.reduce_row([1], timeout)
    waits["remote status"] = lambda: remote.reduce_row([1], timeout)
    dist.barrier()
    return waits


def side_by_side(waits):
    with ThreadPoolExecutor(len(waits)) as pool:
        futures = {name: pool.submit(wait) for name, wait in waits.items()}
    return {name: future.exception() for name, future in futures.items()}


def linger():
    """Until the job's folder is removed."""
    while os.fstat(2).st_nlink:
        time.sleep(0.1)
    os._exit(0)


def lose_a_rank_with_a_child(monitored):
    waits = open_waits(600)
    if monitored:  # the default group's sockets are torch's, and the child keeps them
        start_monitor(None, 600)
        waits["group"] = lambda: all_gather_json(1)
    if rank() == 1:
        if os.fork() == 0:
            linger()
        os.kill(os.getpid(), signal.SIGKILL)
    for name, error in side_by_side(waits).items():
        assert isinstance(error, CommunicationError) and "firewall" not in str(error), (name, error)
        assert not monitored or "rank 1 (host" in str(error), (name, error)
    os._exit(0)


@pytest.mark.parametrize("monitored", [False, True])
def test_a_dead_ranks_child_holds_up_no_wait(monitored):
    with Job(2, lose_a_rank_with_a_child, monitored) as job:
        assert job.wait(60) == [0, -9], job.output()


def wait_for_an_absent_rank():
    waits = open_waits(0.3)
    if rank() == 1:
        linger()
    for name, error in side_by_side(waits).items():
        assert isinstance(error, CommunicationError), (name, error)
        assert "timed out after 0.3 s" in str(error) and "firewall" not in str(error), (name, error)
    os._exit(0)


def test_a_short_timeout_holds_in_every_wait():
    with Job(2, wait_for_an_absent_rank) as job:
        assert job.wait(60, [0]) == [0], job.output()


def wait_through_a_suspension(resumed):
    group = dist.new_group(timeout=timedelta(seconds=3))
    waits = open_waits(3) | {"group": lambda: all_gather_json(1, group)}
    if rank() == 0:
        threading.Timer(0.2, print, ["waiting"]).start()
    while rank() == 1 and not resumed.exists():
        time.sleep(0.01)
    assert side_by_side(waits) == dict.fromkeys(waits)


def test_time_in_which_the_job_is_suspended_counts_for_no_timeout(tmp_path):
    with Job(2, wait_through_a_suspension, tmp_path / "resumed") as job:
        deadline = time.monotonic() + 60
        while "waiting" not in job.stdout(0):
            assert time.monotonic() < deadline, job.output()
            time.sleep(0.01)
        for number, pause in ((signal.SIGSTOP, 3.1), (signal.SIGCONT, 0.1)):
            for process in job.processes:
                os.kill(process.pid, number)
            time.sleep(pause)
        (tmp_path / "resumed").touch()
        assert job.wait(60) == [0, 0], job.output()


def check_forked_child():
    world = gradslab.init()
    waits = open_waits(60) | {"group": world.barrier, "monitor": start_monitor}
    if (child := os.fork()) == 0:
        errors = side_by_side(waits)
        print(errors, file=sys.stderr)
        world.close()
        del waits
        gc.collect()
        os._exit(not all("is a fork of a rank" in str(error) for error in errors.values()))
    assert os.waitpid(child, 0)[1] == 0
    assert side_by_side(waits) == dict.fromkeys(waits)
    world.close()


def check_two_waiters():
    control, timeout = control_module.Control(dist.group.WORLD), timedelta(seconds=60)
    for name in COLLECTIVES:
        channel = Channel(control, torch.device("cpu"), timeout)
        collective, _ = choose_collective(name, None, control, channel, timeout)
        tensor = collective.allocate(7, torch.float32, torch.device("cpu"))
        for start, expected in ((collective.all_reduce, ranks()), (collective.all_gather, 1)):
            time.sleep(0.02 * rank())
            work = start(tensor.fill_(1))

            def wait_and_write(work=work, tensor=tensor, lock=threading.Lock()):  # noqa: B008
                work.wait()
                with lock:
                    tensor.add_(1)

            assert not any(side_by_side(dict.fromkeys(range(3), wait_and_write)).values())
            assert tensor.tolist() == [expected + 3] * 7, name


def check_forks_and_threads():
    check_two_waiters()
    check_forked_child()


def test_threads_may_share_a_wait_and_a_child_is_refused():
    run_ranks(2, check_forks_and_threads)


@pytest.mark.parametrize("timeout", [0, -1, 1e-9, 1e300, float("nan"), True, "60", timedelta.max, 10**400])
def test_an_absurd_timeout_is_refused(timeout):
    for call in (as_timeout, lambda value: start_monitor(None, value)):
        with pytest.raises(UsageError, match="timeout is"):
            call(timeout)


@pytest.mark.parametrize(
    ("name", "value"), [("WORLD_SIZE", "10" * 9), ("WORLD_SIZE", ""), ("RANK", "2"), ("MASTER_PORT", "70000")]
)
def test_an_absurd_place_in_the_job_is_refused(monkeypatch, name, value):
    place = {"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", name: value}
    for variable, text in place.items():
        monkeypatch.setenv(variable, text)
    with pytest.raises(UsageError, match=f"{name} is '{value}'"):
        gradslab.init("cpu", timeout=1)
