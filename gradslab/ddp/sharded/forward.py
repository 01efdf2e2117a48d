"""Hooks that gather a module's units for its forward, and that end a pass by serving the other ranks."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.hooks import ModuleHook
from gradslab.ddp.plans import Level
from gradslab.ddp.sharded.gathers import UnitGathers


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, ExitStack, bool]] = []
        """Each with what ends it, and whether it is part of a forward rather than of a recomputation."""


class _Generate:
    """Stands as a model's `generate`. A rank that has finished serves those that have not."""

    def __init__(self, module: nn.Module, gathers: UnitGathers) -> None:
        self._module, self._gathers = module, gathers
        update_wrapper(self, getattr(module, "generate"), updated=())  # noqa: B009 - not of nn.Module

    @partial(_torch.never_compiled, callees_too=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._gathers.enter(Level.CALL_END)
        serves = True
        try:
            return vars(self)["__wrapped__"](*args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            serves = False
            raise
        finally:
            self._gathers.leave(Level.CALL_END, serves)

    def __reduce__(self) -> Any:
        return partial, (getattr(type(self._module), "generate"), self._module)  # noqa: B009


class ForwardHooks:
    def __init__(self, module: nn.Module, needs: Mapping[nn.Module, list[int]], gathers: UnitGathers) -> None:
        self._gathers, self._calls = gathers, _Calls()
        self._undo: list[Callable[[], object]] = []
        for each, units in needs.items():
            # A shallow copy of a module shares its hooks, so they do not look the module up.
            before, after = ModuleHook(partial(self._before, units)), ModuleHook(self._after)
            self._undo.append(each.register_forward_pre_hook(before, prepend=True).remove)
            self._undo.append(each.register_forward_hook(after, always_call=True).remove)
        for each in module.modules():
            if callable(getattr(type(each), "generate", None)) and "generate" not in vars(each):
                vars(each)["generate"] = stand_in = _Generate(each, gathers)
                self._undo.append(partial(_restore_generate, each, stand_in))

    def _before(self, units: list[int], module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():
            _torch.end_compiled_graph()
        if any(each is module for each, *_ in self._calls.open):
            self.unwind(module)
        stack, is_forward = ExitStack(), _torch.backward_id() == -1
        if is_forward:
            self._gathers.enter(Level.FORWARD_END)
        self._calls.open.append((module, stack, is_forward))
        stack.enter_context(self._gathers.using(units))

    def _after(self, module: nn.Module, *rest: Any) -> None:
        if torch.compiler.is_compiling():
            _torch.end_compiled_graph()
        if self._calls.open and self._calls.open[-1][0] is module:
            self._close(serves=True)

    def _close(self, serves: bool) -> None:
        _, stack, is_forward = self._calls.open.pop()
        try:
            stack.close()
            if torch.is_autocast_enabled(self._gathers.device.type):
                torch.clear_autocast_cache()  # it would hold a 16-bit copy of every weight
        finally:
            if is_forward:
                self._gathers.leave(Level.FORWARD_END, serves)

    def unwind(self, entered: nn.Module | None = None) -> None:
        """End the calls that a KeyboardInterrupt has left open. torch runs no hook for it."""
        running, calls = _torch.modules_being_called()[entered is not None :], self._calls.open
        while calls and not any(each is calls[-1][0] for each in running):
            self._close(serves=False)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


def _restore_generate(module: nn.Module, stand_in: _Generate) -> None:
    if vars(module).get("generate") is stand_in:
        del vars(module)["generate"]
