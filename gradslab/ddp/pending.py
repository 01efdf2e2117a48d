"""Parameters whose gather is still in flight."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from gradslab import _torch
from gradslab.ddp.stand_in import operation_name

_NEEDS_NO_VALUES = frozenset(
    {
        "grad",
        "requires_grad",
        "requires_grad_",
        "shape",
        "dtype",
        "device",
        "ndim",
        "is_leaf",
        "grad_fn",
        "_version",
    }
    | {"size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__hash__", "__len__"}
)
_WAIT = "_gradslab_wait"


class PendingParameter(nn.Parameter):
    """A parameter's class until its new values are in. Any use of them, by any path, waits first.

    Hooks on modules would miss a weight that is read without calling its module, as tied and attention
    weights are, and everything that reads weights between steps.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(function) in _NEEDS_NO_VALUES and not _torch.compiler_is_tracing():
            with _torch.without_subclass_hooks():
                return function(*args, **(kwargs or {}))
        pending = [tensor for tensor in _torch.tensors_in((args, kwargs)) if type(tensor) is cls]
        for tensor in pending:
            wait_for(tensor)
        with nullcontext() if pending else _torch.without_subclass_hooks():
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        wait_for(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        wait_for(self)
        return self.__reduce_ex__(protocol)


def hold(parameter: nn.Parameter, wait: Callable[[], None]) -> None:
    """`wait` must block until the values are in, and then call `release`."""
    vars(parameter)[_WAIT] = wait
    parameter.__class__ = PendingParameter


def release(parameter: nn.Parameter) -> None:
    if vars(parameter).pop(_WAIT, None) is not None:
        parameter.__class__ = nn.Parameter


@_torch.never_compiled
def wait_for(parameter: Any) -> None:
    if type(parameter) is PendingParameter:
        vars(parameter)[_WAIT]()
