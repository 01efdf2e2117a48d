"""Gradients and weights that change behind autograd's back."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradslab import DistributedOptimizer, LocalDDP, ReplicaError, UsageError, torchDDP
from gradslab.ddp import fusion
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
from tests.ranks import free_port, run_ranks


def plain(model, rank, step=0):
    loss_of(model(batch(rank, step))).backward()


def check_gradients_set_by_hand():
    for buffers, in_place, distributed in (
        (True, False, False),
        (False, False, False),
        (True, True, False),
        (True, True, True),
    ):
        model, expected = wrap(Stack(), use_contiguous_buffers=buffers), Stack()
        optimizer = (
            DistributedOptimizer(model, torch.optim.SGD, shard=False, lr=1)
            if distributed
            else torch.optim.SGD(model.parameters(), lr=1)
        )
        for step in range(3):
            if step and not in_place:  # another part of the loop reduces in between
                model.zero_grad()
                plain(model, rank())
            gradients = torch.autograd.grad(loss_of(model(batch(rank(), step))), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = parameter.grad.copy_(gradient) if in_place and step else gradient
            optimizer.step()
            set_mean_gradients(expected, lambda module, rank, step=step: plain(module, rank, step))
            torch.optim.SGD(expected.parameters(), lr=1).step()
            assert_same_weights(model, expected)


class AddsToMainGrad(torch.autograd.Function):
    """As Megatron's fused linear layer does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, upstream):
        ctx.weight.main_grad.addmm_(upstream.T, ctx.x)
        return None, None


def check_writes_to_main_grad():
    model = wrap(Stack())
    model.zero_grad_buffer()
    for micro in range(2):
        loss_of(AddsToMainGrad.apply(batch(rank(), micro), model.module.layers[0].weight)).backward()
    model.allreduce_gradients()

    def local(module, rank):
        sum(loss_of(batch(rank, micro) @ module.layers[0].weight.T) for micro in range(2)).backward()

    assert_same_gradients(model, set_mean_gradients(Stack(), local))


def check_frozen_after_forward_and_a_blocking_hook():
    def local(model, rank):
        loss = loss_of(model(batch(rank), [1, 2, 3] if rank else None))
        list(model.parameters())[-2].requires_grad_(False)
        loss.backward()

    fusion.SMALLEST_FUSED = 1
    model = wrap(Stack())
    model.register_comm_hook(lambda bucket: dist.all_reduce(bucket.buffer().div_(2)))
    local(model, rank())
    assert_same_gradients(model, set_mean_gradients(Stack(), local))


def check_missing_gradients_filled_in():
    model = wrap(Stack(), sync="manual")
    for _ in range(2):
        model.zero_grad()
        loss_of(model(batch(rank()), range(rank(), 4))).backward()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        model.allreduce_gradients()
    assert_same_gradients(
        model, set_mean_gradients(Stack(), lambda m, r: loss_of(m(batch(r), range(r, 4))).backward())
    )


def check_moved_to_shared_memory():
    for collective in ("shm", "ring"):
        model, expected = wrap(Stack(), collective=collective), Stack()
        optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=1)
        for step in range(3):
            optimizer.zero_grad()
            plain(model, rank(), step)
            optimizer.step()
            for tensor in model.to("cpu").state_dict().values() if rank() == 0 else ():
                tensor.share_memory_()  # as putting it on a queue does
            set_mean_gradients(expected, lambda module, rank, step=step: plain(module, rank, step))
            torch.optim.SGD(expected.parameters(), lr=1).step()
        assert_same_weights(model, expected)
    model = wrap(Stack())
    plain(model, rank())
    model.share_memory()
    with pytest.raises(ReplicaError, match="share_memory"):
        plain(model, rank())


def check_edits_of_the_optimizer():
    model = wrap(Stack())
    optimizer = DistributedOptimizer(model, torch.optim.AdamW)
    plain(model, rank())
    optimizer.step()
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with torch.inference_mode():
        assert len(optimizer.full_state_dict()["state"]) == 8
    optimizer.state = {}
    assert not optimizer.state
    optimizer.param_groups = [group | {"lr": 0} for group in optimizer.param_groups]
    optimizer.step()
    torch.testing.assert_close(dict(model.named_parameters()), saved, rtol=0, atol=0)
    optimizer.gather_gradients()
    norm = optimizer.clip_grad_norm_(1e9)
    for parameter in model.parameters():
        parameter.grad.data.mul_(100)
    torch.testing.assert_close(optimizer.clip_grad_norm_(1e9), 100 * norm)


@pytest.mark.parametrize(
    "check",
    [
        check_gradients_set_by_hand,
        check_writes_to_main_grad,
        check_frozen_after_forward_and_a_blocking_hook,
        check_missing_gradients_filled_in,
        check_moved_to_shared_memory,
        check_edits_of_the_optimizer,
    ],
)
def test_on_two_ranks(check):
    run_ranks(2, check)


@pytest.mark.parametrize("wrapper", [LocalDDP, torchDDP])
def test_a_launched_rank_may_not_train_without_a_group(wrapper, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"gradslab\.init"):
        wrapper(nn.Linear(1, 1))


LEAVES_EARLY = """
import time, torch, gradslab
world = gradslab.init("cpu")
model = gradslab.LocalDDP(torch.nn.Linear(64, 64), collective="ring")
optimizer = gradslab.DistributedOptimizer(model, torch.optim.SGD, lr=1)
model(torch.ones(64)).sum().backward()
if world.rank == 0:  # a slow link
    wire, gather = model.collective._ring, model.collective._ring.gather
    wire.gather = lambda *args: time.sleep(3) or gather(*args)
before = model.module.bias.clone()
optimizer.step()
if world.rank == 0:
    torch.testing.assert_close(model.module.bias, before - 1)
world.close()
"""


def test_a_rank_does_not_exit_before_the_others_have_its_weights():
    job = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command, root = [sys.executable, "-c", LEAVES_EARLY], Path(__file__).parents[2]
    processes = [
        subprocess.Popen(command, cwd=root, env=os.environ | job | {"RANK": str(r)}) for r in range(2)
    ]
    try:
        assert [process.wait(60) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
