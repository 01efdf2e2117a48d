"""torch.distributed.checkpoint, with gradslab's wrappers and optimizer. Each rank has a part of one batch."""

import copy
import io
import itertools
import math
import os
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import gradslab
from gradslab import DistributedOptimizer, LossScale, UsageError
from gradslab.shards import Extent
from gradslab.tensors import flatten
from gradslab.windows import boxes
from tests.core.support import Normalized, assert_same_weights, batch, loss_of, rank, ranks, wrap
from tests.ranks import device, run_ranks

ADAM = torch.optim.AdamW


class Net(nn.Module):
    """Has a scalar, a tie, and a weight whose memory is in another order than its shape."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(3, 11, 2).to(memory_format=torch.channels_last)
        self.first, self.second = nn.Linear(11, 11), nn.Linear(11, 11, bias=False)
        self.second.weight, self.gain = self.first.weight, nn.Parameter(torch.rand(()) + 1)
        self.to(device())

    def forward(self, x):
        x = self.conv(x.to(self.gain.dtype)).flatten(1)
        return self.second(self.first(x).tanh()) * self.gain


class Counting(Normalized):
    """Its state also has numbers and a list of factors, which only a parameter's owner knows."""

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["calls"] = state.get("calls", 0) + 1
                (factor,) = state.setdefault("factors", [p.new_zeros(2)])
                p.mul_(1 - group["lr"] * factor.add_(p.grad.norm()).mean() * state["calls"] / 8)


def train(model, optimizer, steps, alone=False):
    for step in steps:
        inputs = batch(0, step, (6, 3, 2, 2))
        loss = loss_of(model(inputs if alone else inputs.chunk(ranks())[rank()]))
        optimizer.zero_grad()
        getattr(optimizer, "scale_loss", lambda loss: loss)(loss).backward()
        optimizer.step()
    optimizer.zero_grad()


def plain(kind=ADAM, steps=4, seed=0):
    optimizer = kind((module := Net(seed)).parameters(), lr=0.01)
    train(module, optimizer, range(steps), alone=True)
    return module, optimizer


def sharded(kind=ADAM, seed=0, steps=0, **options):
    model = wrap(Net(seed), **options)
    optimizer = DistributedOptimizer(model, kind, lr=0.01 + seed)
    train(model, optimizer, range(steps))
    return model, optimizer


def halves(seed, dtype, **options):
    model = wrap(Net(seed).to(dtype), accumulate_allreduce_grads_in_fp32=True)
    return model, DistributedOptimizer(model, ADAM, lr=0.01, loss_scale=LossScale(4, window=3), **options)


def two_classes(seed=0):
    model = wrap(module := Net(seed), sharding_strategy="optim_grads")
    rest = [p for p in module.parameters() if p.dim() != 2]
    groups = [{"params": [module.first.weight], "optimizer": torch.optim.Muon}, {"params": rest}]
    return model, DistributedOptimizer(model, ADAM, groups, lr=0.01)


def both(model, optimizer, **options):
    state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), state, strict=True))


def put(model, optimizer, state, **options):
    model_state, optimizer_state = state.get("model", {}), state.get("optimizer", {})
    options = StateDictOptions(**options)
    set_state_dict(
        model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state, options=options
    )


@cache
def host_group():
    """For torch's own messages, which the simulated device's back end cannot gather."""
    return dist.new_group(backend="gloo")


def load(folder, model, optimizer, alone=False, **options):
    state = both(model, optimizer, **options)
    dcp.load(state, checkpoint_id=folder, no_dist=alone, process_group=host_group())
    put(model, optimizer, state, **options)
    return model, optimizer


@cache
def unbroken_weights(kind):
    return plain(kind)[0]


def goes_on(model, optimizer, kind=ADAM, alone=False):
    """From the third step, to the weights of one plain process."""
    train(model, optimizer, range(2, 4), alone)
    assert_same_weights(model, unbroken_weights(kind), rtol=1e-4, atol=1e-5)


def cases():
    yield "optim", ADAM, {}
    yield "grads", torch.optim.Adafactor, {"sharding_strategy": "optim_grads"}
    yield "params", ADAM, {"sharding_strategy": "optim_grads_params"}
    yield "counting", Counting, {"sharding_strategy": "optim_grads_params"}


def save_cases(folder):
    for name, kind, options in cases():
        dcp.save(both(*sharded(kind, steps=2, **options)), checkpoint_id=folder / name)
    dcp.save(both(*plain(steps=2)), checkpoint_id=folder / "stock")
    model, optimizer = sharded(Counting, steps=2)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "stateful")
    model, optimizer = sharded(steps=2, sharding_strategy="optim_grads", shard_group_size=1)
    dcp.save(both(model, optimizer), checkpoint_id=folder / "groups")


def load_cases(folder):
    for (name, kind, _), (_, _, options) in zip(cases(), reversed(list(cases())), strict=True):
        goes_on(*load(folder / name, *sharded(kind, seed=1, **options)), kind)
        goes_on(*load(folder / name, *plain(kind, steps=0, seed=1), alone=True), kind, alone=True)
    for name in ("stock", "groups"):
        goes_on(*load(folder / name, *sharded(seed=1)))
    model, optimizer = sharded(Counting, seed=1)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "stateful")
    goes_on(model, optimizer, Counting)


def check_wrappers(folder):
    def compiled(module):
        return torch.compile(module, backend="eager")

    def attached(module, **options):
        gradslab.attach(module, **options)
        return module

    expected = both(*plain(steps=2))
    for number, make in enumerate(
        (
            wrap,
            attached,
            lambda module: compiled(wrap(module)),
            lambda module: wrap(compiled(module)),
            lambda module: gradslab.DDP(module, sharding_strategy="optim_grads_params"),
            gradslab.DDP,
            lambda module: attached(module, sharding_strategy="optim_grads"),
        )
    ):
        model = make(module := Net(1))
        optimizer = ADAM(model.parameters()) if number % 2 else DistributedOptimizer(model, ADAM)
        state = both(model, optimizer)
        assert state["model"].keys() == expected["model"].keys()
        assert state["optimizer"]["state"].keys() == expected["optimizer"]["state"].keys()
        load(folder / "stock", model, optimizer)
        goes_on(module, optimizer)
    parent = nn.ModuleDict({"net": wrap(Net(1))})
    assert all(name.startswith("net.module.") for name, _ in parent.named_parameters())
    state = {f"net.{name}": value for name, value in expected["model"].items()}
    assert get_model_state_dict(parent).keys() == state.keys()
    set_model_state_dict(parent, state)
    assert_same_weights(parent, plain(steps=2)[0])


def check_options(folder):
    expected = plain(steps=2)[1].state_dict()["state"]
    for options in ({}, {"sharding_strategy": "optim_grads_params"}):
        model, optimizer = sharded(steps=2, **options)
        whole = both(model, optimizer, full_state_dict=True)
        torch.testing.assert_close(
            list(whole["optimizer"]["state"].values()), list(expected.values()), check_device=False
        )
        first = both(model, optimizer, full_state_dict=True, cpu_offload=True)
        assert bool(first["optimizer"]) == (rank() == 0)
        for state, broadcast in ((whole, False), (first, True)):
            resumed = sharded(seed=1, **options)
            how = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
            # torch broadcasts a tensor's memory as if it were contiguous.
            set_model_state_dict(
                resumed[0], {k: v.contiguous() for k, v in state["model"].items()}, options=how
            )
            set_optimizer_state_dict(*resumed, state["optimizer"], options=how)
            goes_on(*resumed)
    for number, options in enumerate(({"cpu_offload": True}, {"flatten_optimizer_state_dict": True})):
        train(*(unbroken := two_classes()), range(2))
        dcp.save(both(*unbroken, **options), checkpoint_id=folder / f"options{number}")
        assert_resumes(unbroken, load(folder / f"options{number}", *two_classes(1), **options))
    with pytest.raises(UsageError, match="flatten_optimizer_state_dict"):
        both(*halves(0, torch.float16), flatten_optimizer_state_dict=True)


def assert_resumes(unbroken, resumed):
    for side in (unbroken, resumed):
        train(*side, range(2, 4))
    assert_same_weights(resumed[0], unbroken[0], rtol=0, atol=0)
    assert resumed[1].loss_scale == unbroken[1].loss_scale
    torch.testing.assert_close(*(side[1].full_state_dict()["state"] for side in (resumed, unbroken)))


def check_masters_and_scale(folder):
    for dtype, reuse in ((torch.float16, False), (torch.bfloat16, True)):
        train(*(unbroken := halves(0, dtype, reuse_fp32_param=reuse)), range(4))
        dcp.save(both(*unbroken), checkpoint_id=folder / str(dtype), process_group=host_group())
        assert_resumes(unbroken, load(folder / str(dtype), *halves(1, dtype, reuse_fp32_param=reuse)))
        assert unbroken[1].loss_scale == 16


def check_load_after_an_overflow(folder):
    """The optimizer has only masters then, so torch takes it for one that has its state."""
    model, optimizer = halves(1, torch.float16)
    optimizer.scale_loss(loss_of(model(batch(0, 0, (2, 3, 2, 2)))) * math.inf).backward()
    optimizer.step()
    with pytest.raises(UsageError, match="did not have yet"):
        load(folder / str(torch.float16), model, optimizer)


def check_state_dict(folder):
    model, optimizer = sharded(steps=2)
    state = optimizer.state_dict()
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().cpu().clone(), state)
    dcp.save({"optimizer": copy.deepcopy(moved)}, checkpoint_id=folder / "own")
    torch.save(state, file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert all(type(t) is torch.Tensor for each in stored["state"].values() for t in each.values())
    assert all(t.size() == t.shape for each in state["state"].values() for t in each.values())
    other = sharded(seed=1, bucket_cap_mb=1)
    dcp.load(fresh := {"optimizer": other[1].state_dict()}, checkpoint_id=folder / "own")
    with pytest.raises(UsageError, match="exp_avg and exp_avg_sq and step of gain"):
        other[1].load_state_dict(fresh["optimizer"])
    train(*other, range(1))
    dcp.load(loaded := {"optimizer": other[1].state_dict()}, checkpoint_id=folder / "own")
    other[1].load_state_dict(loaded["optimizer"])
    other[0].load_state_dict(model.state_dict())
    goes_on(*other)
    with pytest.raises(dcp.CheckpointException, match="this rank's part only"):
        dcp.save(dict(optimizer.state[model.module.first.weight]), checkpoint_id=folder / "part")


def check_asynchronous(folder, **how):
    """Training goes on while it is written. A FileSystemWriter stages in a way of its own."""
    for name, more in (("staged", {}), ("writer", {"storage_writer": dcp.FileSystemWriter(folder)})):
        model, optimizer = sharded(steps=2)
        state = both(model, optimizer)
        saving = dcp.async_save(state, checkpoint_id=folder / name, process_group=host_group(), **more, **how)
        goes_on(model, optimizer)
        saving.result(60)
        goes_on(*load(folder / name, *sharded(seed=1)))


def on_three(folder):
    save_cases(folder)
    check_options(folder)
    check_state_dict(folder)


def on_two(folder):
    load_cases(folder)
    check_wrappers(folder)
    check_masters_and_scale(folder)
    check_load_after_an_overflow(folder)
    check_asynchronous(folder)


def test_checkpoints_load_at_any_rank_count_and_into_a_stock_optimizer(tmp_path):
    run_ranks(3, on_three, tmp_path)
    run_ranks(2, on_two, tmp_path)
    run_ranks(1, load_cases, tmp_path)


def on_a_device(folder):
    check_asynchronous(folder)
    check_masters_and_scale(folder)


def test_on_a_device(tmp_path):
    run_ranks(2, on_a_device, tmp_path, device="sim")


@pytest.mark.skipif(not os.environ.get("GRADSLAB_SLOW_TESTS"), reason="starts an interpreter for each rank")
def test_an_asynchronous_save_by_another_process(tmp_path):
    run_ranks(2, check_asynchronous, tmp_path, async_checkpointer_type=AsyncCheckpointerType.PROCESS)


def test_boxes_tile_any_run():
    whole = torch.arange(5 * 4 * 6).view(5, 4, 6)
    local, order = whole[1:3, 1:, 2:4], (1, 2, 0)
    for start, stop in itertools.combinations(range(local.numel() + 1), 2):
        flat = flatten(local, order)[start:stop]
        found = boxes(flat, Extent(start, stop - start, (2, 3, 2), order), (1, 1, 2))
        assert sorted(n for box in found for n in box.view.flatten().tolist()) == sorted(flat.tolist())
        for offset, view in found:
            places = (slice(at, at + size) for at, size in zip(offset, view.shape, strict=True))
            assert torch.equal(whole[tuple(places)], view)
