"""Faults that only an accelerator's stack shows."""

import copy
import logging
import math
import os
import pickle
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab import DistributedOptimizer, GradslabError, LossScale, ReplicaError, StepOutcome, UsageError
from gradslab.ddp import fusion
from gradslab.ddp.reducer import BucketReducer
from tests import simdev
from tests.core.support import (
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import Job, run_ranks


def stack(dtype=torch.float32, **options):
    return Stack(**options).to("sim", dtype)


def inputs(rank, step=0):
    return batch(rank, step).to("sim")


def plain(model, rank, step=0):
    loss_of(model(inputs(rank, step))).backward()


def check_clipping_and_unscaling():
    optim = torch.optim
    for kind, settings in ((optim.AdamW, {}), (optim.Adam, {}), (optim.SGD, {"momentum": 0.9})):
        for shard in (True, False):
            model, expected = wrap(stack()), stack()
            optimizer = DistributedOptimizer(model, kind, shard=shard, loss_scale=64, lr=0.01, **settings)
            stock = kind(expected.parameters(), lr=0.01, foreach=False, **settings)
            for step in range(5):
                poisoned = step in (0, 3)
                optimizer.zero_grad()
                loss = loss_of(model(inputs(rank(), step))) * (math.nan if poisoned and rank() else 1)
                optimizer.scale_loss(loss).backward()
                optimizer.clip_grad_norm_(1e-3)
                optimizer.step()
                assert optimizer.last_step == StepOutcome(poisoned, (1,) * poisoned)
                if not poisoned:
                    stock.zero_grad()
                    set_mean_gradients(expected, lambda module, rank, step=step: plain(module, rank, step))
                    nn.utils.clip_grad_norm_(expected.parameters(), 1e-3)
                    stock.step()
            assert_same_weights(model, expected, rtol=1e-4, atol=1e-5)
            states = optimizer.full_state_dict()["state"], stock.state_dict()["state"]
            torch.testing.assert_close(*states, rtol=1e-3, atol=1e-9, check_device=False)


@pytest.mark.parametrize("rules", simdev.RULES)
def test_clipping_unscaling_and_skipping_hold_whatever_the_kernel_ignores(rules):
    run_ranks(2, check_clipping_and_unscaling, device="sim", rules=rules)


def describe_kernels():
    kinds = torch.optim.AdamW, torch.optim.Adam, torch.optim.Adagrad
    return [DistributedOptimizer(stack(), kind).describe().startswith("fused") for kind in kinds]


def test_a_fused_kernel_that_would_run_on_the_cpu_is_not_used():
    assert run_ranks(1, describe_kernels, device="sim", rules="ascend") == [[True, False, False]]
    assert run_ranks(1, describe_kernels, device="sim")[0][:2] == [True, True]


def check_late_outcome():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("gradslab").addHandler(handler)
    model = wrap(stack(torch.float16), accumulate_allreduce_grads_in_fp32=True)
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, loss_scale=LossScale(16, 4, 2, 2))
    x, outcomes, overflows = inputs(rank()), [], (0, 0, 1, 0, 1, 1, 1, 0, 0, 0)

    def step(overflows):
        optimizer.zero_grad()
        optimizer.scale_loss(loss_of(model(x)) * (math.inf if overflows and rank() == 2 else 1)).backward()
        optimizer.step()
        outcomes.append(optimizer.last_step)

    step(overflows[0])
    with simdev.lagging():
        with simdev.count() as counts:
            for each in overflows[1:]:
                step(each)
        assert not counts.waits and not outcomes[-1].ready() and not messages
        if rank() == 0:  # needs no other rank
            assert [outcome.loss_scale for outcome in outcomes] == [16, 32, 32, 32, 16, 8, 4, 4, 8, 8]
            simdev.catch_up()
        step(0)
    assert len(messages) == (4 if rank() == 0 else 0) and all("rank 2" in each for each in messages)
    assert pickle.loads(pickle.dumps(outcomes[:-1])) == [StepOutcome(bool(o), (2,) * o) for o in overflows]


def test_the_loss_scale_moves_on_the_device_and_outcomes_are_read_later():
    run_ranks(3, check_late_outcome, device="sim")


def check_failed_backward():
    """Autograd's device thread may drop a failed backward at any time after the handler has begun."""
    late, raised = [], BucketReducer.backward_raised
    BucketReducer.backward_raised = lambda *arguments: late.append(arguments)

    def deliver():
        thread = threading.Thread(target=lambda: [raised(*late.pop()) for _ in list(late)])
        thread.start()
        thread.join()

    expected = set_mean_gradients(stack(), plain)
    model = wrap(stack())
    plain(model, rank())
    for moment in range(3):
        for clear in (model.zero_grad, lambda: model.zero_grad(False), model.zero_grad_buffer):
            model.zero_grad()
            hidden = model(inputs(rank()), [0] * (1 + rank()))
            hidden.register_hook(lambda gradient: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                loss_of(model(hidden, [1, 2, 3][rank() :])).backward()
            assert rank() or model.reducer._reducer.queue.works
            for index, action in enumerate((clear, lambda: plain(model, rank()))):
                if moment == index:
                    deliver()
                action()
            assert late or moment < 2
            deliver()
            assert_same_gradients(model, expected)


def test_a_failed_backward_is_cleaned_up_without_racing_its_handler():
    run_ranks(2, check_failed_backward, device="sim")


class SumsInBackward(torch.autograd.Function):
    """As SyncBatchNorm does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(torch.ones_like(gradient).view(-1))
        return gradient


def overlapped(model):
    stats = model.stats()
    return stats.buckets[0].sent_ms < stats.backward_ms


def check_users_collective(rules):
    def local(model, rank, step, between=lambda x: x):
        skips = rank == 1 and (step == 3 or rules == "ascend")
        loss_of(model(between(model(inputs(rank), [0])), [1] if skips else [1, 2, 3])).backward()

    model = wrap(stack())
    for step in range(4):
        model.zero_grad()
        local(model, rank(), step, SumsInBackward.apply)
        assert_same_gradients(model, set_mean_gradients(stack(), lambda m, r, s=step: local(m, r, s)))
    for options, between in (({"static_graph": True}, SumsInBackward.apply), ({}, torch.clone)):
        model = wrap(stack(), **options)
        for _ in range(2):
            local(model, 0, 0, between)
        assert overlapped(model)


def check_two_models():
    def local(models, rank, both):
        x = inputs(rank)
        for model in models[:: 1 - 2 * rank] if both else models[1:]:
            x = model(x, [0, 1] if rank else None)
        loss_of(x).backward()

    models = nn.ModuleList([wrap(stack()), wrap(stack(seed=1))])
    for both in (False, False, True, True, False, True):
        models.zero_grad()
        local(models, rank(), both)
        plain_models = nn.ModuleList([stack(), stack(seed=1)])
        assert_same_gradients(models, set_mean_gradients(plain_models, lambda m, r, b=both: local(m, r, b)))


def check_join():
    model = wrap(stack())
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, overlap_param_gather=True)
    for context, steps in ((nullcontext, 3), (model.join, 1 + 2 * rank()), (nullcontext, 3)):
        with context():
            for step in range(steps):
                optimizer.zero_grad()
                plain(model, rank(), step)
                optimizer.clip_grad_norm_(0.1)
                optimizer.step()
    model.check_replicas()


@pytest.mark.parametrize("rules", simdev.RULES)
def test_one_launch_order_with_a_collective_in_backward_and_a_layer_that_one_rank_skips(rules):
    run_ranks(2, check_users_collective, rules, device="sim", rules=rules)


@pytest.mark.parametrize("check", [check_two_models, check_join])
def test_one_launch_order(check):
    run_ranks(2, check, device="sim")


def train(model, optimizer, backwards):
    optimizer.zero_grad()
    for micro in range(backwards):
        plain(model, rank(), micro)
    optimizer.clip_grad_norm_(0.1)
    optimizer.step()


def check_changing_loops():
    """Loops that leave the pattern of earlier steps in ways that can be followed."""
    model, expected = wrap(stack()), stack()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0.5, overlap_param_gather=True)
    for counts in [(1, 1)] * 3 + [(2, 2)] * 3 + [(1, 2), (1, 1), (1, 1), (1, 1), (3, 1), (0, 1)]:
        train(model, optimizer, counts[rank()])
        expected.zero_grad()
        set_mean_gradients(expected, lambda m, r, c=counts: [plain(m, r, micro) for micro in range(c[r])])
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        torch.optim.SGD(expected.parameters(), lr=0.5).step()
    assert_same_weights(model, expected)


def test_the_count_of_backwards_may_change():
    run_ranks(2, check_changing_loops, device="sim")


def surprise():
    gradslab.init()
    model = wrap(stack())
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, overlap_param_gather=True)
    for _ in range(3):
        train(model, optimizer, 1)
    with pytest.raises(GradslabError, match=r"went on with the optimizer.*no_sync" if rank() else "rank 1"):
        for _ in range(2):
            train(model, optimizer, 1 + rank())
    if rank():
        with pytest.raises(ReplicaError, match="restart from a checkpoint"):
            optimizer.step()
    os._exit(7)


def test_a_further_backward_on_one_rank_alone_is_named():
    with Job(2, surprise, device="sim", check_launches=False) as job:
        assert job.wait(60) == [7, 7], job.output()


def check_capture():
    fusion.SMALLEST_FUSED = 1
    x = inputs(rank())

    def step(model, optimizer):
        optimizer.zero_grad()
        optimizer.scale_loss(loss_of(model(x))).backward()
        optimizer.clip_grad_norm_(0.01)
        optimizer.step()

    def warmed_up(kind=torch.optim.AdamW, **options):
        model = wrap(stack(torch.float16), accumulate_allreduce_grads_in_fp32=True)
        optimizer = DistributedOptimizer(model, kind, loss_scale=LossScale(8, window=3), **options)
        with torch.Stream("sim"):
            for _ in range(2):
                step(model, optimizer)
        return model, optimizer

    for shard in (True, False):
        captured, eager = (warmed_up(shard=shard, capturable=True) for _ in range(2))
        step(*eager)
        captured[1].synchronize()
        with simdev.capture():
            step(*captured)
        assert_same_weights(captured[0], eager[0], rtol=0, atol=0)
        assert captured[1].last_step.loss_scale == 16

    refused = [({}, "capturable=True"), ({"kind": torch.optim.RMSprop, "capturable": True}, "can skip it")]
    for options, says in refused:
        model, optimizer = warmed_up(**options)
        optimizer.synchronize()
        with pytest.raises(UsageError, match=says), simdev.capture():
            optimizer.step()
    if dist.get_world_size() > 1:
        model, optimizer = warmed_up(capturable=True, overlap_param_gather=True)
        with pytest.raises(UsageError, match=r"optimizer\.synchronize"), simdev.capture():
            step(model, optimizer)
        optimizer.synchronize()


@pytest.mark.parametrize("size", [1, 2])
def test_a_step_is_captured_in_a_graph_or_refused_by_name(size):
    run_ranks(size, check_capture, device="sim")


def check_fusion(one_kernel):
    fusion.SMALLEST_FUSED = 1
    for dtype, widen, autocast in (
        (torch.bfloat16, True, False),
        (torch.float16, False, False),
        (torch.float32, False, True),
    ):

        def local(model, rank, autocast=autocast):
            for micro in range(2):
                with torch.autocast("sim", torch.bfloat16, enabled=autocast):
                    output = model(inputs(rank, micro), [0, 1, 2, 3, 1])
                    weight = next(model.parameters())  # used outside its layer too
                    loss = loss_of(nn.functional.linear(output, weight))
                loss.backward()

        module = stack(dtype)
        expected = set_mean_gradients(copy.deepcopy(module), local)
        model = wrap(module, accumulate_allreduce_grads_in_fp32=widen)
        with simdev.count() as counts:
            local(model, rank())
        for got, want in zip(model.parameters(), expected.parameters(), strict=True):
            torch.testing.assert_close(got.grad.float(), want.grad.float(), rtol=4e-2, atol=2e-3)
        fused = {key.split()[0] for key in counts.operations if "fusion.py" in key or "tensors.py" in key}
        assert "mm" in fused
        if widen:
            assert ("add_" in fused, "copy_" in fused) == (True, not one_kernel), fused


@pytest.mark.parametrize("rules", simdev.RULES)
def test_fusion_with_16_bit_weights_and_autocast(rules):
    run_ranks(2, check_fusion, rules == "nccl", device="sim", rules=rules)
