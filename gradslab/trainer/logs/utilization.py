"""Model FLOPs utilisation: what forward and backward must compute, over what the devices can."""

import re

import torch

from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.model.precision import multiplies_in_tf32

_PEAK_TFLOPS: dict[str, dict[str, float]] = {
    r"H100 NVL|H200 NVL": {"16": 835},
    r"H100 PCIe": {"16": 756, "tf32": 378, "fp32": 51.2},
    r"H100 80GB HBM3|H200": {"16": 989.4, "tf32": 494.7, "fp32": 66.9},
    r"A[18]00": {"16": 312, "tf32": 156, "fp32": 19.5},
    r"GB200": {"16": 2500},
    r"B200": {"16": 2250},
    r"H20": {"16": 148},
    r"L40S": {"16": 362},
    r"L4": {"16": 121, "tf32": 60, "fp32": 30.3},
    r"MI300X|MI325X": {"16": 1300},
}
"""Published peaks for dense matrices, by a word of the device's name. The first match counts."""


def known_peak(name: str, dtype: str, tf32: bool) -> float | None:
    if re.search(r"MIG|Active|-\d+[ABCQ]$", name):  # part of a GPU, or a slower card under the same name
        return None
    peaks = next((row for words, row in _PEAK_TFLOPS.items() if re.search(rf"\b({words})\b", name)), {})
    return peaks.get("16" if dtype != "fp32" else "tf32" if tf32 else "fp32")


def peak_tflops(config: TrainConfig, device: torch.device) -> float | None:
    """Of one rank. None unless it was given or is known."""
    if config.log.peak_tflops or device.type != "cuda":
        return config.log.peak_tflops
    tf32 = config.compute.tf32 or multiplies_in_tf32()
    return known_peak(torch.cuda.get_device_name(device), config.compute.dtype, tf32)


def flops_per_token(config: TrainConfig) -> float:
    """Neither recomputation counts, nor keys that are later than the query or beyond its window."""
    model, length = config.model, config.data.seq_length
    beyond = sum(max(length - (window or length), 0) ** 2 for window in model.windows)
    return 3 * (model.forward_flops(length) - 2 * model.qkv_sizes[0] * beyond) / length


def utilization(config: TrainConfig, tokens_per_s: float, peak: float | None) -> float | None:
    return tokens_per_s * flops_per_token(config) / (config.batch.ranks * peak * 1e12) if peak else None
