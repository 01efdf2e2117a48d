"""Reads the stack of a thread that may be running. All such reads go through here."""

import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any


def _uncollected(read: Callable[[], Any]) -> Any:
    """Python 3.11 may collect garbage inside `read`. A finalizer can then let the other thread run on, and
    free the frame that is being read, which crashes the process. `read` must be written in C.
    """
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # With no bytecode between the three, no other thread finds the collector off.
        return list(map(operator.call, (gc.disable, read, gc.enable)))[1]
    return read()


def innermost_frames() -> dict[int, FrameType]:
    """By thread."""
    return _uncollected(sys._current_frames)  # noqa: SLF001, RUF100  A documented call.


def frame_of(thread: int | None) -> FrameType | None:
    return innermost_frames().get(thread or 0)


def caller_of(frame: FrameType) -> FrameType | None:
    return _uncollected(partial(getattr, frame, "f_back"))


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = caller_of(frame)


def local_of(frame: FrameType, name: str) -> Any:
    """Only for a function that frees nothing by assigning to a local: this read would run the finalizer."""
    return _uncollected(partial(getattr, frame, "f_locals")).get(name)


def class_of(frame: FrameType) -> str:
    """The name of the class whose method is running."""
    if sys.version_info >= (3, 11):
        return frame.f_code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return type(frame.f_locals.get("self")).__name__  # here a frame outlives its call


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
