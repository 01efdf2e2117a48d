"""The tables inside modules, and torch's own DDP."""

import sys
import traceback
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import nn

from gradslab._torch.compiler import is_compiled_wrapper

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A parameter's name without the parts that compiling or wrapping a block adds."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def wrapped_by(wrapper: nn.Module) -> nn.Module:
    return getattr(wrapper, "_orig_mod" if is_compiled_wrapper(wrapper) else "module")


def member_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of a module's own parameters and children."""
    return module._parameters, module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def state_loaders(module: nn.Module) -> list[Callable[..., Any]]:
    """The functions that see a state dict before its tensors are copied into this module."""
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    return [module.load_state_dict, module._load_from_state_dict, *hooks]


def persistent_buffer_names(module: nn.Module) -> list[str]:
    names = module._buffers.keys()  # TorchScript's table cannot be iterated
    return [name for name in names if name not in module._non_persistent_buffers_set]


def enclosing_ddp() -> nn.Module | None:
    """The instance of torch's own DDP whose forward is running."""
    active = getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    while isinstance(active, SimpleNamespace):  # see `cut_compiled_graphs`
        active = active.outer
    return active


def names_that_ddp_ignores(module: nn.Module) -> Iterable[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def to_device_as_ddp_does(ddp: Any, inputs: Any, keywords: Any) -> tuple[Any, Any]:
    """It also looks into dataclasses and packed sequences, and copies on a side stream."""
    moved_inputs, moved_keywords = ddp.to_kwargs(inputs, keywords, ddp.device_ids[0])
    return (moved_inputs[0], moved_keywords[0]) if moved_inputs else (inputs, keywords)


def modules_being_called() -> list[nn.Module]:
    """On this thread, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is nn.Module._call_impl.__code__]


def join_settings(joinable: Any) -> tuple[bool, bool]:
    """Whether a Join context is enabled for `joinable`, and whether it is the first in the context."""
    return joinable._join_config.enable, joinable._join_config.is_first_joinable
