"""The control exchange: its topology as arithmetic, and its messages and failures between real processes."""

import gc
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch.distributed as dist

from gradslab import CommunicationError, ReplicaError
from gradslab.comm import control as control_module
from gradslab.comm import topology
from gradslab.comm.control import ROW_LENGTH, Control, control_for
from gradslab.health import start_monitor
from tests.core.support import rank, ranks
from tests.ranks import Job, free_port, run_ranks

TIMEOUT = timedelta(seconds=60)


@pytest.mark.parametrize("size", [*range(1, 42), 100, 1000, 1024])
def test_every_rank_hears_from_every_rank_once_and_in_order(size):
    schedules = [topology.schedule(r, size) for r in range(size)]
    held = [[r] for r in range(size)]
    for hops in zip(*schedules, strict=True):
        sent = {(r, peer) for r, hop in enumerate(hops) for peer in hop.send_to}
        assert sent == {(peer, r) for r, hop in enumerate(hops) for peer in hop.receive_from}
        sources = [
            hop.receive_from + (r,) * (not (hop.final and hop.receive_from)) for r, hop in enumerate(hops)
        ]
        held = [[origin for source in sorted(each) for origin in held[source]] for each in sources]
    assert held == [list(range(size))] * size


@pytest.mark.parametrize(
    ("size", "hops", "links"), [(2, 1, 1), (8, 1, 7), (64, 5, 10), (1000, 10, 14), (1024, 9, 14)]
)
def test_hops_and_links_grow_with_the_logarithm(size, hops, links):
    schedules = [topology.schedule(r, size) for r in range(size)]
    assert {len(each) for each in schedules} == {hops}
    assert max(len(topology.peers(each)) for each in schedules) == links


def connect(group_size=8, ranks_per_host=8):
    topology.GROUP_SIZE = group_size
    control_module.host_key = lambda: str(rank() // ranks_per_host)
    return control_for(dist.group.WORLD)


def row_of(r):
    return [r, 0.1 * 3.0**r, math.nan if r == 0 else r, math.nan, math.inf * (-1) ** r]


def check_messages(layouts):
    results, last = [], ranks() - 1
    for layout in layouts:
        connect(*layout)
        control = Control(dist.group.WORLD)
        low, high, total = reduced = control.reduce_row(row_of(rank()), TIMEOUT)
        assert (low[0], high[0], total[0]) == (0, last, sum(range(ranks())))
        assert total[1] == pytest.approx(sum(row_of(r)[1] for r in range(ranks())), rel=1e-14)
        assert ranks() == 1 or ((low[2], high[2]) == (1, last) and math.isnan(total[4]))
        assert all(map(math.isnan, (total[2], low[3], high[3], total[3])))
        assert control.reduce_row([1] * ROW_LENGTH, TIMEOUT).total == [ranks()] * ROW_LENGTH
        for length in (0, 813, 814, 815, 33_582, 33_583, 400_000):  # around a frame's end, and a packet's
            expected = ["x" * (length if r != 1 else 3) for r in range(ranks())]
            assert control.gather_json(expected[rank()]) == expected
        # Each rank posts some rows and blocks for others, and no two ranks choose alike.
        calls = [control.post_row if (step + rank()) % 3 else control.reduce_row for step in range(30)]
        answers = [call([step, rank()], TIMEOUT) for step, call in enumerate(calls)]
        assert control.gather_json(rank()) == list(range(ranks()))
        answers = [a if isinstance(a, tuple) else a.result(timeout=0) for a in answers]
        assert [(a.low, a.high) for a in answers] == [([step, 0], [step, last]) for step in range(30)]
        results.append(repr(reduced))
    return results


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_rows_and_json_arrive_whole_in_order_and_identical(size):
    results = run_ranks(size, check_messages, [(8, 8), (8, 3), (2, 2), (2, 1), (1, 2)])
    assert results == [results[0]] * size
    assert results[0][0] == results[0][1] and results[0][2] == results[0][3], "the hosts changed the sum"


def sockets():
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(os.path.exists(path) and os.readlink(path).startswith("socket:") for path in paths)


def control_threads():
    return sum(thread.name == "gradslab-control" for thread in threading.enumerate())


def check_resources():
    topology.GROUP_SIZE, before = 2, sockets()
    control = Control(dist.group.WORLD)
    assert sockets() - before == (1 if rank() % 2 else 3)
    # A finalizer posts in the middle of a blocking exchange on its own thread.
    posted, owner, merge = [], [set()], control_module._ROWS.merge
    weakref.finalize(owner[0], lambda c: posted.append(c().post_row([2], TIMEOUT)), weakref.ref(control))
    control_module._ROWS = control_module._ROWS._replace(merge=lambda rows: owner.clear() or merge(rows))
    assert control.reduce_row([1], TIMEOUT).total == [8]
    assert len(posted) == 1 - rank() % 2
    owner.clear()
    assert posted[0].result(60).total == [16]
    assert control_threads() == 1
    del control
    gc.collect()
    assert (control_threads(), sockets()) == (0, before)


def test_a_rank_has_few_sockets_takes_posts_from_finalizers_and_leaves_nothing():
    run_ranks(8, check_resources)


def check_mixed_kinds(layout):
    control = connect(*layout)
    with pytest.raises(ReplicaError, match="out of step"):
        if rank() == 3:
            control.gather_json("x" * 5000)
        elif rank() == 1:
            control.post_row([1], TIMEOUT).result()
        else:
            control.reduce_row([1], TIMEOUT)
    with pytest.raises(ReplicaError, match="out of step"):
        control.gather_json(None)


@pytest.mark.parametrize("layout", [(8, 8), (2, 2)])
def test_a_row_against_json_is_an_error_on_every_rank(layout):
    run_ranks(5, check_mixed_kinds, layout)


def lose_a_rank(how, victim, layout, monitored):
    control = connect(*layout)
    if monitored:
        monitor = start_monitor(None, 60)
    dist.barrier()
    if rank() == victim:
        if len(control.hosts) == 1 and os.fork() == 0:  # as a data loader's worker, which outlives its rank
            while os.fstat(2).st_nlink:  # until the job's folder is removed
                time.sleep(0.1)
            os._exit(0)
        os.kill(os.getpid(), how)
    timeout, start = TIMEOUT if how == signal.SIGKILL else timedelta(seconds=3), time.monotonic()
    if rank() % 2:
        assert isinstance(control.post_row([1], timeout).exception(), CommunicationError)
        assert not monitored or monitor.waiting().since < start
    with pytest.raises(CommunicationError) as caught:
        control.reduce_row([1], timeout)
    assert isinstance(control.post_row([1], timeout).exception(0), CommunicationError)
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "victim", "layout", "monitored", "words"),
    [
        (signal.SIGKILL, 3, (2, 8), False, "rank 3 has exited"),
        (signal.SIGKILL, 4, (2, 1), False, "rank 4 has exited"),
        (signal.SIGKILL, 3, (2, 2), True, "rank 3 ("),
        (signal.SIGSTOP, 3, (2, 8), False, "waiting for rank 3"),
        (signal.SIGSTOP, 2, (2, 1), False, "waiting for rank 2"),
    ],
)
def test_a_dead_or_frozen_rank_is_named_by_ranks_with_no_link_to_it(how, victim, layout, monitored, words):
    others = [r for r in range(5) if r != victim]

    with Job(5, report_and_exit, lose_a_rank, how, victim, layout, monitored) as job:
        assert job.wait(50, others) == [0] * 4, job.output()
        assert all(words in job.stdout(r).lower() for r in others), job.output()


def report_and_exit(function, *args):
    print(function(*args), flush=True)
    os._exit(0)  # without waiting for the rank that is gone


def check_fork():
    control = connect()
    if (child := os.fork()) == 0:
        refused = isinstance(control.post_row([9], TIMEOUT).exception(0), CommunicationError)
        control_module._controls.clear()
        del control
        gc.collect()
        os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert control.post_row([1], TIMEOUT).result(60).total == [2]


def test_a_forked_child_is_refused_and_leaves_its_parent_whole():
    run_ranks(2, check_fork)


def check_unreachable():
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0" if rank() == 1 else "lo"
    control_module._CONNECT_TIMEOUT = timedelta(seconds=1)
    with pytest.raises(CommunicationError, match=r"gloo cannot connect the hosts.*GLOO_SOCKET_IFNAME"):
        connect(8, 1)


def test_hosts_that_gloo_cannot_connect_are_refused_on_every_rank():
    run_ranks(3, check_unreachable)


LEAVES_EARLY = """
import datetime, os, sys
import torch.distributed as dist
from gradslab.comm import control
dist.init_process_group("gloo")
control.host_key = lambda: str(dist.get_rank() // 2)
own = control.control_for(dist.group.WORLD)
if dist.get_rank() == 1:
    sys.stdin.read()
else:
    own.post_row([1], datetime.timedelta(hours=1))
"""


def test_an_interpreter_exits_cleanly_with_a_post_unanswered():
    """Rank 0 is left waiting on a Unix socket, and rank 2 inside gloo."""
    place = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment = os.environ | place | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", LEAVES_EARLY], env=environment | {"RANK": r}, stdin=subprocess.PIPE
        )
        for r in "012"
    ]
    try:
        assert [process.wait(90) for process in processes[::2]] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
