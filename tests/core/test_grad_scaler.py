"""A stock GradScaler over a sharded optimizer, against the same in one plain process."""

import itertools

import pytest
import torch

from gradslab import DistributedOptimizer, UsageError
from tests import simdev
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, ranks, wrap
from tests.ranks import device, run_ranks

SETTINGS = {"lr": 0.5, "momentum": 0.9}


def train(model, optimizer, own_ranks, clipping):
    """Returns the scales and the norms. The last rank overflows in one bias at step 1."""
    scaler, seen = torch.amp.GradScaler(device(), 1024.0, growth_interval=2), []
    sharded, module = isinstance(optimizer, DistributedOptimizer), getattr(model, "module", model)
    for step in range(5):
        optimizer.zero_grad()
        loss = sum(loss_of(model(batch(each, step))) for each in own_ranks)
        if step == 1 and ranks() - 1 in own_ranks:
            loss = loss + module.layers[0].bias[0].float() * torch.inf
        scaler.scale(loss / len(own_ranks)).backward()
        if clipping:
            scaler.unscale_(optimizer)
        if clipping == "norm" and sharded:
            seen.append(optimizer.clip_grad_norm_(0.05).item())
        elif clipping == "norm":
            seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item())
        elif clipping == "value":
            if sharded:
                optimizer.gather_gradients()
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    return torch.tensor(seen)


def two_types():
    module = Stack()
    if device() == "cpu":
        module.layers[1].double()
    return module


def check_equals_one_process(strategies):
    for clipping in (None, "norm", "value"):
        expected = two_types()
        wanted = train(expected, torch.optim.SGD(expected.parameters(), **SETTINGS), range(ranks()), clipping)
        for strategy, built in itertools.product(strategies, (False, True)):
            model = wrap(two_types(), sharding_strategy=strategy)
            if built:
                optimizer = DistributedOptimizer(model, torch.optim.SGD(model.parameters(), **SETTINGS))
            else:
                optimizer = DistributedOptimizer(model, torch.optim.SGD, **SETTINGS)
            torch.testing.assert_close(train(model, optimizer, [rank()], clipping), wanted)
            assert_same_weights(model.detach(), expected)


def check_cpu():
    check_equals_one_process([None, "optim_grads", "optim_grads_params"])
    model, scaler = wrap(two_types()), torch.amp.GradScaler("cpu")
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1)
    scaler.scale(loss_of(model(batch(rank())))).backward()
    for parameter in model.module.layers[1].parameters():
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(UsageError, match="unscale some twice"):
        scaler.unscale_(optimizer)


def test_a_stock_grad_scaler_drives_a_sharded_optimizer():
    run_ranks(3, check_cpu)


def check_no_wait():
    check_equals_one_process([None])
    for unscales in (False, True):
        model, scaler = wrap(Stack()), torch.amp.GradScaler(device())
        optimizer = DistributedOptimizer(model, torch.optim.AdamW)
        for x in [batch(rank(), step) for step in range(4)]:
            with simdev.count() as counts:
                scaler.scale(loss_of(model(x))).backward()
                if unscales:
                    scaler.unscale_(optimizer)
                    optimizer.clip_grad_norm_(1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert not counts.waits and counts.exchanges.total() == 1, (counts.waits, counts.exchanges)


def test_it_does_not_wait_for_the_device():
    run_ranks(2, check_no_wait, device="sim")
