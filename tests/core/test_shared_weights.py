"""Flat, shared and travelling weights must behave like a plain model's, for any holder of them."""

import os
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from gradslab import DistributedOptimizer, UsageError
from tests.core.support import Stack, assert_same_weights, available, batch, loss_of, rank, ranks, wrap
from tests.ranks import run_ranks

WAYS = [
    ("shm", {}),
    ("shm", {"share_weights": False, "overlap_param_gather": True}),
    ("ring", {}),
    ("ring", {"overlap_param_gather": True}),
    ("backend", {}),
    ("hierarchical", {}),
]


def ways():
    return [(name, options) for name, options in WAYS if available([name])]


class Run:
    """A sharded model, or with no collective the plain process."""

    def __init__(self, collective=None, options=None, before=lambda module: None):
        self.module = Stack()
        self.early, self.plain = before(self.module), collective is None
        if self.plain:
            self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.5, momentum=0.5)
        else:
            self.model = wrap(self.module, collective=collective)
            self.optimizer = DistributedOptimizer(
                self.model, torch.optim.SGD, lr=0.5, momentum=0.5, **options
            )

    def backward(self, step):
        self.optimizer.zero_grad()
        everyone = range(ranks()) if self.plain else [rank()]
        (sum(loss_of(self.module(batch(each, step))) for each in everyone) / len(everyone)).backward()

    def train(self, *steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()

    def weights(self):
        return parameters_to_vector(self.module.parameters()).detach()


def swap_with_a_stash(run):
    stash = [parameter.detach() * 0.5 for parameter in run.module.parameters()]
    for step in range(4):
        for index, parameter in enumerate(run.module.parameters()):
            parameter.data, stash[index] = stash[index], parameter.data
        run.train(step)
    return stash


def keep_what_was_assigned(run):
    vector = run.weights() * 0.5
    vector_to_parameters(vector, run.module.parameters())
    run.train(0, 1)
    vector.mul_(0.9)
    run.train(2)
    seen = vector.clone()
    del vector
    run.train(3, 4)
    return [seen]


def swap_two_parameters(run):
    first, second = run.module.layers[0].weight, run.module.layers[3].weight
    run.train(0)
    first.data, second.data = second.data, first.data
    run.train(1, 2)
    return []


def view_from_before_wrapping(run):
    run.train(0, 1)
    return list(run.early.values())


def check_data_of_parameters():
    for collective, options in ways():
        for scenario in (
            swap_with_a_stash,
            keep_what_was_assigned,
            swap_two_parameters,
            view_from_before_wrapping,
        ):
            before = nn.Module.state_dict if scenario is view_from_before_wrapping else lambda module: None
            run, plain = Run(collective, options, before), Run(before=before)
            torch.testing.assert_close(scenario(run), scenario(plain), rtol=1e-4, atol=1e-5)
            assert_same_weights(run.module, plain.module)
            # Once the user's tensor has gone, the weights take no memory beside the flat ones.
            homes = run.model.reducer._reducer.params._homes
            assert bool(homes.away) == (scenario is view_from_before_wrapping)
    run = Run("backend", {})
    run.module.layers[0].weight.data = run.module.layers[1].weight.data
    with pytest.raises(UsageError, match=r"layers\.0\.weight and layers\.1\.weight share memory"):
        run.train(0)


@pytest.mark.parametrize(("count", "device"), [(3, "cpu"), (2, "sim")])
def test_a_step_writes_to_the_data_of_parameters_and_to_nothing_else(count, device):
    run_ranks(count, check_data_of_parameters, device=device)


def check_reads_that_ask_no_class():
    reads = (torch.vmap(lambda row: row * 1), torch.func.grad(lambda w: w.square().sum() / 2), torch.tensor)
    run = Run("ring", {})
    for step, read in enumerate(reads):
        run.backward(step)
        if rank() == 1:
            run.model.collective._runner.submit(lambda: time.sleep(0.05))
        run.optimizer.step()
        seen = [read(parameter) for parameter in run.module.parameters()]
        run.optimizer.synchronize()
        torch.testing.assert_close(seen, [p.detach() for p in run.module.parameters()], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_by_default_any_reader_finds_finished_weights():
    run_ranks(2, check_reads_that_ask_no_class)


def fork(function):
    """Runs `function` in a child when the result is called, and fails if it does."""
    ready, go = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(ready, 1)
            function()
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)

    def finish():
        os.write(go, b".")
        assert os.waitpid(child, 0)[1] == 0

    return finish


def check_forks(collective, options):
    run, plain = Run(collective, options), Run()
    run.train(0)
    plain.train(0)
    at_fork, state = plain.weights(), run.module.state_dict() if not options else None

    def child():
        torch.testing.assert_close(parameters_to_vector((state or run.module.state_dict()).values()), at_fork)
        torch.testing.assert_close(run.weights(), at_fork)
        with pytest.raises(UsageError, match=r"forked this one|sharded"):
            run.module.layers[0].weight.grad.sum()
        with pytest.raises(UsageError, match="fork"):
            run.optimizer.step()
        alone = Stack()
        vector_to_parameters(at_fork, alone.parameters())
        for module in (run.module, alone):
            module.zero_grad()
            loss_of(module(batch(7))).backward()
            torch.optim.SGD(module.parameters(), lr=1).step()
        assert_same_weights(run.module, alone)

    children = [fork(child) for _ in range(2 * (rank() == 0))]
    run.train(1)
    run.backward(2)
    for finish in children:  # between the parent's backward and its step
        finish()
    run.optimizer.step()
    run.train(3)
    plain.train(1, 2, 3)
    assert_same_weights(run.module, plain.module)


def check_whole_gradients_in_a_child():
    model = wrap(Stack(), collective="shm")
    loss_of(model(batch(rank()))).backward()
    weight, mean = model.module.layers[0].weight, model.module.layers[0].weight.grad.clone()

    def child():
        with pytest.raises(UsageError, match="forked this one"):
            weight.grad.norm()
        model.module.zero_grad(set_to_none=False)
        assert not weight.grad.any()
        loss_of(model(batch(5))).backward()
        assert weight.grad.any()

    fork(child)()
    assert torch.equal(weight.grad, mean)


def check_threads_that_read():
    run, plain = Run("ring", {"overlap_param_gather": True}), Run()
    sys.setswitchinterval(1e-5)
    for step in range(10):
        run.train(step)
        seen = []
        readers = [threading.Thread(target=lambda seen=seen: seen.append(run.weights())) for _ in range(3)]
        [reader.start() for reader in readers]
        [reader.join() for reader in readers]
        plain.train(step)
        torch.testing.assert_close(seen, [plain.weights()] * 3, rtol=1e-4, atol=1e-5)


def check_children_and_threads():
    for collective, options in WAYS:
        check_forks(collective, options)
    check_whole_gradients_in_a_child()
    check_threads_that_read()


def test_children_and_threads_get_the_weights_of_that_moment():
    run_ranks(2, check_children_and_threads)


def check_without_privileges():
    run, plain = Run("shm", {}), Run()
    run.train(0)
    plain.train(0, 1)
    os.seteuid(65534)
    with pytest.raises(PermissionError):
        os.open("/proc/self/pagemap", os.O_RDONLY)
    run.train(1)
    os.seteuid(0)
    assert_same_weights(run.module, plain.module)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can drop its privileges")
def test_shared_weights_survive_dropped_privileges():
    run_ranks(2, check_without_privileges)
