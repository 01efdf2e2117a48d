"""Gradient norms, summed so that the error does not grow with the model."""

import math
from collections.abc import Iterable, Sequence

import torch

_CPU_CHUNK = 1 << 18


def partial_norm(gradients: Sequence[torch.Tensor], order: float) -> float:
    """The sum of |g| to the power `order`, or the largest |g| for infinity."""
    gradients = [
        torch.view_as_real(g) if g.is_complex() and order == 2 else g for g in gradients if g.numel()
    ]
    if not gradients:
        return 0.0
    if order == 2 and gradients[0].is_cpu:
        flats = (gradient.reshape(-1) for gradient in gradients)
        chunks = (
            c for flat in flats for c in (flat.split(_CPU_CHUNK) if len(flat) > _CPU_CHUNK else (flat,))
        )
        wide = (chunk.float() if chunk.itemsize < 4 else chunk for chunk in chunks)
        return sum(torch.dot(chunk, chunk).item() for chunk in wide)
    norms = [
        torch.linalg.vector_norm(g, order, dtype=torch.float32 if g.itemsize < 4 else None) for g in gradients
    ]
    values = torch.stack(norms).cpu().double()
    return (values.max() if order == math.inf else values.pow(order).sum()).item()


def combine(partials: Iterable[float], order: float) -> float:
    values = list(partials)
    if any(map(math.isnan, values)):
        return math.nan
    return max(values) if order == math.inf else sum(values) ** (1 / order)
