"""The parts of a transformer block."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.model.attention import Scope
from gradslab.trainer.model.precision import WideLinear
from gradslab.trainer.model.rope import Rotation, rotate


def linear(inputs: int, outputs: int, bias: bool, widen: bool) -> nn.Linear:
    """Stock where it can be: LocalDDP writes a stock layer's gradient straight into its buffer."""
    return (WideLinear if widen else nn.Linear)(inputs, outputs, bias)


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.epsilon, self.offset = config.norm_epsilon, config.norm_offset
        self.weight = nn.Parameter(torch.empty(width))
        centred = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.empty(width)) if centred else None

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight + 1 if self.offset else self.weight
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.epsilon)
        return F.layer_norm(x, gain.shape, gain, self.bias, self.epsilon)


class KeyValueCache:
    """One layer's keys and values so far, for generation."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._stored: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        batch, heads, length, size = keys.shape
        self._stored = self._stored or [keys.new_empty(batch, heads, self.capacity, size) for _ in range(2)]
        for stored, new in zip(self._stored, (keys, values), strict=True):
            stored[:, :, self.length : self.length + length] = new
        self.length += length
        return [stored[:, :, : self.length] for stored in self._stored]


class Attention(nn.Module):
    """The fused matrix holds all query rows, then the keys', then the values'."""

    def __init__(self, config: ModelConfig, widen: bool, recompute: bool) -> None:
        super().__init__()
        self.sizes, self.head_size, self.dropout = (
            config.qkv_sizes,
            config.head_size,
            config.attention_dropout,
        )
        self.widen, self.recompute = widen, recompute
        self.interleaved = config.rotary_interleaved
        qkv_bias, out_bias, _ = config.biases
        self.qkv = linear(config.hidden_size, sum(self.sizes), qkv_bias, widen)
        self.query_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.key_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.out = linear(self.sizes[0], config.hidden_size, out_bias, widen)

    def forward(
        self, x: Tensor, rotation: Rotation | None, scope: Scope, cache: KeyValueCache | None
    ) -> Tensor:
        parts = self.qkv(x).split(self.sizes, -1)
        queries, keys, values = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in parts)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rotation is not None:
            queries, keys = (rotate(part, rotation, self.interleaved) for part in (queries, keys))
        if cache is not None:
            keys, values = cache.extend(keys, values)
        redo = self.recompute and self.training
        attend = partial(checkpoint, self._attend, use_reentrant=False) if redo else self._attend
        return self.out(attend(queries, keys, values, scope).transpose(1, 2).flatten(2))

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, scope: Scope) -> Tensor:
        dtype = queries.dtype
        if self.widen:
            queries, keys, values = queries.float(), keys.float(), values.float()
        return scope.attend(queries, keys, values, self.dropout if self.training else 0.0).to(dtype)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, widen: bool) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = linear(config.hidden_size, config.up_size, config.bias, widen)
        self.down = linear(config.ffn_hidden_size, config.hidden_size, config.bias, widen)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.activation == "swiglu":
            gate, x = x.chunk(2, -1)
            return self.down(F.silu(gate) * x)
        if self.activation == "squared_relu":
            x = F.relu(x)
            return self.down(x * x)
        return self.down(F.gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none"))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, widen: bool, recompute_attention: bool) -> None:
        super().__init__()
        self.dropout = config.hidden_dropout
        self.attention_norm = Norm(config, config.hidden_size)
        self.attention = Attention(config, widen, recompute_attention)
        self.mlp_norm = Norm(config, config.hidden_size)
        self.mlp = MLP(config, widen)

    def forward(
        self, x: Tensor, rotation: Rotation | None, scope: Scope, cache: KeyValueCache | None = None
    ) -> Tensor:
        mixed = self.attention(self.attention_norm(x), rotation, scope, cache)
        x = x + F.dropout(mixed, self.dropout, self.training)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), self.dropout, self.training)
