"""Megatron's decoder, which covers GPT-2, Llama, Qwen and Mistral."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.schema import ComputeConfig
from gradslab.trainer.model.layers import Block, KeyValueCache, Norm, linear
from gradslab.trainer.model.masks import layer_masks
from gradslab.trainer.model.precision import DTYPES, needs_widening
from gradslab.trainer.model.rope import Rotation, rope_rotation


class GPT(nn.Module):
    """Maps (batch, length) token ids to logits over the padded vocabulary. Made by `build_model`."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, widen: bool) -> None:
        super().__init__()
        self.config = config
        self.recomputed = recomputed_chunks(config, compute)
        width, selective = config.hidden_size, compute.recompute_granularity == "selective"
        self.embedding = _table(config.padded_vocab_size, width)
        self.positions = _table(config.max_positions, width) if config.position_table else None
        self.blocks = nn.ModuleList(Block(config, widen, selective) for _ in range(config.num_layers))
        self.final_norm = Norm(config, width)
        self.output = linear(width, config.padded_vocab_size, False, widen)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        """`mask` is True where attention is allowed. With `caches`, only the last position gets logits.

        As in Megatron, `positions` index the learned table, and rope goes by a token's place in the sample.
        """
        config, seen = self.config, caches[0].length if caches else 0
        places = torch.arange(seen, seen + tokens.shape[1], device=tokens.device)
        masks = layer_masks(config, places, seen, mask)
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(places[None] if positions is None else positions)
        dropout = config.hidden_dropout if config.embedding_dropout is None else config.embedding_dropout
        x = F.dropout(x, dropout, self.training)
        rotation = rope_rotation(config, places, x.dtype) if config.rotary_size else None
        if caches:
            for block, visible, cache in zip(self.blocks, masks, caches, strict=True):
                x = block(x, rotation, visible, cache)
            return self._logits(x[:, -1:])
        chunks = self.recomputed if self.training else []
        for chunk in chunks:
            x = checkpoint(self._run_blocks, chunk, x, rotation, masks, use_reentrant=False)
        rest = range(chunks[-1].stop if chunks else 0, len(self.blocks))
        return self._logits(self._run_blocks(rest, x, rotation, masks))

    def _run_blocks(
        self, layers: range, x: Tensor, rotation: Rotation | None, masks: Sequence[Tensor | None]
    ) -> Tensor:
        for layer in layers:
            x = self.blocks[layer](x, rotation, masks[layer])
        return x

    def _logits(self, x: Tensor) -> Tensor:
        return self.output(self.final_norm(x))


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
    with torch.device("meta"):
        model = GPT(config, compute, needs_widening(compute.dtype, device))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            storage = torch.empty(
                parameter.shape, dtype=DTYPES[compute.dtype], device="meta" if meta else device
            )
            setattr(module, name, nn.Parameter(storage))
    if config.tied:
        model.output.weight = model.embedding.weight
    if compute.compile:
        for block in model.blocks:
            block.compile()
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


def summed_loss(logits: Tensor, labels: Tensor, mask: Tensor | None, z_loss: float = 0.0) -> Tensor:
    """The fp32 cross-entropy, with PaLM's z-loss at that weight, summed over the unmasked tokens."""
    if mask is not None:
        labels = labels.masked_fill(mask == 0, -1)
    logits, labels = logits.flatten(0, 1), labels.flatten()
    if not z_loss:
        return F.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="sum")
    # A label's loss is log Z less its logit, so log Z needs no second softmax. Both are 0 if masked.
    losses = F.cross_entropy(logits.float(), labels, ignore_index=-1, reduction="none")
    log_z = losses - F.nll_loss(logits, labels, ignore_index=-1, reduction="none").float()
    return (losses + z_loss * log_z.square()).sum()
