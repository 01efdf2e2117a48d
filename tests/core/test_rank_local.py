"""Parameters on torch's ignore list, against one process that holds every rank's."""

import random

import pytest
import torch
from torch import nn

from gradslab import DDP, DistributedOptimizer, LocalDDP, UsageError
from tests.core.support import (
    STRATEGIES,
    TINY_BUCKETS,
    Normalized,
    Stack,
    assert_same_weights,
    batch,
    device,
    loss_of,
    rank,
    ranks,
)
from tests.ranks import run_ranks


def ignore(module, names):
    DDP._set_params_and_buffers_to_ignore_for_model(module, names)
    return module


class Mixture(nn.Module):
    """The ranks' experts differ in number and shape, and rank 2 has none."""

    def __init__(self, owner, shared=None):
        super().__init__()
        torch.manual_seed(owner + 5)
        widths = [[8, 3 + owner, 8], [8, 2, 5, 8], [8]][owner]
        self.experts = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(device())
        self.shared = shared or Stack(seed=owner)
        ignore(self, [name for name, _ in self.named_parameters() if name.startswith("experts")])

    def forward(self, x, routed=True):
        x = self.shared(x, [0, 1])
        return self.shared(self.experts(x) if routed else x, [2, 3])


def plain_step(models, optimizer, step, active, routed, clip):
    """An expert's gradient is that of its rank's loss, as in torch. The others' is the mean."""
    optimizer.zero_grad()
    for each in active:
        loss_of(models[each](batch(each, step), routed(each))).backward()
    for parameter in models[0].shared.parameters():
        parameter.grad /= len(models)
    norm = nn.utils.clip_grad_norm_(models.parameters(), *clip) if clip else None
    zeros = sum(int((p.grad == 0).sum()) for p in models.parameters() if p.grad is not None)
    optimizer.step()
    return norm, zeros


def all_mixtures():
    shared = Stack()
    return nn.ModuleList(Mixture(each, shared) for each in range(ranks()))


def check_program(seed):
    draw = random.Random(seed)
    strategy = draw.choice([None, None, *STRATEGIES])
    options = {"sharding_strategy": strategy, "bucket_cap_mb": draw.choice([TINY_BUCKETS, 1])}
    options["shard_group_size"] = draw.choice([None, None, 1]) if strategy else None
    model, models = draw.choice([DDP, LocalDDP])(Mixture(rank()), **options), all_mixtures()
    kind = draw.choice([torch.optim.AdamW, torch.optim.SGD, Normalized])
    shard, scale = bool(strategy) or draw.random() < 0.6, draw.choice([None, 64.0])
    ours = DistributedOptimizer(model, kind, shard=shard, loss_scale=scale, lr=0.01)
    stock = kind(models.parameters(), lr=0.01)
    for step in range(4):
        skipper, clip = draw.randrange(4), draw.choice([None, (0.05, 2), (0.02, 1), (0.01, float("inf"))])
        if draw.random() < 0.25:  # a NaN in one expert alone stops every rank's step
            ours.scale_loss(loss_of(model(batch(rank(), step)))).backward()
            if rank() == 0:
                model.module.experts[0].bias.grad[0] = torch.nan
            ours.step()
            assert ours.last_step.skipped
            ours.zero_grad()
        norm, zeros = plain_step(models, stock, step, range(ranks()), skipper.__ne__, clip)
        ours.scale_loss(loss_of(model(batch(rank(), step), rank() != skipper))).backward()
        if clip:
            torch.testing.assert_close(ours.clip_grad_norm_(*clip), norm)
        assert ours.count_zero_gradients() == zeros
        ours.step()
        ours.zero_grad()
        if draw.random() < 0.3:
            ours.load_state_dict(draw.choice([ours.state_dict, ours.full_state_dict])())
    model.check_replicas()
    for own, theirs in zip(
        model.module.experts.parameters(), models[rank()].experts.parameters(), strict=True
    ):
        for key in stock.state[theirs].keys() - {"step"}:
            torch.testing.assert_close(ours.state[own][key], stock.state[theirs][key])
    assert_same_weights(model.detach(), models[rank()], rtol=1e-4, atol=1e-5)


def check_join():
    for sharded in (False, True):
        model, models = DDP(Mixture(rank())), all_mixtures()
        ours, stock = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, models))
        ours = DistributedOptimizer(model, ours) if sharded else ours
        with model.join():
            for step in range(2 + rank()):
                ours.zero_grad()
                loss_of(model(batch(rank(), step))).backward()
                ours.step()
        for step in range(1 + ranks()):
            plain_step(models, stock, step, range(max(step - 1, 0), ranks()), lambda _: True, None)
        ours.zero_grad()
        loss_of(model(batch(rank(), 9))).backward()
        ours.step()
        plain_step(models, stock, 9, range(ranks()), lambda _: True, None)
        assert_same_weights(model, models[rank()], rtol=1e-4, atol=1e-5)


def check_refusals():
    tied = Stack()
    tied.layers[1].weight = tied.layers[0].weight
    with pytest.raises(UsageError, match=r"layers\.1\.weight is tied to layers\.0\.weight"):
        DDP(ignore(tied, ["layers.0.weight"]))
    with pytest.raises(UsageError, match=r"bias is each rank's own, and is on the meta device"):
        DDP(ignore(nn.Linear(2, 2, device="meta"), ["bias"]), sharding_strategy="optim_grads_params")
    expert = Stack()
    expert.layers[0].bias.allreduce = False
    with pytest.raises(UsageError, match=r"Megatron has marked layers\.0\.bias"):
        LocalDDP(expert)


def check_all(programs=10):
    for seed in range(100 * ranks(), 100 * ranks() + programs):
        try:
            check_program(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    check_join()
    check_refusals()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_rank_local_parameters(size):
    run_ranks(size, check_all)
