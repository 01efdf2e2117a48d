"""A rank dies or freezes with a transfer half done. gloo itself never wakes those who wait for it."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from gradslab.comm.control import Control
from gradslab.comm.gloo_group import GlooGroup
from tests.ranks import Job

NUMEL = 1 << 24  # far more than the sockets' buffers hold


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def lose_peer_half_way(killed):
    """Rank 1 sends while rank 0 is stopped, and then stops. So only a buffer's worth can arrive."""
    control = Control(dist.group.WORLD)
    transfers = GlooGroup(control, timedelta(seconds=600 if killed else 1))
    collectives = GlooGroup(control, timedelta(seconds=1))
    pids, other = control.gather_json(os.getpid()), 1 - control.rank
    ones, arriving, from_rank_1 = torch.ones(NUMEL), torch.zeros(NUMEL), dist.BroadcastOptions()
    from_rank_1.rootRank = 1
    handles = [transfers.receive(arriving, other, 0)]
    if control.rank == 1:
        until(lambda: is_stopped(pids[0]))
    handles.append(collectives._start(collectives._group.broadcast, from_rank_1, [ones.clone()]))
    time.sleep(0.5)  # for word of the receives to travel
    if control.rank == 1:
        handles.append(transfers.send(ones, other, 0))
    os.kill(os.getpid(), signal.SIGSTOP)

    handles.append(transfers.send(ones, other, 0))
    until(lambda: arriving[0] == 1)
    if killed:
        os.kill(pids[1], signal.SIGKILL)
    with ThreadPoolExecutor(3) as pool:
        errors = [waiting.exception() for waiting in [pool.submit(handle.wait) for handle in handles]]
    assert arriving[-1] == 0 and not collectives._running[0].is_completed()
    names = [type(error).__name__ for error in errors]
    del handles, errors
    del collectives
    gc.collect()  # gloo's destructor must not wait for the lost collective
    print(*names)


def test_the_waits_end_and_the_group_can_be_dropped():
    with (
        Job(2, report_and_exit, True) as died,
        Job(2, report_and_exit, False) as froze,
    ):
        for job in (died, froze):
            until(lambda job=job: all(is_stopped(process.pid) for process in job.processes))
            os.kill(job.processes[0].pid, signal.SIGCONT)
        assert died.wait(60, [0]) == froze.wait(60, [0]) == [0], died.output() + froze.output()
        assert died.stdout(0).split() == ["RuntimeError", "TimeoutError", "RuntimeError"]
        assert froze.stdout(0).split() == ["TimeoutError"] * 3


def report_and_exit(killed):
    lose_peer_half_way(killed)
    os._exit(0)  # without waiting for the rank that is gone
