"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from gradslab.trainer.config.architecture import ModelConfig

Rotation = tuple[Tensor, Tensor]


def rope_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    exponents = (
        torch.arange(0, config.rotary_size, 2, dtype=torch.float32, device=device) / config.rotary_size
    )
    frequencies = 1.0 / config.rotary_base**exponents
    if scaling := config.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies if config.rope_interpolation == 1 else frequencies / config.rope_interpolation


def rope_rotation(config: ModelConfig, places: Tensor, dtype: torch.dtype) -> Rotation:
    """Cosines and signed sines, a row for each of the tokens' places. The angles are always fp32."""
    angles = places[:, None] * rope_frequencies(config, places.device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    pair = -1 if config.rotary_interleaved else -2
    return torch.stack([cos, cos], pair).flatten(1), torch.stack([-sin, sin], pair).flatten(1)


def rotate(x: Tensor, rotation: Rotation, interleaved: bool) -> Tensor:
    cos, sin = rotation
    size = cos.shape[-1]
    if size < x.shape[-1]:
        return torch.cat([rotate(x[..., :size], rotation, interleaved), x[..., size:]], -1)
    partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if interleaved else x.roll(size // 2, -1)
    return torch.addcmul(x * cos, partners, sin)
