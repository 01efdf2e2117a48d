"""What stands in `.grad` while its values are in flight, or when a rank holds only its shard of them."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.store import GradState
from gradslab.errors import UsageError
from gradslab.tensors import operation_name

_METADATA = frozenset(
    {
        "shape",
        "dtype",
        "device",
        "layout",
        "ndim",
        "requires_grad",
        "grad_fn",
        "is_leaf",
        "is_sparse",
        "_version",
    }
    | {"is_cpu", "is_cuda", "is_meta", "size", "dim", "numel", "stride", "element_size", "itemsize", "nbytes"}
    | {"is_contiguous", "is_floating_point", "requires_grad_", "__len__", "__hash__"}
    | {"is_complex", "_has_compatible_shallow_copy_type"}
)


class Unscaler(Protocol):
    """A sharded optimizer's way of doing what a GradScaler asks of its gradients."""

    age: int

    def holds(self, gradients: Sequence[torch.Tensor]) -> bool: ...

    def unscale(
        self, gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor
    ) -> None: ...


unscalers: "weakref.WeakSet[Unscaler]" = weakref.WeakSet()


class GradientStandIn(torch.Tensor):
    """Says that the parameter has a gradient, and refuses to show values that would be wrong."""

    parameter_name: str
    state: Callable[[], GradState]
    clear: Callable[[], None]

    @classmethod
    def of(
        cls, view: torch.Tensor, name: str, state: Callable[[], GradState], clear: Callable[[], None]
    ) -> "GradientStandIn":
        stand_in = view.detach().as_subclass(cls)
        stand_in.parameter_name, stand_in.state, stand_in.clear = name, state, clear
        return stand_in

    def for_shape(self, shape: torch.Size) -> "GradientStandIn":
        """For the DTensor that its parameter is a part of. It never has values to show."""
        if "whole" not in vars(self):
            zeros = torch.zeros((), dtype=self.dtype, device=self.device).expand(shape)
            self.whole = self.of(zeros, self.parameter_name, lambda: GradState.SHARDED, self.clear)
            self.whole.local = weakref.ref(self)  # type: ignore[attr-defined]
        return self.whole

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(function)
        # The compiler describes each parameter's `.grad` as it traces, and reads no values.
        if name in _METADATA or _torch.compiler_is_tracing():
            with _torch.without_subclass_hooks():
                return function(*args, **(kwargs or {}))
        if name in ("to", "cpu", "cuda", "float") or (
            name == "data" and args[0] is args[-1] and len(args) == 2
        ):
            with _torch.without_subclass_hooks():  # module.to() that changes nothing
                if (result := function(*args, **(kwargs or {}))) is None or result is args[0]:
                    return result
        tensors = list(_torch.tensors_in((args, kwargs)))
        if name in ("zero_", "_foreach_zero_"):
            for tensor in tensors:
                tensor.clear() if isinstance(tensor, cls) else tensor.zero_()
            return args[0]
        if name == _torch.GRAD_SCALER_UNSCALE and (able := [u for u in unscalers if u.holds(args[0])]):
            # An older optimizer may be garbage, and gone on some ranks only.
            return max(able, key=lambda each: each.age).unscale(*args)
        stand_in = next(tensor for tensor in tensors if isinstance(tensor, cls))
        if (state := stand_in.state()) == GradState.SHARDED:
            raise UsageError(
                f"The gradient of {stand_in.parameter_name} is sharded over the ranks, so `{name}` cannot "
                "use it. Clip with a DistributedOptimizer's optimizer.clip_grad_norm_(). To read or edit "
                "gradients, call optimizer.gather_gradients() on every rank and use .grad, or pass "
                "shard=False and no sharding_strategy."
            )
        if state != GradState.IN_FLIGHT or _torch.backward_id() != -1:  # a hook saw it, or is looking
            with _torch.without_subclass_hooks():
                return function(*args, **(kwargs or {}))
        if name in ("data", "detach", "detach_") and len(args) == 1:  # on the way to zero_()
            return stand_in
        raise UsageError(
            f"backward() raised while the gradient of {stand_in.parameter_name} was being averaged, so "
            f"`{name}` cannot use it. Call zero_grad(), or model.allreduce_gradients(), on every rank."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"GradientStandIn({self.parameter_name})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, ()  # pickled as a parameter's `main_grad`; `weights_only` loading allows this

    def __deepcopy__(self, memo: Any) -> None:
        return None


class NoMainGrad:
    """A parameter's `main_grad` where it has no place in a buffer. A kernel would write to a tensor."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *ignored: Any) -> NoReturn:
        raise UsageError(
            f"The gradient of {self._name} is sharded by the model's sharding_strategy, so it has no "
            "main_grad. Let autograd make the gradient, and read .grad after optimizer.gather_gradients()."
        )

    __getitem__ = __setitem__ = __add__ = __iadd__ = __mul__ = __imul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (each for each in (*args, *(kwargs or {}).values()) if isinstance(each, cls))
        next(given, cls("a parameter"))._refuse()  # noqa: SLF001 - of this class

    __reduce_ex__ = GradientStandIn.__reduce_ex__  # type: ignore[assignment]
    __deepcopy__ = GradientStandIn.__deepcopy__


def release_gradient(parameter: nn.Parameter, borrowed: bool) -> None:
    """Leave an ordinary `.grad`, or none. `borrowed`: it is a view of a buffer."""
    gradient = parameter.grad
    if isinstance(gradient, GradientStandIn):
        parameter.grad = None
    elif gradient is not None and (borrowed or gradient.dtype != parameter.dtype):
        parameter.grad = gradient.detach().to(parameter.dtype, copy=True)
    vars(parameter).pop("main_grad", None)
