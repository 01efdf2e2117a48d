"""Seeded random optimizer steps against one process. GRADSLAB_PROGRAMS sets how many."""

import math
import random

import pytest
import torch
from torch import nn

from gradslab import DistributedOptimizer, LossScale, ReplicaError
from gradslab.optim import segments
from tests.core.support import Normalized, available, batch, device, draw_sharding, rank, ranks, wrap
from tests.core.test_random_programs import PROGRAMS, check_programs
from tests.marks import exhaustive
from tests.ranks import run_ranks

SHAPES = [(), (0, 3), (1,), (16,), (5, 7), (2, 3, 2, 2), (130,)]
KINDS = [
    (torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.RMSprop, {"eps": 1e-2}),
    (Normalized, {}),
]
SIM, ASCEND = {"device": "sim"}, {"device": "sim", "rules": "ascend"}


def slope(seed, rank, index, shape):
    """Small multiples of 1/8, which every type holds and sums exactly."""
    return (batch(rank, 100 * seed + index, shape) * 4).round().clamp(-8, 8) / 8


class Linear(nn.ParameterList):
    """Its gradients do not depend on its weights, so rounding a weight changes nothing later."""

    __call__ = nn.Module.__call__

    def forward(self, seed, used, raises_at=None):
        total = torch.zeros((), device=device(), requires_grad=True)
        for index in used:
            total = total + (self[index].float() * slope(seed, rank(), index, self[index].shape)).sum()
            if index == raises_at:
                total.register_hook(lambda gradient: 1 / 0)
        return total * 1


def build(draw):
    dtypes = draw.choice([[torch.float32], [torch.bfloat16], [torch.float32, torch.bfloat16, torch.float16]])
    weights = [batch(0, k, draw.choice(SHAPES)).to(draw.choice(dtypes)) for k in range(draw.randint(2, 9))]
    return Linear(w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights)


def check_program(seed):
    draw = random.Random(seed)
    segments.DEVICE_BATCH = draw.choice([1, 100, 1 << 25])
    module, (kind, settings), manual = build(draw), draw.choice(KINDS), draw.random() < 0.2
    indices, masters = range(len(module)), [p.detach().float().clone() for p in module]
    second = {index for index in indices[1:] if draw.random() < 0.4}

    def groups(tensors):
        parts = ([t for i, t in enumerate(tensors) if (i in second) == flag] for flag in (False, True))
        return [{"params": part, "lr": lr} for part, lr in zip(parts, (0.01, 0.03), strict=True) if part]

    shard, mixed = draw.random() < 0.7, bool(second) and draw.random() < 0.4
    sharding = draw_sharding(draw, ranks()) if shard else {}
    model = wrap(
        module,
        accumulate_allreduce_grads_in_fp32=True,
        bucket_cap_mb=draw.choice([1e-6, 3e-4, 1]),
        sync="manual" if manual else "backward",
        collective=draw.choice(available(["backend", "ring", "shm"])),
        **sharding,
    )
    ours, theirs = groups(module), groups(masters)
    stocks = [Normalized([theirs.pop()])] if mixed else []
    stocks.append(kind(theirs, foreach=False, **settings))
    ours[-1] |= {"optimizer": Normalized, "weight_decay": 0.0} if mixed else {}
    optimizer = DistributedOptimizer(
        model,
        kind,
        ours,
        shard=shard,
        loss_scale=draw.choice([None, 8, LossScale(16, 2, window=2, hysteresis=1)]),
        reuse_fp32_param=draw.random() < 0.5,
        **settings,
    )
    clips = draw.random() < 0.7
    for step in range(8):
        optimizer.zero_grad()
        if draw.random() < 0.15:
            # A rank that is waiting for sharded weights hears of another's exception before it has its own.
            hears = sharding.get("sharding_strategy") == "optim_grads_params"
            with pytest.raises((ZeroDivisionError, ReplicaError) if hears else ZeroDivisionError):
                model(step, indices, raises_at=(step + rank()) % len(module)).backward()
            (model.zero_grad_buffer if draw.random() < 0.5 or hears else optimizer.zero_grad)()
        share, culprit = draw.choice([1, 1, 0.5]), draw.randrange(8 * ranks())
        used = [[i for i in indices if draw.random() < share] for _ in range(ranks())]
        skipped = culprit < ranks() and any(module[index].numel() for index in used[culprit])
        optimizer.scale_loss(model(step, used[rank()]) * (math.nan if culprit == rank() else 1)).backward()
        for index, master in enumerate(masters):
            slopes = [slope(step, r, index, master.shape) for r in range(ranks()) if index in used[r]]
            master.grad = sum(slopes) / ranks() if slopes else None
        gradients = [master.grad for master in masters if master.grad is not None]
        if draw.random() < 0.2:
            optimizer.scale_gradients(torch.tensor(0.75, device=device()))
            for gradient in gradients:
                gradient.mul_(0.75)
        if clips:
            norm, expected = optimizer.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(masters, 1.0)
            assert not norm.isfinite() if skipped else float(norm) == pytest.approx(float(expected), rel=1e-5)
        if draw.random() < 0.15:
            optimizer.gather_gradients()
        optimizer.step()
        outcome = optimizer.last_step
        assert (outcome.skipped, outcome.nonfinite_ranks) == (skipped, (culprit,) * skipped)
        for stock in () if skipped else stocks:
            stock.step()
        if draw.random() < 0.2:
            optimizer.load_state_dict(draw.choice([optimizer.state_dict, optimizer.full_state_dict])())
    order = [i for flag in (False, True) for i in indices if (i in second) == flag]
    states = optimizer.full_state_dict()["state"]
    for key, index in enumerate(order):
        exact = states.get(key, {}).get("master", module[index].detach()).to(device())
        torch.testing.assert_close(exact.float(), masters[index], rtol=0, atol=1e-5)
        assert torch.equal(exact.to(module[index].dtype), module[index])


@pytest.mark.timeout(120 + 2 * PROGRAMS)
@pytest.mark.parametrize(
    ("where", "size"),
    [
        *(({}, 1), ({}, 2), ({}, 3), (SIM, 1), (SIM, 3), (ASCEND, 2)),
        *(exhaustive(SIM, 2), exhaustive(ASCEND, 1), exhaustive(ASCEND, 3)),
    ],
    ids=str,
)
def test_random_steps(where, size):
    run_ranks(size, check_programs, check_program, deadline=110 + 2 * PROGRAMS, **where)
