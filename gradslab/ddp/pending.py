"""Gathers of weights that go on during the next forward."""

import threading
import weakref
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.protocol import Work
from gradslab.ddp.hooks import ModuleHook
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.store import Bucket, GradStore
from gradslab.device import is_capturing
from gradslab.errors import CommunicationError, UsageError
from gradslab.tensors import operation_name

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
    """A parameter's class until its new values are in. An operation that uses them waits first.

    Hooks on modules would miss a weight that is read without calling its module, as tied and attention
    weights are, and everything that reads weights between steps. TorchScript, function transforms and
    `torch.tensor` do not ask the class, which is why the overlap must be asked for.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(function) in _NEEDS_NO_VALUES:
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


@_torch.never_compiled
def wait_for(parameter: Any) -> None:
    if type(parameter) is PendingParameter and (wait := vars(parameter).get(_WAIT)):
        wait()


def _release(parameter: nn.Parameter) -> None:
    if type(parameter) is PendingParameter:
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(parameter).pop(_WAIT, None)


class WeightGathers:
    """Compiled code guards on each parameter's class, so it must not meet a pending one. A hook waits ahead
    of each compiled module. Where compiled code has no such hook, the step waits."""

    def __init__(
        self, module: nn.Module, store: GradStore, queue: BucketQueue, control: Control, overlap: bool
    ) -> None:
        self._module, self._parameters, self._queue, self._control = module, store.parameters, queue, control
        self._device = store.parameters[0].device
        scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        self.overlap = overlap and not scripted and all(type(p) is nn.Parameter for p in self._parameters)
        self._arriving: dict[Bucket, Work] = {}
        self._waiting = threading.RLock()
        """Any thread may read a weight."""
        self._handles: list[Any] = []
        self._hooked: set[int] = set()
        """The ids of the parameters that a hook has waited for since the last step."""
        self._steps = 0
        self._compiler_seen = False
        self._compiled_at: int | None = None
        """The last step in which anything was compiled with weights in flight."""

    def hook_modules(self) -> None:
        """Extensions, too, read a weight without asking its class."""
        if self.overlap and not self._handles:
            _overlapping.add(self)
            self.overlap = _torch.call_before_compiling(_before_compiling)
            hook = ModuleHook(self._before_forward)
            holders = (each for each in self._module.modules() if next(each.parameters(), None) is not None)
            self._handles = [each.register_forward_pre_hook(hook) for each in holders]

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        own = _torch.member_tables(module)[0].values()
        for parameter in module.parameters() if _torch.is_compiled(module) else own:
            self._hooked.add(id(parameter))
            wait_for(parameter)

    def before_compiling(self) -> None:
        self._compiler_seen = True
        if self._arriving:
            if self._compiled_at == self._steps - 1:  # it is the pending class that has code compiled again
                self.overlap = False
            self._compiled_at = self._steps
            self.synchronize()

    def start(self, bucket: Bucket, weights: torch.Tensor) -> None:
        self._arriving[bucket] = self._control.wait(partial(self._queue.collective.all_gather, weights))

    def leave_in_flight(self) -> None:
        """At the end of a step. A captured graph must end with its streams joined."""
        leaves = self._arriving and self.overlap and not is_capturing(self._device)
        leaves = leaves and _torch.call_before_compiling(_before_compiling)
        for bucket in list(self._arriving):
            members = list(self._members(bucket))
            if leaves and not (self._compiler_seen and self._hooked.isdisjoint(map(id, members))):
                wait = partial(self._wait_for_reader, bucket)
                with self._waiting:
                    for parameter in members if bucket in self._arriving else ():
                        vars(parameter)[_WAIT], parameter.__class__ = wait, PendingParameter
            else:
                self._wait(bucket)
        self._steps, self._hooked = self._steps + 1, set()

    def _members(self, bucket: Bucket) -> Iterable[nn.Parameter]:
        return map(self._parameters.__getitem__, bucket.members)

    def _wait_for_reader(self, bucket: Bucket) -> None:
        if is_capturing(self._device):
            raise UsageError(
                "A graph is being captured while the weights of the last step are still being gathered. "
                "Call optimizer.synchronize() before the capture."
            )
        self._wait(bucket)

    def _wait(self, bucket: Bucket) -> None:
        with self._waiting:
            if (work := self._arriving.get(bucket)) is not None:
                self._control.wait(work.wait)
                # Once released, the weights may be read on any stream that the model uses.
                if (others := self._queue.streams) and not is_capturing(self._device):
                    current = torch.accelerator.current_stream(self._device)
                    for stream in others - {current}:
                        stream.wait_stream(current)
            for parameter in self._members(bucket):
                _release(parameter)
            self._arriving.pop(bucket, None)

    def synchronize(self) -> None:
        for bucket in list(self._arriving):
            self._wait(bucket)

    def close(self) -> None:
        with suppress(CommunicationError):
            self.synchronize()
        self.abandon()

    def abandon(self) -> None:
        """Leave ordinary parameters, without waiting."""
        for handle in self._handles:
            handle.remove()
        for parameter in self._parameters:
            _release(parameter)


_overlapping: "weakref.WeakSet[WeightGathers]" = weakref.WeakSet()


def _before_compiling(*ignored: Any) -> None:
    for gathers in list(_overlapping):
        gathers.before_compiling()
