"""Seeded random models and loops against one process. GRADSLAB_PROGRAMS sets how many."""

import os
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradslab import DistributedOptimizer
from gradslab.ddp import fusion
from tests.core.support import (
    assert_same_gradients,
    available,
    batch,
    device,
    draw_sharding,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks

PROGRAMS = int(os.environ.get("GRADSLAB_PROGRAMS", 12))


class Graph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        width = self.width = draw.choice([1, 3, 8, 17])
        kinds = [lambda: nn.Linear(width, width, draw.random() < 0.7), lambda: nn.LayerNorm(width), nn.PReLU]
        dtypes = draw.choice(
            [[torch.float32], [torch.float32, torch.float64], [torch.float32, torch.bfloat16]]
        )
        self.layers = nn.ModuleList(
            draw.choice(kinds)().to(draw.choice(dtypes)) for _ in range(draw.randint(1, 7))
        )
        self.to(device())
        for _ in range(2):
            first, second = draw.choice(self.layers), draw.choice(self.layers)
            if (type(first), first.weight.dtype) == (type(second), second.weight.dtype):
                second.weight = first.weight
        self.freeze(draw)

    def freeze(self, draw):
        for parameter in self.parameters():
            parameter.requires_grad_(draw.random() < 0.85)

    def forward(self, x, seed):
        draw, values = random.Random(seed), [x * 1]
        for _ in range(draw.randint(0, 8)):
            layer, source = draw.choice(self.layers), values[-1] + draw.choice(values)

            def run(x, layer=layer):
                return layer(x.to(layer.weight.dtype)).float().tanh()

            style = draw.choice([None, None, True, False])
            values.append(run(source) if style is None else checkpoint(run, source, use_reentrant=style))
        return values[-1]


def run_step(model, module, rank, seed):
    """All ranks sync equally often; everything else is drawn for each rank."""
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    module.freeze(own if shared.random() < 0.3 else shared)
    next(module.parameters()).requires_grad_(True)
    for _ in range(shared.randint(1, 2)):
        for syncs in [False] * own.randint(0, 2) + [True]:
            with nullcontext() if syncs or model is module else model.no_sync():
                inputs = [batch(rank, own.randrange(99), (3, module.width)) for _ in range(own.randint(1, 2))]
                sum(loss_of(model(x.requires_grad_(), own.random())) for x in inputs).backward()


def check_program(seed):
    draw = random.Random(seed)
    sharded, manual = draw.random() < 0.6, draw.random() < 0.25
    buffers = sharded or draw.random() < 0.7
    fusion.SMALLEST_FUSED = draw.choice([1, 1 << 17])
    model = wrap(
        Graph(seed),
        accumulate_allreduce_grads_in_fp32=buffers and draw.random() < 0.5,
        use_contiguous_buffers=buffers,
        bucket_cap_mb=draw.choice([1e-6, 1e-4, 1e-3, 1]),
        overlap_grad_reduce=draw.random() < 0.8,
        sync="manual" if manual else "backward",
        collective=draw.choice(available(["backend", "ring", "shm", "hierarchical"])),
        **draw_sharding(draw, ranks()) if sharded else {},
    )
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0) if sharded else None
    for step in range(3):
        draw.choice([model.zero_grad, model.zero_grad_buffer])()
        run_step(model, model.module, rank(), f"{seed} {step}")
        if manual or draw.random() < 0.3:
            model.allreduce_gradients()
        if optimizer:
            optimizer.gather_gradients()
        expected = set_mean_gradients(Graph(seed), lambda m, r, s=step: run_step(m, m, r, f"{seed} {s}"))
        assert_same_gradients(model, expected)
        if optimizer:
            optimizer.step()


def check_programs(check=check_program):
    for seed in range(ranks() * 100_000, ranks() * 100_000 + PROGRAMS):
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.timeout(60 + PROGRAMS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_programs(size):
    run_ranks(size, check_programs, deadline=50 + PROGRAMS)
