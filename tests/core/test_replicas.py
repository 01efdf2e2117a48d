"""The automatic checks that the ranks' weights and optimizer settings are equal."""

import gc
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW

from gradslab import DistributedOptimizer, LocalDDP, ReplicaError, UsageError, attach, torchDDP, unwrap_model
from gradslab.ddp.checksums import LateChecksums, checksums
from tests import simdev
from tests.core.support import (
    Stack,
    assert_same_weights,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import device, run_ranks

WEIGHTS_DIFFER = r"weights differ \(rank 0: layers.1.bias has checksum .*; ranks? 1.*Likely causes"


class ByHand:
    def __init__(self, model, lr=0.1):
        self.model, self.lr = model, lr

    def step(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.data.sub_(parameter.grad, alpha=self.lr)

    def zero_grad(self):
        self.model.zero_grad()


def build(kind, model, inner=SGD, params=None, **settings):
    settings = {"lr": 0.1} | settings
    if kind == "by hand":
        return ByHand(model)
    if kind == "stock":
        return inner(params or model.parameters(), **settings)
    return DistributedOptimizer(model, inner, params, shard=kind == "sharded", **settings)


def train(model, optimizer, steps, before_step=lambda: None):
    for step in range(steps):
        loss_of(model(batch(rank(), step))).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def drift(model):
    """Through `.data`, which leaves no trace but the values."""
    unwrap_model(model).layers[1].bias.data.add_(rank() == 0)


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.data)
        parameter.data.div_(ranks())


def assert_equal_to_one_process(model, steps):
    expected = Stack()
    for step in range(steps):
        set_mean_gradients(expected, lambda copy, r, step=step: loss_of(copy(batch(r, step))).backward())
        ByHand(expected).step()
        expected.zero_grad()
    assert_same_weights(model, expected)


def check_schedule():
    for kind in ("stock", "unsharded", "by hand"):
        for steps, check in ((0, 1), (1, 1), (2, 2), (3, 4), (5, 8), (9, 12), (13, 24)):
            model = wrap(Stack(depth=2), replica_check_interval=12)
            train(model, optimizer := build(kind, model), steps)
            drift(model)
            train(model, optimizer, check - steps if steps else 0)  # no check falls on these
            with pytest.raises(ReplicaError, match=WEIGHTS_DIFFER):
                train(model, optimizer, 3 if kind == "by hand" else 1)
    model = wrap(Stack(), replica_check_interval=0)
    drift(model)
    train(model, SGD(model.parameters(), lr=0.1 * rank()), 3)
    with pytest.raises(ReplicaError, match="weights differ"):
        model.check_replicas()

    attach(module := Stack(depth=2))
    train(module, optimizer := build("stock", module), 9)
    drift(module)
    if device() == "cpu":
        train(module, optimizer, 247)
        with pytest.raises(ReplicaError, match=WEIGHTS_DIFFER):
            train(module, optimizer, 1)


def check_updates_in_hooks():
    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    model = wrap(Stack())
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    with pytest.raises(ReplicaError, match="inside a gradient hook"):
        for step in range(3):
            loss_of(model(batch(rank(), step))).backward()

    # A stock optimizer's step has the gradient averaged first, wherever it is called.
    model = wrap(Stack())
    for parameter in model.parameters():
        optimizer = SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    for step in range(3):
        loss_of(model(batch(rank(), step))).backward()
    assert_equal_to_one_process(model, 3)


def check_edits_under_sharding():
    def rescaling(model):
        model.module.layers[1].bias.detach().mul_(0.5 if rank() else 0.25)

    for collective in ("auto", "backend"):
        for edit_in_step in (False, True):
            model = wrap(Stack(), collective=collective, replica_check_interval=0)
            optimizer = build("sharded", model)
            bias = model.module.layers[1].bias
            train(model, optimizer, 4, lambda bias=bias: bias.detach().clamp_(-0.1, 0.1))  # alike on all
            with pytest.raises(ReplicaError, match=WEIGHTS_DIFFER):
                edit_in_step or rescaling(model)
                train(model, optimizer, 1, partial(rescaling, model) if edit_in_step else lambda: None)
                model.reducer.check_replicas(weights=False)

        model = wrap(Stack(), collective=collective)
        train(model, optimizer := build("sharded", model), 3)
        if rank() == 0:  # an evaluation that puts the weights back
            model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()})
        train(model, optimizer, 2)
        if rank() == 0:
            model.load_state_dict(Stack().state_dict())
        with pytest.raises(ReplicaError, match="weights differ"):
            train(model, optimizer, 1)

    if device() == "cpu":
        model = wrap(nn.Embedding(9, 8, max_norm=0.1))
        optimizer = build("sharded", model)
        with pytest.raises(ReplicaError, match=r"weight has checksum.*max_norm"):
            model(torch.tensor([rank()])).sum().backward()
            optimizer.step()


def check_settings():
    def move_a_parameter(groups):
        groups[1]["params"].append(groups[0]["params"].pop())

    edits = [
        (lambda groups: groups[0].update(lr=0.5), r"lr for layers.0.weight \(rank 0: 0.5; ranks? 1.*: 0.1\)"),
        (
            lambda groups: groups[1].update(betas=(0.5, 0.6)),
            r"betas for layers.2.weight \(rank 0: \[0.5, 0.6",
        ),
        (lambda groups: groups[1].update(maximize=True), r"maximize for layers.2.weight \(rank 0: True"),
        (move_a_parameter, r"for layers.1.bias \(rank 0: 0.0"),
    ]
    for kind in ("stock", "unsharded", "sharded"):
        for steps, (edit, message) in zip((0, 3, 1, 3), edits, strict=True):
            model = wrap(Stack())
            halves = list(model.parameters())[:4], list(model.parameters())[4:]
            groups = [{"params": halves[0]}, {"params": halves[1], "weight_decay": 0}]
            train(model, optimizer := build(kind, model, AdamW, groups), steps)
            before = checksums(list(model.parameters()))
            rank() or edit(optimizer.param_groups)
            with pytest.raises(ReplicaError, match=f"optimizers differ in .*{message}"):
                train(model, optimizer, 1)
            assert checksums(list(model.parameters())) == before

        # An edit between backward and step may be seen only in the next backward.
        model = wrap(Stack())
        train(model, optimizer := build(kind, model), 3)
        with pytest.raises(ReplicaError, match="differ in lr"):
            train(model, optimizer, 2, lambda o=optimizer: o.param_groups[0].update(lr=rank()))

        # Rates that differ in backward alone are right.
        model = wrap(Stack())
        optimizer = build(kind, model)
        for step in range(3):
            optimizer.param_groups[0]["lr"] = rank()
            loss_of(model(batch(rank(), step))).backward()
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
            optimizer.zero_grad()
        assert_equal_to_one_process(model, 3)

        model = wrap(Stack())
        rate = torch.tensor(0.125).to(device())
        train(model, optimizer := build(kind, model, AdamW, lr=rate, fused=True), 3)
        optimizer.param_groups[0]["lr"].fill_(0.125 if rank() else 0.25)
        with pytest.raises(ReplicaError, match=r"differ in lr for layers.0.weight \(rank 0: 0.25"):
            train(model, optimizer, 3)

    model = wrap(Stack())
    optimizer = build("sharded", model)
    with pytest.raises(ReplicaError, match="differ in max_norm"):
        train(model, optimizer, 2, lambda: optimizer.clip_grad_norm_(1.0 + rank()))

    model = wrap(Stack())
    with pytest.raises(ReplicaError, match=r"place of layers.0.weight \(rank 0: in a group"):
        train(model, SGD(list(model.parameters())[bool(rank()) :], lr=0.1), 1)


def check_what_differs_only_for_a_while():
    # SAM perturbs each rank's weights along its own gradient.
    model = wrap(Stack())
    optimizer = SGD(model.parameters(), lr=0.1)
    for step in range(6):
        with model.no_sync():
            loss_of(model(batch(rank(), step))).backward()
        saved = [parameter.detach().clone() for parameter in model.parameters()]
        ByHand(model, -0.01).step()
        model.zero_grad()
        loss_of(model(batch(rank(), step))).backward()
        for parameter, value in zip(model.parameters(), saved, strict=True):
            parameter.data.copy_(value)
        optimizer.step()
        optimizer.zero_grad()
    model.check_replicas()

    # Each rank's optimizer updates a share, which the loop then sends to the others.
    model = wrap(Stack())
    optimizer = SGD(list(model.parameters())[rank() :: ranks()], lr=0.1)
    for step in range(5):
        loss_of(model(batch(rank(), step))).backward()
        optimizer.step()
        model.zero_grad()
        for index, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, index % ranks())
    assert_equal_to_one_process(model, 5)

    model = wrap(Stack())
    train(model, optimizer := ZeroRedundancyOptimizer(model.parameters(), SGD, lr=0.1), 5)
    assert_equal_to_one_process(model, 5)
    optimizer.param_groups[0]["momentum"] = rank() / 4
    with pytest.raises(ReplicaError, match="differ in momentum"):
        train(model, optimizer, 1)

    # With fewer parameters than ranks, one rank's share is all of them, and another's is none.
    first, *rest = (model := wrap(Stack())).parameters()
    one, optimizer = (ZeroRedundancyOptimizer(each, SGD, lr=0.1) for each in ([first], rest))
    for step in range(3):
        loss_of(model(batch(rank(), step))).backward()
        one.step(), optimizer.step(), model.zero_grad()
    assert_equal_to_one_process(model, 3)


def check_rounding_is_removed():
    """One rank merges an adapter into a trained and a frozen weight to evaluate, and takes it out again."""
    for kind, collective in (
        ("stock", "auto"),
        ("by hand", "backend"),
        ("sharded", "auto"),
        ("sharded", "backend"),
    ):
        models = wrap(Stack(), collective=collective), wrap(Stack(), collective=collective)
        optimizers = []
        for model in models:
            model.module.layers[0].bias.requires_grad_(False)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            optimizers.append(build(kind, model, params=trained))
            train(model, optimizers[-1], 1)
        for parameter in models[0].module.layers[0].parameters() if rank() == 1 else ():
            parameter.detach().add_(0.7).sub_(0.7)
        with pytest.raises(ReplicaError, match="weights differ"):
            models[0].check_replicas()
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, 5)
        models[0].check_replicas()
        assert_same_weights(*models)

    models[0].module.layers[1].weight.detach().mul_(1 + 1e-4 * rank())
    assert not models[0].reducer.align_weights()
    with pytest.raises(ReplicaError, match="weights differ"):
        train(models[0], optimizers[0], 1)


def check_notes_in_groups():
    for kind in ("stock", "unsharded", "sharded"):
        model = wrap(Stack())
        notes = {"name": f"on {rank()}", "device": rank(), "mask": torch.ones(40), "owner": model}
        optimizer = build(kind, model, params=[{"params": list(model.parameters())} | notes])
        train(model, optimizer, 3, lambda o=optimizer: o.param_groups[0].update(loss=rank()))
        assert_equal_to_one_process(model, 3)


def check_local_steps():
    for kind, momentum in (("stock", 0), ("stock", 0.9), ("unsharded", 0), ("by hand", 0)):
        model = wrap(Stack(), replica_check_interval=4)
        train(model, optimizer := build(kind, model, momentum=momentum), 2)
        with model.no_sync():
            train(model, optimizer, 3)
        train(model, optimizer, 6)
        with pytest.raises(ReplicaError, match="weights differ"):
            model.check_replicas()
        with model.no_sync():
            train(model, optimizer, 1)
        average(model)
        model.check_replicas()
        train(model, optimizer, 5)
        assert model.reducer.may_differ
        if not momentum:  # which would have parted the ranks again
            drift(model)
            with pytest.raises(ReplicaError, match=WEIGHTS_DIFFER):
                train(model, optimizer, 7)

    model = wrap(Stack(), sync="manual")
    for _ in range(4):
        train(model, ByHand(model), 2)
        train(model, ByHand(model), 1, model.allreduce_gradients)

    model = wrap(Stack())
    model.register_comm_hook(lambda bucket: None)
    train(model, build("stock", model), 6)
    assert model.reducer.may_differ

    model = wrap(Stack())
    state = post_localSGD_hook.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(build("stock", model), PeriodicModelAverager(3, 2)), 10)

    model = wrap(Stack())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    train(model, optimizer := build("stock", model), 2)
    drift(model)
    with pytest.raises(ReplicaError, match=WEIGHTS_DIFFER):
        train(model, optimizer, 1)


def check_dropped_wrappers():
    def warns(module, optimizer):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(module, optimizer, 2)
        return [each for each in caught if "no longer referenced" in str(each.message)]

    gc.collect()
    for make in (partial(build, "stock"), partial(build, "by hand")):
        for outer in (lambda model: model, partial(torch.compile, backend="eager")):
            model = outer(wrap(Stack()))
            model = unwrap_model(model)
            gc.collect()
            assert len(warns(model, make(model))) == 1

        module = wrap(Stack()).detach()
        assert not warns(module, make(module))
        module = unwrap_model(wrap(Stack()))
        kept = wrap(module)
        assert not warns(module, make(module))
        assert_equal_to_one_process(kept, 2)
        peer = torchDDP(unwrap_model(wrap(Stack())))
        assert not warns(peer, make(peer))

    module = unwrap_model(wrap(Stack()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.autograd.grad(module(batch(0).requires_grad_()).sum(), list(module.parameters()))


def check_all():
    gc.freeze()  # which makes the collections below quick
    check_schedule()
    check_updates_in_hooks()
    check_edits_under_sharding()
    check_settings()
    check_what_differs_only_for_a_while()
    check_rounding_is_removed()
    check_notes_in_groups()
    check_local_steps()
    check_dropped_wrappers()


@pytest.mark.parametrize(("size", "kind"), [(3, "cpu"), (2, "sim")])
def test_drift_is_named_and_what_is_deliberate_is_allowed(size, kind):
    run_ranks(size, check_all, device=kind, deadline=200)


def check_no_waits():
    for kind in ("stock", "sharded"):
        model = wrap(Stack(), replica_check_interval=1)
        optimizer = build(kind, model, AdamW, lr=torch.tensor(0.1).to("sim"), fused=True)
        data, bias = batch(rank()), model.module.layers[1].bias

        def step(model=model, optimizer=optimizer, data=data, bias=bias):
            bias.detach().clamp_(-0.1, 0.1)
            loss_of(model(data)).backward()
            optimizer.step()
            optimizer.zero_grad()

        step(), step()
        with simdev.lagging(), simdev.count() as counts:
            step(), step(), step()
        assert (counts.waits.total(), counts.exchanges.total()) == (0, 3), counts


def test_the_checks_do_not_wait_for_a_device():
    run_ranks(2, check_no_waits, device="sim")


def test_checksums_notice_signs_order_and_single_bits():
    base = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0))
    nudged = base.clone()
    nudged[300, 7] = nudged[300, 7].nextafter(torch.tensor(9.0))
    variants = [
        base,
        -base,
        base.flip(0),
        base.flip(1),
        nudged,
        torch.ones_like(base),
        torch.zeros_like(base),
    ]
    assert len(set(checksums(variants))) == len(variants)
    small = [torch.ones(3, dtype=torch.bfloat16), torch.empty(0), torch.tensor(1.0)]
    assert len({LateChecksums.of_all([*small, each]).get()[0] for each in variants}) == len(variants)
    shifted = torch.cat([small[0][:1], base.bfloat16().view(-1)])[1:]
    assert checksums([shifted]) == checksums([shifted.clone()])


@pytest.mark.parametrize("interval", [-1, 2.5, True, "8"])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(UsageError, match="replica_check_interval"):
        LocalDDP(Stack(), replica_check_interval=interval)
