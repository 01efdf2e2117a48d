"""Gradient norms, summed so that the error does not grow with the model."""

from collections.abc import Sequence

import torch

from gradslab import _torch

_CPU_CHUNK = 1 << 18


def norm_of(gradients: Sequence[torch.Tensor], order: float, like: torch.Tensor) -> torch.Tensor:
    """Of all their elements, as a 0-dim tensor of `like`'s type and device."""
    gradients = [
        torch.view_as_real(g) if g.is_complex() and order == 2 else g for g in gradients if g.numel()
    ]
    if not gradients:
        return torch.zeros_like(like)
    if order == 2 and like.is_cpu:  # torch's own norm is slower there, and adds in one long fp32 chain
        flats = (gradient.reshape(-1) for gradient in gradients)
        chunks = (
            c for flat in flats for c in (flat.split(_CPU_CHUNK) if len(flat) > _CPU_CHUNK else (flat,))
        )
        wide = (chunk.float() if chunk.itemsize < 4 else chunk for chunk in chunks)
        return torch.full_like(like, sum(torch.dot(chunk, chunk).item() for chunk in wide) ** 0.5)
    return torch.linalg.vector_norm(torch.stack(_torch.norm_of_each(gradients, order)).to(like.dtype), order)
