"""Optimizer state by parameter name: what an optimizer hands to a checkpoint, and takes back."""

from dataclasses import dataclass, field
from typing import Any

import torch

from gradslab.tensors import memory_order

MASTER = "master"
"""The state key of a 16-bit parameter's fp32 copy."""

CLASS_NAME = "optimizer_class"
"""In a saved parameter group that has a class of its own."""

TORN = "torn"
"""In `NamedState.shared` if an exception has ended a step halfway. Such a state must not be saved."""
TORN_MESSAGE = (
    "An exception ended optimizer.step() halfway, so some weights may be a step ahead of others. Go on from "
    "the last checkpoint."
)

SCALAR_KEYS = ("step", "mu_product", "eta", "mu")
"""torch's state of one number. Beside a scalar parameter, its shape does not tell it from a Shard."""


@dataclass(frozen=True)
class Extent:
    """The run of a parameter's elements, counted in memory order, whose state one rank holds."""

    offset: int
    length: int
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    """The parameter's dimensions from outermost to innermost in memory."""

    @classmethod
    def whole(cls, parameter: torch.Tensor) -> "Extent":
        return cls(0, parameter.numel(), tuple(parameter.shape), memory_order(parameter))


@dataclass(frozen=True)
class Shard:
    """One rank's part of a state tensor that has one value for each element of its parameter."""

    data: torch.Tensor
    """One-dimensional, of `extent.length` elements."""
    extent: Extent


@dataclass
class NamedState:
    """One rank's view of an optimizer, free of rank counts, padding and bucket sizes."""

    parameters: dict[str, dict[str, Any]]
    """By parameter name and state key: a `Shard`, or a value that all holders share, such as a step count."""
    groups: list[dict[str, Any]]
    """The parameter groups, with names under "params"."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Plain values that are the same on every rank, such as the loss scale."""
