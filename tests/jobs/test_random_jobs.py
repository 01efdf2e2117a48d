"""Seeded random jobs, each with several lives at different rank counts, against one plain process.

GRADSLAB_JOBS sets how many each test runs, and GRADSLAB_FIRST_JOB where their seeds start.
"""

import gc
import os
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from gradslab import LossScale
from tests import simdev
from tests.core.support import Normalized, available, batch, device, draw_sharding, rank, ranks
from tests.jobs import actions
from tests.jobs.sides import Live, Plain, Recipe
from tests.ranks import run_ranks

JOBS, FIRST = int(os.environ.get("GRADSLAB_JOBS", 8)), int(os.environ.get("GRADSLAB_FIRST_JOB", 0))
SHAPES = [(), (0, 3), (1,), (16,), (5, 7), (5, 7), (2, 3, 2, 2), (130,), (9, 30)]
KINDS = [
    (torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-2}),
    (torch.optim.Adam, {"amsgrad": True, "eps": 1e-2}),
    (torch.optim.SGD, {"momentum": 0.8}),
    (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.3}),
    (torch.optim.RMSprop, {"eps": 1e-1, "momentum": 0.5}),
    (torch.optim.NAdam, {"eps": 1e-2}),
    (Normalized, {}),
    (Normalized, {"weight_decay": 0.1}),
]


def draw_recipe(draw):
    """With the first optimizer's groups. The parameters that no optimizer has start frozen."""
    dtypes = draw.choice(
        [[torch.float32]] * 2 + [[torch.bfloat16], [torch.float32, torch.bfloat16, torch.float16]]
    )
    weights = [batch(0, k, draw.choice(SHAPES)).to(draw.choice(dtypes)) for k in range(draw.randint(2, 8))]
    weights = [w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights]
    loss_scale = draw.choice([None, None, None, 8, LossScale(8, 2, window=4, hysteresis=1)])
    roles = [0, *(draw.choice([0, 0, 1, 1, "second", "frozen"]) for _ in weights[1:])]
    second = [i for i, role in enumerate(roles) if role == "second" and weights[i].dtype == torch.float32]
    groups = [group for n in (0, 1) if (group := [i for i, role in enumerate(roles) if role == n])]
    return Recipe(weights, *draw.choice(KINDS), second * (loss_scale is None), loss_scale), groups


class Job:
    """A rank that is left out of a life runs only the plain side."""

    def __init__(self, seed, folder, process_groups):
        self.draw, self.folder, self.process_groups = random.Random(seed), folder, process_groups
        self.recipe, groups = draw_recipe(self.draw)
        self.indices = list(range(len(self.recipe.weights)))
        self.all_fp32 = len(self.recipe.curved) == len(self.indices)
        self.plain, self.live = Plain(self.recipe, groups), None
        for index in set(self.indices).difference(self.recipe.second, *groups):
            self.plain.module[index].requires_grad_(False)
        self.saved, self.kept, self.number, self.history = {}, [], 0, []

    @property
    def sides(self):
        return [self.plain, self.live] if self.live else [self.plain]

    def chance(self, probability):
        return self.draw.random() < probability

    def next_number(self):
        self.number += 1
        return self.number

    def start(self):
        draw, recipe = self.draw, self.recipe
        self.size = self.plain.size = draw.choice([*range(1, ranks() + 1), ranks()])
        self.distributed = not (self.all_fp32 and recipe.loss_scale is None and self.chance(0.35))
        # On a device, ranks that have gone ahead with the optimizer refuse a late change by the others.
        self.ranks_may_differ = device() == "cpu" or self.size == 1
        wrapping = {
            "accumulate_allreduce_grads_in_fp32": True,
            "bucket_cap_mb": draw.choice([1e-6, 3e-4, 1]),
            "collective": draw.choice(available(["backend", "ring", "shm", "hierarchical"])),
            "overlap_grad_reduce": self.chance(0.8),
        }
        distributing = {
            "shard": self.chance(0.7),
            "reuse_fp32_param": self.chance(0.5),
            "share_weights": draw.choice([None, None, False]),
            "overlap_param_gather": self.chance(0.5),
            "built": self.chance(0.3),
        }
        if self.distributed and distributing["shard"]:
            wrapping |= draw_sharding(draw, self.size)
        self.strategy = wrapping.get("sharding_strategy")
        self.reuses = distributing["reuse_fp32_param"]
        distributing = distributing if self.distributed else None
        self.history.append(f"{self.size} ranks, {wrapping}, {distributing}")
        if rank() < self.size:
            trainable = [parameter.requires_grad for parameter in self.plain.module]
            place = self.process_groups[self.size], rank()
            self.live = Live(recipe, self.plain.groups(), trainable, *place, wrapping, distributing)

    def compare_weights(self):
        for index, weight in enumerate(self.live.module if self.live else ()):
            unit = max(torch.finfo(weight.dtype).eps, 1e-4)
            torch.testing.assert_close(
                weight.detach().float(),
                self.plain.module[index].detach(),
                rtol=unit,
                atol=1e-4,
                msg=lambda text, index=index: f"weight {index}: {text}",
            )

    def compare_everything(self):
        self.compare_weights()
        if self.live is None:
            return
        found, expected = self.live.whole_state(), self.plain.optimizer.state_dict()
        for ours, theirs in zip(found["param_groups"], expected["param_groups"], strict=True):
            assert all(ours[key] == theirs[key] for key in ("lr", "weight_decay", "maximize", "params"))
        for key, index in enumerate(index for group in self.plain.groups() for index in group):
            weight, state = self.live.module[index].detach(), dict(found["state"].get(key, {}))
            master = state.pop("master", weight).to(device())
            assert torch.equal(master.to(weight.dtype), weight)
            if not state.get("step", 1):  # a device that skips a first step still makes its state
                assert not any(value.any() for value in state.values())
                state = {}
            wanted = {"master": self.plain.module[index].detach(), **expected["state"].get(key, {})}
            if weight.numel():
                torch.testing.assert_close(
                    {"master": master, **state},
                    wanted,
                    rtol=1e-3,
                    atol=1e-4,
                    check_device=False,
                    check_dtype=False,
                )

    def run(self):
        scale = None
        for life in range(lives := self.draw.randint(1, 3)):
            self.start()
            if life and self.live:
                assert self.live.load(self.folder).iteration == max(self.saved)
                assert scale in (None, getattr(self.live.optimizer, "loss_scale", 1))
            self.compare_everything()
            for action in self.draw.choices(list(actions.WEIGHTED), actions.WEIGHTED.values(), k=8):
                self.history.append(action.__name__)
                action(self)
                if self.chance(0.4):  # reading the weights must not be what keeps them right
                    self.compare_weights()
            self.history.append("the last save")
            actions.save(self)
            self.compare_everything()
            if self.live:
                self.saving.wait()
            scale = getattr(self.live.optimizer, "loss_scale", 1) if self.live else None
            if life == lives - 1 and self.chance(0.3):
                self.history.append("part_ways")
                actions.part_ways(self)
            if self.live:
                self.live.model.detach()
            self.live = None
            self.plain.module.zero_grad()
            dist.barrier(self.process_groups["all"])


def check_jobs(folder, seeds, lags=False):
    groups = {size: dist.new_group(list(range(size))) for size in range(1, ranks())} | {ranks(): None}
    groups["all"] = dist.new_group(backend="gloo")
    gc.freeze()  # Join searches all objects for schedulers
    for seed in seeds:
        job = Job(seed, folder / str(seed), groups)
        try:
            with simdev.lagging() if lags else nullcontext():
                job.run()
        except BaseException:
            print(
                f"seed {seed}: {job.recipe.kind.__name__}, scale {job.recipe.loss_scale}",
                *job.history,
                sep="\n  ",
            )
            raise


PLACES = [(3, {}), (3, {}), (2, {}), (3, {"device": "sim"}), (2, {"device": "sim", "rules": "ascend"})]


@pytest.mark.timeout(120 + 5 * JOBS)
@pytest.mark.parametrize("place", range(len(PLACES)))
def test_random_jobs(place, tmp_path):
    size, where = PLACES[place]
    seeds = [(FIRST + number) * len(PLACES) + place for number in range(JOBS)]
    run_ranks(size, check_jobs, tmp_path, seeds, where == {"device": "sim"}, deadline=110 + 5 * JOBS, **where)
