"""A device that stops while its host runs ahead."""

import time
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab import _torch
from tests import simdev
from tests.faults.faults import assert_named
from tests.ranks import Job, run_ranks


def train_until_stuck(loop, victim):
    """Every host goes on for a while, the victim's furthest, and then blocks in a read."""
    world = gradslab.init(timeout=600 if loop == "own timeout" else 6, exit_on_failure=True)
    model = nn.Linear(4, 4, device=world.device)
    if loop != "sums":
        model = gradslab.LocalDDP(model, timeout=6 if loop == "own timeout" else None)
    for step in range(6):
        if loop == "sums":
            world.mark(step, "forward")
        if step == 3 and world.rank == victim:
            print(f"struck at {time.time()}", flush=True)
            simdev.stick()
        loss = model(torch.ones(4, device=world.device)).sum()
        loss.backward()
        if loop == "sums":
            world.all_sum(loss.detach())
        if step >= 3 + (loop == "sums" and world.rank == victim):
            loss.item()


def test_a_stuck_device_is_named():
    """The jobs run side by side, since they mostly wait. Only the first calls `mark`."""
    victims = {"sums": 2, "LocalDDP": 1, "own timeout": 0}
    with ExitStack() as stack:
        jobs = {
            loop: stack.enter_context(
                Job(3, train_until_stuck, loop, victim, start_group=False, device="sim")
            )
            for loop, victim in victims.items()
        }
        for loop, job in jobs.items():
            place = "at step 3, phase forward" if loop == "sums" else ""
            assert_named(job, victims[loop], "has a stuck device", place, within_s=30)


def capture_with_events_pending():
    world = gradslab.init(timeout=3, exit_on_failure=True)
    with simdev.lagging():
        world.mark(1, "warm-up")
        with simdev.capture():
            world.mark(2, "capture")
            for _ in range(5):  # Longer than half of the timeout in all, but never in one place.
                time.sleep(0.25)
                time.sleep(0.25)
    world.close()


def test_the_monitor_does_not_break_a_graph_capture():
    run_ranks(2, capture_with_events_pending, start_group=False, device="sim")


def timeouts_of_new_groups():
    before = set(dist.distributed_c10d._world.pg_map)
    model = gradslab.LocalDDP(nn.Linear(4, 4, device="sim"), timeout=20)
    model(torch.ones(4, device="sim")).sum().backward()
    return {_torch.group_timeout(group) for group in set(dist.distributed_c10d._world.pg_map) - before}


def test_the_back_end_waits_longer_than_the_models_timeout():
    assert run_ranks(2, timeouts_of_new_groups, device="sim") == [{timedelta(seconds=23)}] * 2
