"""A small training run: on the ranks in one of the library's modes, and in plain PyTorch on the CPU."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradslab import DistributedOptimizer, LocalDDP, World, torchDDP

WIDTH, MICRO_BATCHES, CLIP = 67, 2, 0.05
ADAMW: dict[str, Any] = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}
"""With so large an eps, the update depends on the gradients' size, and a lost clip or scale shows."""


@dataclass(frozen=True)
class Mode:
    summary: str
    tolerance: float
    """For the distance from the reference's weights, as a share of how far those moved."""
    dtype: torch.dtype = torch.float32
    optimizer: dict[str, Any] | None = field(default_factory=dict)
    """DistributedOptimizer's options, or None for torch's AdamW."""
    compression: str | None = None
    autocast: bool = False
    torch_ddp: bool = False
    strategy: str | None = None


class Model(nn.Module):
    """Odd sizes, a tied weight, and a layer that only some batches use."""

    def __init__(self, seed: int = 0, dropout: float = 0.0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.rare, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.last.weight = self.first.weight
        self.middle = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 131), nn.GELU(), nn.Dropout(dropout), nn.Linear(131, WIDTH)
        )
        self.bfloat16().float()  # so that every mode starts from the same numbers

    def forward(self, x: torch.Tensor, use_rare: bool) -> torch.Tensor:
        hidden = self.first(x.to(self.first.weight.dtype)).tanh()
        hidden = hidden + self.middle(self.rare(hidden) if use_rare else hidden)
        return (self.last(hidden).float() - x.roll(1, 1)).square().mean()


def batch(step: int, rank: int, device: torch.device | str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step << 20 | rank)
    return torch.randn(MICRO_BATCHES, 16, WIDTH, generator=generator).to(device)


def flat_weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()]).cpu()


def train_plainly(steps: Iterable[int], ranks: int) -> torch.Tensor:
    """The weights of one process that takes every rank's batches, in fp32 on the CPU."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in steps:
        optimizer.zero_grad()
        for rank in range(ranks):
            for x in batch(step, rank, "cpu"):
                (model(x, rank % 2 == 0) / (MICRO_BATCHES * ranks)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return flat_weights(model)


class Replica:
    """This rank's part of the run."""

    def __init__(self, mode: Mode, world: World, seed: int = 0, dropout: float = 0.0) -> None:
        self._mode, self._world = mode, world
        module, narrow = Model(seed, dropout).to(world.device, mode.dtype), mode.dtype != torch.float32
        self.model: Any = (
            torchDDP(module, find_unused_parameters=True)
            if mode.torch_ddp
            else LocalDDP(
                module,
                narrow,
                bucket_cap_mb=0.03,
                compression=mode.compression,
                sharding_strategy=mode.strategy,
            )
        )
        self.optimizer: Any = (
            torch.optim.AdamW(self.model.parameters(), **ADAMW)
            if mode.optimizer is None
            else DistributedOptimizer(self.model, torch.optim.AdamW, **mode.optimizer, **ADAMW)
        )

    def batch(self, step: int) -> torch.Tensor:
        return batch(step, self._world.rank, self._world.device)

    def step(self, micro_batches: torch.Tensor) -> None:
        ours = self._mode.optimizer is not None
        self.optimizer.zero_grad()
        for number, x in enumerate(micro_batches, 1):
            with self.model.no_sync() if number < MICRO_BATCHES else nullcontext():
                with torch.autocast(x.device.type, torch.bfloat16) if self._mode.autocast else nullcontext():
                    loss = self.model(x, self._world.rank % 2 == 0) / MICRO_BATCHES
                (self.optimizer.scale_loss(loss) if ours else loss).backward()
        if ours:
            self.optimizer.clip_grad_norm_(CLIP)
        else:
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()

    def train(self, steps: Iterable[int]) -> torch.Tensor:
        """The weights afterwards."""
        for step in steps:
            self.step(self.batch(step))
        return flat_weights(self.model)
