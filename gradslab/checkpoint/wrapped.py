"""Tensors that only wrap others, as torchao's quantised state does, as plain values and back.

A file can name only a class that torch's own `weights_only` loading would build.
"""

from typing import Any

import torch

from gradslab.errors import UsageError

_CLASS = "wrapper_class"


def _allowed() -> dict[str, Any]:
    classes = (each for each in torch.serialization.get_safe_globals() if isinstance(each, type))
    return {f"{c.__module__}.{c.__qualname__}": c for c in classes if hasattr(c, "__tensor_unflatten__")}


def unwrapped(value: Any) -> Any:
    if not hasattr(value, "__tensor_flatten__") or hasattr(value, "device_mesh"):
        return value
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    if name not in _allowed():
        raise UsageError(
            f"The optimizer's state holds a {name}. Allow it with torch.serialization.add_safe_globals()."
        )
    attributes, context = value.__tensor_flatten__()
    tensors = {attribute: getattr(value, attribute) for attribute in attributes}
    return {
        _CLASS: name,
        "tensors": tensors,
        "context": context,
        "layout": (tuple(value.shape), value.stride()),
    }


def wrapped(value: Any, absent: bool) -> Any:
    """The inverse of `unwrapped`; or, where the state is `absent`, an empty tensor that tells its shape."""
    if not (isinstance(value, dict) and _CLASS in value):
        return value
    if (kind := _allowed().get(value[_CLASS])) is None:
        raise UsageError(
            f"The saved optimizer's state holds a {value[_CLASS]}. Import it, and allow it with "
            "torch.serialization.add_safe_globals()."
        )
    shape, strides = value["layout"]
    return (
        torch.empty(0, *shape)
        if absent
        else kind.__tensor_unflatten__(value["tensors"], value["context"], shape, strides)
    )
