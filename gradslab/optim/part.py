"""A sharded tensor in `optimizer.state`: this rank's elements, edited as if it had the parameter's shape.

Every rank gets one, also if it holds all or none of the parameter, so what is refused is refused on all.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import torch

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.shards import Extent
from gradslab.tensors import flatten, operation_name, unflatten

_SHAPE = {"shape", "size", "dim", "ndim", "numel"}
_HARMLESS = {"dtype", "device", "is_cpu", "is_floating_point", "requires_grad", "is_sparse", "__repr__"}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "view_as", "reshape_as", "squeeze", "unsqueeze"}
_SELECTS = _RESHAPES | {"__getitem__", "narrow", "select", "index_select", "diagonal", "masked_select"}
_SELECTS |= {"t", "T", "mT", "transpose", "permute", "split", "chunk", "unbind", "tensor_split"}
_REDUCES = {"sum", "mean", "amax", "amin", "max", "min", "std", "var", "any", "all", "argmax", "argmin"}
_ALSO_POINTWISE = {"zero", "fill", "constant", "copy", "deepcopy", "detach", "data", "contiguous", "isclose"}
_ALSO_POINTWISE |= {"to", "cpu", "cuda", "npu", "float", "double", "half", "bfloat16", "bool", "pin_memory"}
_ALSO_POINTWISE |= {"zeros_like", "ones_like", "empty_like", "full_like", "allclose", "share_memory"}
_ALSO_POINTWISE |= {"and", "or", "xor", "invert", "truediv", "rdiv", "rtruediv", "rpow", "radd", "rmul"}
_AUGMENTED = {f"__i{name}__": name for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}


@dataclass(frozen=True, eq=False)
class Place:
    """Which of a parameter's elements a tensor stands for, and which of those are here."""

    name: str
    parameter: torch.Tensor
    extent: Extent
    shape: tuple[int, ...]
    """As the stock optimizer's tensor would have it."""
    selection: torch.Tensor | None = None
    """Of that shape: each element's position among this rank's. None if all are meant, in their order."""

    @property
    def whole(self) -> bool:
        return self.extent.length == math.prod(self.extent.shape)

    @property
    def some(self) -> bool:
        """Whether it stands for fewer elements than the parameter has, rather than for all in any order."""
        return math.prod(self.shape) != math.prod(self.extent.shape)

    def positions(self, device: torch.device) -> torch.Tensor:
        if self.selection is not None:
            return self.selection.to(device)
        extent = self.extent
        counted = torch.arange(-extent.offset, math.prod(extent.shape) - extent.offset, device=device)
        return (counted if self.whole else unflatten(counted, extent.shape, extent.dim_order)).reshape(
            self.shape
        )

    def here(self, positions: torch.Tensor) -> torch.Tensor:
        return (positions >= 0) & (positions < self.extent.length)

    def cut(self, values: torch.Tensor) -> torch.Tensor:
        """This rank's elements of an ordinary tensor."""
        values, extent = values.expand(self.shape), self.extent
        if self.selection is not None:
            return values[self.here(self.positions(values.device))]
        if self.whole:
            return values
        flat = flatten(values.reshape(extent.shape), extent.dim_order)
        return flat[extent.offset : extent.offset + extent.length]

    def refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"optimizer.state's {self.name} is sharded over the ranks, so {what}. Edit it elementwise or by "
            "index, in the same way on every rank; or edit optimizer.full_state_dict() and load that; or "
            "pass shard=False."
        )


class StatePart(torch.Tensor):
    place: Place
    derived: bool
    """Whether it is something else, such as a norm, that was computed from this rank's elements alone."""
    source: "tuple[StatePart, torch.Tensor] | None"
    """For a view that has memory of its own: what it is a view of, and its elements' positions there."""

    @classmethod
    def of(cls, data: torch.Tensor, place: Place, derived: bool = False, source: Any = None) -> "StatePart":
        part = data.as_subclass(cls)
        part.place, part.derived, part.source = place, derived, source
        return part

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_subclass_hooks():
            return _apply(function, operation_name(function), tuple(args), kwargs or {})

    def __create_write_items__(self, *ignored: Any) -> NoReturn:
        """torch.distributed.checkpoint would keep one rank's."""
        raise UsageError(
            f"optimizer.state's {self.place.name} is this rank's part only. Give "
            "torch.distributed.checkpoint the optimizer, or its state_dict()."
        )

    __create_chunk_list__ = __create_write_items__


def local(value: Any) -> Any:
    """This rank's elements, as an ordinary tensor."""
    if not isinstance(value, StatePart):
        return value
    with _torch.without_subclass_hooks():
        if value.source is not None:
            value.copy_(local(value.source[0]).take(value.source[1]))
        return value.as_subclass(torch.Tensor)


def elements_for(place: Place, value: Any, shape: torch.Size | None = None) -> Any:
    """What stands beside this rank's elements at `place`, if `value` stands beside all of them.

    A flat tensor of `shape` is taken to have been cut already.
    """
    if not torch.is_tensor(value):
        return value
    if not isinstance(value, StatePart):
        sizes = zip(reversed(value.shape), reversed(place.shape), strict=False)
        if value.dim() <= len(place.shape) and all(size in (1, wanted) for size, wanted in sizes):
            return place.cut(value) if value.dim() else value
        if value.shape == shape and place.selection is None:
            return value
        place.refuse(f"it cannot be combined with a tensor of shape {tuple(value.shape)}")
    theirs, data = value.place, local(value)
    if value.derived:
        place.refuse("it cannot use a value, such as a norm, that came from this rank's elements alone")
    if theirs.parameter is place.parameter and (theirs.extent, theirs.shape) == (place.extent, place.shape):
        if place.selection is None and theirs.selection is None:
            return data
        if torch.equal(positions := place.positions(data.device), theirs.positions(data.device)):
            held = positions[place.here(positions)]
            if place.selection is None:
                return data.new_zeros(place.shape if place.whole else place.extent.length).put_(held, data)
            return data.take(held) if theirs.selection is None else data
    place.refuse("its elements cannot be combined with others, which another rank may hold")


@cache
def _is_pointwise(stem: str) -> bool:
    return stem in _ALSO_POINTWISE or _torch.is_pointwise(stem)


def _apply(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(_torch.tensors_in((args, kwargs)))
    parts = [tensor for tensor in tensors if isinstance(tensor, StatePart)]
    part = next((each for each in parts if not each.derived), parts[0])
    place, stem = part.place, _AUGMENTED.get(name, name.strip("_"))
    in_place = name in _AUGMENTED or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    target = kwargs.get("out") if kwargs.get("out") is not None else tensors[0] if in_place else None

    def run(convert: Any = local) -> Any:
        converted = _torch.map_tensors(convert, (args, kwargs))
        return function(*converted[0], **converted[1])

    if name.startswith("_foreach_"):
        method = getattr(torch.Tensor, name.removeprefix("_foreach_"))
        rows = ([a[k] if isinstance(a, list | tuple) else a for a in args] for k in range(len(args[0])))
        return [method(*row, **kwargs) for row in rows]
    if getattr(function, "__name__", "") == "__set__":
        rebinds = name == "data" and not part.derived
        if rebinds and place.selection is not None:
            place.refuse("a part of it cannot be given other memory")
        return function(args[0], _assigned(part, args[1]) if rebinds else local(args[1]))
    if name in _SHAPE and place.some and not part.derived:
        return run(lambda _: place.selection)
    if name in _SHAPE or name in _HARMLESS or name.startswith("new_"):
        return run()
    if name == "__deepcopy__":
        return StatePart.of(local(part).clone(), place, part.derived)
    if name == "all_reduce" and part.derived:  # from here on it is the same on all ranks
        part.__class__ = torch.Tensor  # type: ignore[assignment]
        return run()
    if target is not None and not isinstance(target, StatePart):
        wants_all = tuple(target.shape) == place.shape and not part.derived
        is_weight = target.data_ptr() == place.parameter.data_ptr() and not part.derived
        if is_weight or (wants_all and not place.whole) or (place.some and not part.derived):
            place.refuse(f"`{name}` cannot write it to a whole tensor")
        run()
        return target
    if part.derived:
        return _derived(run(), place) if target is None else (run(), target)[1]
    if isinstance(target, StatePart):
        if target.derived:
            return (run(), target)[1]
        part, place = target, target.place
    if name in ("__getitem__", "__setitem__") and isinstance(args[1], StatePart):
        return _by_mask(function, part, args)
    if name in ("__setitem__", "index_fill_", "index_copy_", "index_add_"):
        return _write(name, args, kwargs)
    if name in _SELECTS and args and args[0] is part and not any(isinstance(a, torch.dtype) for a in args):
        return _select(function, name, part, args[1:], kwargs)
    reduces = stem in _REDUCES and not (len(args) > 1 and torch.is_tensor(args[1]))
    if _is_pointwise(stem) and not reduces and not (stem == "where" and len(args) == 1):
        return _pointwise(function, stem, part, args, kwargs, writes=target is not None)
    if target is not None or place.some:
        place.refuse(f"`{name}` cannot be applied to {'a part of it' if place.some else 'it'}")
    along = args[1] if reduces and len(args) > 1 else kwargs.get("dim") if reduces or stem == "norm" else None
    if along is not None and len(place.shape) > 1:
        place.refuse(f"`{name}` cannot run along a dimension")
    if stem in ("max", "min", "amax", "amin") and not part.numel():
        return _derived(torch.full((), -math.inf if "max" in stem else math.inf, device=part.device), place)
    return run() if name in ("__reduce_ex__", "as_subclass") else _derived(run(), place)


def _derived(result: Any, place: Place) -> Any:
    return StatePart.of(result, place, derived=True) if torch.is_tensor(result) else result


def _assigned(part: StatePart, value: torch.Tensor) -> torch.Tensor:
    elements = elements_for(part.place, value, part.shape)
    if elements.shape != part.shape:
        part.place.refuse(f"it cannot become a tensor of shape {tuple(value.shape)}")
    return elements


def _pointwise(function: Any, stem: str, part: StatePart, args: Any, kwargs: Any, writes: bool) -> Any:
    data = local(part)

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is part or stem == "to":
            return data if tensor is part else local(tensor)
        return elements_for(part.place, tensor, data.shape)

    args, kwargs = _torch.map_tensors(convert, (args, kwargs))
    result = function(*args, **kwargs)
    if writes and part.source is not None:
        _store(part, data)
    if writes or result is data:
        return part
    source = part.source if stem in ("data", "detach") else None
    return StatePart.of(result, part.place, source=source) if torch.is_tensor(result) else result


def _store(part: StatePart, data: torch.Tensor) -> None:
    while part.source is not None:
        part, positions = part.source
        data = local(part).put_(positions, data)


def _select(function: Any, name: str, part: StatePart, args: Any, kwargs: Any) -> Any:
    place, data = part.place, local(part)
    if name.endswith("_as"):
        other = args[0].place.shape if isinstance(args[0], StatePart) else args[0].shape
        function, args = getattr(torch.Tensor, name.removesuffix("_as")), (other,)
    if any(isinstance(each, StatePart) for each in _torch.tensors_in((args, kwargs))):
        place.refuse("it cannot be indexed by a value that came from this rank's elements alone")
    in_order = place.whole or list(place.extent.dim_order) == sorted(place.extent.dim_order)
    if name in _RESHAPES and place.selection is None and in_order and data.is_contiguous():
        shape = tuple(function(torch.empty(place.shape, device="meta"), *args, **kwargs).shape)
        return StatePart.of(data.view(shape) if place.whole else data, replace(place, shape=shape))
    # Each element's position in `data`, beside its position among this rank's elements of the parameter.
    positions = within = place.positions(data.device)
    if place.selection is not None:
        within = place.here(positions).reshape(-1).cumsum(0).sub_(1).view(place.shape)

    def selected(chosen: torch.Tensor, inside: torch.Tensor) -> StatePart:
        held = inside[place.here(chosen)]
        is_view = chosen.untyped_storage().data_ptr() == positions.untyped_storage().data_ptr()
        source = (part, held) if is_view or name == "__setitem__" else None
        return StatePart.of(
            data.take(held), replace(place, shape=tuple(chosen.shape), selection=chosen), source=source
        )

    chosen, inside = (function(each, *args, **kwargs) for each in (positions, within))
    return selected(chosen, inside) if torch.is_tensor(chosen) else tuple(map(selected, chosen, inside))


def _write(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    part, index, value = args[0], args[1], args[-1]
    if name != "__setitem__":
        if len(args) != 4 or (name == "index_add_" and len(args[2].unique()) < args[2].numel()):
            part.place.refuse(f"`{name}` takes its arguments by position, and each index once")
        index = (slice(None),) * (args[1] % len(part.place.shape)) + (args[2],)
    if name == "__setitem__" and (index is Ellipsis or (isinstance(index, slice) and index == slice(None))):
        chosen = part
    else:
        chosen = _select(torch.Tensor.__getitem__, "__setitem__", part, (index,), {})
    method = "add_" if name == "index_add_" else "copy_" if torch.is_tensor(value) else "fill_"
    _pointwise(getattr(torch.Tensor, method), method, chosen, (chosen, value), kwargs, writes=True)
    return part


def _by_mask(function: Any, part: StatePart, args: tuple[Any, ...]) -> Any:
    """As in `average[average.isnan()] = 0`. How many elements that selects, no rank knows."""
    data, mask = local(part), elements_for(part.place, args[1])
    if len(args) == 2:
        return _derived(function(data, mask), part.place)
    value = args[2]
    if torch.is_tensor(value) and isinstance(value, StatePart) != bool(value.dim()):
        part.place.refuse("a mask made from it can be assigned only a number")
    function(data, mask, local(value))
    _store(part, data)
    return None
