"""Checkpoints across real ranks: exact resumption, other rank counts, and errors on every rank."""

import os
import random
import resource
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gradslab import CheckpointError, UsageError
from gradslab.checkpoint import job, load_checkpoint, save_checkpoint
from tests.faults.training import assert_identical, build, joined, state_of, train
from tests.ranks import run_ranks

SETUPS = {
    "torch": {"wrapper": "torch"},
    "torch-ours": {"wrapper": "torch", "optimizer": "unsharded"},
    "local": {"wrapper": "local", "collective": "backend"},
    "shm": {"wrapper": "local", "optimizer": "sharded", "collective": "shm"},
    "ring": {"wrapper": "local", "optimizer": "sharded", "collective": "ring", "bucket_cap_mb": 1},
    "bf16": {"wrapper": "local", "optimizer": "sharded", "dtype": torch.bfloat16},
    "reuse": {"wrapper": "local", "optimizer": "reuse", "dtype": torch.bfloat16},
    "fp16": {"wrapper": "local", "optimizer": "private", "dtype": torch.float16},
    "int8": {"wrapper": "local", "optimizer": "sharded", "collective": "ring", "compression": "int8"},
}


def resume_each(directory):
    for name, setup in SETUPS.items():
        unbroken = build(model={"dropout": 0.3}, **setup)
        train(*unbroken, 0, 4)
        mine = dist.get_rank()
        save_checkpoint(
            directory / name, *unbroken, iteration=4, rank_extra=mine, asynchronous=name != "local"
        )
        expected = train(*unbroken, 4, 7)
        resumed = build(model={"dropout": 0.3}, seed=1, **setup)
        assert load_checkpoint(directory / name, *resumed).rank_extra == mine
        assert train(*resumed, 4, 7) == expected, name
        torch.testing.assert_close(state_of(*resumed), state_of(*unbroken), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_resuming_is_bit_exact_with_dropout(tmp_path, size):
    run_ranks(size, resume_each, tmp_path)


SAVERS = {
    "shm": SETUPS["shm"],
    "torch": SETUPS["torch"],
    "channels-last": {**SETUPS["ring"], "model": {"channels_last": True}},
    "bf16": SETUPS["bf16"],
}
LOADERS = [
    *(
        (saver, SETUPS[name])
        for saver in ("shm", "torch", "channels-last")
        for name in ("torch", "shm", "ring")
    ),
    ("shm", SAVERS["channels-last"]),
    ("shm", {"wrapper": "local", "model": {"channels_last": True}}),
    ("bf16", SETUPS["reuse"]),
    ("bf16", {**SETUPS["bf16"], "optimizer": "unsharded"}),
]


def save_each(directory):
    states = {}
    for name, setup in SAVERS.items():
        pair = build(**setup)
        train(*pair, 0, 4)
        save_checkpoint(directory / name, *pair, iteration=4, rank_extra="mine")
        states[name] = state_of(*pair)
    return states


def load_each(directory):
    results = []
    for saver, setup in LOADERS:
        pair = build(seed=1, **setup)
        loaded = load_checkpoint(directory / saver, *pair)
        assert loaded.rank_extra is None and loaded.world_size == 2
        results.append((state_of(*pair), train(*pair, 4, 7)))
    return results


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    states = run_ranks(2, save_each, directory)
    return directory, {name: joined(each[name] for each in states) for name in SAVERS}


@pytest.mark.parametrize("size", [1, 3])
def test_saved_at_two_ranks_and_loaded_at_another_count(saved_by_two, size):
    directory, saved = saved_by_two
    one_process = train(*build(), 0, 7)[4:]
    by_rank = run_ranks(size, load_each, directory)
    for (saver, _), results in zip(LOADERS, zip(*by_rank, strict=True), strict=True):
        assert_identical(joined(state for state, _ in results), saved[saver])
        if saver != "bf16":
            losses = torch.tensor([losses for _, losses in results]).mean(0)
            assert losses.tolist() == pytest.approx(one_process, abs=1e-4)


def test_no_rank_writes_more_than_its_share(saved_by_two):
    for name in SAVERS:
        first, second = (path.stat().st_size for path in (saved_by_two[0] / name).glob("iter_*/*.bin"))
        assert abs(first - second) < 0.25 * (first + second)


def test_fp32_weights_become_the_masters_of_a_bf16_run(saved_by_two):
    directory, saved = saved_by_two
    pair = build(optimizer="unsharded", dtype=torch.bfloat16, wrapper="local")
    load_checkpoint(directory / "shm", *pair)
    assert torch.equal(state_of(*pair)["hidden.weight:master"], saved["shm"]["hidden.weight"])


def test_version_1_still_loads():
    """The fixture is SAVERS["shm"] after four steps on two ranks. Never regenerate it."""
    pair = build(seed=1)
    loaded = load_checkpoint(Path(__file__).parents[1] / "stored" / "checkpoint_1", *pair)
    assert (loaded.iteration, loaded.world_size, loaded.extra) == (4, 2, {"betas": (0.9, 0.999)})
    state = state_of(*pair)
    assert state["calls"] == 4 and state["hidden.weight:step"] == 4 and state["rare:step"] == 2
    assert train(*pair, 4, 7) == pytest.approx([3.10492, 2.91936, 2.81297], abs=1e-4)


def skip_together(directory):
    pair = build(wrapper="torch")
    for step in (1, 2):
        train(*pair, step - 1, step)
        save_checkpoint(directory, *pair, iteration=step)
    if dist.get_rank() == 0:
        with open(directory / "iter_0000002" / "rank_00002.bin", "r+b") as file:
            file.write(b"oops")
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        loaded = load_checkpoint(directory, *pair)
    return loaded.iteration, loaded.notices, len(caught)


def test_damage_that_one_rank_sees_is_skipped_by_all(tmp_path):
    for rank, (iteration, notices, warned) in enumerate(run_ranks(3, skip_together, tmp_path)):
        assert iteration == 1 and "rank_00002.bin fails its checksum" in notices[0] and warned == (rank == 0)


def fail_on_one_rank(directory):
    pair, rank = build(wrapper="torch"), dist.get_rank()
    save_checkpoint(directory, *pair, iteration=1)
    with pytest.raises(UsageError, match="Rank 1 is saving another iteration"):
        save_checkpoint(directory, *pair, iteration=2 + rank)
    with pytest.raises(UsageError, match=r"On rank 1: rank_extra is a set"):
        save_checkpoint(directory, *pair, iteration=2, rank_extra={1} if rank else 1)
    elsewhere = directory / "elsewhere" if rank else directory
    with pytest.raises(CheckpointError, match="all hosts share"):
        save_checkpoint(elsewhere, *pair, iteration=2)
    with pytest.raises(CheckpointError, match="Rank 1 does not see"):
        load_checkpoint(elsewhere, *pair)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.raises(CheckpointError, match=r"On rank 1: .*File too large"):
        save_checkpoint(directory, *pair, iteration=2, keep_last=1)
    save_checkpoint(directory, *pair, iteration=2, keep_last=1, asynchronous=True)
    with pytest.raises(CheckpointError, match=r"iter_0000002: File too large"):
        save_checkpoint(directory, *pair, iteration=3)
    return load_checkpoint(directory, *pair).iteration


def test_one_ranks_failure_is_raised_on_all(tmp_path):
    assert run_ranks(2, fail_on_one_rank, tmp_path) == [1, 1]
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", "latest_checkpointed_iteration.txt"]


def train_during_save(directory):
    pair, go, write = build(**SETUPS["shm"]), threading.Event(), job.write_chunks
    job.write_chunks = lambda *arguments: (go.wait(60), write(*arguments))[1]
    train(*pair, 0, 2)
    expected, extra = state_of(*pair), {"seen": [torch.zeros(1000)]}
    handle = save_checkpoint(directory, *pair, iteration=2, extra=extra, asynchronous=True)
    train(*pair, 2, 5)
    extra["seen"][0] += 1
    assert not handle.path.exists()
    dist.barrier()
    go.set()
    deadline = time.monotonic() + 30
    while not handle.path.exists():  # It appears although nobody waits.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert load_checkpoint(directory, *pair).extra["seen"][0].sum() == 0
    torch.testing.assert_close(state_of(*pair), expected, rtol=0, atol=0, equal_nan=True)


def test_an_asynchronous_save_holds_the_state_at_its_call(tmp_path):
    run_ranks(3, train_during_save, tmp_path)


def draw_after_load(directory, saving):
    random.seed(1 if saving else 2)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Identity()
    save_checkpoint(directory, model, iteration=0) if saving else load_checkpoint(directory, model)
    return random.random(), torch.rand(1).item()


def test_at_another_count_shared_streams_resume_and_private_ones_stay_apart(tmp_path):
    expected = run_ranks(2, draw_after_load, tmp_path, True)[0][0]
    shared, private = zip(*run_ranks(3, draw_after_load, tmp_path, False), strict=True)
    assert shared == (expected,) * 3 and len(set(private)) == 3


def save_in_subgroups(directory):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    side = min(dist.get_rank(), 1)
    model, options = build(seed=side)[0], {"process_group": groups[side]}
    save_checkpoint(directory / str(side), model, iteration=1, **options)
    other = build(seed=5)[0]
    size = load_checkpoint(directory / str(side), other, **options).world_size
    assert_identical(other.state_dict(), model.state_dict())
    return size


def test_subgroups_save_on_their_own(tmp_path):
    assert run_ranks(3, save_in_subgroups, tmp_path) == [1, 2, 2]


def resume_two_models(directory):
    """One optimizer's model is a part of the saved one, and it has parameters that were frozen on the way."""

    def start(seed):
        first, second = build(seed=seed, **SETUPS["shm"]), build(seed=seed + 1, wrapper="local")
        return first, torch.nn.ModuleDict({"first": first[0], "second": second[0]})

    unbroken, both = start(0)
    train(*unbroken, 0, 2)
    unbroken[0].module.hidden.requires_grad_(False)
    train(*unbroken, 2, 3)
    save_checkpoint(directory, both, unbroken[1], iteration=3)
    resumed, others = start(5)
    load_checkpoint(directory, others, resumed[1])
    unbroken[0].module.hidden.requires_grad_(True)
    assert train(*resumed, 3, 5) == train(*unbroken, 3, 5)
    assert_identical(others.state_dict(), both.state_dict())


def test_several_models_go_in_one_module(tmp_path):
    run_ranks(2, resume_two_models, tmp_path)
