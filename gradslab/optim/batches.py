"""Runs of elements as the inner optimizer's parameters, opened for one of its calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.layout import ALIGNMENT
from gradslab.ddp.protocol import OwnedRun
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.masters import Master
from gradslab.shards import SCALAR_KEYS
from gradslab.tensors import flatten, memory_order, shaped_like

State = dict[str, Any]
"""One parameter's: a Shard or a plain value for each key."""

DEVICE_BATCH = 1 << 25
"""Elements. On an accelerator a larger batch needs fewer launches, and more temporary memory."""


class Elsewhere:
    """A few scratch elements that stand for parameters of which this rank owns nothing.

    They are updated like the rest, so every rank has every parameter's step count and state keys.
    """

    stage = 0

    def __init__(self, indices: list[int], dtype: torch.dtype, device: torch.device) -> None:
        self.members = dict.fromkeys(indices, slice(0, 0))
        self.weight = self.seen = torch.zeros(ALIGNMENT, dtype=dtype, device=device)
        self.gradient = torch.zeros_like(self.weight)


class Scalar:
    """A scalar parameter without the dimension that its run has, for a class that may go by the shape."""

    def __init__(self, run: OwnedRun) -> None:
        self._run, self.members, self.stage = run, run.members, run.stage

    @property
    def weight(self) -> torch.Tensor:
        return self._run.weight.view(())

    seen = weight

    @property
    def gradient(self) -> torch.Tensor:
        return self._run.gradient.view(())


@dataclass(eq=False)
class ParamSegment:
    """Elements that have one group and one step count."""

    run: OwnedRun
    group: int
    inner: InnerOptimizer
    handle: torch.Tensor
    """The inner optimizer's parameter. It holds data only during a step."""
    start: int = 0
    """In its batch."""


@dataclass(eq=False)
class Batch:
    """Segments of one type that are updated together. If that is 16 bits, their masters are one tensor."""

    segments: list[ParamSegment]
    numel: int = 0
    master: Master | None = None
    owned: bool = True
    """False for scratch elements."""
    whole: bool = False
    """Whether it is the slice of one parameter that its class needs whole. It then has no state."""

    def weights(self) -> torch.Tensor:
        """Flat, with each segment at its `start`."""
        flats = [flatten(seen := each.run.seen, memory_order(seen)) for each in self.segments]
        if any(len(flat) % ALIGNMENT for flat in flats):
            zeros = flats[0].new_zeros(ALIGNMENT)
            flats = [part for flat in flats for part in (flat, zeros[: -len(flat) % ALIGNMENT])]
        return flats[0] if len(flats) == 1 else torch.cat(flats)

    @contextmanager
    def opened(self, active: list[ParamSegment], with_gradients: bool) -> Iterator[None]:
        """Give the handles their values, and write the result to the weights."""
        weights = [each.run.weight for each in active]
        values = weights
        if self.master is not None:
            flat = self.master.value(self.weights())
            values = [shaped_like(flat[each.start :], w) for each, w in zip(active, weights, strict=True)]
        gradients = _like([each.run.gradient for each in active], values) if with_gradients else repeat(None)
        for each, value, gradient in zip(active, values, gradients, strict=False):
            each.handle.data = value
            each.handle.grad = gradient
        try:
            yield
        finally:
            empty = values[0].new_empty(0)
            for each in active:
                each.handle.grad, each.handle.data = None, empty
        if self.master is not None:
            self.master.store(flat)
            _torch.copy_each(weights, values)
        if with_gradients:
            torch.autograd.graph.increment_version(weights)


Active = dict[Batch, list[ParamSegment]]


def _like(gradients: list[torch.Tensor], values: list[torch.Tensor]) -> list[torch.Tensor]:
    """Fused kernels pair elements by address."""
    pairs = enumerate(zip(gradients, values, strict=True))
    copies = {k: torch.empty_like(v) for k, (g, v) in pairs if g.dtype != v.dtype or g.stride() != v.stride()}
    _torch.copy_each(list(copies.values()), [gradients[k] for k in copies])
    return [copies.get(k, gradient) for k, gradient in enumerate(gradients)] if copies else gradients


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def is_dense(value: Any) -> bool:
    """False for a tensor that only wraps others, as quantised state may."""
    return torch.is_tensor(value) and not hasattr(value, "__tensor_flatten__")


def is_per_element(key: Any, shape: Sequence[int] | None, like: Sequence[int]) -> bool:
    """Whether state of this shape has a value for each element of a parameter of the shape `like`."""
    return shape is not None and tuple(shape) == tuple(like) and (bool(shape) or key not in SCALAR_KEYS)


def plain_attributes(parameter: torch.Tensor) -> dict[str, Any]:
    """Such as `no_weight_decay`, which some optimizers look for."""

    def is_plain(value: Any) -> bool:
        return (
            all(map(is_plain, value))
            if isinstance(value, list | tuple)
            else isinstance(value, int | float | str)
        )

    return {key: value for key, value in vars(parameter).items() if is_plain(value)}
