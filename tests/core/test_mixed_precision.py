"""fp32 masters, the loss scale and skipped steps."""

import copy
import logging
import math

import torch

from gradslab import DistributedOptimizer, LossScale, torchDDP
from gradslab.optim.masters import Master, Remainder
from tests.core.support import (
    SHARDED,
    Stack,
    available,
    batch,
    loss_of,
    rank,
    set_mean_gradients,
    wrap,
)
from tests.ranks import run_ranks


def check_mixed_precision():
    def build(dtype):
        module = Stack().to(dtype)
        module.layers[2].float()
        return module

    for dtype, scale in ((torch.bfloat16, None), (torch.float16, 256.0)):
        expected = build(dtype)
        masters = [p.detach().float().clone() for p in expected.parameters()]
        stock = torch.optim.SGD(masters, lr=1e-3, momentum=0.9)
        models = [wrap(build(dtype), accumulate_allreduce_grads_in_fp32=True) for _ in range(3)]
        models.append(torchDDP(build(dtype)))
        variants = [{}, {"reuse_fp32_param": True}, {"shard": False}, {"shard": False}]
        optimizers = [
            DistributedOptimizer(model, torch.optim.SGD, lr=1e-3, momentum=0.9, loss_scale=scale, **options)
            for model, options in zip(models, variants, strict=True)
        ]
        for step in range(10):
            expected.zero_grad()
            set_mean_gradients(
                expected, lambda m, r, s=step, k=scale: (loss_of(m(batch(r, s))) * (k or 1)).backward()
            )
            for master, parameter in zip(masters, expected.parameters(), strict=True):
                master.grad = parameter.grad.float() / (scale or 1)
            stock.step()
            for master, parameter in zip(masters, expected.parameters(), strict=True):
                parameter.data.copy_(master)
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                optimizer.scale_loss(loss_of(model(batch(rank(), step)))).backward()
                optimizer.step()
        states = [optimizer.full_state_dict()["state"] for optimizer in optimizers]
        torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
        for state in states:  # far finer than a bf16 step of 2e-3
            torch.testing.assert_close(state[0]["master"], masters[0], rtol=0, atol=2e-5, check_device=False)


def test_masters_keep_updates_that_16_bits_would_lose():
    run_ranks(3, check_mixed_precision)


def test_a_remainder_holds_every_master_exactly():
    low = torch.arange(1 << 16, dtype=torch.int32)
    values = torch.cat([(low + (high << 16)).view(torch.float32) for high in (0, 0x3F80, 0x3F81, -0x4080)])
    weight = values.bfloat16()
    for kind in (Master, Remainder):
        assert torch.equal(kind(values.clone()).value(weight).view(torch.int32), values.view(torch.int32))


def check_skipping():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("gradslab").addHandler(handler)
    cases = [(options, True) for options in available(SHARDED)] + [({}, False)]
    cases += [({"compression": "int8"}, True)] if available(["ring"]) else []
    for options, shard in cases:
        model = wrap(Stack(), **options)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, shard=shard, lr=0.01)
        for culprit, element, passes in (
            (None, 0, 1),
            (1, 0, 1),
            (1, 30, 2),
            (2, 63, 1),
            (0, 40, 2),
            (None, 0, 1),
        ):
            before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
            optimizer.zero_grad()
            poison = model.module.layers[1].weight.view(-1)[element] * (math.nan if rank() == culprit else 0)
            (loss_of(model(batch(rank()))) + poison).backward()
            for _ in range(passes - 1):
                loss_of(model(batch(rank()))).backward()
            assert optimizer.clip_grad_norm_(1).isfinite() == (culprit is None)
            optimizer.step()
            assert optimizer.last_step.skipped == (culprit is not None)
            if culprit is not None:
                assert optimizer.last_step.nonfinite_ranks == (culprit,), (options, optimizer.last_step)
                assert rank() != 0 or f"rank {culprit}" in messages[-1]
                torch.testing.assert_close(
                    (model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0
                )
        assert all(p.isfinite().all() for p in model.parameters())


def test_a_nan_on_one_rank_skips_the_step_on_all_and_names_it():
    run_ranks(3, check_skipping)


def test_megatrons_dynamic_loss_scale():
    model = wrap(Stack())
    optimizer = DistributedOptimizer(
        model, torch.optim.SGD, loss_scale=LossScale(16, 4, window=2, hysteresis=2)
    )
    scales = []
    for overflow in (1, 0, 1, 1, 1, 0, 0, 1, 1):
        optimizer.zero_grad()
        optimizer.scale_loss(loss_of(model(batch(0))) * (math.inf if overflow else 1)).backward()
        optimizer.step()
        scales.append(optimizer.loss_scale)
    assert scales == [16, 16, 8, 4, 4, 4, 8, 8, 4]
