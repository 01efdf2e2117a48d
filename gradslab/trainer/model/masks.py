"""Which keys a query may see: earlier ones, within its document and within the layer's window."""

import torch
from torch import Tensor

from gradslab.trainer.config.architecture import ModelConfig


def layer_masks(config: ModelConfig, places: Tensor, seen: int, mask: Tensor | None) -> list[Tensor | None]:
    """For queries at `places`, after `seen` cached tokens. None stands for the kernels' own causal mask.

    `mask` is the batch's, and is causal. Layers with the same window share one tensor.
    """
    length = seen + len(places)
    window = config.window if config.window and config.window < length else None
    if not (seen or window):
        return [mask] * config.num_layers
    keys, queries = torch.arange(length, device=places.device), places[:, None]
    causal = keys <= queries if mask is None else mask
    full = causal if seen else mask
    windowed = causal & (keys > queries - window) if window else full
    return [windowed if own else full for own in config.windows]
