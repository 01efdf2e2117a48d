"""The public face: buffers, hooks, state, attach, detach and unwrap_model."""

import copy
import gc
import io
import os
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import gradslab
from gradslab import (
    DistributedOptimizer,
    LocalDDP,
    MemoryBuffer,
    UsageError,
    attach,
    torchDDP,
    unwrap_model,
)
from gradslab.ddp import fusion, layout
from tests.core.support import (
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
from tests.ranks import run_ranks


def plain(model, rank):
    loss_of(model(batch(rank))).backward()


def test_every_public_name_loads():
    assert all(getattr(gradslab, name) for name in gradslab.__all__)
    assert gradslab.DistributedDataParallel is LocalDDP
    assert issubclass(LocalDDP, gradslab.DistributedDataParallelBase)


def test_memory_buffer():
    buffer = MemoryBuffer(10, torch.float64)
    buffer.get((2, 3), 4).fill_(1)
    assert buffer.data.tolist() == [0] * 4 + [1] * 6
    buffer.zero()
    assert not buffer.data.any()
    with pytest.raises(UsageError, match="does not fit"):
        buffer.get((2, 3), 5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=12), st.integers(1, 400), st.integers(1, 5))
def test_shards_tile_every_slot(sizes, cap, count):
    spans = layout.plan(list(enumerate(sizes)), cap, 50, count)
    assert [slot.parameter for span in spans for slot in span.slots] == list(reversed(range(len(sizes))))
    assert [span.start for span in spans] == [0] + [span.stop for span in spans[:-1]]
    for span in spans:
        assert (
            len(span.padding()) + sum(sizes[slot.parameter] for slot in span.slots) == span.stop - span.start
        )
        for slot in span.slots:
            parts = [layout.EvenSlices(each, count).of_slot(span, slot) for each in range(count)]
            assert [span.start + i for part in parts for i in range(part.start, part.stop)] == list(
                range(slot.start, slot.stop)
            )
            assert all(part.start % layout.ALIGNMENT == 0 for part in parts)


def test_gradients_are_views_of_one_buffer_in_reverse_order():
    model = wrap(Stack())
    buffer = model.grad_buffers[torch.float32].data
    for _ in range(2):
        model.zero_grad()
        plain(model, 0)
        assert all(p.grad is p.main_grad and p.grad._base is buffer for p in model.parameters())
    offsets = [p.main_grad.storage_offset() for p in model.parameters()]
    assert offsets == sorted(offsets, reverse=True)
    model.zero_grad_buffer()
    assert not buffer.any()


def test_frozen_parameters_take_no_buffer():
    module = Stack(width=16)
    module.layers[:3].requires_grad_(False)
    assert wrap(module).grad_buffers[torch.float32].numel == 16 * 17


def check_fp32_accumulation():
    def gradient(rank, micro):
        return batch(rank, micro, (1000,)).bfloat16()

    module = nn.ParameterList([torch.zeros(1000, dtype=torch.bfloat16, device=device())])
    with pytest.warns(UserWarning, match="turning them on"):
        model = LocalDDP(module, True, False, sync="manual")
    for micro in range(64):
        (module[0] * gradient(rank(), micro)).sum().backward()
    model.allreduce_gradients()
    exact = sum(gradient(r, micro).double() for r in range(ranks()) for micro in range(64)) / ranks()
    assert (module[0].main_grad - exact).norm() / exact.norm() < 1e-6


def test_64_bf16_micro_batches_sum_in_fp32():
    run_ranks(3, check_fp32_accumulation)


def check_hooks():
    expected = set_mean_gradients(Stack(), plain)
    model, events = wrap(Stack()), []

    def mean(bucket):
        events.append(f"bucket {bucket.index()}")
        assert all(
            torch.equal(g, p.grad) for g, p in zip(bucket.gradients(), bucket.parameters(), strict=True)
        )
        dist.all_reduce(bucket.buffer().div_(ranks()))

    handles = [
        model.register_grad_ready_hook(lambda name, p: events.append(name)),
        model.register_comm_hook(mean),
    ]
    for _ in range(3):  # on a device, buckets leave early only once the loop has been seen to repeat
        events.clear()
        model.zero_grad()
        plain(model, rank())
    assert_same_gradients(model, expected)
    assert events.index("layers.3.weight") < events.index("bucket 0") < events.index("layers.0.weight")
    assert model.collective.bytes_sent == 0
    for handle in handles:
        handle.remove()
    events.clear()
    for hook in (None, default_hooks.allreduce_hook):
        if hook:
            model.register_comm_hook(None, hook)
        model.zero_grad()
        plain(model, rank())
        assert_same_gradients(model, expected)
    assert not events


def test_users_hooks_run_and_can_be_removed():
    run_ranks(2, check_hooks)


def check_overlap_and_stats():
    for collective in ("backend", "ring", "shm"):
        for overlap in (True, False):
            model = wrap(Stack(depth=5), collective=collective, overlap_grad_reduce=overlap)
            for _ in range(2):  # the second pass knows not to wait for the unused layer
                sent, before = [], model.collective.bytes_sent
                hidden = model(batch(rank()), [0])
                hidden.register_hook(lambda gradient: time.sleep(0.2 * rank()))
                hidden.register_hook(
                    lambda g, m=model, sent=sent: sent.append(len(m.reducer._reducer.queue.works))
                )
                loss_of(model(hidden, [1, 2, 3])).backward()
            assert (sent[0] > 0) == overlap
            stats = model.stats()
            assert (
                stats.bytes_sent
                == model.collective.bytes_sent - before
                == sum(b.bytes for b in stats.buckets)
            )
            assert all(0 <= b.ready_ms <= b.sent_ms <= b.done_ms for b in stats.buckets)
            assert (stats.buckets[0].sent_ms < stats.backward_ms) == overlap
            assert stats.waited_for == 1


def test_a_bucket_leaves_before_backward_ends_and_stats_show_it():
    run_ranks(2, check_overlap_and_stats)


def convolutional(seed):
    torch.manual_seed(seed)
    stages = [(nn.Conv2d(c, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)) for c in (2, 4)]
    module = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(16, 3))
    module[1].running_mean.fill_(seed)
    return module.to(device(), memory_format=torch.channels_last)


def check_batch_norm():
    # torch 2.11 cannot broadcast buffers between two forwards; the first rank's are the same either way.
    ours, theirs = wrap(convolutional(rank())), torchDDP(convolutional(rank()), broadcast_buffers=False)
    optimizers = [
        DistributedOptimizer(ours, torch.optim.SGD, lr=0.05, momentum=0.9),
        torch.optim.SGD(theirs.parameters(), lr=0.05, momentum=0.9),
    ]
    for step in range(6):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            sum(loss_of(model(batch(rank(), step + 9 * k, (4, 2, 6, 6)))) for k in range(2)).backward()
            optimizer.step()
    assert_same_weights(ours, theirs)
    for got, want in zip(ours.buffers(), theirs.buffers(), strict=True):
        dist.broadcast(want, 0)
        torch.testing.assert_close(got, want)


def test_a_batch_norm_network_trains_as_under_torch_ddp():
    run_ranks(3, check_batch_norm)


def test_state_has_no_prefix_and_loads_with_or_without_one():
    model, other = wrap(Stack()), Stack(seed=1)
    assert list(model.state_dict()) == list(other.state_dict())
    model.load_state_dict({f"module.{key}": value for key, value in other.state_dict().items()})
    assert_same_weights(model, other)
    parent, plain_parent = nn.Sequential(model), nn.Sequential(Stack(seed=2))
    parent.load_state_dict(plain_parent.state_dict())
    torch.testing.assert_close(parent.state_dict(), plain_parent.state_dict())


@pytest.mark.parametrize("saved", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("inner", ["plain", "compiled", "module"])
def test_a_partial_load_is_never_lost_to_a_prefix(saved, inner):
    state = {saved + key: value for key, value in Stack(seed=1).state_dict().items()} | {"stranger": batch(0)}
    del state[f"{saved}layers.0.bias"]
    for nested in (False, True):
        module = Stack()
        inside = {
            "plain": module,
            "compiled": torch.compile(module),
            "module": nn.ModuleDict({"module": module}),
        }
        model = wrap(inside[inner])
        target = nn.Sequential(model) if nested else model
        result = target.load_state_dict({"0." * nested + key: value for key, value in state.items()}, False)
        assert (len(result.missing_keys), len(result.unexpected_keys)) == (1, 1)
        assert torch.equal(module.layers[3].weight, state[f"{saved}layers.3.weight"])


def test_a_prefix_that_only_a_parent_sees_is_refused():
    model = wrap(Stack())
    with pytest.raises(UsageError, match=r"has layers.0.weight where this model has _orig_mod.layers"):
        torch.compile(model).load_state_dict(Stack().state_dict(), strict=False)
    parent = nn.ModuleDict({"body": model, "head": nn.Linear(1, 1)})
    with pytest.raises(UsageError, match="none of the wrapped model's weights"):
        parent.load_state_dict({f"module.{k}": v for k, v in parent.state_dict().items()}, strict=False)
    assert len(parent.load_state_dict({"head.bias": torch.ones(1)}, strict=False).missing_keys) == 9


def test_a_bucket_may_be_of_any_size():
    assert "1 bucket of" in wrap(Stack(), bucket_cap_mb=1e308).describe()
    with pytest.raises(UsageError, match="bucket_cap_mb"):
        wrap(Stack(), bucket_cap_mb=10**400)


def test_unwrap_model():
    class HasChild(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Linear(1, 1)

    inner = HasChild()
    nested = torch.compile(LocalDDP(torch.compile(inner)))
    assert unwrap_model(nested) is inner
    assert unwrap_model([nested, torchDDP(inner), inner]) == [inner] * 3
    assert unwrap_model(nested, module_instances=(LocalDDP,)) is nested
    assert unwrap_model(inner, module_instances=HasChild) is inner.module


def check_detach():
    def traces(module):
        hooks = [
            (len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m))) for m in module.modules()
        ]
        return hooks, [
            (vars(p), len(p._backward_hooks or ()), p.grad_dtype, p.requires_grad)
            for p in module.parameters()
        ]

    fusion.SMALLEST_FUSED = 1
    for collective in ("ring", "shm") if device() == "cpu" else available(["backend", "ring"]):
        module = Stack()
        module.layers[1].bfloat16()
        module.layers[2].requires_grad_(False)
        before = copy.deepcopy(traces(module))
        handle = attach(module, True, collective=collective)
        optimizer = DistributedOptimizer(module, torch.optim.SGD, lr=0.1)
        plain(module, rank())
        optimizer.step()
        torch.save(module, file := io.BytesIO())
        alone = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        handle.detach()
        assert traces(module) == before
        for each in (module.float(), alone.float()):
            each.zero_grad()
            plain(each, rank())
        assert_same_gradients(module, alone)
        assert module.layers[1].weight.grad.dtype == torch.float32
        with pytest.raises(UsageError, match="detached"):
            optimizer.step()


def test_detach_leaves_the_module_as_it_was():
    run_ranks(2, check_detach)


def check_no_leaks():
    def resources():
        gc.collect()
        with open("/proc/self/maps") as maps:
            mappings = maps.read().count("memfd:gradslab")
        return (
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
            threading.active_count(),
            mappings,
        )

    def use(number):
        module = Stack()
        options = {"collective": ("shm", "ring", "backend")[number % 3]}
        model = wrap(module, **options) if number % 2 else attach(module, **options)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW)
        plain(module, rank())
        optimizer.step()
        return weakref.ref(module.layers[0].weight)

    use(1)
    before = resources()
    weights = [use(number) for number in range(100)]
    gc.collect()
    assert resources() == before
    assert not any(weight() is not None for weight in weights)


def test_wrapping_and_dropping_100_models_leaks_nothing():
    run_ranks(2, check_no_leaks)
