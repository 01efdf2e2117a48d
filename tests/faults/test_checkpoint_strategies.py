"""A run goes from one sharding strategy and rank count to the next, and stays that of one plain process."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import (
    CheckpointError,
    DistributedOptimizer,
    LocalDDP,
    ReplicaError,
    UsageError,
    load_checkpoint,
    open_weights,
    save_checkpoint,
)
from tests.ranks import device, run_ranks

FULL = {"sharding_strategy": "optim_grads_params"}
GRADS = {"sharding_strategy": "optim_grads"}


def build(seed, channels_last=False):
    torch.manual_seed(seed)
    layers = [nn.Linear(18, 18) for _ in range(4)]
    layers[3].weight = layers[0].weight
    layers[1].requires_grad_(False)
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), *layers)
    return net.to(memory_format=torch.channels_last) if channels_last else net


def step(model, optimizer, number, rank=0, ranks=1, where="cpu"):
    images = torch.randn(12, 3, 5, 5, generator=torch.Generator().manual_seed(number))
    optimizer.zero_grad()
    model(images[rank::ranks].to(where)).square().mean().backward()
    optimizer.step()


def plain_after(steps):
    net = build(0)
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], lr=0.01)
    for number in range(steps):
        step(net, optimizer, number)
    return net.state_dict()


def wrapped(seed, options, channels_last=False):
    model = LocalDDP(build(seed, channels_last).to(device()), **options)
    trained = [p for p in model.parameters() if p.requires_grad]
    return model, DistributedOptimizer(model, torch.optim.AdamW, trained, lr=0.01)


def go_on(folder, first, ways):
    for number, options in enumerate(ways, first):
        model, optimizer = wrapped(number, options, channels_last=number % 3 == 1)
        load_checkpoint(folder, model, optimizer)
        step(model, optimizer, number, dist.get_rank(), dist.get_world_size(), device())
        handle = save_checkpoint(folder, model, optimizer, iteration=number + 1, asynchronous=number % 2 == 1)
        handle.wait()
        torch.testing.assert_close(model.state_dict(), plain_after(number + 1), check_device=False)
        if options == FULL and dist.get_world_size() > 1:
            check_undone(folder)


def check_undone(folder):
    model, optimizer = wrapped(99, FULL)
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def fail_on_one_rank(*unused):
        if dist.get_rank() == 1:
            raise OSError("after the weights were overwritten")

    optimizer.register_load_state_dict_pre_hook(fail_on_one_rank)
    with pytest.raises(CheckpointError, match="after the weights were overwritten"):
        load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def twins_that_differ(folder):
    model, optimizer = wrapped(0, FULL | {"shard_group_size": 2})
    step(model, optimizer, 0)
    if dist.get_rank() == 3:
        for state in optimizer.named_state().parameters.values():
            if "exp_avg" in state:
                state["exp_avg"].data.add_(1)
    with pytest.raises(ReplicaError, match="ranks 1, 3 differ in their shard of optimizer/"):
        save_checkpoint(folder, model, optimizer, iteration=99)


def grouped(folder, first, ways):
    go_on(folder, first, ways)
    twins_that_differ(folder)


def test_a_checkpoint_loads_under_any_strategy_and_rank_count(tmp_path):
    ring, pairs = {"collective": "ring"}, {"shard_group_size": 2}
    run_ranks(3, go_on, tmp_path, 0, [FULL, FULL | ring, GRADS, {}])
    run_ranks(4, grouped, tmp_path, 4, [FULL | pairs, GRADS | pairs, pairs])
    run_ranks(2, go_on, tmp_path, 7, [GRADS, FULL], device="sim")
    net = build(1)
    load_checkpoint(tmp_path, net, load_rng=False)
    torch.testing.assert_close(net.state_dict(), plain_after(9))
    for iteration in (1, 5):  # Each rank has written its own part of the weights.
        tensors = json.loads((tmp_path / f"iter_{iteration:07d}/gradslab.json").read_text())["tensors"]
        assert len(tensors["model/2.weight"]["chunks"]) > 1


def check_saved(folder, model, optimizer, iteration):
    save_checkpoint(folder, model, optimizer, iteration=iteration)
    stored = open_weights(folder)
    for name, value in model.state_dict().items():
        torch.testing.assert_close(stored[name], value.cpu(), rtol=0, atol=0, msg=f"{iteration}: {name}")


def edit_and_save(folder):
    images, numbers = torch.ones(2, 3, 5, 5, device=device()), itertools.count()
    between = [
        lambda: None,
        lambda: model.check_replicas(),
        lambda: model(images),
        lambda: model(images).sum().backward(),
        lambda: ((model(images).sum() * torch.nan).backward(), optimizer.step()),
    ]
    for call, holds, layer in itertools.product(between, (False, True), (0, 3)):
        model, optimizer = wrapped(0, FULL)
        weight = model.module[layer].weight
        old = weight.data.clone()
        view = weight.data if holds else None
        check_saved(folder, model, optimizer, next(numbers))
        for restores in (True, False):  # as a moving average is swapped in, and perhaps out again
            (view if holds else weight.data).copy_(old + 1)
            call()
            if restores:
                (view if holds else weight.data).copy_(old)
            check_saved(folder, model, optimizer, next(numbers))
        model.detach()


@pytest.mark.parametrize(("ranks", "where"), [(1, "cpu"), (3, "cpu"), (2, "sim")])
def test_a_save_holds_an_edit_of_sharded_weights_whatever_came_between(ranks, where, tmp_path):
    run_ranks(ranks, edit_and_save, tmp_path, device=where)


def fail_after_a_hook_has_loaded(folder):
    save_checkpoint(folder, *wrapped(0, FULL), iteration=1)
    for holds in (False, True):
        model, optimizer = wrapped(1, FULL)
        before = {name: value.clone() for name, value in model.state_dict().items()}
        views = model.state_dict() if holds else None
        for layer in model.module:
            layer.register_load_state_dict_pre_hook(lambda *unused: None)
        model.module.register_load_state_dict_post_hook(lambda *unused: 1 / 0)
        with pytest.raises(CheckpointError, match="division by zero"):
            load_checkpoint(folder, model, optimizer)
        torch.testing.assert_close(views or model.state_dict(), before, rtol=0, atol=0)


def test_a_failed_load_undoes_what_hooks_wrote_to_sharded_weights(tmp_path):
    run_ranks(2, fail_after_a_hook_has_loaded, tmp_path)


def save_two_models(folder):
    models = nn.ModuleDict({name: wrapped(seed, FULL)[0] for seed, name in enumerate(("first", "second"))})
    weight = models.first.module[0].weight
    with pytest.raises(UsageError, match=r"extra\['weight'\] is a sharded weight"):
        save_checkpoint(folder, models, iteration=1, extra={"weight": weight})
    save_checkpoint(folder, models, iteration=1, extra={"weight": weight.detach()})
    models = nn.ModuleDict({name: wrapped(9, FULL)[0] for name in models})
    torch.testing.assert_close(load_checkpoint(folder, models).extra["weight"], build(0)[0].weight.detach())
    for seed, model in enumerate(models.values()):
        torch.testing.assert_close(model.state_dict(), build(seed).state_dict())


def test_several_models_with_sharded_weights_share_a_checkpoint(tmp_path):
    run_ranks(2, save_two_models, tmp_path)
