"""Initialisation works on other tensors than the model's, so that a failure leaves the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from gradslab import _torch
from gradslab.tensors import dense_strides, shaped_like


class Place(NamedTuple):
    """Where a module holds a parameter or a buffer."""

    name: str
    module: nn.Module
    table: dict[str, Any]
    key: str
    tensor: torch.Tensor
    first: bool
    """False for the later holders of a tied tensor."""


def places_in(module: nn.Module) -> list[Place]:
    places, seen = [], set()
    for prefix, each in module.named_modules():
        for table in _torch.tensor_tables(each):
            for key, tensor in table.items():
                if tensor is not None:
                    name = _torch.plain_name(f"{prefix}.{key}".lstrip("."))
                    places.append(Place(name, each, table, key, tensor, id(tensor) not in seen))
                    seen.add(id(tensor))
    return places


def stand_in_for(tensor: torch.Tensor, device: torch.device | str, flat: Any = None) -> torch.Tensor:
    """Of the same kind and layout, with no values. It lies in `flat`, if that is given."""
    if flat is None:
        new = torch.empty_strided(tensor.shape, dense_strides(tensor), dtype=tensor.dtype, device=device)
    else:
        new = shaped_like(flat, tensor).data
    return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new


@contextmanager
def replaced(places: list[Place], choose: Callable[[Place], torch.Tensor]) -> Iterator[None]:
    try:
        for place in places:
            place.table[place.key] = choose(place)
        yield
    finally:
        for place in places:
            if place.table.get(place.key) is not place.tensor:
                setattr(place.module, place.key, place.tensor)  # A recurrent layer keeps a list of its own.
