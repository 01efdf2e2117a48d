"""Puts the host's numbers on the device."""

from collections.abc import Sequence
from typing import Any

import torch


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.tensor(values, device=device)`, without its wait for the device."""
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
