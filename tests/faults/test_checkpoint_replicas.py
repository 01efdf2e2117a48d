"""Ranks that differ are refused or stored by rank, and a load that fails changes nothing."""

import json
import random
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab import (
    CheckpointError,
    CheckpointWarning,
    ReplicaError,
    UsageError,
    load_checkpoint,
    save_checkpoint,
)
from gradslab.checkpoint import backup, reading, rng
from gradslab.ddp.handle import reducer_of
from tests.faults.training import assert_identical, place
from tests.ranks import device, run_ranks

STORED = Path(__file__).parents[1] / "stored" / "checkpoint_2"


class Counted(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1 + place()[0]
        return super().forward(inputs)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def trunk(seed, width=9, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(5, width), nn.Tanh(), Counted(width, 5)).to(device(), dtype)
    return gradslab.LocalDDP(module, dtype != torch.float32, **options)


def with_expert(seed):
    """A wrapped trunk, and beside it layers and a learning rate that are each rank's own."""
    model = nn.Sequential(trunk(seed))
    torch.manual_seed(seed + 1 + place()[0])
    model.extend([nn.Linear(5, 5).to(device()), nn.BatchNorm1d(5, affine=False).to(device())])
    groups = [
        {"params": model[0].parameters()},
        {"params": model[1].parameters(), "lr": 0.1 / (1 + place()[0])},
    ]
    return model, torch.optim.AdamW(groups, lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(10 * step + place()[0]))
        loss = (model(inputs.to(next(model.parameters()))).float() - inputs.to(device())).square().mean()
        (optimizer.scale_loss(loss) if hasattr(optimizer, "scale_loss") else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def snapshot(model, optimizer=None):
    state = dict(model.state_dict())
    if optimizer is not None:
        packed = getattr(optimizer, "full_state_dict", optimizer.state_dict)()
        state |= {f"{i}:{key}": value for i, each in packed["state"].items() for key, value in each.items()}
        state |= {"lr": [group["lr"] for group in packed["param_groups"]]}
        state |= {"scale": getattr(optimizer, "loss_scale", 1.0)}
    return {name: torch.as_tensor(value).cpu().clone() for name, value in state.items()}


def version(path):
    return json.loads((path / "gradslab.json").read_bytes())["version"]


def refuse_drift(directory):
    def sharded(model):
        return gradslab.DistributedOptimizer(model, torch.optim.AdamW, loss_scale=gradslab.LossScale(4))

    def stock(model):
        return torch.optim.AdamW(model.parameters())

    def set_shared(optimizer, **values):
        state = optimizer.named_state()
        state.shared.update(values)
        optimizer.load_named_state(state)

    def first_state(optimizer):
        return optimizer.state[optimizer.param_groups[0]["params"][0]]

    def count_on(optimizer):
        state = optimizer.named_state()
        for values in state.parameters.values():
            values["step"] = values["step"] + 1
        optimizer.load_named_state(state)

    last = place()[0] == place()[1] - 1
    for make, edit, named in (
        (sharded, lambda model, _: model.module[0].weight.data.neg_(), r"parameter 0\.weight"),
        (stock, lambda _, optimizer: first_state(optimizer)["exp_avg"].mul_(2), r"state of 0\.weight"),
        (stock, lambda _, optimizer: first_state(optimizer).clear(), r"state of 0\.weight"),
        (sharded, lambda _, optimizer: optimizer.param_groups[0].update(lr=1.0), "optimizer group 0"),
        (sharded, lambda _, optimizer: set_shared(optimizer, loss_scale=2.0), "loss scale"),
        (sharded, lambda _, optimizer: set_shared(optimizer, torn=True), "halfway"),
        (sharded, lambda _, optimizer: count_on(optimizer), "step count"),
    ):
        optimizer = make(model := trunk(0, width=410))
        train(model, optimizer, range(1))
        save_checkpoint(directory, model, optimizer, iteration=1)
        expected = snapshot(model, optimizer)
        if last:
            edit(model, optimizer)
        with pytest.raises(ReplicaError, match=f"{named}.*Nothing was saved"):
            save_checkpoint(directory, model, optimizer, iteration=2, keep_last=1, asynchronous=True)
        assert version(load_checkpoint(directory, model, optimizer).path) == 1
        assert_identical(snapshot(model, optimizer), expected)
        model.detach()


def keep_experts(directory):
    unbroken, resumed = with_expert(0), with_expert(7)
    train(*unbroken, range(2))
    saved = snapshot(*unbroken)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        handle = save_checkpoint(directory, *unbroken, iteration=2, asynchronous=True)
    assert ["parameter 1.bias" in str(each.message) for each in caught] == [True] * (place()[0] == 0)
    train(*unbroken, range(2, 4))
    handle.wait()
    load_checkpoint(directory, *resumed)
    train(*resumed, range(2, 4))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))
    assert version(handle.path) == 2
    return saved


def keep_local_steps(directory):
    def start(seed, **options):
        return (model := trunk(seed, **options)), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    unbroken, resumed = start(0), start(1)
    with unbroken[0].no_sync():
        train(*unbroken, range(2))
    save_checkpoint(directory, *unbroken, iteration=2)
    load_checkpoint(directory, *resumed)
    save_checkpoint(directory, *resumed, iteration=3)
    for pair in (unbroken, resumed):
        train(*pair, range(2, 5))
    assert_identical(snapshot(*resumed), snapshot(*unbroken))

    unchecked, again = start(0, replica_check_interval=0), start(1, replica_check_interval=0)
    unchecked[0].module[0].bias.data.fill_(place()[0])
    save_checkpoint(directory, *unchecked, iteration=4)
    load_checkpoint(directory, *again)
    assert_identical(snapshot(*again), snapshot(*unchecked))
    before = snapshot(*(checked := start(2)))
    with pytest.raises(ReplicaError, match=r"parameter 0\.bias.*was undone.*source_rank=0"):
        load_checkpoint(directory, *checked)
    assert_identical(snapshot(*checked), before)
    load_checkpoint(directory, *checked, source_rank=1)
    assert checked[0].module[0].bias.tolist() == [1.0] * 9


def keep_residuals_apart(directory):
    def start(seed, order):
        models = {name: trunk(seed + name, collective="ring", compression="int8") for name in order}
        both = nn.Sequential(models[0], models[1])
        return both, torch.optim.SGD(both.parameters(), 0.1)

    unbroken, resumed = start(0, (0, 1)), start(5, (1, 0))
    train(*unbroken, range(2))
    save_checkpoint(directory, *unbroken, iteration=2)
    load_checkpoint(directory, *resumed)
    first, second = (residuals(model) for model in unbroken[0])
    assert not torch.equal(first["residual.0"], second["residual.0"])
    assert_identical(residuals(resumed[0][0]), first)
    assert_identical(residuals(resumed[0][1]), second)


def residuals(model):
    reducer = reducer_of(model)
    return {name: tensor.cpu().clone() for name, tensor in reducer.rank_state().items()}


def undo_failures(directory):
    """The last rank fails at each stage in turn, with the old values in memory and in a file."""
    last, fired = place()[0] == place()[1] - 1, []

    def start(seed, kind):
        model = trunk(seed, 33, torch.bfloat16 if kind == "sharded" else torch.float32, **compressed)
        if kind == "stock":
            return model, torch.optim.AdamW(model.parameters(), lr=0.01 + seed)
        options = {"reuse_fp32_param": True, "loss_scale": gradslab.LossScale(2.0**seed)}
        return model, gradslab.DistributedOptimizer(model, torch.optim.AdamW, lr=0.01 + seed, **options)

    def failing(function, when=lambda *arguments: True):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            if last and not fired and when(*arguments):
                fired.append(True)
                raise OSError("on purpose")
            return result

        return call

    def refuse(optimizer):
        if last:
            raise OSError("every time")

    def reads(prefix):
        return failing(reading.read_runs, lambda _, runs: any(key.startswith(prefix) for key in runs))

    def everything(model, optimizer):
        draws = {name: torch.tensor(sum_) for name, sum_ in rng.digests(rng.capture(inputs_device)).items()}
        return snapshot(model, optimizer) | residuals(model) | draws

    compressed = {"collective": "ring", "compression": "int8"}
    for kind in ("stock", "sharded"):
        saved = start(0, kind)
        train(*saved, range(3))
        save_checkpoint(directory, *saved, iteration=3)
        (model, optimizer), twin = start(1, kind), start(1, kind)
        inputs_device = next(model.parameters()).device
        train(model, optimizer, range(1))
        random.seed(5)
        before = everything(model, optimizer)
        for spills, owner, name, fault in (
            (True, model.module, "load_state_dict", failing(model.module.load_state_dict)),
            (True, reading, "read_runs", reads("optimizer/")),
            (False, rng, "restore", failing(rng.restore)),
            (True, rng, "restore", failing(rng.restore)),
        ):
            fired.clear()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(owner, name, fault)
                patch.setattr(backup.Backup, "_spill", counting(backup.Backup._spill, spilled := []))
                if spills:
                    patch.setattr(reading, "BLOCK_BYTES", 256)
                    patch.setattr(reading, "scratch_device", lambda *_: torch.device("cpu"))
                with pytest.raises(CheckpointError, match="on purpose"):
                    load_checkpoint(directory, model, optimizer)
            assert bool(spilled) == spills
            assert_identical(everything(model, optimizer), before)
        hook = optimizer.register_load_state_dict_post_hook(refuse)
        with pytest.raises(CheckpointError, match="Cannot load the checkpoint: every time"):
            load_checkpoint(directory, model, optimizer)
        hook.remove()
        assert_identical(everything(model, optimizer), before)
        train(model, optimizer, range(1, 3))
        train(*twin, range(3))
        assert_identical(snapshot(model, optimizer), snapshot(*twin))


def counting(function, calls):
    return lambda *arguments: (calls.append(None), function(*arguments))[1]


def ask_for_different_things(directory):
    model, rank = trunk(0), place()[0]
    optimizer = torch.optim.SGD(model.parameters())
    for name in ("a", "b"):
        save_checkpoint(directory / name, model, optimizer, iteration=1, extra=name)
    with pytest.raises(UsageError, match="Rank 1 is loading another iteration"):
        load_checkpoint(directory / "a", model, iteration=1 if rank else None)
    with pytest.raises(UsageError, match="Rank 1 is loading another optimizer"):
        load_checkpoint(directory / "a", model, optimizer if rank else None)
    with pytest.raises(CheckpointError, match="Rank 1 finds another checkpoint"):
        load_checkpoint(directory / ("b" if rank else "a"), model)
    with pytest.raises(CheckpointError, match="Rank 1 sees a checkpoint, and rank 0 none"):
        load_checkpoint(directory / ("b" if rank else "nothing"), model)
    with pytest.raises(UsageError, match=r"On rank 1: .*NUL"):
        load_checkpoint("a\0" if rank == 1 else directory / "a", model)

    def shift(module, keys):
        module[0].bias.data.add_(rank)

    model.module.register_load_state_dict_post_hook(shift)
    with pytest.raises(ReplicaError, match=r"parameter 0\.bias.*load hooks"):
        load_checkpoint(directory / "a", model)
    model.check_replicas()


def save_with_other_groups(directory):
    """Two models on groups of their own, one rank by itself, and a wrapper that only some still have."""
    rank, size = place()
    alone, rest = dist.new_group([0]), dist.new_group(list(range(1, size)))
    model, other = (trunk(seed + bool(rank), process_group=rest if rank else alone) for seed in (0, 5))
    save_checkpoint(directory, model, iteration=1)
    load_checkpoint(directory, other)
    assert_identical(snapshot(other), snapshot(model))
    model = trunk(0)
    if rank == 0:
        save_checkpoint(directory, model, iteration=2, process_group=alone)
        model.detach()
    assert version(save_checkpoint(directory, model, iteration=3).path) == 1


def everything_in_turn(directory):
    for scenario in (
        refuse_drift,
        keep_local_steps,
        keep_residuals_apart,
        undo_failures,
        ask_for_different_things,
        save_with_other_groups,
    ):
        scenario(directory / scenario.__name__)
    return keep_experts(directory / "experts")


@pytest.mark.parametrize(("size", "kind"), [(3, "cpu"), (2, "sim")])
def test_no_checkpoint_or_load_gives_a_state_that_nobody_had(tmp_path, size, kind):
    saved = run_ranks(size, everything_in_turn, tmp_path, device=kind)
    assert not torch.equal(saved[0]["1.weight"], saved[1]["1.weight"])
    pair = with_expert(3)
    before = snapshot(*pair)
    with pytest.raises(UsageError, match=f"differed in 1.bias, 1.weight.* on {size} ranks, or .*source_rank"):
        load_checkpoint(tmp_path / "experts", *pair)
    with pytest.raises(UsageError, match=f"has ranks 0 to {size - 1}"):
        load_checkpoint(tmp_path / "experts", *pair, source_rank=size)
    assert_identical(snapshot(*pair), before)
    for rank in range(size):
        load_checkpoint(tmp_path / "experts", *pair, source_rank=rank)
        assert_identical(snapshot(*pair), saved[rank])
    loaded = load_checkpoint(tmp_path / "refuse_drift", model := trunk(0, width=410))
    assert "differed in 2._extra_state" in loaded.notices[0] and model.module[2].calls == 1


def test_one_process_undoes_a_load_too(tmp_path):
    undo_failures(tmp_path)


def test_a_load_that_meets_a_tensor_it_cannot_write_is_undone(tmp_path):
    saved, model = nn.Linear(3, 3), nn.Linear(3, 3)
    for each in (saved, model):
        each.register_buffer("mask", torch.ones(1).expand(4))
    save_checkpoint(tmp_path, saved, iteration=1)
    before = snapshot(model)
    with pytest.raises(CheckpointError, match=r"Cannot load.*single memory location"):
        load_checkpoint(tmp_path, model)
    assert_identical(snapshot(model), before)


def test_without_room_for_a_file_the_old_values_stay_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 16)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    tensor = torch.arange(60.0).view(6, 10).T
    (kept,) = backup.Backup(0).keep([tensor])
    kept.copy_to(tensor.zero_())
    assert torch.equal(tensor, torch.arange(60.0).view(6, 10).T)


def test_version_2_still_loads():
    """The fixture is `with_expert(0)` after two steps on two ranks. Never regenerate it."""
    seen = []
    for rank in range(2):
        model, optimizer = with_expert(3)
        assert load_checkpoint(STORED, model, optimizer, source_rank=rank).iteration == 2
        state = snapshot(model, optimizer)
        assert state["0.2._extra_state"] == 2 + 2 * rank and state["lr"][1] == 0.1 / (1 + rank)
        seen += [
            state[name].sum().item() for name in ("0.0.weight", "1.weight", "4:exp_avg", "2.running_var")
        ]
    saved = [-2.264927, 0.358254, -0.327985, 4.052851, -2.264927, 0.458328, -0.002505, 4.059494]
    assert seen == pytest.approx(saved, abs=1e-5)
