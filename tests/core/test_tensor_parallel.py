"""gradslab as the data-parallel axis over torch's tensor parallelism, against one plain process."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from gradslab import DDP, DistributedOptimizer, LocalDDP, ReplicaError, UsageError
from tests.core.support import (
    TINY_BUCKETS,
    Normalized,
    batch,
    device,
    loss_of,
    rank,
    ranks,
    set_mean_gradients,
)
from tests.ranks import run_ranks


class Block(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.norm, self.head, self.spare = nn.LayerNorm(8), nn.Linear(8, 5), nn.Linear(8, 8)
        self.to(device())

    def forward(self, x, spare=False):
        x = self.first(x.to(self.first.weight.dtype))
        return self.head(self.norm(self.down(self.up(self.spare(x) if spare else x).tanh())))


def split(module, mesh):
    """`first` stays plain, the norm's gradient is a partial sum, and the head's rows do not divide evenly."""
    plan = {
        "up": ColwiseParallel(),
        "down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        "spare": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(module, mesh["tp"], plan, src_data_rank=0 if device() == "cpu" else None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_program(mesh, seed):
    draw, replicas, replica = random.Random(seed), mesh["dp"].size(), mesh["dp"].get_local_rank()
    way = draw.choice(["stock", "whole", "optim", "optim", "optim_grads", "built"])
    options = {"bucket_cap_mb": draw.choice([TINY_BUCKETS, 1]), "device_mesh": mesh["dp"]}
    options["sharding_strategy"] = way if way == "optim_grads" else None
    options["use_contiguous_buffers"] = way not in ("stock", "whole") or draw.random() < 0.5
    options["collective"] = draw.choice(["auto", "backend"])
    module, plain = split(Block(seed=rank() if device() == "cpu" else replica), mesh), Block()
    early = torch.optim.AdamW(module.parameters(), lr=0.01, foreach=False)
    model, stock = (
        draw.choice([DDP, LocalDDP])(module, **options),
        torch.optim.AdamW(plain.parameters(), lr=0.01),
    )
    if way in ("stock", "built"):
        ours = early if way == "stock" else DistributedOptimizer(model, early)
    else:
        ours = DistributedOptimizer(model, torch.optim.AdamW, shard=way != "whole", lr=0.01)

    def passes(each, owner, step, count):
        for micro in range(count):
            with each.no_sync() if each is model and micro < count - 1 else nullcontext():
                loss_of(each(batch(owner, 10 * step + micro, (3, 4, 8)), (owner + step) % 3 == 0)).backward()

    for step in range(4):
        count, clip = draw.randint(1, 2), draw.choice([None, (0.1, 2), (0.1, 1), (0.01, float("inf"))])
        if way != "stock" and draw.random() < 0.25:
            hook = module.up.weight.register_hook(lambda g: g * (torch.nan if rank() == ranks() - 1 else 1))
            passes(model, replica, step, 1)
            ours.step()
            assert ours.last_step.skipped
            hook.remove(), ours.zero_grad()
        passes(model, replica, step, count)
        plain.zero_grad()
        set_mean_gradients(plain, lambda m, r, s=step, c=count: passes(m, r, s, c), replicas)
        if way != "stock" and clip:
            norm = nn.utils.clip_grad_norm_(plain.parameters(), *clip)
            torch.testing.assert_close(ours.clip_grad_norm_(*clip), norm)
        if way != "stock" and draw.random() < 0.3:
            assert ours.count_zero_gradients() == 0
            ours.gather_gradients()
            for own, theirs in zip(module.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(whole(own.grad), theirs.grad)
        ours.step(), stock.step(), ours.zero_grad()
        if draw.random() < 0.3:
            with torch.no_grad():
                module.down.weight.mul_(0.5), plain.down.weight.mul_(0.5)
    model.check_replicas()
    assert isinstance(module.up.weight, DTensor)
    assert module.up.weight in ours.state
    for _ in range(2):
        state = {name: whole(value) for name, value in module.state_dict().items()}
        torch.testing.assert_close(state, dict(plain.state_dict()), rtol=1e-3, atol=2e-5)
        model.detach()


def check_16_bits(mesh):
    module, plain = split(Block().bfloat16(), mesh), Block().bfloat16()
    model = DDP(module, device_mesh=mesh["dp"], accumulate_allreduce_grads_in_fp32=True)
    ours = DistributedOptimizer(model, torch.optim.SGD, lr=0.1)
    loss_of(model(batch(mesh["dp"].get_local_rank(), shape=(3, 4, 8)))).backward()
    set_mean_gradients(
        plain, lambda m, r: loss_of(m(batch(r, shape=(3, 4, 8)))).backward(), mesh["dp"].size()
    )
    ours.gather_gradients()
    assert module.up.weight.grad.dtype == torch.float32
    ours.step(), torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(whole(module.up.weight), plain.up.weight, rtol=2e-2, atol=2e-3)


def check_refusals(mesh):
    with pytest.raises(UsageError, match=r"up\.weight is a DTensor over ranks that would also average it"):
        DDP(split(Block(), mesh))
    with pytest.raises(UsageError, match=r"up\.weight is a DTensor, so the weights cannot be sharded"):
        DDP(split(Block(), mesh), device_mesh=mesh["dp"], sharding_strategy="optim_grads_params")
    model = DDP(module := split(Block(), mesh), device_mesh=mesh["dp"])
    for shard in (False, True):
        with pytest.raises(UsageError, match=r"Normalized needs all of up\.weight"):
            DistributedOptimizer(model, Normalized, shard=shard)
    if mesh["dp"].size() == 1:
        return
    with pytest.raises(UsageError, match="Join cannot follow"):
        model.join()
    optimizer = DistributedOptimizer(model, torch.optim.SGD)
    loss_of(model(batch(0, shape=(3, 4, 8)))).backward()
    with pytest.raises(UsageError, match=r"up\.weight is sharded"):
        module.up.weight.grad.norm()
    with torch.no_grad():
        module.up.weight.add_(mesh["dp"].get_local_rank())
    with pytest.raises(ReplicaError, match=r"weights differ.*up\.weight"):
        optimizer.step()


def check_all(programs=10):
    mesh = init_device_mesh(device(), (ranks() // 2, 2), mesh_dim_names=("dp", "tp"))
    for seed in range(100 * ranks(), 100 * ranks() + programs):
        try:
            check_program(mesh, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    check_16_bits(mesh)
    check_refusals(mesh)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallel_by_data_parallel(size):
    run_ranks(size, check_all)
