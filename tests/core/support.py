"""Small models, and the plain PyTorch process that the ranks are compared with.

Models and batches are on the job's `device()`, so that tests/device can run the same checks.
"""

import copy
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn

from gradslab import LocalDDP
from tests.ranks import device

TINY_BUCKETS = 300 / 2**20
"""MiB: about one layer of `Stack` to a bucket."""

CONFIGURATIONS = [
    {"collective": collective, "use_contiguous_buffers": buffers, "overlap_grad_reduce": overlap}
    for collective, buffers, overlap in itertools.product(
        ("backend", "ring", "shm"), (True, False), (True, False)
    )
]

SHARDED = [{"collective": name} for name in ("backend", "ring", "shm", "hierarchical")]


STRATEGIES = ("optim_grads", "optim_grads_params")


def draw_sharding(draw, size):
    """LocalDDP's options for a model with a sharded optimizer. GRADSLAB_STRATEGY fixes the strategy."""
    strategy = draw.choice([None, *STRATEGIES])
    strategy = os.environ.get("GRADSLAB_STRATEGY", strategy)
    group = draw.choice([None, None, *(count for count in range(1, size) if size % count == 0)])
    return {"sharding_strategy": strategy, "shard_group_size": group} if strategy else {}


def available(configurations):
    """Those whose collective, a name or an option, can carry this job's tensors."""
    if device() == "cpu":
        return list(configurations)
    names = ("auto", "backend") if dist.get_backend() == "gloo" else ("auto", "backend", "ring")
    return [
        each
        for each in configurations
        if (each if isinstance(each, str) else each.get("collective", "auto")) in names
    ]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


class Stack(nn.Module):
    """Equal layers, run in any order."""

    def __init__(self, depth=4, width=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth)).to(device())

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            layer = self.layers[index]
            x = torch.tanh(layer(x.to(layer.weight.dtype)))
        return x


class Normalized(torch.optim.Optimizer):
    """Not elementwise, and smooth, so that differences of rounding stay small."""

    def __init__(self, params, lr=0.01, weight_decay=0.0, maximize=False, foreach=None):
        defaults = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, "foreach": foreach}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                mean = state.setdefault("mean", torch.zeros_like(p))
                mean.lerp_((-p.grad if group["maximize"] else p.grad) + group["weight_decay"] * p, 0.5)
                state["step"] = state.get("step", torch.zeros(())) + 1
                p.sub_(mean / (0.1 + mean.norm()), alpha=group["lr"] * (1 + 1 / float(state["step"])))


def batch(rank, step=0, shape=(5, 8)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + rank)).to(device())


def loss_of(output):
    return output.float().square().mean()


def wrap(module, **options):
    return LocalDDP(module, **{"bucket_cap_mb": TINY_BUCKETS, "timeout": 30} | options)


def set_mean_gradients(module, local_pass, count=None, divisor=None):
    """Give `module` the mean of the gradients that `local_pass(copy, rank)` makes for each rank."""
    count = count or ranks()
    copies = [copy.deepcopy(module) for _ in range(count)]
    for each, local in enumerate(copies):
        local_pass(local, each)
    for parameter, *locals_ in zip(
        module.parameters(), *(local.parameters() for local in copies), strict=True
    ):
        used = [local.grad.cpu() for local in locals_ if local.grad is not None]
        wide = torch.complex128 if parameter.is_complex() else torch.float64
        parameter.grad = (sum(g.to(wide) for g in used) / (divisor or count)).to(parameter) if used else None
    return module


def tolerance(dtype):
    return {"rtol": 4e-2, "atol": 4e-3} if dtype.itemsize == 2 else {"rtol": 1e-4, "atol": 2e-6}


def assert_same_gradients(model, expected, rounded_to=None):
    for (name, want), got in zip(expected.named_parameters(), model.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), f"{name}: {got.grad} against {want.grad}"
        if want.grad is not None:
            torch.testing.assert_close(
                got.grad,
                want.grad,
                check_dtype=False,
                msg=lambda text, name=name: f"{name}: {text}",
                **tolerance(rounded_to or want.dtype),
            )


def assert_same_weights(model, expected, **tolerances):
    for (name, want), got in zip(expected.named_parameters(), model.parameters(), strict=True):
        limits = tolerances or tolerance(want.dtype)
        torch.testing.assert_close(
            got.detach(), want.detach(), msg=lambda text, name=name: f"{name}: {text}", **limits
        )
