"""Both kinds of checkpoint, with parameters on DDP's ignore list; and a sparse table's state."""

import io
import pickle
import warnings
from collections import OrderedDict
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

from gradslab import (
    DDP,
    CheckpointWarning,
    DistributedOptimizer,
    LocalDDP,
    ReplicaError,
    UsageError,
    load_checkpoint,
    save_checkpoint,
)
from tests.core.support import Normalized, Stack, assert_same_weights, batch, loss_of, rank, ranks
from tests.faults.test_torch_checkpoint import both, host_group, load
from tests.ranks import device, run_ranks


class Mixture(nn.Module):
    """The experts come first, and differ in number, name and shape. One rank may have none."""

    def __init__(self, widths, seed, shared=None):
        super().__init__()
        torch.manual_seed(10 * seed + len(widths) + widths[-2 % len(widths)])
        self.experts = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(device())
        self.shared = shared or Stack(depth=2, seed=seed)
        self.register_buffer("routed", torch.full([len(widths)], float(seed), device=device()))
        listed = [name for name in self.state_dict() if not name.startswith("shared")]
        DDP._set_params_and_buffers_to_ignore_for_model(self, listed)

    def forward(self, x):
        return self.shared(self.experts(x))


WIDTHS = [8, 3, 8], [8, 2, 5, 8], [8]
SHIFTED = [8], [8, 4, 8], [8, 3, 8]


def build(widths, way, kind=torch.optim.AdamW, seed=1, wrapper=DDP):
    model = wrapper(Mixture(widths[rank()], seed), sharding_strategy=way if way != "stock" else None)
    lr = 0.01 + seed
    return model, kind(model.parameters(), lr=lr) if way == "stock" else DistributedOptimizer(
        model, kind, lr=lr
    )


def train(model, optimizer, *steps):
    for step in steps:
        loss_of(model(batch(rank(), step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def plain(widths, kind):
    """One process that holds every rank's experts, each of which follows its own rank's loss."""
    shared = Stack(depth=2)
    models = nn.ModuleList(Mixture(each, 0, shared) for each in widths[: ranks()])
    optimizer = kind(models.parameters(), lr=0.01)
    for step in range(4):
        for each, model in enumerate(models):
            loss_of(model(batch(each, step))).backward()
        for parameter in shared.parameters():
            parameter.grad /= len(models)
        optimizer.step()
        optimizer.zero_grad()
    return models[rank()]


def keys_in(folder):
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def check_resuming(folder, widths, kind, first, then):
    expected, saved = plain(widths, kind), train(*build(widths, first, kind, seed=0), 0, 1)
    save_checkpoint(folder, *saved, iteration=2)
    dcp.save(both(*saved), checkpoint_id=folder / "torch", process_group=host_group())
    load_checkpoint(folder, *(ours := build(widths, then, kind, wrapper=LocalDDP)))
    converted = get_optimizer_state_dict(*ours)  # before any step
    dcp.save({"optimizer": converted}, checkpoint_id=folder / "again", process_group=host_group())
    theirs = load(folder / "torch", *build(widths, then, kind))
    assert keys_in(folder / "again") == {key for key in keys_in(folder / "torch") if key[0] == "o"}
    for model, optimizer in (ours, theirs):
        assert not model.module.routed.any()
        assert_same_weights(train(model, optimizer, 2, 3)[0], expected, rtol=1e-4, atol=1e-5)


def check_groups_of_their_own(folder):
    """They have other names and another rate on each rank."""

    def build_apart():
        module = Mixture(WIDTHS[1], 0)
        module.experts = nn.Sequential(OrderedDict({f"e{rank()}": nn.Linear(8, 8)}))
        DDP._set_params_and_buffers_to_ignore_for_model(
            module, [f"experts.e{rank()}.{n}" for n in ("weight", "bias")]
        )
        return DDP(module)

    model = build_apart()
    experts = torch.optim.AdamW(model.module.experts.parameters(), lr=0.01 * (1 + rank()))
    train(model, experts, 0)
    save_checkpoint(folder, model, experts, iteration=1)
    dcp.save(both(model, experts), checkpoint_id=folder / "torch")
    for restore in (load_checkpoint, lambda folder, *pair: load(folder / "torch", *pair)):
        other = build_apart()
        restore(folder, other, resumed := torch.optim.AdamW(other.module.experts.parameters()))
        assert resumed.param_groups[0]["lr"] == 0.01 * (1 + rank())
        torch.testing.assert_close(resumed.state_dict()["state"], experts.state_dict()["state"])


def check_refusals(folder):
    for way in ("stock", "optim"):
        model, optimizer = train(*build(WIDTHS, way), 0)
        for state in (model, optimizer.state_dict()):
            with pytest.raises(dcp.CheckpointException, match=r"(routed|experts\.0\.weight) is each rank"):
                dcp.save({"state": state}, checkpoint_id=folder / "no")
        torch.save(state := [model.state_dict(), optimizer.state_dict()["state"]], file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)
    packed = optimizer.state_dict()  # as if a load had passed over the state of the last parameter
    packed["gradslab"]["state_keys"]["0"] = packed["gradslab"]["state_keys"][0]
    del packed["state"][max(packed["state"])]["exp_avg"]
    with pytest.raises(UsageError, match=r"holds exp_avg of shared\.layers\.1\.bias"):
        optimizer.load_state_dict(packed)
    with pytest.raises(UsageError, match="With full_state_dict"):
        both(model, optimizer, full_state_dict=True)
    with pytest.raises(UsageError, match="With flatten_optimizer") if rank() < 2 else nullcontext():
        both(model, optimizer, flatten_optimizer_state_dict=True)
    pickled = pickle.dumps(build(WIDTHS, "stock")[0].module)
    assert b"gradslab" not in pickled
    assert get_model_state_dict(pickle.loads(pickled)).keys() == model.module.state_dict().keys()
    with torch.no_grad():
        model.module.shared.layers[0].bias.add_(rank())
    with pytest.raises(ReplicaError, match=r"shared\.layers\.0\.bias"):
        save_checkpoint(folder / "no", model, iteration=1)


def check_sparse_table(folder):
    def build_table(seed, wrapper):
        torch.manual_seed(seed)
        model = wrapper(nn.Embedding(11, 3, sparse=True).to(device()))
        return model, torch.optim.SparseAdam(model.parameters(), lr=0.1)

    def look_up(model, optimizer, steps, owners):
        for step in steps:
            model(torch.tensor([[each + step, 3 * each] for each in owners])).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    expected, _ = look_up(*build_table(0, lambda module: module), range(4), range(ranks()))
    save_checkpoint(folder, *look_up(*build_table(0, DDP), range(2), [rank()]), iteration=2)
    load_checkpoint(folder, *(resumed := build_table(1, LocalDDP)))
    assert_same_weights(look_up(*resumed, range(2, 4), [rank()])[0], expected)


def check_sparse_beside_dense(folder):
    """The second optimizer's state goes in `extra`."""

    def run(seed, steps, wrapped=True):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Embedding(11, 3, sparse=True), nn.Linear(3, 2))
        model, make = (DDP(module), DistributedOptimizer) if wrapped else (module, lambda _, kind, p: kind(p))
        dense, sparse = (
            make(model, torch.optim.Adam, module[1].parameters()),
            torch.optim.SparseAdam(module[0].parameters()),
        )
        if loaded := wrapped and load_checkpoint(folder, model, dense):
            sparse.load_state_dict(loaded.extra)
        for step in steps:
            rows = [[each + step, 3 * each] for each in ([rank()] if wrapped else range(ranks()))]
            model(torch.tensor(rows)).square().mean().backward()
            dense.step(), sparse.step(), dense.zero_grad(), sparse.zero_grad()
        return model, dense, sparse

    model, dense, sparse = run(0, range(2))
    save_checkpoint(folder, model, dense, iteration=2, extra=sparse.state_dict())
    assert_same_weights(run(1, range(2, 4))[0], run(0, range(4), wrapped=False)[0])


def on_three(folder):
    warnings.simplefilter("error", UserWarning)
    check_resuming(folder / "a", WIDTHS, torch.optim.AdamW, "optim", "stock")
    check_resuming(folder / "b", SHIFTED, torch.optim.AdamW, "stock", "optim_grads_params")
    check_resuming(folder / "c", SHIFTED, Normalized, "optim_grads_params", "optim_grads")
    check_groups_of_their_own(folder / "d")
    check_refusals(folder)
    check_sparse_table(folder / "e")
    check_sparse_beside_dense(folder / "g")


def on_two_devices(folder):
    check_resuming(folder / "f", WIDTHS, torch.optim.AdamW, "optim", "optim")
    model, optimizer = build(WIDTHS, "optim")
    with pytest.raises(UsageError, match=r"differed in experts.*source_rank="):
        load_checkpoint(folder / "a", model, optimizer)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*rank_0_of_2"):
        load(folder / "a" / "torch", model, optimizer)
    load_checkpoint(folder / "a", model, optimizer, source_rank=rank())
    assert not model.module.routed.any()
    with pytest.warns(CheckpointWarning, match="One rank saved experts") if rank() == 0 else nullcontext():
        load_checkpoint(folder / "one", build([WIDTHS[0]] * 2, "stock")[0])


def test_rank_local_state_is_saved_by_rank(tmp_path):
    run_ranks(1, check_resuming, tmp_path / "one", WIDTHS, torch.optim.AdamW, "optim", "stock")
    run_ranks(3, on_three, tmp_path)
    run_ranks(2, on_two_devices, tmp_path, device="sim")
