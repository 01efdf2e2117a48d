"""sharding_strategy="optim_grads" and shard_group_size, on models several times the size of the pool."""

import contextlib
import copy
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from gradslab import DistributedOptimizer, LossScale, ReplicaError, UsageError, unwrap_model
from gradslab.comm.shm.memory import mapping_of
from gradslab.ddp import fusion
from tests.core.loops import no_sync
from tests.core.support import (
    SHARDED,
    Stack,
    assert_same_gradients,
    assert_same_weights,
    available,
    batch,
    device,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
    wrap,
)
from tests.core.test_collectives import pretend_hosts
from tests.device.test_budget import GPT2, steady_counts
from tests.ranks import run_ranks

DEPTH = 10
EVERY = list(range(DEPTH))


def deep(width=8, depth=DEPTH):
    """Its gradients do not vanish, so an error in any layer's shows."""
    module = Stack(depth, width)
    for layer in module.layers:
        layer.weight.data += torch.eye(width, device=device())
    return module


def sharded(module, optimizer_options=(), **options):
    model = wrap(module, **{"sharding_strategy": "optim_grads"} | options)
    return model, DistributedOptimizer(model, SGD, lr=0.1, momentum=0.9, **dict(optimizer_options))


def backward(model, rank, step=0, order=None, scale=lambda loss: loss):
    width = unwrap_model(model).layers[0].in_features
    scale(loss_of(model(batch(rank, step, (5, width)), order))).backward()


def other_layers(model, rank):
    backward(model, rank, order=[EVERY[::-1], EVERY[::4], [*EVERY, 2, 9]][rank % 3])


def reentrant(model, rank):
    x = batch(rank, shape=(5, unwrap_model(model).layers[0].in_features)).requires_grad_()
    for index in [*EVERY, *EVERY[rank % 2 :]]:
        x = checkpoint(model, x, [index], use_reentrant=True)
    loss_of(x).backward()


def uneven_accumulation(model, rank):
    for micro in range(rank % 3):
        with no_sync(model):
            backward(model, rank, 1 + micro, EVERY[micro:])
    backward(model, rank, order=EVERY[3:])


def cleared_after_no_sync(model, rank):
    with no_sync(model):
        backward(model, rank, 1, EVERY if rank else [0])
    unwrap_model(model).layers[2:5].zero_grad()
    unwrap_model(model).layers[6].zero_grad(set_to_none=False)
    backward(model, rank, order=EVERY[3:])


def exception(model, rank, clear):
    """After one whole pass, so that the shards hold something to keep or to clear."""
    backward(model, rank, 1)
    handle = unwrap_model(model).layers[4].weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(model, rank, 2)
    handle.remove()
    if clear is not None:
        model.zero_grad(set_to_none=clear)
    backward(model, rank)


def assigned(model, rank):
    backward(model, rank, 1)
    for layer in unwrap_model(model).layers[1:3]:
        layer.weight.grad = torch.full_like(layer.weight, rank + 1)
    backward(model, rank, order=EVERY[2:])


LOOPS = [
    backward,
    backward,
    uneven_accumulation,
    other_layers,
    reentrant,
    cleared_after_no_sync,
    assigned,
    *(partial(exception, clear=clear) for clear in (None, True, False)),
]


def check_training(configurations, loops=LOOPS):
    plain = deep()
    stock = SGD(plain.parameters(), lr=0.1, momentum=0.9)
    norms = []
    for loop in loops:
        stock.zero_grad()
        norms.append(nn.utils.clip_grad_norm_(set_mean_gradients(plain, loop).parameters(), 0.5))
        stock.step()
    for options in available(configurations):
        model, optimizer = sharded(deep(), **options)
        for loop, norm in zip(loops, norms, strict=True):
            optimizer.zero_grad()
            loop(model, rank())
            torch.testing.assert_close(optimizer.clip_grad_norm_(0.5), norm, msg=f"{loop}, {options}")
            optimizer.step()
        assert_same_weights(model, plain)


def check_tied_fused_and_16_bits():
    class Tied(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            torch.manual_seed(0)
            self.tokens, self.head, self.stack = nn.Embedding(41, 8), nn.Linear(8, 41), deep()
            self.head.weight = self.tokens.weight
            self.to(device(), dtype)

        def forward(self, ids):
            return self.head(self.stack(self.tokens(ids)))

    def loop(model, rank):
        for micro in range(2):
            loss_of(model(torch.arange(rank + micro, 41, 3, device=device()))).backward()

    smallest, fusion.SMALLEST_FUSED = fusion.SMALLEST_FUSED, 1
    for dtype, widen in ((torch.float32, False), (torch.bfloat16, True), (torch.bfloat16, False)):
        model, optimizer = sharded(Tied(dtype), accumulate_allreduce_grads_in_fp32=widen)
        loop(model, rank())
        optimizer.gather_gradients()
        assert model.module.head.weight.grad.dtype == (torch.float32 if widen else dtype)
        for got, want in zip(
            model.parameters(), set_mean_gradients(Tied(dtype), loop).parameters(), strict=True
        ):
            assert (got.grad - want.grad).norm() <= (1e-5 if dtype.itemsize == 4 else 2e-2) * want.grad.norm()
    fusion.SMALLEST_FUSED = smallest


def check_hooks_and_compression(**options):
    exact = set_mean_gradients(deep(), partial(backward, order=EVERY[1:]))
    for compression in (None, "int8"):
        model, optimizer = sharded(deep(), compression=compression, **options)
        if compression is None:
            model.register_comm_hook(None, allreduce_hook)
        seen = {}
        model.register_grad_ready_hook(lambda name, p, seen=seen: seen.update({name: p.grad.norm()}))
        backward(model, rank(), order=EVERY[1:])
        optimizer.gather_gradients()
        assert len(seen) == 2 * DEPTH - 2
        assert model.module.layers[0].weight.grad is None
        for got, want in list(zip(model.parameters(), exact.parameters(), strict=True))[2:]:
            assert (got.grad - want.grad).norm() <= (0.1 if compression else 1e-5) * want.grad.norm()


def check_skipped_steps(configurations):
    for options in available(configurations):
        model, optimizer = sharded(deep(), {"loss_scale": LossScale(8, hysteresis=1)}, **options)
        plain = deep()
        stock = SGD(plain.parameters(), lr=0.1, momentum=0.9)
        for culprit in (ranks() - 1, None, 0, None):
            optimizer.zero_grad()
            factor = math.nan if rank() == culprit else 1
            with model.no_sync():
                backward(model, rank(), 1, scale=lambda loss, f=factor, o=optimizer: o.scale_loss(loss * f))
            backward(model, rank(), scale=optimizer.scale_loss)
            optimizer.step()
            assert list(optimizer.last_step.nonfinite_ranks) == ([] if culprit is None else [culprit])
            if culprit is None:
                stock.zero_grad()
                set_mean_gradients(plain, lambda each, rank: [backward(each, rank, s) for s in (1, 0)])
                stock.step()
        assert optimizer.loss_scale == 2
        assert_same_weights(model, plain)


def check_order_is_learnt():
    model, _ = sharded(deep())
    launches = []
    for _ in range(2):
        backward(model, rank(), order=EVERY[::-1])
        launches.append([bucket.index for bucket in model.stats().buckets])
    assert len(launches[0]) > DEPTH
    assert launches[1] == EVERY[::-1]


def check_a_launch_that_raises():
    """As it does when there is no memory for a shard. The handler keeps what was computed."""
    failures = [MemoryError()]

    def hook(state, bucket):
        if bucket.index() == 4 and failures:
            raise failures.pop()
        return allreduce_hook(state, bucket)

    model, optimizer = sharded(deep())
    model.register_comm_hook(None, hook)
    with pytest.raises(MemoryError):
        backward(model, rank())
    optimizer.gather_gradients()
    expected = set_mean_gradients(deep(), backward)
    expected.layers[:5].zero_grad()
    assert_same_gradients(model, expected)


def check_frozen_weights_are_stored_once():
    module = deep()
    module.layers[:3].requires_grad_(False)
    view = module.layers[2].weight[0]
    model, optimizer = sharded(module)
    assert [mapping_of(layer.weight) is not None for layer in module.layers[:3]] == [True, True, False]
    plain = deep()
    for each in (module, plain):
        each.layers[0].weight.data.mul_(2)  # on plainly shared memory, this would apply once for each rank
        each.layers[2].weight.data.mul_(2)
    assert torch.equal(view, module.layers[2].weight[0])
    backward(model.requires_grad_(True), rank())
    optimizer.step()
    SGD(set_mean_gradients(plain, backward).parameters(), lr=0.1).step()
    assert_same_weights(model, plain)


def check_gathered_edits():
    model, optimizer = sharded(deep())
    backward(model, rank())
    optimizer.scale_gradients(3)
    optimizer.gather_gradients()
    model.module.layers[1].weight.grad.neg_()
    backward(model, rank())
    optimizer.gather_gradients()
    expected = set_mean_gradients(deep(), backward)
    for name, parameter in expected.named_parameters():
        parameter.grad *= -2 if name == "layers.1.weight" else 4
    assert_same_gradients(model, expected)


def check_join():
    model, optimizer = sharded(deep())
    plain = deep()
    stock = SGD(plain.parameters(), lr=0.1, momentum=0.9)
    with model.join():
        for _ in range(1 + rank()):
            optimizer.zero_grad()
            uneven_accumulation(model, rank())
            optimizer.step()
    for step in range(ranks()):
        stock.zero_grad()
        set_mean_gradients(
            plain, lambda each, rank, step=step: rank < step or uneven_accumulation(each, rank)
        )
        stock.step()
    assert_same_weights(model, plain)


def check_two_models_and_other_collectives():
    """A rank that waits for a buffer must not keep another from a collective that comes first there."""

    def loop(models, rank):
        x = models[0](batch(rank), EVERY if rank else [0])
        if hasattr(models[0], "no_sync"):
            x.register_hook(lambda gradient: dist.barrier())
        loss_of(models[1](x, EVERY if rank else [0])).backward()

    (first, one), (second, other) = sharded(deep()), sharded(deep())
    loop([first, second], rank())
    one.gather_gradients()
    other.gather_gradients()
    expected = set_mean_gradients(nn.ModuleList([deep(), deep()]), loop)
    assert_same_gradients(nn.ModuleList([first, second]), expected)


def check_refusals():
    with pytest.raises(UsageError, match="sharding_strategy is 'zero2'"):
        wrap(deep(), sharding_strategy="zero2")
    with pytest.raises(UsageError, match="Give a divisor of the rank count"):
        wrap(deep(), shard_group_size=5)
    model, optimizer = sharded(deep())
    weight = model.module.layers[0].weight
    with model.no_sync():
        backward(model, rank())
    for call, text in (
        (lambda: weight.grad.norm(), r"layers\.0\.weight is sharded.*gather_gradients"),
        (lambda: weight.main_grad.add_(1), "has no main_grad"),
        (lambda: model.grad_buffers, "there are no grad_buffers"),
        (SGD(model.parameters()).step, r"Use gradslab\.DistributedOptimizer\(model, SGD"),
        (lambda: DistributedOptimizer(model, SGD, shard=False), "leave `shard` True"),
    ):
        with pytest.raises(UsageError, match=text):
            call()
    assert not hasattr(copy.deepcopy(model).module.layers[0].weight, "main_grad")
    with pytest.raises(ReplicaError, match="Inside no_sync"), model.no_sync():
        optimizer.step()

    def cleared_on_one_rank():
        if rank() == 1:
            model.zero_grad()
        backward(model, rank())

    def cleared_in_backward():
        output = model(batch(rank()))
        model.module.layers[5].bias.register_hook(lambda gradient: model.zero_grad())
        loss_of(output).backward()

    def raises_on_one_rank():
        handle = weight.register_hook(lambda gradient: gradient if rank() else 1 / 0)
        with contextlib.suppress(ZeroDivisionError), handle:
            backward(model, rank())
        backward(model, rank())

    for fault, text in (
        (cleared_on_one_rank, "was cleared on rank 1 only"),
        (raises_on_one_rank, "raised an exception on rank 0 only"),
        (cleared_in_backward, "was cleared or replaced during backward"),
    ):
        model.zero_grad_buffer()
        backward(model, rank())
        optimizer.step()
        with pytest.raises(ReplicaError, match=text):
            fault()
    model.detach()
    assert weight.grad is None
    assert not hasattr(weight, "main_grad")


def check_no_common_order():
    model, _ = sharded(deep())
    hidden = model(batch(rank()), [0] if rank() else [0, 1])
    hidden.register_hook(lambda gradient: dist.all_reduce(torch.ones(1, device=device())))
    with pytest.raises(ReplicaError, match="ran different layers in a backward that holds other collectives"):
        loss_of(model(hidden, EVERY[2:])).backward()


def check_two_threads():
    model, _ = sharded(deep())
    hidden = model(batch(rank()), [0])
    with ThreadPoolExecutor(1) as pool, model.no_sync():
        second = []
        hidden.register_hook(lambda gradient: second.append(pool.submit(backward, model, 0).exception()))
        with pytest.raises(ReplicaError, match="Run one backward at a time"):
            loss_of(model(hidden, EVERY[1:])).backward()
    assert "Run one backward at a time" in str(second[0])


def check_memory():
    """By the device's allocator: from wrapping on, the gradients never take much more than a shard."""
    width, depth = 64, 48
    every = list(range(depth))
    module = deep(width, depth).requires_grad_(False)
    whole = sum(parameter.nbytes for parameter in module.parameters())
    module.layers[-1].requires_grad_(True)
    torch.accelerator.reset_peak_memory_stats()
    model = wrap(module, sharding_strategy="optim_grads", bucket_cap_mb=0.02, replica_check_interval=0)
    model.requires_grad_(True)
    before = torch.accelerator.memory_allocated()
    assert before < 1.1 * whole
    for order, context in (
        (every, contextlib.nullcontext),  # unfrozen, and not predicted
        (every, model.no_sync),
        (every[::-1] if rank() else every[:3], contextlib.nullcontext),
        (every, model.join),
    ):
        torch.accelerator.reset_peak_memory_stats()
        with context():
            loss_of(model(batch(rank(), shape=(1, width)), order)).backward()
        share = (torch.accelerator.max_memory_allocated() - before) / whole
        assert 1 / ranks() < share < 1 / ranks() + 0.25, (share, context.__name__)
    model.zero_grad()
    model(batch(0, shape=(1, width)), [0])
    assert torch.accelerator.memory_allocated() - before < 0.1 * whole


def check_budget():
    """The launches are compared with those of a sharded optimizer over whole buffers."""
    counts = {}
    for strategy in ("optim", "optim_grads"):
        model = wrap(
            GPT2().to("sim", torch.bfloat16),
            accumulate_allreduce_grads_in_fp32=True,
            sharding_strategy=strategy,
            bucket_cap_mb=0.02,
        )
        counts[strategy] = steady_counts(model, DistributedOptimizer(model, torch.optim.AdamW))
    ours = counts["optim_grads"]
    assert (ours.waits.total(), ours.exchanges.total()) == (0, 1)
    assert ours.operations.total() <= 1.05 * counts["optim"].operations.total()


def check_all():
    if device() != "cpu":
        check_budget()
        check_memory()
    check_training(SHARDED)
    check_tied_fused_and_16_bits()
    check_hooks_and_compression(collective="ring")
    check_skipped_steps([{}, {"collective": "ring"}])
    check_order_is_learnt()
    check_a_launch_that_raises()
    check_gathered_edits()
    check_join()
    check_refusals()
    if device() == "cpu":
        check_two_models_and_other_collectives()
        check_frozen_weights_are_stored_once()
        check_two_threads()


@pytest.mark.parametrize(("kind", "size"), [("cpu", 3), ("sim", 2)])
def test_sharded_gradients(kind, size):
    run_ranks(size, check_all, device=kind)


def test_a_backward_without_a_common_launch_order_is_refused():
    run_ranks(2, check_no_common_order, device="sim", check_launches=False)


def test_one_rank_is_the_plain_path():
    run_ranks(1, check_training, [{"shard_group_size": "host"}])


def check_groups():
    pretend_hosts([0, 0, 1, 1])
    strategies = ("optim", "optim_grads", "optim_grads_params")
    groups = [{"shard_group_size": "host", "sharding_strategy": each} for each in strategies]
    groups += [{"shard_group_size": 2, "collective": "ring"}, {"shard_group_size": 1}]
    check_training(groups, [backward, uneven_accumulation, assigned])
    check_hooks_and_compression(shard_group_size=2)
    check_skipped_steps([{"shard_group_size": 2}])
    model, optimizer = sharded(deep(), shard_group_size=2)
    backward(model, rank(), order=[0])
    model.module.layers[1].weight.grad = torch.zeros(8, 8, device=device())
    assert optimizer.count_zero_gradients() == 64
    return model.describe(), optimizer.extents()


@pytest.mark.parametrize(("kind", "way"), [("cpu", "shm"), ("sim", "backend")])
def test_shards_within_groups_and_replicas_across_them(kind, way):
    described, extents = zip(*run_ranks(4, check_groups, device=kind), strict=True)
    assert described[0].startswith(f"{way} within groups of 2")
    assert extents[0] == extents[2] != extents[1] == extents[3]
