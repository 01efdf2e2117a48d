"""Loading at scale: which files a rank opens, what it holds on the host, and what its hooks see."""

import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradslab
from gradslab import CheckpointError, UsageError, load_checkpoint, save_checkpoint
from gradslab.checkpoint import reading, staging
from tests import simdev
from tests.faults.training import assert_identical, build, state_of, train
from tests.ranks import device, run_ranks

BLOCK = 64 << 10


def in_simulator():
    return any("simdev" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))


class HostAllocations(TorchDispatchMode):
    """The bytes of each new CPU tensor, but for those of the simulated back end."""

    def __init__(self):
        super().__init__()
        self.sizes, self.pinned = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_new = all(each.alias_info is None for each in operation._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.is_cpu and not in_simulator():
            (self.pinned if (kwargs or {}).get("pin_memory") else self.sizes).append(result.nbytes)
        return result


def wide(kind, seed):
    """Four weights of 256 KiB, after one step."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).to(device())
    if kind == "sharded":
        model = gradslab.LocalDDP(model)
        optimizer = gradslab.DistributedOptimizer(model, torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 256, device=device())).sum().backward()
    optimizer.step()
    return model, optimizer


def whole_state(model, optimizer):
    state = getattr(optimizer, "full_state_dict", optimizer.state_dict)()["state"]
    tensors = {f"{index}:{key}": value for index, each in state.items() for key, value in each.items()}
    tensors |= {name.removeprefix("module."): value for name, value in model.state_dict().items()}
    return {name: tensor.cpu().clone() for name, tensor in tensors.items()}


def save_wide(directory):
    pair = wide("sharded", seed=0)
    save_checkpoint(directory, *pair, iteration=1, extra=torch.arange(100))
    return whole_state(*pair)


@pytest.fixture(scope="module")
def saved_by_four(tmp_path_factory):
    directory = tmp_path_factory.mktemp("four")
    return directory, run_ranks(4, save_wide, directory)[0]


def load_and_count(directory, expected):
    reading.BLOCK_BYTES, opened, allocated = BLOCK, set(), {}
    sys.addaudithook(lambda event, details: event == "open" and opened.add(os.path.basename(str(details[0]))))
    for kind in ("sharded", "stock", "weights"):
        model, optimizer = wide(kind, seed=1)
        with HostAllocations() as allocations:
            loaded = load_checkpoint(directory, model, None if kind == "weights" else optimizer)
        allocated[kind] = allocations.sizes
        assert torch.equal(loaded.extra, torch.arange(100))
        if kind != "weights":
            assert_identical(whole_state(model, optimizer), expected)
    return sorted(int(name[5:10]) for name in opened if name.startswith("rank_")), allocated


@pytest.mark.parametrize(
    ("kind", "files"),
    [("sim", [[0], [1], [2], [3]]), ("sim", [[0, 1], [2, 3]]), ("cpu", [[0], [1], [2], [3], []])],
)
def test_each_file_has_one_reader_and_the_host_holds_only_blocks(saved_by_four, kind, files):
    results = run_ranks(len(files), load_and_count, *saved_by_four, device=kind)
    assert [opened for opened, _ in results] == files
    for _, allocated in results:
        # An optimizer's state on a CPU is host memory by nature. The weights are 16 blocks.
        for sizes in allocated.values() if kind == "sim" else [allocated["weights"]]:
            assert max(sizes) <= BLOCK and sum(sizes) < 6 * BLOCK


def load_in_tiny_blocks(directory):
    """Blocks end in the middle of rows, for every pair of memory orders and types."""
    reading.BLOCK_BYTES, staging.BLOCK_BYTES = 400, 512
    for order in (False, True):
        pair = build(wrapper="torch", model={"channels_last": order})
        train(*pair, 0, 4)
        save_checkpoint(directory, *pair, iteration=4, asynchronous=True)
        other = build(seed=1, model={"channels_last": not order})
        load_checkpoint(directory, *other)
        assert_identical(state_of(*other), state_of(*pair))
        narrow = build(seed=1, dtype=torch.bfloat16, model={"channels_last": not order})[0]
        load_checkpoint(directory, narrow)
        assert_identical(narrow.state_dict(), other[0].bfloat16().state_dict())


def test_other_orders_and_types_across_block_ends(tmp_path):
    run_ranks(2, load_in_tiny_blocks, tmp_path)


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def load_through_hooks(directory):
    def three(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(9, 9), Noted(9, 9), nn.Linear(9, 9))

    def blend(module, state, prefix, *rest):
        state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2

    saved, model, before, seen = three(0), three(1), three(1), []
    saved[1].note = torch.arange(500)
    save_checkpoint(directory, saved, iteration=1)
    model[0].register_load_state_dict_pre_hook(blend)
    model.register_load_state_dict_post_hook(lambda module, keys: seen.append(module[2].weight.clone()))
    load_checkpoint(directory, model)
    assert torch.equal(model[0].weight, (saved[0].weight + before[0].weight) / 2)
    assert torch.equal(model[1].note, saved[1].note) and torch.equal(*seen, saved[2].weight)

    tied = three(1)
    tied[2].weight = tied[0].weight
    with pytest.raises(UsageError, match=r"^2\.weight is tied to 0\.weight here"):
        load_checkpoint(directory, tied)
    misfit = three(1) if dist.get_rank() == 0 else three(1)[:2]
    with pytest.raises(UsageError, match=r"On rank 1: .* is of another model"):
        load_checkpoint(directory, misfit)
    assert all(torch.equal(each[1].weight, before[1].weight) for each in (tied, misfit))

    def fail(manifest, runs):
        raise OSError("Stale file handle")

    read = reading.read_runs
    if dist.get_rank() == 1:
        reading.read_runs = lambda manifest, runs: (fail if "model/2.weight" in runs else read)(
            manifest, runs
        )
    with pytest.raises(CheckpointError, match="On rank 1: Cannot load the checkpoint: Stale file handle"):
        load_checkpoint(directory, model)


def test_hooks_extra_state_misfits_and_a_failing_reader(tmp_path):
    run_ranks(2, load_through_hooks, tmp_path)


def save_behind(directory):
    staging.BLOCK_BYTES = 1 << 18
    pair = wide("stock", seed=0)
    expected = whole_state(*pair)
    with HostAllocations() as allocations:
        for iteration in (1, 2):
            save_checkpoint(directory, *pair, iteration=iteration, asynchronous=True).wait()
    resumed = wide("stock", seed=1)
    load_checkpoint(directory, *resumed)
    assert_identical(whole_state(*resumed), expected)
    return allocations.pinned


def test_an_asynchronous_save_pins_little_more_than_it_writes(tmp_path):
    (pinned,) = run_ranks(1, save_behind, tmp_path, device="sim")
    written = (tmp_path / "iter_0000002" / "rank_00000.bin").stat().st_size
    assert written <= sum(1 << (size - 1).bit_length() for size in pinned) < 1.05 * written


def count_waits(directory):
    waits = []
    for depth, shard in ((2, True), (2, False), (20, True), (20, False)):
        model = gradslab.LocalDDP(nn.Sequential(*(nn.Linear(9, 9) for _ in range(depth))).to(device()))
        optimizer = gradslab.DistributedOptimizer(model, torch.optim.AdamW, shard=shard)
        model(torch.ones(1, 9, device=device())).sum().backward()
        optimizer.step()
        with simdev.count() as counts:
            handle = save_checkpoint(directory, model, optimizer, iteration=1, asynchronous=True)
        handle.wait()
        waits.append(counts.waits)
    return waits


def test_an_asynchronous_save_does_not_wait_for_each_parameter(tmp_path):
    for waits in run_ranks(2, count_waits, tmp_path, device="sim"):
        totals = [each.total() for each in waits]
        assert totals[:2] == totals[2:] and 0 < max(totals) <= 30, waits
