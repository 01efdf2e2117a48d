"""The random generators that dropout and data order draw from."""

import random
import zlib
from typing import Any

import numpy as np
import torch

from gradslab.checkpoint.chunks import raw_bytes


def capture(device: torch.device) -> dict[str, Any]:
    """By generator: its state as a tensor, then any plain values that go with it."""
    _, words, gauss = random.getstate()
    _, keys, *position = np.random.get_state()
    states = {
        "torch": [torch.get_rng_state()],
        "python": [torch.from_numpy(np.array(words, dtype=np.int64)), gauss],
        "numpy": [torch.from_numpy(np.array(keys, dtype=np.int64)), *position],
    }
    if device.type != "cpu":
        states[device.type] = [torch.get_device_module(device).get_rng_state(device)]
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    for name, (tensor, *rest) in states.items():
        if name == "torch":
            torch.set_rng_state(tensor)
        elif name == "python":
            random.setstate((3, tuple(tensor.tolist()), *rest))
        elif name == "numpy":
            np.random.set_state(("MT19937", tensor.numpy().astype(np.uint32), rest[0], rest[1], rest[2]))
        elif name == device.type:
            torch.get_device_module(device).set_rng_state(tensor, device)


def digests(states: dict[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(raw_bytes(tensor)) for name, (tensor, *_) in states.items()}


def in_step(digests_by_rank: list[dict[str, int]]) -> set[str]:
    """The generators that are in the same state on every rank."""
    first = digests_by_rank[0]
    return {name for name in first if all(each.get(name) == first[name] for each in digests_by_rank)}
