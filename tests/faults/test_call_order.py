"""A collective call on some ranks only is named on all, long before the timeout. A slow rank is not."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

import gradslab
from gradslab import CommunicationError, ReplicaError
from gradslab.health import advice, stalls
from gradslab.health.order import Stall, is_deadlock
from tests.core.support import Stack, rank
from tests.ranks import Job, device, run_ranks


class Training:
    """On a group of its own, since a mistake leaves that unusable."""

    def __init__(self, folder, wrap=gradslab.LocalDDP, **options):
        self.folder, self.group = folder, dist.new_group()
        self.model = wrap(Stack(), process_group=self.group, **options)
        self.optimizer = None
        if wrap is gradslab.LocalDDP:
            self.build_optimizer()
            for _ in range(2):
                self.backward()
                self.step()

    def backward(self):
        self.model(torch.ones(2, 8, device=device())).sum().backward()

    def step(self):
        self.optimizer.step()

    def save(self):
        gradslab.save_checkpoint(
            self.folder, self.model, self.optimizer, iteration=1, process_group=self.group
        )

    def load(self):
        gradslab.load_checkpoint(self.folder, self.model, self.optimizer, process_group=self.group)

    def wrap(self):
        gradslab.LocalDDP(Stack(), process_group=self.group)

    def build_optimizer(self):
        self.optimizer = gradslab.DistributedOptimizer(self.model, torch.optim.AdamW)

    def full_state(self):
        self.optimizer.full_state_dict()

    def check(self):
        self.model.check_replicas()

    def gather(self):
        gradslab.runtime.all_gather_json(1, self.group)

    def barrier(self):
        dist.barrier(self.group)


NAMES = {
    "save": "save_checkpoint()",
    "load": "load_checkpoint()",
    "wrap": "LocalDDP()",
    "build_optimizer": "DistributedOptimizer()",
    "full_state": "full_state_dict()",
    "check": "check_replicas()",
    "gather": "all_gather_json()",
    "barrier": "torch.distributed.barrier()",
    "backward": "backward",
    "step": "step",
}


def part_ways(training, alone, others, odd=0):
    call = alone if rank() == odd else others
    with pytest.raises(RuntimeError) as caught:
        getattr(training, call)()
    own = call != "barrier" and (call != "backward" or training.optimizer is not None)
    assert isinstance(caught.value, ReplicaError) == own, repr(caught.value)
    text = str(caught.value) if own else stalls.watch_for(training.group).mistake
    lone, rest = (part for part in sorted(text.split(";"), key=lambda part: f"rank {odd}: " not in part))
    assert NAMES[alone] in lone and NAMES[others] in rest, text
    assert "out of step" in text and "firewall" not in text


def check_mistakes(folder):
    stalls._TICK_S = 0.05
    pairs = [("save", other) for other in ("backward", "step", "load", "check", "gather", "barrier")]
    pairs += [(alone, "backward") for alone in ("load", "wrap", "build_optimizer", "gather")]
    pairs += [("wrap", "build_optimizer"), ("full_state", "barrier"), ("backward", "barrier")]
    for number, (alone, others) in enumerate(pairs):
        part_ways(Training(folder, collective=("shm", "ring")[number % 2]), alone, others, odd=number % 3)
    for others in ("backward", "barrier", "load", "wrap"):
        training = Training(folder, torch.nn.parallel.DistributedDataParallel)
        training.gather()
        part_ways(training, "save", others)
    assert not os.path.exists(folder)


def test_a_call_on_one_rank_is_named_on_all(tmp_path):
    run_ranks(3, check_mistakes, tmp_path / "run", deadline=80)


def check_on_a_device(folder):
    for others in ("load", "backward"):
        part_ways(Training(folder), "save", others)


def test_a_save_on_one_device_is_named_on_all(tmp_path):
    run_ranks(2, check_on_a_device, tmp_path, device="sim", check_launches=False)


def check_patience(folder):
    stalls._TICK_S = 0.02
    training, pair = Training(folder), dist.new_group([1, 2])
    for call in (training.backward, training.step, training.save, training.barrier, training.gather):
        if rank() == 2:
            time.sleep(0.3)
        if rank() > 0:  # rank 1 stands in torch's barrier while rank 0 stands in the call
            dist.barrier(pair)
        call()
    assert stalls.watch_for(training.group).mistake is None

    # A save in the background, which rank 0 begins before a step and the others after it.
    background = ThreadPoolExecutor(1)
    save = partial(gradslab.save_checkpoint, folder, Stack(), iteration=2, process_group=training.group)
    early = background.submit(save) if rank() == 0 else None
    time.sleep(0.3 * (rank() == 0))
    training.backward()
    (early or background.submit(save)).result()

    # Rank 2 has left a gather in which rank 1 waits for rank 0, and sends have skewed their counts.
    model = gradslab.LocalDDP(Stack(), process_group=pair) if rank() else None
    if rank() < 2:
        (dist.send, dist.recv)[rank()](torch.ones(1), 1 - rank())
    time.sleep(0.3 * (rank() == 0))
    dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank() == 1 else None, dst=1)
    if model is not None:
        model(torch.ones(2, 8)).sum().backward()


def test_a_slow_rank_is_waited_for(tmp_path):
    run_ranks(3, check_patience, tmp_path)


def save_while_the_other_exits(folder, monitored):
    if monitored:
        world = gradslab.init()
    model = gradslab.LocalDDP(Stack())
    if rank() == 0:
        with pytest.raises(
            CommunicationError, match=r"rank 1 .*exited(.|\n)*was in save_checkpoint"
        ) as caught:
            gradslab.save_checkpoint(folder, model, iteration=1)
        assert "firewall" not in str(caught.value)
    elif monitored:
        world.close()
    os._exit(0)


@pytest.mark.parametrize("monitored", [False, True])
def test_a_save_after_the_others_have_left_names_them(tmp_path, monitored):
    with Job(2, save_while_the_other_exits, tmp_path, monitored) as job:
        assert job.wait(60) == [0, 0], job.output()


def stall(call, line, through="", **begun):
    return Stall(call, line, begun, through)


@pytest.mark.parametrize(
    ("other", "deadlock"),
    [
        (stall("barrier()", "torch", torch=8, ours=2), True),
        (stall("backward()", "torch", torch=11, ours=2)._replace(certain=False), True),
        (stall("barrier()", "ours", "torch", torch=8, ours=3), True),
        (stall("save()", "ours", "torch", torch=8, ours=3), False),
        (stall("broadcast()", "torch", torch=7, ours=2), False),  # still in the call before
        (stall("barrier()", "torch", torch=9, ours=3), False),  # already in the call after
        (stall("barrier()", "subgroup", torch=8, ours=2, subgroup=1), False),
        (stall("step()", "", torch=9, ours=2), False),
    ],
)
def test_only_ranks_that_await_each_other_are_deadlocked(other, deadlock):
    saving = stall("save()", "ours", "torch", torch=8, ours=3)
    assert is_deadlock([saving, other]) == is_deadlock([other, other, saving]) == deadlock


@pytest.mark.parametrize(
    ("text", "network"),
    [
        ("Timed out waiting 5000ms for recv operation to complete", False),
        ("timed out after 5 s waiting for rank 1", False),
        ("Connection closed by peer [10.0.0.2]:4312", False),
        ("Gloo connectFullMesh failed with Connection reset by peer", False),
        ("CUDA error: an illegal memory access was encountered", False),
        ("Gloo connectFullMesh failed with timed out connecting", True),
        ("Read error [10.0.0.2]:4312: No route to host", True),
        ("Read error [10.0.0.2]:4312: Connection timed out", True),
    ],
)
def test_only_a_network_failure_gets_advice_about_firewalls(text, network):
    assert ("firewall" in advice.after_failure(RuntimeError(text))) == network


def test_a_failed_start_blames_the_network_only_between_hosts():
    late, taken = RuntimeError("timed out waiting for rank 1"), RuntimeError("name: EADDRINUSE")
    assert "firewall" in advice.after_failed_start(late, one_host=False)
    assert "firewall" not in advice.after_failed_start(late, one_host=True)
    assert "another MASTER_PORT" in advice.after_failed_start(taken, one_host=False)
