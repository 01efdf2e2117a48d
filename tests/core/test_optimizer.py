"""DistributedOptimizer against a stock optimizer in one process."""

import copy
import io
import math
import time

import pytest
import safetensors.torch
import torch
from torch import nn

from gradslab import DistributedOptimizer, ReplicaError, UsageError
from gradslab.ddp.pending import PendingParameter
from tests.core.support import (
    SHARDED,
    Stack,
    assert_same_weights,
    available,
    batch,
    device,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks


class Lion(torch.optim.Optimizer):
    """Elementwise, and unknown to gradslab."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                p.data.sub_(average.lerp_(p.grad, 0.1).mul(100).tanh(), alpha=group["lr"])


def two_collectives():
    """On the CPU one keeps the weights in shared memory."""
    return SHARDED[1:3] if device() == "cpu" else available(SHARDED)


def branching(model, rank, step):
    """Layer 3 is used now and then, layer 2 by one rank, and layer 1 once it is unfrozen."""
    loss_of(model(batch(rank, step), [0, 1] + [2] * (rank == 0) + [3] * (step % 3 == 1))).backward()


def groups_of(module):
    return [
        {"params": [p for p in module.parameters() if p.dim() > 1]},
        {"params": [p for p in module.parameters() if p.dim() == 1], "lr": 0.003},
    ]


def train_both(model, optimizer, expected, stock, steps, clip=0.05, local=branching):
    for step in steps:
        optimizer.zero_grad()
        stock.zero_grad()
        local(model, rank(), step)
        set_mean_gradients(expected, lambda module, rank, step=step: local(module, rank, step))
        norm = nn.utils.clip_grad_norm_(expected.parameters(), clip)
        torch.testing.assert_close(optimizer.clip_grad_norm_(clip).cpu(), norm.cpu(), rtol=1e-4, atol=0)
        optimizer.step()
        stock.step()
        assert_same_weights(model, expected, rtol=1e-4, atol=2e-5)


def check_equals_stock():
    optim = torch.optim
    cases = [(optim.AdamW, {"weight_decay": 0.1}, options, {}) for options in available(SHARDED)]
    cases += [
        (optim.AdamW, {"amsgrad": True}, {"bucket_cap_mb": 1}, {"share_weights": False}),
        (optim.AdamW, {}, {"sync": "manual", "bucket_cap_mb": 1}, {}),
        (optim.AdamW, {}, {"use_contiguous_buffers": False}, {"shard": False}),
        (optim.Adafactor, {}, {}, {"shard": False}),
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, {}, {}),
        (optim.Adam, {"weight_decay": 0.1}, {}, {}),
        (optim.Adagrad, {"initial_accumulator_value": 0.1}, {}, {}),
        *((kind, {}, {"bucket_cap_mb": 1}, {}) for kind in (optim.NAdam, optim.RMSprop, optim.ASGD, Lion)),
    ]
    for number, (kind, settings, wrapping, options) in enumerate(cases):
        module, expected = Stack(), Stack()
        for each in (module, expected):
            each.layers[1].requires_grad_(False)
        model = wrap(module, **wrapping)
        select = groups_of if number % 2 else nn.Module.parameters
        optimizer = DistributedOptimizer(model, kind, select(model), lr=0.01, **options, **settings)
        stock = kind(select(expected), lr=0.01, **settings)
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, stock)]
        train_both(model, optimizer, expected, stock, range(3))
        for each, scheduler in zip((module, expected), schedulers, strict=True):
            each.layers[1].requires_grad_(True)
            scheduler.step()
        train_both(model, optimizer, expected, stock, range(3, 6))
        model.check_replicas()
        whole = optimizer.full_state_dict()["state"]
        torch.testing.assert_close(
            whole, stock.state_dict()["state"], rtol=1e-3, atol=1e-5, check_device=False
        )


@pytest.mark.parametrize("size", [1, 2, 3])
def test_equals_the_stock_optimizer(size):
    run_ranks(size, check_equals_stock)


def check_loops_around_the_step():
    # A simulated ring holds up the host, where NCCL's would not, so it needs equal counts of backwards.
    for options in [{"collective": "backend"}] if device() == "sim" else two_collectives():
        model, expected = wrap(Stack(), **options), Stack()
        optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1)
        stock = torch.optim.SGD(expected.parameters(), lr=0.1)

        def uneven(model, rank, step):
            for micro in range(rank):
                branching(model, rank, step + micro)

        train_both(model, optimizer, expected, stock, range(2), local=uneven)

        # A clip, then more gradients, cleared in place beforehand, through a closure.
        optimizer.zero_grad(set_to_none=False)
        stock.zero_grad(set_to_none=False)
        for step in (1, 2):
            earlier = [p.grad for p in expected.parameters()]
            set_mean_gradients(
                expected, lambda module, rank, step=step: branching(module, rank, 3 * step + 1)
            )
            for p, gradient in zip(expected.parameters(), earlier, strict=True):
                p.grad += 0 if gradient is None else gradient
            if step == 1:
                branching(model, rank(), 4)
                optimizer.scale_gradients(3)
                torch._foreach_mul_([p.grad for p in expected.parameters()], 3)
                norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.01, math.inf)
                torch.testing.assert_close(optimizer.clip_grad_norm_(0.01, math.inf).cpu(), norm.cpu())
                assert optimizer.count_zero_gradients() == 0
        assert optimizer.step(lambda model=model: branching(model, rank(), 7) or 5) == 5
        stock.step()
        assert_same_weights(model, expected)


def test_uneven_backward_counts_closures_and_clipping_between_backwards():
    run_ranks(3, check_loops_around_the_step)


def reload(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_state_dict():
    def build(dtype, **options):
        model = wrap(Stack(width=13).to(dtype), accumulate_allreduce_grads_in_fp32=True)
        return model, DistributedOptimizer(model, torch.optim.AdamW, lr=0.01, **options)

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            loss_of(model(batch(rank(), step, (5, 13)), [0, 1, 2] + [3] * (step % 2))).backward()
            optimizer.step()

    for dtype, options in (
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"reuse_fp32_param": True}),
    ):
        model, optimizer = build(dtype, **options)
        train(model, optimizer, range(3))
        weights, own, whole = map(
            reload, (model.state_dict(), optimizer.state_dict(), optimizer.full_state_dict())
        )
        train(model, optimizer, range(3, 6))
        for saved in (own, whole):
            resumed, resumed_optimizer = build(dtype, **options)
            resumed_optimizer.load_state_dict(saved)
            resumed.load_state_dict(weights)
            train(resumed, resumed_optimizer, range(3, 6))
            assert_same_weights(resumed, model, rtol=0, atol=0)
    with pytest.raises(UsageError, match=r"another rank's shard of layers\.\d"):
        build(dtype, shard=False)[1].load_state_dict(own)


def test_state_dict_resumes_bit_for_bit():
    run_ranks(3, check_state_dict)


def check_edits():
    def edit(module):
        module.load_state_dict(Stack(seed=5).state_dict())
        module.layers[0].weight.data.mul_(0.5)
        module.layers[1].weight.data = module.layers[1].weight.data + 1
        with torch.no_grad():
            module.layers[2].bias.add_(1)

    for options in two_collectives():
        model, expected = wrap(Stack(), **options), Stack()
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, lr=0.01)
        assert ("stored once" in optimizer.describe()) == (options["collective"] == "shm")
        stock = torch.optim.AdamW(expected.parameters(), lr=0.01)
        for step in range(3):
            for module in (model.module, expected):
                edit(module) if step < 2 else module.layers[0].bias.data.mul_(2)
            train_both(model, optimizer, expected, stock, [step])
        if rank() == 1:
            model.load_state_dict(Stack(seed=6).state_dict())
        with pytest.raises(ReplicaError, match=r"rank 1: layers\.0\.weight"):
            optimizer.step()

    model = wrap(Stack().bfloat16(), accumulate_allreduce_grads_in_fp32=True)
    for reuse in (False, True):
        optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=1e-3, reuse_fp32_param=reuse)
        for target in (Stack(seed=5), Stack(seed=6), Stack(seed=7)):
            target.layers[0].weight.data.zero_()
            model.load_state_dict(target.bfloat16().state_dict())
            optimizer.zero_grad()
            branching(model, rank(), 1)
            optimizer.step()
            assert_same_weights(model, target, rtol=1e-2, atol=1e-3)


def test_edits_of_weights_act_once_and_are_kept():
    run_ranks(3, check_edits)


def check_ordinary_tensors():
    for options in two_collectives():
        model = wrap(Stack(), **options)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1)
        copies = []
        for take in (
            lambda model: copy.deepcopy(model).state_dict(),
            lambda model: reload(model.state_dict()),
            lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
        ):
            branching(model, rank(), 1)
            optimizer.step()
            copies.append((take(model), {name: p.tolist() for name, p in model.module.named_parameters()}))
        for state, values in copies:
            assert {name: tensor.tolist() for name, tensor in state.items()} == values
            assert all(
                type(t) is torch.Tensor and t.untyped_storage().nbytes() == t.nbytes for t in state.values()
            )
        loss = loss_of(model(batch(0)))
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_saved_and_copied_weights_are_ordinary():
    run_ranks(2, check_ordinary_tensors)


class Indirect(Stack):
    """Reads weights without calling their modules, last layer first."""

    def forward(self, x, order=None):
        for layer in reversed(self.layers):
            x = torch.addmm(layer.bias, x, torch.stack([layer.weight])[0].T).tanh()
        return x


def check_overlapped_gather():
    model, expected = wrap(Indirect(), collective="ring"), Indirect()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.5, overlap_param_gather=True)
    stock = torch.optim.SGD(expected.parameters(), lr=0.5)
    for step in range(4):
        optimizer.zero_grad()
        assert step == 0 or all(type(p) is PendingParameter for p in model.parameters())
        branching(model, rank(), step)
        if rank() == 1:
            model.collective._runner.submit(lambda: time.sleep(0.05))
        optimizer.step()
        stock.zero_grad()
        set_mean_gradients(expected, lambda module, rank, step=step: branching(module, rank, step))
        stock.step()
    assert_same_weights(model, expected)
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_the_gather_overlaps_and_any_read_waits_for_it():
    run_ranks(3, check_overlapped_gather)


def check_refusals():
    model = wrap(Stack())
    for kind, says in (
        (torch.optim.LBFGS, "is not elementwise"),
        (torch.optim.Muon, r"rejects layers\.0\.bias"),
    ):
        with pytest.raises(UsageError, match=f"{kind.__name__} {says}"):
            DistributedOptimizer(model, kind, lr=0.1)
    with pytest.raises(UsageError, match="not in the wrapped model"):
        DistributedOptimizer(model, torch.optim.SGD, [nn.Parameter(torch.ones(1))])
    with pytest.raises(UsageError, match="Wrap the model first"):
        DistributedOptimizer(Stack(), torch.optim.SGD)
    with pytest.raises(ReplicaError, match=r"optimizers differ.*'lr': 1"):
        DistributedOptimizer(model, torch.optim.SGD, lr=rank())
    optimizer = DistributedOptimizer(model, torch.optim.SGD, loss_scale=8)
    branching(model, rank(), 1)
    for use in (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda: model.module.layers[0].weight.main_grad.sum(),
        torch.optim.SGD(model.parameters()).step,
    ):
        with pytest.raises(UsageError, match=r"layers\.0\.weight.*shard=False"):
            use()
    with pytest.raises(UsageError, match="scale_loss"):
        optimizer.step()


def test_what_sharding_cannot_do_is_refused_by_name():
    run_ranks(2, check_refusals)


def check_compiled():
    for options in two_collectives():
        model, expected = wrap(Stack(), **options), Stack()
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, lr=0.01, overlap_param_gather=True)
        stock = torch.optim.AdamW(expected.parameters(), lr=0.01)
        branching(model, rank(), 0)
        optimizer.step()
        set_mean_gradients(expected, lambda module, rank: branching(module, rank, 0))
        stock.step()
        compiled = torch.compile(model, backend="aot_eager")  # meets sharded gradients and pending weights
        for step in (1, 4):
            with torch.no_grad():
                torch.testing.assert_close(compiled(batch(0)), expected(batch(0)), rtol=1e-4, atol=1e-4)
            train_both(compiled, optimizer, expected, stock, [step])


def test_torch_compile_between_sharded_steps():
    run_ranks(2, check_compiled)
