"""gradslab.DDP beside torch's class, on the same ranks."""

import copy
import gc
import inspect
import pickle
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradslab import DDP, DistributedOptimizer, LocalDDP, ReplicaError, UsageError, attach, unwrap_model
from tests.core.support import (
    STRATEGIES,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    batch,
    device,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
)
from tests.ranks import run_ranks


def backward(model, each=None, step=0):
    loss_of(model(batch(rank() if each is None else each, step))).backward()


def assert_averages(model, step=0):
    model.zero_grad()
    expected = set_mean_gradients(copy.deepcopy(unwrap_model(model)), lambda m, r: backward(m, r, step))
    backward(model, step=step)
    assert_same_gradients(model, expected)


def test_the_signature_is_torchs():
    theirs, ours = (
        list(inspect.signature(kind).parameters.values()) for kind in (DistributedDataParallel, DDP)
    )
    assert ours[: len(theirs)] == theirs
    assert {each.kind for each in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}


def check_attributes():
    theirs, ours = (kind(Stack(), None, None, 0, bucket_cap_mb=2) for kind in (DistributedDataParallel, DDP))
    assert isinstance(ours, DistributedDataParallel)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        value, own = getattr(theirs, name), getattr(ours, name)
        if isinstance(value, int | str | list | set | dict | torch.device | None):
            assert own == value, name


class Counting(nn.Module):
    """Its output depends on buffers that each rank changes in its own way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("seen", torch.rand(()), persistent=False)
        self.register_buffer("own", torch.rand(()))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, ["own"])

    def forward(self, x):
        self.seen += x.mean()
        return self.norm(self.linear(x)) + self.seen + self.own


ACTIONS = ["train", "local", "local", "train", "eval", "eval", "train", "late", "train", "early", "train"]
"""With "early", only the forward is inside no_sync(); with "late", only the backward."""


def history(kind, **keywords):
    model = kind(Counting().to(device()), **keywords)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step, action in enumerate(ACTIONS):
        with {"eval": torch.no_grad, "local": model.no_sync, "early": model.no_sync}.get(
            action, nullcontext
        )():
            loss = loss_of(model(batch(rank(), step)))
            if action == "local":
                loss.backward()
        with model.no_sync() if action == "late" else nullcontext():
            if action in ("train", "late", "early"):
                loss.backward()
        seen.append([each.clone() for each in (loss, *model.buffers())])
        seen.append([p.grad.clone() for p in model.parameters() if p.grad is not None])
        if action in ("train", "late"):
            optimizer.step()
            optimizer.zero_grad()
    return seen


def check_buffers_and_no_sync():
    warnings.simplefilter("ignore", FutureWarning)
    choices = [{}, {"broadcast_buffers": False}]
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        choices.append({"forward_sync_buffers": False})
    for keywords in choices:
        torch.testing.assert_close(history(DDP, **keywords), history(DistributedDataParallel, **keywords))


def check_forwards_that_decide_nothing():
    """The bare module's, and the first of a re-entrant checkpoint: an earlier decision must not hold."""

    def gradients(kind):
        model, seen = kind(Stack()), []
        backward(model)
        model.zero_grad()
        with model.no_sync():
            backward(model.module)
        seen.append([p.grad.clone() for p in model.parameters()])
        with model.no_sync():
            backward(model)
        loss_of(checkpoint(model, batch(rank(), 1).requires_grad_(), use_reentrant=True)).backward()
        return seen, [p.grad for p in model.parameters()]

    torch.testing.assert_close(gradients(DDP), gradients(DistributedDataParallel))


def check_scripted_buffers():
    results = []
    for kind in (DistributedDataParallel, DDP, LocalDDP):
        torch.manual_seed(rank())
        model = kind(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))))
        backward(model)
        with torch.no_grad():
            results.append((model.eval()(batch(0)), [p.grad for p in model.parameters()]))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def check_under_torchs_class():
    for hold, nested in ((DDP, True), (DDP, False), (attach, False)):
        held = hold(module := Stack())
        outer = DistributedDataParallel(held if nested else module)
        with pytest.raises(UsageError, match=r"by gradslab and by torch's DDP.*detach"):
            backward(outer)
    del outer
    held.detach()
    assert_averages(DistributedDataParallel(module))


def check_kept_gradients():
    """torch gives each backward new tensors, unless `gradient_as_bucket_view` is set."""
    model, kept = DDP(Stack()), []
    views = [torch.Tensor.detach, lambda g: g[1:]] if torch.__version__ >= "2.13" else []
    for step, take in enumerate([lambda g: g, *views, lambda g: g] * 2):
        assert_averages(model, step)
        kept += [(take(p.grad), take(p.grad).clone()) for p in model.parameters()]
    assert all(torch.equal(*pair) for pair in kept)
    addresses = [p.grad.data_ptr() for p in model.parameters()]
    del kept
    for _ in range(2):
        assert_averages(model)
    assert addresses == [p.grad.data_ptr() for p in model.parameters()]
    with mock.patch("gradslab._torch.move_to_own_memory", return_value=False):  # as before torch 2.13
        whole, copied = (first := next(model.parameters())).grad, first.grad.clone()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A view of a gradient")
            assert_averages(model, 1)
        assert torch.equal(whole, copied)
        view = first.grad.detach()
        with pytest.warns(UserWarning, match="A view of a gradient"):
            assert_averages(model, 2)
        assert torch.equal(view, first.grad)


def check_copies_and_wrapping_anew():
    model = DDP(Stack(seed=rank()))
    assert_averages(model)
    if rank() == 0:
        with torch.no_grad():
            copy.deepcopy(model)(batch(0))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_averages(other)
    assert DistributedOptimizer(copy.deepcopy(model), torch.optim.SGD).is_sharded
    again = DDP(model.module)
    for each in (again, model, again):
        assert_averages(each)
    del again, each
    gc.collect()
    assert_averages(model)
    body = DDP(model.module.layers[0])
    assert_averages(body)
    with pytest.raises(UsageError, match="since been wrapped in another DDP"):
        backward(model)
    body.detach()
    assert_averages(model)
    handle = attach(module := Stack())
    with pytest.raises(UsageError, match="already wrapped"):
        DDP(module)
    handle.detach()


def check_sharding():
    for strategy in (None, *STRATEGIES):
        model, plain = DDP(Stack(), sharding_strategy=strategy), Stack()
        ours, stock = DistributedOptimizer(model, torch.optim.AdamW), torch.optim.AdamW(plain.parameters())
        for step in range(3):
            with model.no_sync():
                backward(model, step=step + 9)
            backward(model, step=step)
            plain.zero_grad()
            set_mean_gradients(plain, lambda m, r, s=step: (backward(m, r, s + 9), backward(m, r, s)))
            for optimizer in (ours, stock):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_weights(model.detach(), plain)


def check_join():
    results = []
    for kind in (DistributedDataParallel, DDP):
        model = kind(Counting().to(device()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for step in range(2 + 2 * rank()):
                optimizer.zero_grad()
                backward(model, step=step)
                optimizer.step()
        results.append([*model.parameters(), *model.buffers()])
    torch.testing.assert_close(*results)


def check_refusals():
    for keywords, message in (
        ({"mixed_precision": object()}, "does not support mixed_precision.*autocast"),
        ({"device_ids": [0, 1]}, "one device"),
        ({"device_mesh": object(), "process_group": dist.group.WORLD}, "Give one of them"),
        ({"device_mesh": "dp"}, "the one axis"),
    ):
        with pytest.raises(UsageError, match=message):
            DDP(Stack(), **keywords)
    model = DDP(Stack(seed=rank()), init_sync=False)
    assert_same_weights(model, Stack(seed=rank()))
    with pytest.raises(ReplicaError, match="init_sync=False"):
        DistributedOptimizer(model, torch.optim.SGD)
    model = DDP(Counting().to(device()))
    model.module.seen = torch.zeros(1 + rank(), device=device())
    with pytest.raises(ReplicaError, match=r"buffer of the model differs.*seen"):
        backward(model)
    model = DDP(Counting().to(device()))
    with pytest.raises(ReplicaError, match=r"rank 0: a forward that broadcasts the buffers.*check_replicas"):
        model.check_replicas() if rank() else backward(model)


def check_all():
    for check in (check_kept_gradients, check_sharding):
        check()
    if device() == "cpu":  # torch's own reducer does not run on every device
        check_attributes(), check_buffers_and_no_sync(), check_join()
        check_forwards_that_decide_nothing(), check_scripted_buffers()
        if ranks() > 1:
            check_under_torchs_class()
    if ranks() > 1:
        check_copies_and_wrapping_anew(), check_refusals()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ddp_acts_as_torchs(size):
    run_ranks(size, check_all)


def test_ddp_with_no_process_group():
    assert_averages(pickle.loads(pickle.dumps(DDP(Stack()))))
