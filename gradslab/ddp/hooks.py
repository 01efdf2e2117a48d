"""What users' hooks get, and the holders that tie gradslab's own hooks to a module."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from gradslab import _torch
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.store import Bucket, GradStore


class GradBucket:
    """What a communication hook gets. It has the methods of `torch.distributed.GradBucket`."""

    def __init__(self, gradients: GradStore, bucket: Bucket, flat: torch.Tensor) -> None:
        self._gradients, self._bucket, self._flat = gradients, bucket, flat

    def index(self) -> int:
        return self._bucket.index

    def is_last(self) -> bool:
        return self._bucket is self._gradients.buckets[-1]

    def buffer(self) -> torch.Tensor:
        """This rank's gradients, flat, padded with zeros and not yet divided by the rank count."""
        return self._flat

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._flat = buffer

    def parameters(self) -> list[nn.Parameter]:
        return [leaf(self._gradients.parameters[index]) for index in self._bucket.members]

    def gradients(self) -> list[torch.Tensor]:
        return self._gradients.places(self._bucket, self._flat)


CommHook = Callable[[GradBucket], Any]
GradReadyHook = Callable[[str, nn.Parameter], Any]


def register(hooks: Any, hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def do_nothing(*args: Any) -> None:
    """Modules that release 0.1.0 pickled name it as their hook."""


_INERT: Callable[..., None] = nullcontext.__exit__
"""Takes any arguments and returns None, and loads where gradslab is not installed."""


class ModuleHook:
    """A callable kept on a module. A copy of the module gets `in_copies`, so that it shares no engine."""

    def __init__(self, call: Callable[..., Any], in_copies: Callable[..., Any] = _INERT) -> None:
        self._call, self._in_copies = call, in_copies
        self.on_copy: Callable[[dict[int, Any]], None] | None = None
        """Gets the memo of each deep copy."""

    @_torch.never_compiled
    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.on_copy is not None:
            self.on_copy(memo)
        return partial(self._in_copies)

    def __reduce__(self) -> Any:
        return partial, (self._in_copies,)
