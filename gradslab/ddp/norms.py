"""Gradient norms, summed so that the error does not grow with the model."""

import math
from collections.abc import Iterator, Sequence

import torch

from gradslab import _torch

_CPU_CHUNK = 1 << 18


def is_reliable(norm: float, order: float) -> bool:
    """Whether fp32 has held the powers that were summed for it. A NaN is as reliable as it gets."""
    return not (norm == math.inf or norm < 1e-24 ** (1 / order)) or order == math.inf


def norm_of(gradients: Sequence[torch.Tensor], order: float, like: torch.Tensor) -> torch.Tensor:
    """Of all their elements, as a 0-dim tensor of `like`'s type and device.

    On a device it overflows where torch's does, since the host would have to wait to find that out.
    """
    gradients = [
        torch.view_as_real(g) if g.is_complex() and order == 2 else g for g in gradients if g.numel()
    ]
    if not gradients:
        return torch.zeros_like(like)
    if order == 2 and like.is_cpu:  # torch's own norm is slower there, and adds in one long fp32 chain
        wide = (chunk.float() if chunk.itemsize < 4 else chunk for chunk in _chunks(gradients))
        norm = torch.full_like(like, sum(torch.dot(chunk, chunk).item() for chunk in wide) ** 0.5)
    else:
        norms = torch.stack(_torch.norm_of_each(gradients, order))
        norm = torch.linalg.vector_norm(norms.to(like.dtype), order)
    if like.is_cpu and not is_reliable(norm.item(), order):
        peak = norm_of(gradients, math.inf, like).item()
        if 0 < peak < math.inf:
            powers = (chunk.abs().double().div_(peak).pow_(order).sum() for chunk in _chunks(gradients))
            norm = peak * sum(powers, torch.zeros_like(like)) ** (1 / order)
    return norm


def combined(norms: torch.Tensor, order: float) -> torch.Tensor:
    """The norm of all that these are the norms of. Their powers may overflow where it does not."""
    peak = norms.max()
    scale = peak.where((peak > 0) & (peak < math.inf), 1)
    return torch.linalg.vector_norm(norms / scale, order) * scale


def _chunks(gradients: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    flats = (gradient.reshape(-1) for gradient in gradients)
    return (c for flat in flats for c in (flat.split(_CPU_CHUNK) if len(flat) > _CPU_CHUNK else (flat,)))
