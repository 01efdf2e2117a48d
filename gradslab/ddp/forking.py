"""Gives a forked child a plain model. A fork copies private memory, but shared memory stays the parent's."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from gradslab import _torch
from gradslab.comm.shm.memory import mapping_of
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.store import GradStore
from gradslab.errors import UsageError
from gradslab.tensors import operation_name

_METADATA = frozenset(
    {"shape", "dtype", "device", "layout", "is_sparse", "grad_fn", "requires_grad", "requires_grad_"}
)


class _ParentsGradient(torch.Tensor):
    """Can only be cleared. Its memory is the child's and untouched, so it costs nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(function)
        if name in ("data", "detach", "detach_") and len(args) == 1:  # on the way to zero_()
            return args[0]
        if name in ("zero_", "_foreach_zero_"):
            for tensor in _torch.tensors_in(args):
                tensor.__class__ = torch.Tensor
        elif name not in _METADATA:
            raise UsageError(
                f"This gradient belongs to the process that forked this one, so `{name}` cannot use it. "
                "Clone it before the fork, or call zero_grad() here to compute new ones."
            )
        with _torch.without_subclass_hooks():
            return function(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return OrderedDict, ()

    def __deepcopy__(self, memo: Any) -> None:
        return None


def _leave_gradients_to_parent(store: GradStore) -> None:
    """In a forked child, which must neither write to the parent's gradients nor watch them change."""
    buffers = [bucket.buffer.data for bucket in store.buckets if bucket.buffer is not None]
    for parameter in store.parameters if any(map(mapping_of, buffers)) else ():
        vars(parameter).pop("main_grad", None)
        if (gradient := parameter.grad) is not None:
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype).as_subclass(_ParentsGradient)


_watched: "weakref.WeakKeyDictionary[BucketReducer, weakref.WeakMethod]" = weakref.WeakKeyDictionary()
_this_fork = threading.local()
_inherited: list[object] = []
"""Kept for the child's life, since freeing a device's memory or connections there is unsafe."""


def watch_forks(reducer: BucketReducer, unhook: Callable[[], None]) -> Callable[[], object]:
    """`unhook` is a method that frees the module in a child. Returns what ends the watch."""
    _watched[reducer] = weakref.WeakMethod(unhook)
    return lambda: _watched.pop(reducer, None)


def _before_fork() -> None:
    _this_fork.snapshots = []
    for reducer in list(_watched):
        if reducer.params is not None:
            _this_fork.snapshots += reducer.params.snapshots_for_child()


def _in_parent() -> None:
    _this_fork.snapshots = []


def _in_child() -> None:
    for snapshot in _this_fork.snapshots:
        snapshot.install()
    for reducer, reference in list(_watched.items()):
        if (unhook := reference()) is not None:
            _inherited.append(unhook)
            unhook()
            if reducer.params is not None:
                reducer.params.gathers.abandon()
            _leave_gradients_to_parent(reducer.store)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
