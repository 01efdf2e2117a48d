"""Warns when training goes on after a wrapper was collected, which leaves each rank to train alone."""

import gc
import warnings
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from gradslab import _torch

watches: "weakref.WeakSet[DroppedWrapper]" = weakref.WeakSet()
_DROPPED = (
    "The LocalDDP around {name} is no longer referenced, so its gradients are not averaged and each rank "
    "trains alone. Keep the wrapper, or call its detach() if that is meant."
)


class DroppedWrapper:
    """The parameters' hooks keep it alive. It goes at the first warning."""

    def __init__(self, names: list[str], parameters: list[nn.Parameter], warning: str = _DROPPED) -> None:
        self._warning = warning
        self._names = WeakTensorKeyDictionary(dict(zip(parameters, names, strict=True)))
        self._reached: set[int] = set()
        trainable = (parameter for parameter in parameters if parameter.requires_grad)
        self._handles = [each.register_post_accumulate_grad_hook(self._after_gradient) for each in trainable]
        watches.add(self)

    @_torch.never_compiled
    def _after_gradient(self, parameter: torch.Tensor) -> None:
        """A hand-written update cannot be seen, so a second backward is taken for training."""
        if id(parameter) in self._reached:
            self.warn_if_held([parameter])
        self._reached.add(id(parameter))

    def cancel_if_held(self, parameters: Iterable[torch.Tensor]) -> str | None:
        """Returns the name of the first of them that was in the wrapper."""
        if name := next(filter(None, map(self._names.get, parameters)), None):
            watches.discard(self)
            for handle in self._handles:
                handle.remove()
        return name

    def warn_if_held(self, parameters: Iterable[torch.Tensor]) -> None:
        if (name := self.cancel_if_held(parameters)) and dist.is_initialized() and not self._in_torch_ddp():
            warnings.warn(self._warning.format(name=name), stacklevel=2)

    def _in_torch_ddp(self) -> bool:
        found = (o for o in gc.get_objects() if issubclass(type(o), nn.parallel.DistributedDataParallel))
        return any(parameter in self._names for ddp in found for parameter in ddp.parameters())


def cancel_warning(module: nn.Module) -> None:
    """The module is being wrapped again, or detached on purpose."""
    for watch in list(watches):
        watch.cancel_if_held(module.parameters())
