"""Sparse gradients, gradients with a graph, and Megatron-Core's calls, against one plain process."""

import random
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gradslab import DDP, DistributedOptimizer, LocalDDP, ReplicaError, UsageError
from tests.core.support import (
    STRATEGIES,
    TINY_BUCKETS,
    Normalized,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = Stack(depth=2)
        self.words = nn.Embedding(20, 8, padding_idx=0, sparse=True)
        self.bags = nn.EmbeddingBag(9, 8, sparse=True)

    def tables(self):
        return [self.words.weight, self.bags.weight]

    def forward(self, seed):
        draw = random.Random(seed)
        x = batch(draw.randrange(99))
        if draw.random() < 0.7:
            only_padding = draw.random() < 0.3
            x = x + self.words(torch.tensor([0 if only_padding else draw.randrange(20) for _ in x]))
        if draw.random() < 0.3:
            x = x + self.bags(torch.tensor([[draw.randrange(9), 3]]))
        return loss_of(self.stack(x))


def check_sparse_program(seed):
    draw = random.Random(seed)
    way = draw.choice(["stock", "optim", "optim_grads"])
    options = (
        {"sharding_strategy": way} if way != "stock" else {"use_contiguous_buffers": draw.random() < 0.5}
    )
    module, plain = Tables(), Tables()
    model = draw.choice([DDP, LocalDDP])(module, bucket_cap_mb=TINY_BUCKETS, **options)
    optimizers = [torch.optim.SparseAdam(each.tables(), lr=0.01) for each in (module, plain)]
    optimizers.append(torch.optim.Adam(plain.stack.parameters(), lr=0.01))
    dense = module.stack.parameters()
    optimizers.append(
        torch.optim.Adam(dense, lr=0.01)
        if way == "stock"
        else DistributedOptimizer(model, torch.optim.Adam, dense, lr=0.01)
    )
    for step in range(4):
        syncs = [draw.random() < 0.5 for _ in range(draw.randint(0, 2))] + [True]
        for micro, sync in enumerate(syncs):
            with nullcontext() if sync else model.no_sync():
                model(f"{seed} {step} {micro} {rank()}").backward()
            sum(plain(f"{seed} {step} {micro} {each}") / ranks() for each in range(ranks())).backward()
        for own, theirs in zip(module.tables(), plain.tables(), strict=True):
            torch.testing.assert_close(
                *(p.grad if p.grad is None else p.grad.coalesce() for p in (own, theirs))
            )
        for optimizer in draw.sample(optimizers, len(optimizers)):
            optimizer.step()
        model.zero_grad(), plain.zero_grad()
    model.check_replicas()
    assert_same_weights(model, plain, rtol=1e-4, atol=1e-5)


def check_sparse_corners():
    def penalised(each, owner):
        (
            each(owner) + (getattr(each, "module", each).words.weight.square().sum() if not owner else 0)
        ).backward()

    model, plain = DDP(Tables()), Tables()
    penalised(model, rank())
    for owner in range(ranks()):
        penalised(plain, owner)
    torch.testing.assert_close(model.module.words.weight.grad, plain.words.weight.grad / ranks())
    with pytest.raises(UsageError, match=r"words\.weight gets sparse gradients.*SparseAdam"):
        DistributedOptimizer(model, torch.optim.SGD)
    with pytest.raises(UsageError, match=r"words\.weight gets sparse gradients.*optim_grads"):
        DDP(Tables(), sharding_strategy="optim_grads_params")

    model, plain = DDP(Tables()), Tables()
    with model.join():  # with nothing cleared, the joined ranks must carry the earlier means
        for step in range(1 + 2 * rank()):
            model(f"{step} {rank()}").backward()
    sum(
        plain(f"{step} {each}") / ranks() for each in range(ranks()) for step in range(1 + 2 * each)
    ).backward()
    for own, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(*(p.grad if p.grad is None else p.grad.to_dense() for p in (own, theirs)))


def check_graphs():
    """A penalty on the mean gradient has the gradient that it has in one process."""
    warnings.simplefilter("ignore", UserWarning)
    for build in (DDP, wrap, lambda module: wrap(module, use_contiguous_buffers=False)):
        for clears in (False, True):
            model, plain = build(Stack()), Stack()
            for step in range(2):
                loss_of(model(batch(rank(), step))).backward(create_graph=True)
                sum(loss_of(plain(batch(each, step))) / ranks() for each in range(ranks())).backward(
                    create_graph=True
                )
            assert_same_gradients(model, plain)
            for each in (model, plain):
                penalty = sum(p.grad.square().sum() for p in each.parameters())
                if clears:
                    each.zero_grad()
                penalty.backward()
            assert_same_gradients(model, plain)
    if ranks() > 1:
        model = wrap(Stack(), sharding_strategy="optim_grads")
        with pytest.raises(ReplicaError, match=r"create_graph=True.*sharded.*autograd\.grad"):
            loss_of(model(batch(rank()))).backward(create_graph=True)


def check_megatrons_calls():
    """In the order of its pipeline schedule, which leaves no_sync() only after the last backward."""

    def passes(each, owner):
        for micro in range(2):
            loss_of(each(batch(owner, micro))).backward()

    for strategy in ("no_shard", "optim", *STRATEGIES):
        for per_token in (False, True):
            module = Stack()
            module.config = SimpleNamespace(calculate_per_token_loss=per_token)
            model = wrap(module, sharding_strategy=strategy)
            optimizer = DistributedOptimizer(model, torch.optim.SGD, shard=strategy != "no_shard", lr=1)
            model.zero_grad_buffer()
            with model.no_sync():
                passes(model, rank())
            if per_token:
                model.start_grad_sync(model.parameters())
            model.finish_grad_sync(force_all_reduce=False)
            model.scale_gradients(1 / 7)
            assert not model.ddp_config.use_megatron_fsdp
            plain = set_mean_gradients(Stack(), passes, divisor=7 if per_token else 7 * ranks())
            norm = nn.utils.get_total_norm([p.grad for p in plain.parameters()])
            torch.testing.assert_close(optimizer.clip_grad_norm_(1e9), norm)
            optimizer.step(), torch.optim.SGD(plain.parameters(), lr=1).step()
            assert_same_weights(model.detach(), plain)
    model = wrap(Stack())
    model.load_state_dict(Stack(seed=rank() + 1).state_dict())
    model.broadcast_params()
    assert_same_weights(model, Stack(seed=1))


def check_whole_optimizer_beside_a_sharded_one():
    for order in (1, -1):
        model, plain = wrap(Stack()), Stack()
        kinds = Normalized, torch.optim.AdamW
        ours = [
            DistributedOptimizer(model, kind, model.module.layers[k::2].parameters(), shard=bool(k))
            for k, kind in enumerate(kinds)
        ]
        stock = [kind(plain.layers[k::2].parameters()) for k, kind in enumerate(kinds)]
        for step in range(3):
            loss_of(model(batch(rank(), step))).backward()
            set_mean_gradients(plain, lambda m, r, s=step: loss_of(m(batch(r, s))).backward())
            for k in (0, 1)[::order]:
                norm = nn.utils.clip_grad_norm_(plain.layers[k::2].parameters(), 0.01)
                torch.testing.assert_close(ours[k].clip_grad_norm_(0.01), norm)
                for optimizer in (ours[k], stock[k]):
                    optimizer.step(), optimizer.zero_grad()
        assert_same_weights(model, plain)


def check_dense():
    check_graphs(), check_megatrons_calls(), check_whole_optimizer_beside_a_sharded_one()


def check_all(programs=8):
    for seed in range(100 * ranks(), 100 * ranks() + programs):
        try:
            check_sparse_program(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    check_sparse_corners(), check_dense()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_other_gradients(size):
    run_ranks(size, check_all)
