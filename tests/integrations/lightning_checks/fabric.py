"""Fabric, against its stock DDP."""

import pickle

import lightning
import lightning_fabric
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from gradslab import DistributedOptimizer, UsageError
from gradslab.ddp.handle import reducer_of
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, ranks
from tests.integrations.lightning_checks.support import WEIGHTS, ours


def launched(strategy, package=lightning, **keywords):
    fabric = package.Fabric(accelerator="cpu", devices=ranks(), strategy=strategy, **keywords)
    fabric.launch()
    return fabric


def adam(module):
    return torch.optim.AdamW(module.parameters(), lr=0.02, eps=1e-3)


def train(fabric, model, optimizer, steps, scheduler=None, **clip):
    norms = []
    for step in steps:
        for micro in (0, 1):
            with fabric.no_backward_sync(model, enabled=micro == 0):
                fabric.backward(loss_of(model(x := batch(rank(), 2 * step + micro)) - x))
        norms.append(fabric.clip_gradients(model, optimizer, **clip or {"max_norm": 0.05}))
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return norms


def set_up(fabric):
    module = Stack(2, seed=rank())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := adam(module), 0.5)
    parts = fabric.setup(module, optimizer, scheduler=scheduler)
    return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))


def check_resume(folder):
    fabric = launched("ddp")
    expected = set_up(fabric)
    norms = train(fabric, steps=range(4), **expected)
    assert min(norms) > 0.05, "the clip does nothing"
    pairs = [(launched(ours(shard)), launched(ours(shard))) for shard in (None, True, WEIGHTS)]
    pairs += [(launched("gradslab_shard"), fabric), (fabric, launched(ours(True), lightning_fabric))]
    for before, after in pairs:
        seen = train(before, steps=range(2), **(state := set_up(before)))
        shard = getattr(before.strategy, "shard", None)
        assert isinstance(state["optimizer"], DistributedOptimizer) == bool(shard)
        if before is not fabric and shard in (None, True):
            assert reducer_of(state["model"])._reducer.queue.nonfinite.reductions == 2
        before.save(folder / "state.ckpt", state)
        after.load(folder / "state.ckpt", state := set_up(after))
        torch.testing.assert_close(seen + train(after, steps=range(2, 4), **state), norms)
        assert_same_weights(state["model"], expected["model"])
        assert b"gradslab" not in pickle.dumps(state["model"].module) + (folder / "state.ckpt").read_bytes()


def check_separate_setup():
    """With a scaler, under each kind of clip."""

    def trained(strategy, own, **clip):
        scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=1)
        fabric = launched(strategy, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        model = fabric.setup_module(Stack(2))
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, lr=0.02, eps=1e-3) if own else adam(model)
        train(fabric, model, fabric.setup_optimizers(optimizer), range(2), **clip)
        assert scaler.get_scale() == 4096
        return model

    for clip in ({"max_norm": 0.01, "norm_type": 1}, {"clip_val": 0.003}):
        expected = trained("ddp", False, **clip)
        for strategy, own in ((ours(True), False), (ours(), True)):
            assert_same_weights(trained(strategy, own, **clip), expected, rtol=0, atol=1e-4)
    fabric = launched(ours(True))
    with pytest.raises(UsageError, match="one model that has been set up"):
        fabric.setup_optimizers(adam(Stack()))
    model, optimizer = fabric.setup(module := Stack(2), adam(module))
    fabric.backward(model(batch(0)).sum() * (torch.nan if rank() else 1))
    with pytest.raises(RuntimeError, match="error_if_nonfinite=False"):
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
    with pytest.raises(UsageError, match="ddp_comm_hook is an option of the Trainer's"):
        launched(ours(ddp_comm_hook=print))


def check_stages():
    def two_stages(fabric):
        body = Stack(2)
        first, optimizer = fabric.setup(module := nn.Sequential(body, nn.Linear(8, 8)), adam(module))
        train(fabric, first, optimizer, range(1))
        torch.manual_seed(rank())
        second, optimizer = fabric.setup(module := nn.Sequential(body, nn.Linear(8, 8)), adam(module))
        train(fabric, second, optimizer, range(1, 2))
        module.append(nn.Linear(8, 8))
        third, optimizer = fabric.setup(module, adam(module))
        train(fabric, third, optimizer, range(2, 3))
        return first, third

    expected = two_stages(launched("ddp"))[1]
    for shard in (None, WEIGHTS):
        first, last = two_stages(fabric := launched(ours(shard)))
        assert_same_weights(last, expected)
    with pytest.raises(UsageError, match="set up later shares parameters with this Sequential"):
        fabric.backward(loss_of(first(batch(0))))


def check_all(folder):
    check_resume(folder)
    check_separate_setup()
    check_stages()
