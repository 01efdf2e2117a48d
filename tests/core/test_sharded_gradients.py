"""sharding_strategy="optim_grads": right in any loop, while a rank holds a shard and a few buckets."""

import itertools
from functools import partial

import pytest
import torch

from gradslab import DistributedOptimizer
from gradslab.ddp import fusion
from tests.core import loops
from tests.core.support import (
    SHARDED,
    Stack,
    assert_same_gradients,
    available,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks

zero2 = partial(wrap, sharding_strategy="optim_grads")


def check_loops(configurations, fused=False):
    if fused:
        fusion.SMALLEST_FUSED = 1
    some = [loop for loop in loops.LOOPS if loop not in (loops.assigned_gradients, loops.autocast)]
    expected = {
        (loop, step): set_mean_gradients(Stack(), partial(loop, step=step))
        for loop in some
        for step in range(3)
    }
    for options in available(configurations):
        module = Stack()
        module.layers[1].requires_grad_(not fused)
        model = zero2(module, **options)
        optimizer = DistributedOptimizer(model, torch.optim.SGD)
        for loop, step in itertools.product(some, range(3)):
            model.requires_grad_(True)
            model.zero_grad()
            loop(model, rank(), step)
            optimizer.gather_gradients()
            try:
                assert_same_gradients(model, expected[loop, step])
            except AssertionError as error:
                raise AssertionError(f"{loop.__name__}, step {step}, {options}: {error}") from error


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("device", ["sim"])
def test_loops(device, fused):
    run_ranks(3, check_loops, SHARDED, fused, device=device)
