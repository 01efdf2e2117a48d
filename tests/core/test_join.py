"""Ranks that run out of data at different times."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, lr_scheduler

from gradslab import DistributedOptimizer, LossScale, UsageError, load_checkpoint, save_checkpoint
from tests.core.support import (
    Stack,
    assert_same_weights,
    available,
    batch,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.ranks import device, run_ranks

BATCHES = [1, 4, 2]


def backward(model, rank, step):
    loss_of(model(batch(rank, step))).backward()


def train_alone(steps, divide_by_all, passes):
    module = Stack()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)
    for step, active in steps:

        def local(copy, rank, step=step, active=active):
            for micro in range(passes * (rank in active)):
                backward(copy, rank, step + 10 * micro)

        set_mean_gradients(module, local, divisor=None if divide_by_all else len(active))
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
    return module


def check_join():
    everyone = range(ranks())
    steps = [(step, [r for r in everyone if step < BATCHES[r]]) for step in range(4)] + [(9, everyone)]
    for kind, divide_by_all, passes, options in (
        ("stock", True, 1, {"collective": "backend"}),
        ("stock", False, 2, {"collective": "ring", "use_contiguous_buffers": False}),
        ("stock", True, 2, {"collective": "shm", "overlap_grad_reduce": False}),
        ("unsharded", False, 2, {}),
        ("sharded", True, 2, {"collective": "shm"}),
        ("sharded", True, 1, {"collective": "ring"}),
    ):
        if not available([options]):
            options["collective"] = "backend"
        model = wrap(Stack(), **options)
        if kind == "stock":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        else:
            optimizer = DistributedOptimizer(
                model, torch.optim.SGD, shard=kind == "sharded", lr=0.5, momentum=0.9
            )

        def train(step, model=model, optimizer=optimizer, passes=passes):
            optimizer.zero_grad(set_to_none=step != 2)
            for micro in range(passes):
                backward(model, rank(), step + 10 * micro)
            if isinstance(optimizer, DistributedOptimizer):
                optimizer.clip_grad_norm_(0.1)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        with Join([model], divide_by_initial_world_size=divide_by_all):
            for step in range(BATCHES[rank()]):
                train(step)
        train(9)  # momentum must have been brought up to date too
        assert_same_weights(model, train_alone(steps, divide_by_all, passes))
        model.check_replicas()


@pytest.mark.parametrize("size", [2, 3])
def test_join_equals_one_process(size):
    run_ranks(size, check_join)


def check_two_models_and_early_termination():
    first, second = wrap(Stack()), wrap(Stack(seed=1))
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    with Join([first, second]):
        for step in range(BATCHES[rank()]):
            optimizer.zero_grad()
            loss_of(second(first(batch(rank(), step)))).backward()
            optimizer.step()
    first.check_replicas()
    second.check_replicas()
    with pytest.raises(RuntimeError, match="exhausted"), first.join(throw_on_early_termination=True):
        for step in range(BATCHES[rank()]):
            first.zero_grad()
            backward(first, rank(), step)
    first.zero_grad()
    backward(first, rank(), 0)


def test_join_with_two_models_and_with_early_termination():
    run_ranks(2, check_two_models_and_early_termination)


class Loop:
    """Two epochs with another short rank in each, then even steps. With kind "alone", in one process."""

    def __init__(self, kind, passes=1, scaled=False, hook=None):
        self.kind, self.passes = kind, passes
        self.model = model = Stack() if kind == "alone" else wrap(Stack())
        if hook:
            model.register_comm_hook(None, hook)
        settings = {"lr": 0.5, "momentum": 0.9}
        self.own = kind in ("sharded", "unsharded")
        if self.own:
            scale = LossScale(4, window=2) if scaled else None
            self.optimizer = DistributedOptimizer(
                model, SGD, None, kind == "sharded", loss_scale=scale, **settings
            )
        elif kind == "zero":
            self.optimizer = ZeroRedundancyOptimizer(model.parameters(), SGD, **settings)
        else:
            self.optimizer = SGD(model.parameters(), **settings)
        self.scaler = torch.amp.GradScaler("cpu", 4, growth_interval=2, enabled=scaled and not self.own)
        parts = [
            lr_scheduler.LinearLR(self.optimizer, 0.5, total_iters=3),
            lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8**step),
        ]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, parts, [3])

    def step(self, step, active):
        self.optimizer.zero_grad()
        for each in active:
            for micro in range(self.passes):
                loss = loss_of(self.model(batch(each, step + 20 * micro))) / (
                    ranks() if self.kind == "alone" else 1
                )
                (self.optimizer.scale_loss(loss) if self.own else self.scaler.scale(loss)).backward()
        if self.own:
            self.optimizer.clip_grad_norm_(0.1)
        else:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        for parameter in list(self.model.parameters())[:2]:
            parameter.detach().mul_(0.9)

    def run(self):
        alone = self.kind == "alone"
        for epoch, counts in enumerate(([1, 4, 2], [3, 1, 3], [2, 2, 2])):
            members = [self.model, self.optimizer][: 1 + (self.kind == "zero")]
            with contextlib.nullcontext() if alone else Join(members):
                for step in range(max(counts[: ranks()]) if alone else counts[rank()]):
                    self.step(
                        5 * epoch + step,
                        [r for r in range(ranks()) if step < counts[r]] if alone else [rank()],
                    )
        return self.model


def check_whole_loops(folder):
    cpu = device() == "cpu"
    expected = {passes: Loop("alone", passes).run() for passes in (1, 2)}
    for kind, options in (
        ("stock", {"scaled": cpu, "hook": allreduce_hook}),
        ("sharded", {"scaled": True}),
        ("unsharded", {"passes": 2}),
        ("zero", {}),
        ("zero", {"passes": 2}),
    ):
        model = (loop := Loop(kind, **options)).run()
        assert_same_weights(model, expected[options.get("passes", 1)])
        model.check_replicas()
        if kind != "zero":
            with model.join():
                for step in range(1 + rank()):
                    loop.step(step, [rank()])
            save_checkpoint(folder / kind, model, loop.optimizer, iteration=1)
            load_checkpoint(folder / kind, loaded := Stack(seed=1))
            assert_same_weights(loaded, model)

    loop = Loop("zero")
    with pytest.raises(UsageError, match="not followed by a step"), Join([loop.model, loop.optimizer]):
        loop.step(0, [rank()])
        if rank() == 0:
            backward(loop.model, 0, 1)
    loop = Loop("zero")
    with pytest.raises(UsageError, match=r"Write Join\(\[model, optimizer"), loop.model.join():
        for step in range(1 + rank()):
            loop.step(step, [rank()])


def check_hand_written_update_and_buffers():
    def update(model):
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad)
        model.zero_grad()

    expected, module = Stack(), Stack()
    for step in range(max(BATCHES[: ranks()])):
        update(set_mean_gradients(expected, lambda copy, r, s=step: s < BATCHES[r] and backward(copy, r, s)))
    module.register_buffer("seen", torch.zeros(()).to(device()))
    module.register_buffer("cache", torch.zeros(1).to(device()), persistent=False)
    model = wrap(module)
    module.cache = module.cache.repeat(1 + rank())
    with model.join():
        for step in range(BATCHES[rank()]):
            backward(model, rank(), step)
            update(model)
            module.seen += 1
    assert_same_weights(model, expected)
    assert module.seen.item() == max(BATCHES)
    model.check_replicas()


def check_two_models_in_one_zero_optimizer():
    """Then one model, with a rank that has no batch at all."""
    for members, counts in ((2, [3, 1, 2]), (1, [2, 2, 0][-ranks() :])):
        models = [wrap(Stack(seed=seed)) for seed in range(members)]
        whole, expected = nn.Sequential(*models), nn.Sequential(*(Stack(seed=s) for s in range(members)))
        optimizer = ZeroRedundancyOptimizer(whole.parameters(), SGD, lr=0.5, momentum=0.9)
        with Join([*models, optimizer]):
            for step in range(counts[rank()]):
                optimizer.zero_grad()
                backward(whole, rank(), step)
                optimizer.step()
        alone = SGD(expected.parameters(), lr=0.5, momentum=0.9)
        for step in range(max(counts)):
            set_mean_gradients(expected, lambda copy, r, s=step, c=counts: s < c[r] and backward(copy, r, s))
            alone.step()
        assert_same_weights(whole, expected)


def check_what_joined_ranks_missed(folder):
    gc.freeze()  # or each Join would look through all that the fork server has imported
    check_hand_written_update_and_buffers()
    check_two_models_in_one_zero_optimizer()
    check_whole_loops(folder)


@pytest.mark.parametrize(("size", "kind"), [(3, "cpu"), (2, "sim")])
def test_joined_ranks_catch_up_with_the_whole_loop(size, kind, tmp_path):
    run_ranks(size, check_what_joined_ranks_missed, tmp_path, device=kind, deadline=200)
