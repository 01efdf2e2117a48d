"""Which call a thread is in, read from its stack. It costs nothing until something has gone wrong."""

import os
from itertools import takewhile
from types import FrameType

from gradslab.health.frames import caller_of, class_of, module_of, outwards

_PROGRAMS = tuple(f"gradslab.{name}" for name in ("trainer", "cli", "bench", "selftest", "__main__"))
"""They call the library as a user's script does."""
_PLUMBING = ("torch", "contextlib", "functools", "threading", "concurrent")
_DECORATORS = ("wrapper", "decorate_context", "inner")
_HOOKS = {
    "gradslab.ddp.backward": "backward",  # autograd's own threads have no frame further out
    "gradslab.ddp.sharded.saved": "backward",
    "gradslab.ddp.sharded.forward": "forward",
    "gradslab.ddp.sharded.guard": "a read of a sharded weight",
}


def in_library(frame: FrameType) -> bool:
    module = module_of(frame)
    return module.startswith("gradslab.") and not module.startswith(_PROGRAMS)


def _is_callee(frame: FrameType) -> bool:
    return in_library(frame) or module_of(frame).partition(".")[0] in _PLUMBING


def _name(frame: FrameType) -> str:
    name = frame.f_code.co_name
    if name == "__init__":
        return class_of(frame)
    if name == "wrapper" and module_of(frame) == "torch.optim.optimizer":
        return "step"
    if module_of(frame) in _HOOKS:
        return _HOOKS[module_of(frame)]
    if module_of(frame) == "torch.distributed.distributed_c10d" and name[0] != "_":
        return f"torch.distributed.{name}"
    return "" if name[0] in "_<" or name in _DECORATORS or module_of(frame) == "threading" else name


def describe_call(frame: FrameType | None) -> str:
    """For example "save_checkpoint() at train.py:52": the program's call that led to `frame`."""
    callees = list(takewhile(_is_callee, outwards(frame)))
    name = next(filter(None, map(_name, reversed(callees))), None)
    call = "a collective call" if name is None else name if " " in name else f"{name}()"
    caller = caller_of(callees[-1]) if callees else frame
    if caller is None:
        return call
    return f"{call} at {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
