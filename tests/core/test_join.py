"""Ranks that run out of data at different times."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

from gradslab import DistributedOptimizer
from tests.core.support import (
    Stack,
    assert_same_weights,
    available,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks

BATCHES = [1, 4, 2]


def backward(model, rank, step):
    loss_of(model(batch(rank, step))).backward()


def train_alone(steps, divide_by_all, passes):
    module = Stack()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)
    for step, active in steps:

        def local(copy, rank, step=step, active=active):
            for micro in range(passes * (rank in active)):
                backward(copy, rank, step + 10 * micro)

        set_mean_gradients(module, local, divisor=None if divide_by_all else len(active))
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
    return module


def check_join():
    everyone = range(ranks())
    steps = [(step, [r for r in everyone if step < BATCHES[r]]) for step in range(4)] + [(9, everyone)]
    for kind, divide_by_all, passes, options in (
        ("stock", True, 1, {"collective": "backend"}),
        ("stock", False, 2, {"collective": "ring", "use_contiguous_buffers": False}),
        ("stock", True, 2, {"collective": "shm", "overlap_grad_reduce": False}),
        ("unsharded", False, 2, {}),
        ("sharded", True, 2, {"collective": "shm"}),
        ("sharded", True, 1, {"collective": "ring"}),
    ):
        if not available([options]):
            options["collective"] = "backend"
        model = wrap(Stack(), **options)
        if kind == "stock":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        else:
            optimizer = DistributedOptimizer(
                model, torch.optim.SGD, shard=kind == "sharded", lr=0.5, momentum=0.9
            )

        def train(step, model=model, optimizer=optimizer, passes=passes):
            optimizer.zero_grad(set_to_none=step != 2)
            for micro in range(passes):
                backward(model, rank(), step + 10 * micro)
            if isinstance(optimizer, DistributedOptimizer):
                optimizer.clip_grad_norm_(0.1)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        with Join([model], divide_by_initial_world_size=divide_by_all):
            for step in range(BATCHES[rank()]):
                train(step)
        train(9)  # momentum must have been brought up to date too
        assert_same_weights(model, train_alone(steps, divide_by_all, passes))
        model.check_replicas()


@pytest.mark.parametrize("size", [2, 3])
def test_join_equals_one_process(size):
    run_ranks(size, check_join)


def check_two_models_and_early_termination():
    first, second = wrap(Stack()), wrap(Stack(seed=1))
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    with Join([first, second]):
        for step in range(BATCHES[rank()]):
            optimizer.zero_grad()
            loss_of(second(first(batch(rank(), step)))).backward()
            optimizer.step()
    first.check_replicas()
    second.check_replicas()
    with pytest.raises(RuntimeError, match="exhausted"), first.join(throw_on_early_termination=True):
        for step in range(BATCHES[rank()]):
            first.zero_grad()
            backward(first, rank(), step)
    first.zero_grad()
    backward(first, rank(), 0)


def test_join_with_two_models_and_with_early_termination():
    run_ranks(2, check_two_models_and_early_termination)
