"""A sharded parameter's class outside its module's forward. An operation that needs values gathers them."""

import weakref
from contextlib import AbstractContextManager, ExitStack
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.sharded.weight import Weight
from gradslab.tensors import operation_name

_ATTRIBUTES_WITH_VALUES = frozenset(
    {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
)
_NEEDS_NO_VALUES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__", "__hash__"}
    | {"is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "has_names"}
    | {"requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook", "__dir__"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided", "result_type"}
    | {
        "_has_compatible_shallow_copy_type",
        "_use_count",
        "_is_view",
        "is_same_size",
        "is_pinned",
        "is_shared",
    }
)
_NEEDS_LAYOUT = frozenset({"stride", "is_contiguous", "dim_order", "storage_offset"})
_LIKE = frozenset(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint"))
_NEEDS_FIRST_VALUES = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_ACCESSORS = "__get__", "__set__", "__delete__"
_KEY = "_gradslab_weight"


class Owner(Protocol):
    def reading(self, weight: Weight, operation: str = "") -> AbstractContextManager[None]:
        """In this context the parameter has its values."""


class _Tag(NamedTuple):
    owner: Owner
    weight: Weight
    stock: type


@lru_cache(maxsize=1024)
def _needs_no_values(function: Any) -> bool:
    name, is_attribute = operation_name(function), getattr(function, "__name__", "") in _ACCESSORS
    return name in _NEEDS_NO_VALUES or (is_attribute and name not in _ATTRIBUTES_WITH_VALUES)


def _direct(name: str) -> Any:
    """For attributes that each step reads many times: a third of the cost of `__torch_function__`."""
    attribute = getattr(torch.Tensor, name)

    def get(parameter: torch.Tensor) -> Any:
        with _torch.without_subclass_hooks():
            return attribute.__get__(parameter)

    return property(get, attribute.__set__, attribute.__delete__)


class ShardedParameter(nn.Parameter):
    """TorchScript and extensions do not ask the class. Outside the module's forward, they read NaN."""

    grad, requires_grad = _direct("grad"), _direct("requires_grad")

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            _torch.end_compiled_graph()
        if _needs_no_values(function):
            with _torch.without_subclass_hooks():
                return function(*args, **(kwargs or {}))
        name, kwargs = operation_name(function), kwargs or {}
        if args and isinstance(args[0], ShardedParameter) and (name in _NEEDS_LAYOUT or name in _LIKE):
            like = _tag(args[0]).weight.like
            return function(like, *args[1:], **({"device": args[0].device} if name in _LIKE else {}) | kwargs)
        tensors = list(_torch.tensors_in((args, kwargs)))
        read = tensors[:1] if name in _NEEDS_FIRST_VALUES else tensors
        with ExitStack() as stack:
            for tag in [_tag(tensor) for tensor in read if isinstance(tensor, ShardedParameter)]:
                stack.enter_context(tag.owner.reading(tag.weight, name))
            if any(isinstance(tensor, ShardedParameter) for tensor in tensors):
                stack.enter_context(_torch.without_subclass_hooks())
            return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        """One rank alone may print."""
        return f"Parameter {_tag(self).weight.name}, sharded over the ranks: {self.dtype} {list(self.shape)}"

    def __deepcopy__(self, memo: Any) -> Any:
        with _tag(self).owner.reading(_tag(self).weight):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _tag(self).owner.reading(_tag(self).weight):
            function, arguments, *rest = self.__reduce_ex__(protocol)
            # The attributes are pickled later, when the tag is among them again.
            return function, tuple(dict(each) if each is vars(self) else each for each in arguments), *rest


def _tag(parameter: torch.Tensor) -> _Tag:
    return vars(parameter)[_KEY]


@cache
def _guarded(stock: type) -> type:
    return ShardedParameter if stock is nn.Parameter else type(stock.__name__, (ShardedParameter, stock), {})


class Guard:
    """Switches one parameter's class. While it is guarded, the parameter keeps its model's shards alive."""

    def __init__(self, owner: Owner, weight: Weight) -> None:
        self._parameter, self._tag = weight.parameter, _Tag(owner, weight, type(weight.parameter))
        self._readers = 1
        self._forbids_swapping: object = None

    def lift(self) -> None:
        self._readers += 1
        if self._readers == 1:
            self._parameter.__class__ = self._tag.stock
            del vars(self._parameter)[_KEY]
            self._forbids_swapping = None

    def lower(self) -> None:
        self._readers -= 1
        if not self._readers:
            vars(self._parameter)[_KEY] = self._tag
            self._parameter.__class__ = _guarded(self._tag.stock)
            self._forbids_swapping = weakref.ref(self._parameter)  # swap_tensors would take the class away
