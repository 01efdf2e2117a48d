"""Where two features meet, on the CPU and on the simulated device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import DistributedOptimizer, LossScale, UsageError
from gradslab.ddp import fusion
from tests import simdev
from tests.core.loops import plain
from tests.core.support import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    device,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks


def weights_swapped_around_backward():
    def local(module, rank):
        kept = [p.data for p in module.parameters()]
        for p in module.parameters():
            p.data = p.data.sign() * 0.3
        plain(module, rank, 0)
        for p, data in zip(module.parameters(), kept, strict=True):
            p.data = data

    model, expected = wrap(Stack()), Stack()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1, overlap_param_gather=True)
    for _ in range(3):
        optimizer.zero_grad()
        local(model, rank())
        optimizer.step()
        torch.optim.SGD(set_mean_gradients(expected, local).parameters(), lr=0.1).step()
    assert_same_weights(model, expected)


def a_factor_that_16_bits_cannot_hold():
    for model in (Stack().half(), wrap(Stack().half())):
        optimizer = DistributedOptimizer(model, torch.optim.SGD, shard=False)
        for p in model.parameters():
            p.grad = torch.full_like(p, 30000)
        optimizer.scale_gradients(1 / 4e7)
        assert float(next(model.parameters()).grad[0, 0]) == pytest.approx(7.5e-4, rel=1e-3)


def a_clip_lasts_as_long_as_the_gradients():
    for dtype in (torch.bfloat16, torch.float32):
        model = wrap(Stack(depth=1, width=16).to(dtype), bucket_cap_mb=1)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=1)
        (100 * loss_of(model(batch(rank(), 0, (5, 16))))).backward()
        assert optimizer.clip_grad_norm_(0.01) > 1
        optimizer.step()
        assert float(optimizer.clip_grad_norm_(1e-3)) == pytest.approx(0.01, rel=1e-2)
        optimizer.zero_grad(set_to_none=False)
        expected = model.module.layers[0].bias - 1
        for p in model.parameters():
            p.grad.add_(1)
        optimizer.step()
        torch.testing.assert_close(model.module.layers[0].bias, expected, rtol=1e-2, atol=0)


def the_loss_scale_must_be_applied_somewhere():
    model = wrap(Stack(), sync="manual")
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, loss_scale=LossScale(initial=1))
    plain(model, rank(), 0)
    with pytest.raises(UsageError, match="scale_loss"):
        optimizer.step()
    for _ in range(4):
        optimizer.zero_grad()
        if rank() == 0:
            optimizer.scale_loss(loss_of(model(batch(0)))).backward()
        model.allreduce_gradients()
        optimizer.step()
        assert not optimizer.last_step.skipped


def fusion_under_autocast():
    def local(model, rank):
        x = batch(rank).requires_grad_()
        with torch.autocast(torch.device(device()).type, torch.float16):
            output = model(x, [0, 1, 0])
        with torch.no_grad():  # legal here, since autograd keeps the cast weights
            next(model.parameters()).mul_(2)
        loss_of(output).backward()
        return x.grad

    fusion.SMALLEST_FUSED = 1
    for dtype in (torch.float32, torch.bfloat16):
        model, expected = wrap(Stack().to(dtype), sync="manual"), Stack().to(dtype)
        with model.no_sync():
            torch.testing.assert_close(local(model, 0), local(expected, 0), rtol=2e-2, atol=1e-4)
        for got, want in zip(model.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close(got.grad, want.grad, rtol=2e-2, atol=1e-3)


def a_hook_whose_futures_fail_once():
    model, failing = wrap(Stack()), [True]

    def hook(bucket):
        dist.all_reduce(bucket.buffer().div_(2))
        future = torch.futures.Future()
        future.set_exception(ValueError("lost")) if failing else future.set_result(None)
        return future

    model.register_comm_hook(hook)
    with pytest.raises(ValueError, match="lost"):
        plain(model, rank(), 0)
    failing.clear()
    model.zero_grad_buffer()
    plain(model, rank(), 0)
    assert_same_gradients(model, set_mean_gradients(Stack(), lambda module, rank: plain(module, rank, 0)))


def one_rank_evaluates_other_weights():
    for sync in ("backward", "manual"):
        model = wrap(Stack(), sync=sync)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW)
        for step in range(6):
            optimizer.zero_grad()
            plain(model, rank(), step)
            model.allreduce_gradients()
            optimizer.step()
            if (step, rank()) == (3, 0):
                kept = copy.deepcopy(model.state_dict())
                model.load_state_dict(Stack(seed=1).state_dict())
                model.load_state_dict(kept)
        model.check_replicas()


def a_gradient_that_a_hook_has_kept():
    model, kept = wrap(Stack()), []
    last = model.module.layers[3].weight
    model.module.layers[0].weight.register_hook(lambda gradient: kept.append(last.grad))
    for _ in range(2):
        plain(model, rank(), 0)
    assert kept[1] is not last.grad and torch.equal(kept[1], last.grad)


def everything_frozen_at_first():
    model = wrap(Stack().requires_grad_(False))
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.1, overlap_param_gather=True)
    plain(model.requires_grad_(True), rank(), 0)
    optimizer.step()
    expected = set_mean_gradients(Stack(), lambda module, rank: plain(module, rank, 0))
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same_weights(model, expected)


@pytest.mark.parametrize("where", ["cpu", "sim"])
@pytest.mark.parametrize(
    "check",
    [
        weights_swapped_around_backward,
        a_factor_that_16_bits_cannot_hold,
        a_clip_lasts_as_long_as_the_gradients,
        the_loss_scale_must_be_applied_somewhere,
        fusion_under_autocast,
        a_hook_whose_futures_fail_once,
        one_rank_evaluates_other_weights,
        a_gradient_that_a_hook_has_kept,
        everything_frozen_at_first,
    ],
)
def test_on_two_ranks(check, where):
    run_ranks(2, check, device=where)


def streams_that_wrote_gradients():
    model, x, side = wrap(nn.Linear(512, 512).to("sim")), batch(0, 0, (4, 512)), torch.Stream("sim")
    earlier = model(x)  # keeps autograd's accumulators, which stay on the first stream
    with side:
        output = model(x)
    output.sum().backward()
    assert side in model.reducer._reducer.queue.streams and earlier.requires_grad


def only_the_step_is_captured():
    model = wrap(Stack())
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, capturable=True, overlap_param_gather=True)
    for step in range(3):
        optimizer.zero_grad()
        plain(model, rank(), step)
        with simdev.capture() if step == 2 else torch.enable_grad():
            optimizer.step()
    model.check_replicas()


def layers_go_unused():
    model, x = wrap(Stack(depth=6), bucket_cap_mb=1), batch(rank())
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, overlap_param_gather=True)
    for step in range(6):
        with simdev.count() as counts:
            optimizer.zero_grad()
            loss_of(model(x, [index for index in range(6) if step < 2 or index != step])).backward()
            optimizer.step()
        assert step == 0 or not counts.waits


def one_rank_has_no_loss_when_the_layers_differ():
    first, second = wrap(Stack()), wrap(Stack(seed=1))
    plain(second, rank(), 0)
    second.zero_grad()
    second.allreduce_gradients() if rank() == 2 else loss_of(second(batch(0), [0, 1 + rank()])).backward()
    for _ in range(3):
        loss_of(second(first(batch(rank())))).backward()


@pytest.mark.parametrize(
    ("check", "rules"),
    [
        (streams_that_wrote_gradients, "nccl"),
        (only_the_step_is_captured, "nccl"),
        (layers_go_unused, "nccl"),
        (one_rank_has_no_loss_when_the_layers_differ, "ascend"),
    ],
)
def test_on_three_devices(check, rules):
    run_ranks(3, check, device="sim", rules=rules)
