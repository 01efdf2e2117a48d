"""What torch.distributed.checkpoint is doing, read from the stack."""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from gradslab._torch.compiler import is_compiled_wrapper
from gradslab._torch.modules import wrapped_by

_CHECKPOINT = "torch.distributed.checkpoint"
_GO_BETWEENS = ("gradslab.", "torch.nn.", "torch._tensor", "torch._dynamo.")


def _caller() -> str:
    """The module whose code has called gradslab's, directly or through a tensor's or a module's methods."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith(_GO_BETWEENS)), "")


def _checkpoint_frame(module: str, function: str) -> Any:
    """torch.distributed.checkpoint hands a model or an optimizer none of its options, and has no hooks."""
    if _CHECKPOINT not in sys.modules:
        return None
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == function)
    return next((frame for frame in frames if frame.f_globals["__name__"] == f"{_CHECKPOINT}.{module}"), None)


def checkpoint_options(function: str) -> Any:
    """The StateDictOptions of a running "get_optim", "load_model" or the like; else None."""
    frame = _checkpoint_frame("state_dict", f"_{function}_state_dict")
    return frame and frame.f_locals["info"]


def checkpoint_optimizers() -> tuple[torch.optim.Optimizer, ...]:
    """Those given to a `get_state_dict` or the like, while it looks through the model's names."""
    frame = _checkpoint_frame("state_dict", "_verify_options")
    return frame.f_locals["optims"] if frame else ()


def on_checkpoint_naming(module: nn.Module, hook: Callable[[], dict[str, str]]) -> Callable[[], None]:
    """Has torch call `hook` as it does that, unless the module has a hook of its own. Returns the undoing."""
    if not hasattr(type(module), "_fqn_modifiers"):
        vars(module)["_fqn_modifiers"] = hook

    def remove() -> None:
        if vars(module).get("_fqn_modifiers") is hook:
            del vars(module)["_fqn_modifiers"]

    return remove


def checkpoint_is_priming() -> bool:
    """Whether this step, on zeros and at a rate of zero, is only to give the optimizer its state."""
    return _checkpoint_frame("state_dict", "_init_optim_state") is not None


def prime_for_checkpoint(optimizer: torch.optim.Optimizer) -> None:
    """If `load` was given the optimizer itself, do as `get_state_dict` does: it fills only what exists."""
    frame = _checkpoint_frame("state_dict_loader", "load")
    if frame is not None and frame.f_locals.get("elem") is optimizer:
        import_module(f"{_CHECKPOINT}.state_dict")._init_optim_state(optimizer)


def checkpoint_is_planning() -> bool:
    return _caller() == f"{_CHECKPOINT}.default_planner"


def checkpoint_is_staging() -> bool:
    return _caller() in (f"{_CHECKPOINT}._state_dict_stager", "torch.distributed._state_dict_utils")


def checkpoint_is_sending() -> bool:
    """To the process that writes an asynchronous save."""
    return _checkpoint_frame("_async_process_executor", "save") is not None


class NamedAsItsModule(nn.Module):
    """Gives a wrapper's parameters their plain names in `get_state_dict`, which knows only torch's DDP."""

    module: nn.Module

    def module_to_name(self) -> nn.Module | None:
        if torch.compiler.is_compiling() or _caller() != f"{_CHECKPOINT}.state_dict":
            return None
        return wrapped_by(self.module) if is_compiled_wrapper(self.module) else self.module

    def _fqn_modifiers(self) -> dict[str, str]:
        """The child that has each name."""
        inner = self.module_to_name()
        tables = () if inner is None else (inner._modules, inner._parameters, inner._buffers)
        return dict.fromkeys(["_extra_state", *(name for table in tables for name in table)], "module")

    def named_children(self) -> Any:
        inner = self.module_to_name()
        return super().named_children() if inner is None else iter([("module", inner)])

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if (inner := self.module_to_name()) is None:
            return super().named_modules(*args, **kwargs)
        return inner.named_modules(*args, **kwargs)
