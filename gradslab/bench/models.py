"""Plain modules that know nothing of gradslab, and real text for them."""

import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

from gradslab.bench.workloads import Workload

VOCABULARY, SEQUENCE = 8192, 128


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int = VOCABULARY) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(SEQUENCE, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids[:, :-1]) + self.positions(torch.arange(SEQUENCE, device=ids.device))
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), ids[:, 1:].flatten())


class ManySmallLayers(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.width = width

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = (ids[:, :-1] / VOCABULARY).view(-1, self.width)
        for block in self.blocks:
            x = torch.add(x, block(x), alpha=0.01)
        return x.square().mean()


def build_model(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    return (GPT if workload.width >= 64 else ManySmallLayers)(workload.layers, workload.width)


class Text:
    """The words of the documentation that Python ships, so that the losses mean something."""

    def __init__(self, workload: Workload, rank: int, device: torch.device) -> None:
        words = re.findall(r"\w+|\S", " ".join(topics[name] for name in sorted(topics)))
        ids = {word: number for number, (word, _) in enumerate(Counter(words).most_common(VOCABULARY))}
        self._windows = torch.tensor([ids.get(word, 0) for word in words]).unfold(0, SEQUENCE + 1, 1)
        self._workload, self._rank, self._device = workload, rank, device

    def micro_batches(self, step: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(step * 4096 + self._rank)
        shape = self._workload.micro_batches, self._workload.sequences
        return list(
            self._windows[torch.randint(len(self._windows), shape, generator=generator)].to(self._device)
        )
