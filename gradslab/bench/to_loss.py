"""The time to reach a validation loss, for methods whose steps are not worth the same."""

import re
import time
from contextlib import ExitStack
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

from gradslab import DiLoCo, LocalDDP, World
from gradslab.bench.contenders import Contender, tuned_ddp
from gradslab.bench.models import GPT, SEQUENCE
from gradslab.bench.workloads import Job
from gradslab.tensors import round_up

TARGET, SMALL_TARGET = 2.0, 4.0
_MOST_STEPS, _WARM_UP, _EVALUATE_EVERY, _HELD_OUT_WINDOWS = 1000, 20, 20, 32


def _build(name: str, module: nn.Module, lr: float, world: World) -> tuple[Contender, int]:
    """The contender, and the steps after which its ranks have a common model.

    A name ends in its settings: MiB in a bucket, a rank, a period, or an interval with any outer rate,
    momentum and mixing that are not the defaults.
    """
    method, *numbers = re.split(r"-(?=\d)", name)
    setting, period = int(numbers[0]) if numbers else 0, 1
    optimizer: Any = torch.optim.AdamW(module.parameters(), lr, betas=(0.9, 0.99), fused=True)
    if method == "diloco-int8":
        rule: Any = dict(zip(("outer_lr", "outer_momentum", "mixing"), map(float, numbers[1:]), strict=False))
        model: Any = DiLoCo(module, setting, compression="int8", **rule)
    elif name == "local-int8":
        model = LocalDDP(module, compression="int8")
    elif method == "torch-powersgd":
        model = tuned_ddp(module, 1 << 12, static=False)  # one bucket, as gloo needs under this hook
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=setting, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method == "torch-post-local":
        model, period = tuned_ddp(module, 25, static=False), setting
        host, _ = dist.new_subgroups(world.local_size)
        local = post_localSGD_hook.PostLocalSGDState(None, host, 0, world.local_size > 1)
        model.register_comm_hook(local, post_localSGD_hook.post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period, warmup_steps=period - 1))
    else:
        model = tuned_ddp(module, setting, static=True)
    return Contender(model, optimizer), period


def _race(name: str, job: Job, world: World, seed: int) -> dict[str, Any]:
    """The clock stands still during evaluations. The crossing is interpolated between two of them."""
    text = torch.tensor(list(" ".join(topics[topic] for topic in sorted(topics)).encode()))
    edge, sizes = len(text) * 9 // 10, job.sizes
    training, held_out = text[:edge].unfold(0, SEQUENCE + 1, 1), text[edge:].unfold(0, SEQUENCE + 1, SEQUENCE)
    held_out = held_out[:: len(held_out) // _HELD_OUT_WINDOWS].tensor_split(world.size)[world.rank]
    torch.manual_seed(seed)
    module = GPT(sizes.layers, sizes.width, vocabulary=256)
    contender, period = _build(name, module, sizes.lr, world)
    draws = torch.Generator().manual_seed(seed * 4096 + world.rank)
    target, stride = SMALL_TARGET if job.small else TARGET, round_up(_EVALUATE_EVERY, period)
    curve = [(0, 0.0, _loss(module, held_out, world))]
    while curve[-1][2] > target and (done := curve[-1][0]) < _MOST_STEPS:
        started = time.perf_counter()
        for step in range(done + 1, done + stride + 1):
            for group in contender.optimizer.param_groups:
                group["lr"] = sizes.lr * min(step / _WARM_UP, 1)
            contender.step([training[torch.randint(len(training), (sizes.sequences,), generator=draws)]])
        with ExitStack() as stack:
            if isinstance(contender.model, DiLoCo):  # the wait for the last fragment is on the clock
                stack.enter_context(contender.model.shared_weights())
            taken = time.perf_counter() - started
            seconds = curve[-1][1] + max(world.all_gather_json(taken))
            curve.append((done + stride, seconds, _loss(module, held_out, world)))
    return {"curve": curve, **crossing(curve, target)}


@torch.no_grad()
def _loss(module: nn.Module, windows: torch.Tensor, world: World) -> float:
    total, count = world.all_sum(torch.tensor([float(module(windows)) * len(windows), len(windows)])).tolist()
    return total / count


def crossing(curve: list[tuple[int, float, float]], target: float) -> dict[str, float | None]:
    """Of a curve of steps, seconds and losses that ends as soon as it is below the target, if it ever is."""
    (steps, seconds, loss), (last_steps, last_seconds, last_loss) = curve[-2:]
    if not last_loss <= target:
        return {"steps": None, "seconds": None}
    share = (loss - target) / (loss - last_loss)
    return {
        "steps": steps + share * (last_steps - steps),
        "seconds": seconds + share * (last_seconds - seconds),
    }


def measure_to_loss(job: Job, world: World) -> dict[str, Any]:
    """Each round has its own seed, which all contenders share."""
    rows: dict[str, Any] = {name: {"runs": []} for name in job.contenders}
    for seed in range(job.rounds):
        for name, row in rows.items():
            row["runs"].append(_race(name, job, world, seed))
    return {"target": SMALL_TARGET if job.small else TARGET, "contenders": rows}
