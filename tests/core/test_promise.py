"""After backward every rank holds the mean of plain PyTorch's gradients, None included.

Each loop runs twice: on the wrapped model, and on a plain copy for every rank.
"""

import copy
import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import DistributedOptimizer, UsageError, attach, token_mean_scale
from gradslab.ddp import fusion
from tests.core.loops import (
    LOOPS,
    accumulated,
    assigned_gradients,
    autocast,
    frozen_and_unfrozen,
    plain,
    unused_on_all_ranks,
)
from tests.core.support import (
    CONFIGURATIONS,
    TINY_BUCKETS,
    Stack,
    assert_same_gradients,
    available,
    batch,
    device,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.marks import exhaustive
from tests.ranks import run_ranks


def check_loops(configurations, sharded=False, fused=False):
    if fused:
        fusion.SMALLEST_FUSED = 1
    expected = {
        (loop, step): set_mean_gradients(Stack(), partial(loop, step=step))
        for loop in LOOPS
        for step in range(3)
    }
    for options in available(configurations):
        for frozen, loops in ((False, LOOPS), (True, [frozen_and_unfrozen, plain])):
            module = Stack()
            module.layers[1].requires_grad_(not frozen)
            model = wrap(module, **options)
            optimizer = DistributedOptimizer(model, torch.optim.SGD) if sharded else None
            for loop, step in itertools.product(loops, range(3)):
                model.requires_grad_(True)
                model.zero_grad()
                if loop is assigned_gradients and "sharding_strategy" in options:
                    with pytest.raises(UsageError, match="is sharded over the ranks, so `data` cannot"):
                        loop(model, rank(), step)
                    continue
                loop(model, rank(), step)
                if optimizer:
                    optimizer.gather_gradients()
                # On a device, a fused product is not rounded to 16 bits as plain autocast's is.
                rounded_to = torch.bfloat16 if fused and loop is autocast and device() != "cpu" else None
                try:
                    assert_same_gradients(model, expected[loop, step], rounded_to)
                except AssertionError as error:
                    raise AssertionError(f"{loop.__name__}, step {step}, {options}: {error}") from error


@pytest.mark.parametrize(
    ("size", "numbers"),
    [(1, (0, 3)), (2, (1, 2, 4, 11)), (3, (0, 7, 8)), *(exhaustive(size, range(12)) for size in (1, 2, 3))],
)
def test_any_loop(size, numbers):
    run_ranks(size, check_loops, [CONFIGURATIONS[number] for number in numbers])


@pytest.mark.parametrize("sharded", [False, True])
def test_any_loop_with_gradients_written_straight_into_the_buffer(sharded):
    run_ranks(2, check_loops, [{"collective": "shm"}], sharded=sharded, fused=True)


@pytest.mark.parametrize("size", [exhaustive(2), 3])
def test_any_loop_under_a_sharded_optimizer(size):
    run_ranks(size, check_loops, [{"collective": name} for name in ("backend", "ring", "shm")], sharded=True)


@pytest.mark.parametrize(("strategy", "collective"), [("optim_grads", "shm"), ("optim_grads_params", "ring")])
def test_any_loop_with_sharded_gradients_or_weights(strategy, collective):
    options = {"sharding_strategy": strategy, "collective": collective}
    run_ranks(3, check_loops, [options], sharded=True)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 8, padding_idx=3)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.narrow, self.half_, self.wide = (
            nn.Linear(8, 8).bfloat16(),
            nn.Linear(8, 8).half(),
            nn.Linear(8, 8).double(),
        )
        self.scalar, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(0, 3))
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.complex64))
        self.counter = nn.Parameter(torch.tensor([7]), requires_grad=False)
        self.to(device())

    def forward(self, rank):
        tokens = torch.tensor([[1, 3, rank, 1], [4, 5, 6, rank]], device=device())
        x = self.embedding(tokens) * self.scalar + self.empty.sum()
        for layer in (self.narrow, self.half_, self.wide):
            x = x + layer(x.to(layer.weight.dtype)).float().tanh()
        return (
            loss_of(self.head(x).relu_()) / 100 + loss_of(self.conv(x[None])) + (x * self.phase).abs().mean()
        )


def check_assorted_parameters(configurations):
    fusion.SMALLEST_FUSED = 1
    expected = set_mean_gradients(Assorted(), lambda module, rank: module(rank).backward())
    for options in [*available(configurations), {"accumulate_allreduce_grads_in_fp32": True}]:
        model = wrap(Assorted(), **options)
        for _ in range(2):
            model.zero_grad()
            model(rank()).backward()
            assert_same_gradients(model, expected)
        assert model.module.conv.weight.grad.stride() == model.module.conv.weight.stride()
        assert model.module.wide.weight.grad.dtype == torch.float64


@pytest.mark.parametrize("size", [2, 3])
def test_tied_strided_scalar_empty_and_mixed_parameters(size):
    run_ranks(size, check_assorted_parameters, CONFIGURATIONS)


def check_clearing():
    expected = set_mean_gradients(Stack(), lambda module, rank: unused_on_all_ranks(module, rank, 1))
    for options in available(CONFIGURATIONS):
        model = wrap(Stack(), **options)
        for clear in (
            torch.optim.SGD(model.parameters()).zero_grad,
            model.zero_grad,
            model.module.zero_grad,
            model.zero_grad_buffer,
            lambda model=model: [setattr(p, "grad", None) for p in model.parameters()],
        ):
            plain(model, rank(), 0)
            clear()
            unused_on_all_ranks(model, rank(), 1)
            assert_same_gradients(model, expected)


def test_every_way_of_clearing():
    run_ranks(3, check_clearing)


def check_megatron_habit():
    def local(module, rank):
        for micro in range(2 * (rank > 0)):
            plain(module, rank, micro)

    expected = set_mean_gradients(Stack(), local)
    for options in available(CONFIGURATIONS):
        model = wrap(Stack(), sync="manual", **options)
        for _ in range(2):
            model.zero_grad_buffer()
            sent = model.collective.bytes_sent
            local(model, rank())
            assert model.collective.bytes_sent == sent
            model.allreduce_gradients()
            sent = model.collective.bytes_sent
            model.allreduce_gradients()
            assert model.collective.bytes_sent == sent
            assert_same_gradients(model, expected)


def test_manual_sync_with_a_rank_that_has_no_batch():
    run_ranks(3, check_megatron_habit)


def check_two_models():
    def local(models, rank):
        x = batch(rank)
        for model in models[:: 1 - 2 * (rank % 2)]:
            x = model(x)
        loss_of(x).backward()

    expected = set_mean_gradients(nn.ModuleList([Stack(), Stack(seed=1)]), local)
    for options in available(CONFIGURATIONS):
        models = nn.ModuleList([wrap(Stack(), **options), wrap(Stack(seed=1), **options)])
        local(models, rank())
        assert_same_gradients(models, expected)


def test_two_models_in_one_backward_in_different_orders():
    run_ranks(3, check_two_models)


def check_users_collective_in_backward():
    def local(model, rank, hook=None):
        hidden = model(batch(rank), [0])
        hidden.register_hook(hook or (lambda gradient: None))
        loss_of(model(hidden, [1, 2, 3] if rank else [1])).backward()

    def count(gradient):
        total = torch.ones(72, device=device())
        dist.all_reduce(total)
        assert total.tolist() == [ranks()] * 72

    model = wrap(Stack(), collective="backend")
    local(model, rank(), count)
    assert_same_gradients(model, set_mean_gradients(Stack(), local))


def test_the_users_own_collectives_do_not_mix_with_buckets():
    run_ranks(2, check_users_collective_in_backward)


def check_subgroup():
    group = dist.new_group([1, 2])
    for options in available(CONFIGURATIONS) if rank() else ():
        model = wrap(Stack(seed=rank()), process_group=group, **options)
        plain(model, rank(), 0)
        assert_same_gradients(
            model, set_mean_gradients(Stack(seed=1), lambda m, r: plain(m, r + 1, 0), count=2)
        )


def test_a_subgroup_without_rank_zero():
    run_ranks(3, check_subgroup)


def check_compile():
    expected = set_mean_gradients(Stack(), lambda module, rank: accumulated(module, rank, 0))
    fusion.SMALLEST_FUSED = 1

    def compiled(target, **options):
        return torch.compile(target, backend="aot_eager", **options)

    blocks = Stack()
    blocks.layers = nn.ModuleList(map(compiled, blocks.layers))
    for model, loop in (
        (wrap(compiled(Stack(), fullgraph=True)), accumulated),
        (compiled(wrap(Stack()), fullgraph=True), accumulated),
        (wrap(blocks), accumulated),
        (wrap(Stack()), compiled(accumulated)),
    ):
        for _ in range(2):
            model.zero_grad()
            loop(model, rank(), 0)
            assert_same_gradients(model, expected)


def test_torch_compile_inside_outside_and_around_the_loop():
    run_ranks(2, check_compile)


def check_grad_scaler():
    model, scaler = wrap(Stack()), torch.amp.GradScaler(device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for overflow in (True, False):
        before, scale = copy.deepcopy(model.module), scaler.get_scale()
        optimizer.zero_grad()
        with torch.autocast(device(), torch.bfloat16):
            loss = loss_of(model(batch(rank())))
        scaler.scale(loss * (torch.inf if overflow and rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before.layers[0].weight, model.module.layers[0].weight) == overflow
        assert scaler.get_scale() == scale / (1 + overflow)
    assert_same_gradients(model, set_mean_gradients(before, lambda module, rank: autocast(module, rank, 0)))


def test_grad_scaler_skips_on_every_rank():
    run_ranks(2, check_grad_scaler)


def check_token_mean():
    counts = [[1, 0], [4, 2], [0, 0]]
    samples = [
        [batch(r, micro, (count, 8)) for micro, count in enumerate(row)] for r, row in enumerate(counts)
    ]
    expected = Stack()
    expected(torch.cat([x for row in samples for x in row])).square().sum(1).mean().backward()
    module = Stack()
    attach(module, bucket_cap_mb=TINY_BUCKETS)
    scale = token_mean_scale(counts[rank()])
    for micro, x in enumerate(samples[rank()]):
        with module.no_sync() if micro == 0 else nullcontext():
            (module(x).square().sum() * scale).backward()
    assert_same_gradients(module, expected)
    assert token_mean_scale(0) == 0


def test_mean_over_tokens_with_uneven_and_zero_counts():
    run_ranks(3, check_token_mean)
