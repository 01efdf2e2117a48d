"""Two threads in one model. Events force the overlaps, and one test leaves them to chance."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradslab import DistributedOptimizer, GradslabError, UsageError
from gradslab.ddp import fusion
from tests.core.support import (
    Stack,
    assert_same_gradients,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import device, run_ranks


class Paused:
    """A backward on another thread, which waits after the last two layers until the context ends."""

    def __init__(self, model):
        self._reached, self._resumed = threading.Event(), threading.Event()
        hidden = model(batch(rank(), 1), order=[0, 1])
        hidden.register_hook(self._pause)
        self._loss = loss_of(model(hidden, order=[2, 3]))

    def _pause(self, gradient):
        self._reached.set()
        assert self._resumed.wait(30)

    def __enter__(self):
        self._result = ThreadPoolExecutor(1).submit(self._loss.backward)
        assert self._reached.wait(30)
        return self._result

    def __exit__(self, *error):
        self._resumed.set()
        self._result.exception(30)


def expected(*steps):
    def local(copy, rank):
        for step in steps:
            loss_of(copy(batch(rank, step))).backward()

    return set_mean_gradients(Stack(), local)


def check_overlaps():
    for options in ({"collective": "ring"}, {"collective": "shm"}, {"use_contiguous_buffers": False}):
        model = wrap(Stack(), **options)
        with model.no_sync(), Paused(model) as other:
            loss_of(model(batch(rank(), 2))).backward()
        other.result()
        model.allreduce_gradients()
        assert_same_gradients(model, expected(1, 2))

        model.zero_grad()
        optimizers = [
            torch.optim.SGD(model.parameters()),
            DistributedOptimizer(model, torch.optim.SGD, shard=False),
        ]
        with Paused(model) as other:
            model(batch(rank()))  # a forward does no harm
            for call in (*(each.step for each in optimizers), model.zero_grad_buffer, model.check_replicas):
                with pytest.raises(UsageError, match="Another thread is running backward"):
                    call()
        other.result()
        assert_same_gradients(model, expected(1))

        model.zero_grad()
        with Paused(model) as other:
            model.zero_grad()
        other.result()
        assert model.module.layers[0].weight.grad is not None

        model.zero_grad()
        if ranks() == 1:
            with Paused(model):
                loss_of(model(batch(rank(), 2))).backward()
            assert_same_gradients(model, expected(1, 2))
            continue
        with Paused(model) as other:
            if rank() == 0:
                with pytest.raises(GradslabError, match="Two threads"):
                    loss_of(model(batch(rank(), 2))).backward()
        with pytest.raises(GradslabError, match="On rank 0: Two threads"):
            other.result()
        model.zero_grad()
        loss_of(model(batch(rank(), 3))).backward()
        assert_same_gradients(model, expected(3))


def check_an_add_during_the_copy():
    """Autograd calls a parameter's last hook outside its own lock, so another thread may add meanwhile."""
    model = wrap(nn.PReLU(8))
    weight, waiting, copied = model.module.weight, threading.Event(), threading.Event()

    class Copying(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.copy_.default:
                copied.set()
                time.sleep(0.1)
            return result

    def hold(gradient):
        if threading.current_thread() is not threading.main_thread():
            waiting.set()
            assert copied.wait(30)

    weight.register_hook(hold)
    with model.no_sync(), ThreadPoolExecutor(1) as pool:
        other = pool.submit((weight * 2).sum().backward)
        assert waiting.wait(30)
        with Copying():
            (weight * 3).sum().backward()
        copied.set()
        other.result(30)
    assert weight.grad.tolist() == weight.main_grad.tolist() == [5] * 8


def check_races():
    """Whole numbers, so that the order of the sums cannot matter. Each thread has its own no_sync()."""
    sys.setswitchinterval(1e-5)
    model = wrap(nn.ModuleList(nn.Linear(64, 64) for _ in range(12)).to(device()))
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=0)

    def work(value):
        with model.no_sync():
            sum(layer(layer.bias.new_full((1, 64), value)).sum() for layer in model.module).backward()

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            for _ in range(2):  # the second adds to a sharded mean
                list(pool.map(work, (6.0, 12.0)))
                model.allreduce_gradients()
            optimizer.gather_gradients()
            assert all(
                (layer.weight.grad == 36).all() and (layer.bias.grad == 4).all() for layer in model.module
            )
            optimizer.zero_grad()
    assert model.require_backward_grad_sync


def check_threads():
    fusion.SMALLEST_FUSED = 1
    if device() == "cpu":  # a pause would stop a device's only autograd thread
        check_overlaps()
        check_an_add_during_the_copy()
    check_races()


@pytest.mark.parametrize(("size", "kind"), [(1, "cpu"), (2, "cpu"), (2, "sim")])
def test_two_threads_are_exact_or_refused(size, kind):
    run_ranks(size, check_threads, device=kind)
