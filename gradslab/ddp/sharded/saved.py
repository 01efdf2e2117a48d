"""Autograd saves the place of a weight, not its memory, and backward gathers the weight when it asks for it.

So a unit is gathered again exactly if a gradient needs it, whichever code has used it in forward.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from gradslab import _torch
from gradslab.ddp.sharded.weight import Former, Weight
from gradslab.errors import UsageError


class Source(Protocol):
    def weight_of(self, tensor: torch.Tensor) -> Weight | None:
        """The one that it is, or in whose gathered memory it lies."""

    def whole_buffer(self, weight: Weight) -> torch.Tensor:
        """Gathers the flat buffer that it lies in."""


sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


class _Activation(NamedTuple):
    """Under hooks, torch leaves it to them to notice an edit."""

    tensor: torch.Tensor
    write_count: int

    def unpack(self) -> torch.Tensor:
        _check_unchanged(self.tensor, self.write_count, _torch.write_count(self.tensor))
        return self.tensor


class _Foreign(NamedTuple):
    """What other hooks have packed, such as those of a checkpoint."""

    packed: Any
    hook: Callable[[Any], torch.Tensor]

    def unpack(self) -> torch.Tensor:
        return self.hook(self.packed)


class _Place(NamedTuple):
    source: Source
    weight: Weight
    former: Former
    write_count: int
    view: tuple[torch.dtype, Any, torch.Size, tuple[int, ...]] | None
    """Type, offset, shape and strides. None for the parameter itself."""
    cast: bool
    """Whether it is a view of a copy in that type, as autocast makes."""

    def unpack(self) -> torch.Tensor:
        flat = self.source.whole_buffer(self.weight)
        with _torch.raw_tensors():
            value = self._value(flat)
            _check_unchanged(value, self.write_count, _torch.write_count(self.weight.parameter))
            if self.view is None:
                return value
            dtype, offset, shape, strides = self.view
            value = value.to(dtype) if self.cast else value
            offset += value.storage_offset() * value.itemsize // dtype.itemsize
            return value.new_empty(0, dtype=dtype).set_(value.untyped_storage(), offset, shape, strides)

    def _value(self, flat: torch.Tensor) -> torch.Tensor:
        """As in plain PyTorch, the parameter itself follows an assignment to `.data`, and a view does not."""
        if self.view is not None and self.former.values is not None:
            return self.former.values
        if self.view is not None and self.weight.storage is not None:
            return self.weight.view_in(flat)
        return self.weight.value(flat)


def _check_unchanged(tensor: torch.Tensor, expected: int, found: int) -> None:
    if found != expected:
        raise UsageError(
            "One of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(tensor.shape)} is at version {found}; expected version {expected}. "
            "Run backward before the step or the edit, or edit a copy."
        )


def _place_of(tensor: torch.Tensor, autocast: torch.dtype | None) -> _Place | None:
    if not _torch.is_plain_memory(tensor):
        return None
    base, original = _torch.cast_from(tensor)
    for source in sources:
        if (weight := source.weight_of(tensor if original is None else original)) is None:
            continue
        # A copy that the program has made may have been edited through `.data`, as quantisers do.
        if original is not None and not (
            (base.dtype, base.stride(), base.device) == (autocast, weight.like.stride(), original.device)
            and weight.is_in_place
        ):
            return None
        view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        count = _torch.write_count(weight.parameter)
        itself = tensor is weight.parameter
        return _Place(source, weight, weight.former, count, None if itself else view, original is not None)
    return None


class _Pack:
    def __init__(
        self, outer: tuple[Callable[..., Any], Callable[..., Any]] | None, autocast: torch.dtype | None
    ) -> None:
        self.outer, self.autocast = outer, autocast

    @_torch.never_compiled
    def __call__(self, tensor: torch.Tensor) -> _Activation | _Foreign | _Place:
        with _torch.without_subclass_hooks():
            place = _place_of(tensor, self.autocast)
        if self.outer is None:
            return place or _Activation(tensor.detach(), _torch.write_count(tensor))
        if place is None:
            return _Foreign(self.outer[0](tensor), self.outer[1])
        # A checkpoint pairs what it recomputes with what it saw in forward, by their order.
        self.outer[0](place.unpack())
        return place


@_torch.never_compiled
def _unpack(packed: _Activation | _Foreign | _Place) -> torch.Tensor:
    return packed.unpack()


@contextmanager
def saving_places(device: torch.device) -> Iterator[None]:
    """Hooks that are active already go on seeing all other tensors."""
    outer, kind = _torch.saved_tensors_hooks(), device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if outer is not None and isinstance(ours := outer[0], _Pack):
        if ours.autocast == autocast:
            yield
            return
        outer = ours.outer
    with torch.autograd.graph.saved_tensors_hooks(_Pack(outer, autocast), _unpack):
        yield
