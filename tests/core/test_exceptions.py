"""What a handler may do after backward has raised, and what happens when a wrapper or a name goes missing."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gradslab import DistributedOptimizer, ReplicaError, UsageError, unwrap_model
from tests.core.loops import plain
from tests.core.support import Stack, assert_same_gradients, batch, loss_of, rank, set_mean_gradients, wrap
from tests.ranks import run_ranks


def fail(model, rank, where=None):
    """The ranks have launched different numbers of buckets when it raises."""
    hidden = model(batch(rank, 7), range(1 + rank))
    raises = where is None or rank in where
    hidden.register_hook(lambda gradient: 1 / 0 if raises else None)
    loss_of(model(hidden, range(1 + rank, 4))).backward()


def check_handlers():
    def through_data(model):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    for handler in (lambda model: None, through_data, lambda model: model.zero_grad()):

        def local(model, rank, handler=handler):
            plain(model, rank, 0)
            with pytest.raises(ZeroDivisionError):
                fail(model, rank)
            handler(model)
            plain(model, rank, 1)

        expected = set_mean_gradients(Stack(), local)
        ways = [{}, {"collective": "ring"}, {"use_contiguous_buffers": False}, {"bucket_cap_mb": 2e-4}]
        for options, shard in [(options, False) for options in ways] + [({}, True)]:
            if shard and handler is through_data:
                continue  # a sharded gradient has no `.data`
            model = wrap(Stack(), **options)
            if "bucket_cap_mb" in options:  # a launch that blocks until the other ranks launch too
                model.register_comm_hook(lambda bucket: dist.all_reduce(bucket.buffer().div_(3)))
            optimizer = DistributedOptimizer(model, torch.optim.SGD, shard=shard)
            local(model, rank())
            optimizer.gather_gradients()
            assert_same_gradients(model, expected)

    model = wrap(Stack())
    with pytest.raises(ZeroDivisionError):
        fail(model, rank())
    if rank() == 0:
        with pytest.raises(UsageError, match=r"raised while the gradient of layers\.3\.bias.*zero_grad"):
            model.module.layers[3].bias.grad.norm()
        model.zero_grad()
    with pytest.raises(ReplicaError, match="cleared on some ranks only"):
        model.allreduce_gradients()


def test_a_handler_may_keep_or_clear_what_a_failed_backward_left():
    run_ranks(3, check_handlers)


def check_ranks_meet_in_their_handlers():
    model = wrap(Stack())
    with pytest.raises(ZeroDivisionError if rank() == 1 else ReplicaError):
        fail(model, rank(), where=[1])
    dist.barrier()
    model.zero_grad_buffer()
    plain(model, rank(), 0)
    assert_same_gradients(model, set_mean_gradients(Stack(), lambda module, rank: plain(module, rank, 0)))


def test_the_others_hear_of_an_exception_while_its_rank_is_in_the_handler():
    run_ranks(3, check_ranks_meet_in_their_handlers)


def check_dropped_wrapper():
    def train(module):
        plain(module, rank(), 0)
        torch.optim.SGD(module.parameters()).step()

    with pytest.warns(UserWarning, match=r"layers\.0\.weight is no longer referenced.*detach"):
        train(unwrap_model(wrap(Stack())))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no longer referenced")
        train(wrap(Stack()).detach())
        train(wrap(unwrap_model(wrap(Stack()))))


def test_training_on_after_the_wrapper_was_collected_gets_a_warning():
    run_ranks(2, check_dropped_wrapper)


RENAMED = """
import torch, torch._dynamo
for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction"):
    delattr(torch._C._dynamo.eval_frame, name)
import gradslab.ddp
model = gradslab.LocalDDP(torch.nn.Linear(512, 512))
optimizer = gradslab.DistributedOptimizer(model, torch.optim.SGD, lr=1)
before = model.module.bias.clone()
model(torch.ones(512)).sum().backward()
optimizer.step()
torch.testing.assert_close(model.module.bias, before - 1)
"""


def test_training_needs_none_of_dynamos_private_frame_calls():
    subprocess.run([sys.executable, "-c", RENAMED], cwd=Path(__file__).parents[2], check=True, timeout=120)
