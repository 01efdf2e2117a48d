"""The trainer's peer: a Llama in plain PyTorch, whose weights have the trainer's names."""

import torch
from torch import nn
from torch.nn import functional


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.attention = nn.ModuleDict({"qkv": _linear(width, 3 * width), "out": _linear(width, width)})
        self.mlp_norm = nn.RMSNorm(width, 1e-5)
        self.mlp = nn.ModuleDict({"up": _linear(width, 2 * inner), "down": _linear(inner, width)})

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        heads = self.attention["qkv"](self.attention_norm(x)).unflatten(2, (3, -1, 2 * cos.shape[1]))
        q, k, v = (each.transpose(1, 2) for each in heads.unbind(2))
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention["out"](attended.transpose(1, 2).flatten(2))
        gate, up = self.mlp["up"](self.mlp_norm(x)).chunk(2, -1)
        return x + self.mlp["down"](functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, inner: int, head_size: int, vocabulary: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, inner) for _ in range(layers))
        self.final_norm, self.output = nn.RMSNorm(width, 1e-5), _linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids[:, :-1])
        rates = 10000 ** -(torch.arange(0, self.head_size, 2, device=x.device) / self.head_size)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(x, ids[:, 1:])

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.output(self.final_norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def compile_in_parts(self) -> None:
        for block in self.blocks:
            block.compile()
        vars(self)["loss"] = torch.compile(self.loss)
