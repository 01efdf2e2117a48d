"""Streaming DiLoCo in one plain process, and the same run on the job's ranks."""

import copy
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

import gradslab
from tests.core.support import TINY_BUCKETS, Normalized, rank
from tests.ranks import device


class Net(nn.Module):
    """It has tied, frozen, scalar and transposed weights, and buffers that change and that do not."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.frozen, self.middle, self.last = (nn.Linear(6, 6) for _ in range(4))
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.middle.weight = nn.Parameter(self.middle.weight.detach().t())
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("seen", torch.zeros(6))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        if self.training:
            self.seen.lerp_(x.mean(0), 0.25)
        for layer in (self.first, self.frozen, self.middle, self.last):
            x = torch.tanh(layer(x))
        return (x * self.gain - 0.5).square().mean()


def inputs(rank, step, micro_batch=0):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(1000 * step + 10 * rank + micro_batch))


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flat(tensors):
    """In memory order, in which the fragments are cut."""
    return torch.cat([(t if t.is_contiguous() else t.t()).detach().reshape(-1) for t in tensors]).cpu()


def assign(tensors, values):
    for tensor, part in zip(tensors, values.split([each.numel() for each in tensors]), strict=True):
        (tensor if tensor.is_contiguous() else tensor.t()).detach().view(-1).copy_(part)


RULES = {
    "adam": (torch.optim.AdamW, {"lr": 0.02, "eps": 1e-3}),
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}),
    "whole": (Normalized, {"lr": 0.05}),
}
INSIDES = (
    *("stock", "two stock", "unsharded", "optim", "overlap", "two sharded"),
    *("optim_grads", "optim_grads_params", "grouped"),
)


@dataclass
class Program:
    size: int = 1
    inside: str = "optim"
    rule: str = "adam"
    micro_batches: int = 1
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    """The simulation stays in fp32."""
    skips: frozenset = frozenset()
    """Each is a replica and a step at which it makes no update."""

    def __post_init__(self):
        usual = {"interval": 4, "fragments": 2, "delay": 1, "outer_lr": 0.7, "outer_momentum": 0.9}
        self.options = usual | {"mixing": 0.5} | self.options

    @classmethod
    def draw(cls, seed, size, inside):
        draw = random.Random(seed)
        interval = draw.randint(2, 4)
        options = {
            "interval": interval,
            "fragments": draw.randint(1, interval),
            "delay": draw.randrange(interval),
            "outer_lr": draw.choice([0.4, 0.7, 1.0]),
            "outer_momentum": draw.choice([0.0, 0.5, 0.9]),
            "mixing": draw.choice([0.0, 0.25, 0.5]),
            "auto_step": draw.random() < 0.75,
        }
        program = cls(size, inside, draw.choice(list(RULES)), draw.choice([1, 1, 2]), options)
        if "stock" not in inside:
            program.dtype = draw.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16])
        if "stock" not in inside or not options["auto_step"]:
            program.skips = frozenset((draw.randrange(2), draw.randrange(1, 7)) for _ in range(3))
        return program


class Simulation:
    def __init__(self, program, ranks, module=None):
        self.program, self.steps, self._arrivals = program, 0, {}
        self.modules = [copy.deepcopy(module or Net()) for _ in range(ranks // program.size)]
        kind, settings = RULES[program.rule]
        self.optimizers = [kind(trained(module), **settings) for module in self.modules]
        self.shared, options = flat(trained(self.modules[0])), program.options
        edges = [len(self.shared) * f // options["fragments"] for f in range(options["fragments"] + 1)]
        self._parts = list(map(slice, edges, edges[1:]))
        momentum = {"momentum": options["outer_momentum"], "nesterov": options["outer_momentum"] > 0}
        self.outer = [
            torch.optim.SGD([self.shared[part]], options["outer_lr"], **momentum) for part in self._parts
        ]

    def step(self):
        program = self.program
        for replica, (module, optimizer) in enumerate(zip(self.modules, self.optimizers, strict=True)):
            optimizer.zero_grad()
            for position in range(program.size):
                module.train(position == 0)  # a replica has its first rank's buffers
                for micro_batch in range(program.micro_batches):
                    x = inputs(replica * program.size + position, self.steps, micro_batch)
                    (module(x) / program.size).backward()
            if (replica, self.steps) not in program.skips:
                optimizer.step()
        self.outer_step()

    def outer_step(self):
        self.steps += 1
        interval, count, delay, mixing = map(
            self.program.options.get, ("interval", "fragments", "delay", "mixing")
        )
        for number, (part, outer) in enumerate(zip(self._parts, self.outer, strict=True)):
            if self.steps % interval == (number + 1) * interval // count % interval:
                changes = [self.shared[part] - flat(trained(module))[part] for module in self.modules]
                finite = [bool(change.square().sum().isfinite()) for change in changes]
                if any(finite):
                    counted = [change for change, counts in zip(changes, finite, strict=True) if counts]
                    outer.param_groups[0]["params"][0].grad = torch.stack(counted).mean(0)
                    outer.step()
                self._arrivals[self.steps + delay] = part, finite
        if self.steps in self._arrivals:
            part, finite = self._arrivals.pop(self.steps)
            for module, counted in zip(self.modules, finite, strict=True):
                own = flat(trained(module))
                mixed = mixing * own[part] + (1 - mixing) * self.shared[part]
                own[part] = torch.where(mixed.isfinite() & counted, mixed, self.shared[part])
                assign(trained(module), own)

    def shared_module(self):
        module = copy.deepcopy(self.modules[0])
        assign(trained(module), self.shared)
        return module

    def own_module(self):
        return self.modules[rank() // self.program.size]


class Run:
    def __init__(self, program, module=None, wrap=gradslab.DiLoCo):
        """The ranks start from different weights, and must get the first one's."""
        self.program, self.steps, inside = program, 0, program.inside
        self.module = (module or Net(seed=rank())).to(device(), program.dtype)
        options = {"bucket_cap_mb": TINY_BUCKETS, "timeout": 60}
        options |= {"sharding_strategy": inside} if inside.startswith("optim") else {}
        options |= program.options | {"replica_size": program.size} if wrap is gradslab.DiLoCo else {}
        self.model = wrap(self.module, **options)
        (kind, settings), parameters = RULES[program.rule], trained(self.module)
        groups = [parameters[1::2], parameters[::2]] if inside.startswith("two") else [parameters]
        if inside == "overlap":
            settings = settings | {"overlap_param_gather": True, "share_weights": False}
        self.optimizers = [
            kind(group, **settings)
            if "stock" in inside
            else gradslab.DistributedOptimizer(self.model, kind, group, inside != "unsharded", **settings)
            for group in groups
        ]

    def train(self, count=1):
        for _ in range(count):
            self.model.zero_grad()
            replica, position = divmod(rank(), self.program.size)
            skips = (replica, self.steps) in self.program.skips
            for micro_batch in range(last := self.program.micro_batches):
                with self.model.no_sync() if micro_batch < last - 1 else nullcontext():
                    x = inputs(rank(), self.steps, micro_batch).to(self.program.dtype)
                    x = x if device() == "cpu" else x.pin_memory().to(device(), non_blocking=True)
                    (self.model(x) * (torch.nan if skips and position == 0 else 1)).backward()
            by_hand = not self.program.options.get("auto_step", True)
            for optimizer in () if skips and by_hand else self.optimizers:
                optimizer.step()
            if by_hand:
                self.model.step()
            self.steps += 1
        return self

    def state(self):
        return {name: value.detach().cpu().clone() for name, value in self.module.state_dict().items()}

    def shared_state(self):
        with self.model.shared_weights():
            return self.state()

    def save(self, folder, **options):
        first, *others = self.optimizers
        extra = [optimizer.state_dict() for optimizer in others]
        handle = gradslab.save_checkpoint(
            folder, self.model, first, iteration=self.steps, rank_extra=extra, **options
        )
        handle.wait()
        return self

    def load(self, folder, **options):
        first, *others = self.optimizers
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            loaded = gradslab.load_checkpoint(folder, self.model, first, **options)
        for optimizer, state in zip(others, loaded.rank_extra or (), strict=False):
            optimizer.load_state_dict(state)
        self.steps, self.notices = loaded.iteration, " ".join(loaded.notices)
        return self


def assert_close(state, module, atol=2e-5, why=""):
    state = {name: value.float() for name, value in state.items()}
    torch.testing.assert_close(
        state, dict(module.state_dict()), rtol=0, atol=atol, msg=lambda text: f"{why} {text}"
    )


def assert_equal(state, expected, why=""):
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=0, msg=lambda text: f"{why} {text}")
