"""Megatron's decoder, which covers GPT-2, Llama, Qwen and Mistral."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.schema import ComputeConfig
from gradslab.trainer.model.attention import Documents, Scope, flash_works, may_use_flash
from gradslab.trainer.model.layers import Block, KeyValueCache, Norm, linear
from gradslab.trainer.model.loss import OutputLoss, Targets
from gradslab.trainer.model.precision import DTYPES, needs_widening
from gradslab.trainer.model.rope import Rotation, rope_rotation


class GPT(nn.Module):
    """Maps (batch, length) token ids to logits over the padded vocabulary. Made by `build_model`."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, widen: bool, flash: bool) -> None:
        super().__init__()
        self.config, self.flash, self.compiled = config, flash, compute.compile
        self.recomputed = recomputed_chunks(config, compute)
        width, selective = config.hidden_size, compute.recompute_granularity == "selective"
        self.embedding = _table(config.padded_vocab_size, width)
        self.positions = _table(config.max_positions, width) if config.position_table else None
        self.blocks = nn.ModuleList(Block(config, widen, selective) for _ in range(config.num_layers))
        self.final_norm = Norm(config, width)
        self.output = linear(width, config.padded_vocab_size, False, widen)
        self.loss = OutputLoss(config.z_loss, widen, compute.compile)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        documents: Documents | None = None,
        caches: Sequence[KeyValueCache] | None = None,
        targets: Targets | None = None,
    ) -> Tensor:
        """With `targets`, the summed loss instead. With `caches`, only the last position gets logits.

        As in Megatron, `positions` index the learned table, and rope goes by a token's place in the sample.
        """
        config, seen = self.config, caches[0].length if caches else 0
        places = torch.arange(seen, seen + tokens.shape[1], device=tokens.device)
        scopes = self._scopes(documents, seen + tokens.shape[1])
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(places[None] if positions is None else positions)
        dropout = config.hidden_dropout if config.embedding_dropout is None else config.embedding_dropout
        x = F.dropout(x, dropout, self.training)
        rotation = rope_rotation(config, places, x.dtype) if config.rotary_size else None
        if caches:
            for block, scope, cache in zip(self.blocks, scopes, caches, strict=True):
                x = block(x, rotation, scope, cache)
            return self.output(self.final_norm(x[:, -1:]))
        chunks = self.recomputed if self.training else []
        for chunk in chunks:
            x = checkpoint(self._run_blocks, chunk, x, rotation, scopes, use_reentrant=False)
        rest = range(chunks[-1].stop if chunks else 0, len(self.blocks))
        x = self.final_norm(self._run_blocks(rest, x, rotation, scopes))
        return self.output(x) if targets is None else self.loss(x, self.output, targets)

    def _scopes(self, documents: Documents | None, length: int) -> list[Scope]:
        """Each layer's."""
        windows = [window if window and window < length else None for window in self.config.windows]
        scopes = {window: Scope(documents, window, self.flash, self.compiled) for window in set(windows)}
        return [scopes[window] for window in windows]

    def _run_blocks(
        self, layers: range, x: Tensor, rotation: Rotation | None, scopes: Sequence[Scope]
    ) -> Tensor:
        for layer in layers:
            x = self.blocks[layer](x, rotation, scopes[layer])
        return x


def _table(rows: int, width: int) -> nn.Embedding:
    # nn.Embedding's own initialisation would be thrown away, and on the meta device it imports the compiler.
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


def recomputed_chunks(config: ModelConfig, compute: ComputeConfig) -> list[range]:
    """The runs of layers, from the first on, whose activations are dropped and computed again in backward."""
    layers, size = config.num_layers, compute.recompute_num_layers
    if compute.recompute_granularity != "full":
        return []
    if compute.recompute_method == "block":
        return [range(layer, layer + 1) for layer in range(min(size, layers))]
    return [range(first, min(first + size, layers)) for first in range(0, layers, size)]


def build_model(config: ModelConfig, compute: ComputeConfig, device: torch.device, meta: bool = False) -> GPT:
    """A model whose weights are not set: `initialize` it, or load them. With `meta` they take no memory."""
    dtype = DTYPES[compute.dtype]
    flash = may_use_flash(dtype, config.head_size, config.attention_dropout, device)
    flash = flash and flash_works(dtype, config.head_size, device)
    with torch.device("meta"):
        model = GPT(config, compute, needs_widening(compute.dtype, device), flash)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            storage = torch.empty(parameter.shape, dtype=dtype, device="meta" if meta else device)
            setattr(module, name, nn.Parameter(storage))
    if config.tied:
        model.output.weight = model.embedding.weight
    if compute.compile:
        for part in (*model.blocks, model.final_norm):
            part.compile()
    return model


@torch.no_grad()
def initialize(model: GPT) -> None:
    """Megatron's initialisation. The draws are fp32, so every precision starts from the same weights."""
    config = model.config
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
        elif parameter.dim() == 1:
            parameter.fill_(0.0 if config.norm_offset else 1.0)
        else:
            feeds_residual = name.endswith(("attention.out.weight", "mlp.down.weight"))
            std = config.init_std / (math.sqrt(2 * config.num_layers) if feeds_residual else 1)
            if parameter.dtype == torch.float32:
                parameter.normal_(0, std)
            else:
                parameter.copy_(torch.empty_like(parameter, dtype=torch.float32).normal_(0, std))
