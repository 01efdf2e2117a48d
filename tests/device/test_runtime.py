"""Starting, picking the device, and leaving, on the simulated device."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from benchmarks.chaos import TINY_GPT
from gradslab import cli
from gradslab.trainer.loop.replica import Replica
from tests import simdev
from tests.ranks import Job, run_ranks


def fail_and_close():
    world = gradslab.init(timeout=600, exit_on_failure=True)
    try:
        world.barrier()
        if world.rank == 1:
            raise ValueError("a bad batch")
        simdev.stick()  # With NCCL, a collective whose peer has gone neither ends nor fails.
        world.barrier()
    finally:
        world.close()


def test_closing_after_an_error_waits_for_nobody_and_tells_the_others():
    with Job(2, fail_and_close, start_group=False, device="sim") as job:
        assert job.wait(30) == [1, 1], job.output()
        assert job.stderr(1).endswith("ValueError: a bad batch\n")
        assert "rank 1 (host" in job.stderr(0) and "after ValueError: a bad batch" in job.stderr(0)


def close_and_tell_how(peer_fails):
    world = gradslab.init(timeout=600)
    world.barrier()
    if peer_fails and world.rank == 1:
        os._exit(0)
    if peer_fails:
        assert gradslab.monitor_for().explain(ConnectionError())
    kind = type(dist.group.WORLD)
    with mock.patch.object(kind, "abort") as abort, mock.patch.object(kind, "shutdown") as shutdown:
        world.close()
    return abort.called, shutdown.called, dist.is_initialized()


@pytest.mark.parametrize("peer_fails", [False, True])
def test_close_aborts_after_a_peers_failure_and_not_otherwise(peer_fails):
    with Job(2, close_and_tell_how, peer_fails, start_group=False, device="sim") as job:
        assert job.wait(30) == [0, 0], job.output()
        assert job.result(0) == (peer_fails, not peer_fails, False)


def pretrain_until(error):
    def fail(*arguments):
        raise error

    if os.environ["RANK"] == "1":
        Replica.backward = fail
    sys.exit(cli.main(["pretrain", *TINY_GPT.split(), "--device", "sim", "--train-iters", "9"]))


@pytest.mark.parametrize(
    ("error", "words"),
    [(torch.OutOfMemoryError("full"), "Rank 1 ran out of memory"), (KeyError("bug"), "KeyError: 'bug'")],
)
def test_an_error_on_one_rank_ends_the_trainer_with_its_message(error, words):
    with Job(2, pretrain_until, error, start_group=False, device="sim") as job:
        assert job.wait(60) == [1, 1], job.output()
        assert words in job.stderr(1) and "rank 1 (host" in job.stderr(0), job.output()


def never_set_the_device(directory, first):
    dist.init_process_group("nccl")
    calls = {
        "monitor": lambda: gradslab.start_monitor().mark(1),
        "load": lambda: gradslab.load_checkpoint(directory),
    }
    calls[first]()
    model = nn.Linear(300, 3, device=f"sim:{dist.get_rank()}")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(300, device=model.weight.device)).sum().backward()
    optimizer.step()
    del os.environ["LOCAL_RANK"]  # Given a model, nothing has to be guessed.
    gradslab.save_checkpoint(directory, model, optimizer, iteration=1, asynchronous=True)
    assert gradslab.load_checkpoint(directory, model, optimizer).iteration == 1
    if monitor := gradslab.monitor_for():
        monitor.close()
    return simdev.used_devices()


@pytest.mark.parametrize("first", ["monitor", "load"])
def test_no_rank_is_put_on_device_0(tmp_path, first):
    assert run_ranks(2, never_set_the_device, tmp_path, first, start_group=False, device="sim") == [[0], [1]]


def sum_on_the_device():
    world = gradslab.init()
    rows = torch.ones(3, 2, device=world.device)
    with simdev.count() as counts:
        world.mark(1, "logging")
        world.all_sum(rows)
        world.all_sum(rows[:, 0])
    assert not counts.waits and counts.operations.total() == 4  # Two sums, and the column's two copies.
    assert rows.tolist() == [[4, 2]] * 3 and world.all_sum(torch.ones(1)).item() == 2
    world.close()


def test_a_sum_on_the_device_makes_no_wait():
    run_ranks(2, sum_on_the_device, device="sim")


def pick_among_one():
    os.environ["LOCAL_RANK"] = "3"
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"):
        assert gradslab.pick_device() == torch.device("sim", 0)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3", TORCHELASTIC_RUN_ID="job"):
        assert gradslab.pick_device() == torch.device("sim", 0)
    for shared in ({}, {"CUDA_VISIBLE_DEVICES": "0", "TORCHELASTIC_RUN_ID": "job"}):
        with mock.patch.dict(os.environ, shared), pytest.raises(gradslab.UsageError, match="at most 1 ranks"):
            gradslab.pick_device()


def test_a_task_that_is_shown_one_device_takes_it():
    run_ranks(1, pick_among_one, start_group=False, device="sim", env={"SIMDEV_DEVICES": "1"})


class StoreWithoutCheck(dist.Store):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, value):
        return self.inner.add(key, value)

    def wait(self, *arguments):
        self.inner.wait(*arguments)

    def check(self, keys):
        raise RuntimeError("unsupported check operation.")


def start_as_under_torch_npu_run(path):
    """It replaces the rendezvous in this module only, needs the rank to be given, and has such a store."""
    stores = []

    def rendezvous(url, rank, size, timeout):
        stores.append(StoreWithoutCheck(dist.FileStore(str(path), size)))
        yield stores[0], rank, size

    dist.distributed_c10d.rendezvous = rendezvous
    world = gradslab.init(timeout=20)
    ranks = world.all_gather_json(world.rank)
    world.close()
    return len(stores), ranks


def test_init_meets_through_torch_npu_runs_store(tmp_path):
    results = run_ranks(2, start_as_under_torch_npu_run, tmp_path / "store", start_group=False)
    assert results == [(1, [0, 1])] * 2


def measure_as_on_windows():
    import psutil  # noqa: F401  On Linux it needs the module itself.

    sys.modules["resource"] = None
    del sys.modules["gradslab.trainer.plan.memory"]
    import gradslab.trainer.plan.memory as memory

    with mock.patch("psutil.Process") as process, mock.patch("sys.platform", "win32"):
        process().memory_info().peak_wset = 123
        return memory.peak_memory(torch.device("cpu"))


def test_memory_is_measured_without_the_resource_module():
    assert run_ranks(1, measure_as_on_windows, start_group=False) == [123]
