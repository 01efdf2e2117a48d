"""The output layer and the cross-entropy, in little memory and with no matrix product done twice.

With few tokens the logits are kept in the model's type, and backward turns them into their gradient in place.
With many, a chunk's logits are made, differentiated and dropped in forward, and the gradients are kept.
Either way only a few rows at a time are widened to fp32.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradslab.tensors import add_product

CHUNK_TOKENS = {"cpu": 512, "accelerator": 2048}
"""A chunk reads and writes the weight's whole gradient, which takes this many tokens' products to hide.

An accelerator's fp32 products are slower, and half as many do.
"""
SLICE_ELEMENTS = {"cpu": 2**18, "accelerator": 2**24}
"""Logits that are widened at a time: few for a CPU's cache, many for an accelerator's launches."""


class Targets(NamedTuple):
    labels: Tensor
    mask: Tensor | None = None
    """0 for a token that has no loss, else 1."""
    scale: Tensor | None = None
    """What the loss will be multiplied by. In fp16, gradients taken in forward would underflow without it."""


class LossPlan(NamedTuple):
    chunk: int | None
    """Tokens. None if all the logits are kept."""
    peak_bytes: int


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "accelerator"


def plan_loss(tokens: int, ids: int, hidden: int, width: int, widen: bool, device: torch.device) -> LossPlan:
    """The way that takes less memory, for elements of `width` bytes."""
    most = CHUNK_TOKENS[_kind(device)] // (2 if width == 4 and device.type != "cpu" else 1)
    chunk = math.ceil(tokens / math.ceil(tokens / most))
    if widen:  # the products' operands and results are fp32
        whole, chunked = 6 * tokens + 4 * hidden, 4 * chunk + 8 * hidden
    else:
        narrow_product = 2 * hidden * (width == 2 and device.type != "cuda")
        whole, chunked = width * tokens, width * chunk + 4 * hidden + narrow_product
    widened = (4 if width == 4 or widen else 8) * min(SLICE_ELEMENTS[_kind(device)], tokens * ids)
    return LossPlan(chunk if chunked < whole else None, min(whole, chunked) * ids + widened)


def _cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="none")


def _scaled_softmax_(logits: Tensor, log_z: Tensor, factors: Tensor) -> None:
    wide = logits.float()  # in fp32 this is `logits`, and the copy does nothing
    logits.copy_(wide.sub_(log_z[:, None]).exp_().mul_(factors[:, None]))


class _Scores(NamedTuple):
    """For each token."""

    cross_entropy: Tensor
    log_z: Tensor
    """The logarithm of the softmax's denominator."""


class OutputLoss:
    """The fp32 cross-entropy, with PaLM's z-loss at that weight, summed over the unmasked tokens."""

    def __init__(self, z_loss: float, widen: bool, compiled: bool) -> None:
        self._z_loss, self._widen, self._compiled = z_loss, widen, compiled
        prepare: Callable[[Any], Any] = torch.compile if compiled else lambda function: function
        self._cross_entropies, self._scaled_softmax_ = prepare(_cross_entropies), prepare(_scaled_softmax_)

    def __call__(self, x: Tensor, layer: nn.Linear, targets: Targets) -> Tensor:
        x, labels, device = x.flatten(0, -2), targets.labels.flatten(), x.device
        mask = None if targets.mask is None else targets.mask.flatten()
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else x.dtype
        plan = plan_loss(len(x), layer.out_features, layer.in_features, dtype.itemsize, self._widen, device)
        if plan.chunk is None:
            return _OverLogits.apply(layer(x), labels, mask, self)
        # Sharded weights are gathered by being read. Nothing is saved of them, so backward needs no gather.
        weight, dtype = layer.weight, torch.float32 if self._widen else dtype
        scale = torch.ones((), device=device) if targets.scale is None else targets.scale
        with torch.autocast(device.type, enabled=False):
            return _OverChunks.apply(
                x, weight, labels, mask, scale, dtype, plan.chunk, torch.is_grad_enabled(), self
            )

    def _slices(self, logits: Tensor, *per_token: Tensor) -> Any:
        if self._compiled:  # its kernels widen in registers
            return [(logits, *per_token)]
        rows = max(1, SLICE_ELEMENTS[_kind(logits.device)] // logits.shape[1])
        return zip(*(each.split(rows) for each in (logits, *per_token)), strict=True)

    def score(self, logits: Tensor, labels: Tensor) -> _Scores:
        # Filled as it goes: small results kept between the slices' temporaries would make glibc's heap grow.
        losses = torch.empty_like(labels, dtype=torch.float32)
        for own_logits, own_labels, own_losses in self._slices(logits, labels, losses):
            own_losses.copy_(self._cross_entropies(own_logits, own_labels))
        # A label's loss is log Z less its logit, so log Z needs no second pass.
        return _Scores(losses, losses + logits.gather(1, labels[:, None])[:, 0])

    def total(self, scores: _Scores, mask: Tensor | None) -> Tensor:
        losses, log_z = scores
        losses = losses + self._z_loss * log_z.square() if self._z_loss else losses
        return (losses if mask is None else losses.masked_fill(mask == 0, 0)).sum()

    def differentiate_(
        self, logits: Tensor, labels: Tensor, mask: Tensor | None, scores: _Scores, scale: Tensor
    ) -> Tensor:
        """Overwrites the logits with the gradient of `scale` times their loss."""
        weights = scale.expand(len(labels)) if mask is None else scale * mask
        factors = weights * (1 + 2 * self._z_loss * scores.log_z)
        for each in self._slices(logits, scores.log_z, factors):
            self._scaled_softmax_(*each)
        # From fp32: a chance near 1 that was rounded first would cancel to noise.
        at_labels = factors * scores.cross_entropy.neg().exp() - weights
        return logits.scatter_(1, labels[:, None], at_labels.to(logits.dtype)[:, None])


class _OverLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, mask: Tensor | None, loss: OutputLoss) -> Tensor:
        ctx.loss, ctx.scores = loss, loss.score(logits.detach(), labels)
        ctx.save_for_backward(logits, labels, mask)
        return loss.total(ctx.scores, mask)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        logits, labels, mask = ctx.saved_tensors
        return ctx.loss.differentiate_(logits.detach(), labels, mask, ctx.scores, upstream), None, None, None


class _OverChunks(torch.autograd.Function):
    """Multiplies in `dtype`, and sums the weight's gradient in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        mask: Tensor | None,
        scale: Tensor,
        dtype: torch.dtype,
        chunk: int,
        trains: bool,
        loss: OutputLoss,
    ) -> Tensor:
        x, weight, totals = x.detach().to(dtype), weight.detach().to(dtype), []
        if trains:
            for_x, for_weight = torch.empty_like(x), torch.empty_like(weight, dtype=torch.float32)
            ctx.gradients, ctx.scale = [for_x, for_weight], scale
        room = x.new_empty(chunk, len(weight))
        for first in range(0, len(x), chunk):
            rows = slice(first, first + chunk)
            inputs, own_mask = x[rows], None if mask is None else mask[rows]
            logits = torch.mm(inputs, weight.t(), out=room[: len(inputs)])
            scores = loss.score(logits, labels[rows])
            totals.append(loss.total(scores, own_mask))
            if trains:
                for_logits = loss.differentiate_(logits, labels[rows], own_mask, scores, scale)
                torch.mm(for_logits, weight, out=for_x[rows])
                add_product(for_logits.t(), inputs, for_weight, adds=first > 0)
        return torch.stack(totals).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if ctx.gradients is None:
            raise RuntimeError("The loss has handed its gradients over. Run forward again.")
        gradients, ctx.gradients, factor = ctx.gradients, None, upstream / ctx.scale
        # Autograd narrows the weight's unless the parameter accumulates in fp32.
        return *(gradient.mul_(factor) for gradient in gradients), *[None] * 7
