"""Counts of what a stretch of code asks of the device and of the other ranks."""

import ctypes
import functools
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from tests.simdev.launches import in_autograd_thread
from tests.simdev.native import library

_PACKAGE = f"{Path(__file__).resolve().parents[2] / 'gradslab'}/"
_active = []


@dataclass
class Counts:
    """Each maps "what at file:line" to how often. The line is gradslab's innermost, if there is one."""

    operations: Counter = field(default_factory=Counter)
    """Kernel launches, collectives and copies that do not wait."""
    waits: Counter = field(default_factory=Counter)
    """The host waited for the device."""
    exchanges: Counter = field(default_factory=Counter)
    """The training thread, or autograd's, waited for the other ranks' hosts."""
    posts: Counter = field(default_factory=Counter)
    """Exchanges in the background."""


def _add(kind, name, times=1):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    place = f" at {frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}" if frame else ""
    for counts in _active:
        getattr(counts, kind)[name + place] += times


@ctypes.CFUNCTYPE(None, ctypes.c_bool, ctypes.c_char_p, ctypes.c_int)
def _listener(is_wait, name, times):
    _add("waits" if is_wait else "operations", name.decode(), times)


@contextmanager
def _listening():
    from gradslab.comm.control import Control

    trainer, state = threading.current_thread(), threading.local()

    def counted(method, kind):
        @functools.wraps(method)
        def call(control, *args, **kwargs):
            nested = getattr(state, "nested", False)
            blocks_training = threading.current_thread() is trainer or in_autograd_thread()
            if control.size > 1 and not nested and (kind == "posts" or blocks_training):
                _add(kind, method.__name__)
            state.nested = True
            try:
                return method(control, *args, **kwargs)
            finally:
                state.nested = nested

        return call

    kinds = dict.fromkeys(("reduce_row", "gather_json"), "exchanges") | {"post_row": "posts"}
    with ExitStack() as stack:
        for name, kind in kinds.items():
            if hasattr(Control, name):
                stack.enter_context(mock.patch.object(Control, name, counted(getattr(Control, name), kind)))
        library().sim_listen(_listener)
        stack.callback(library().sim_listen, None)
        yield


@contextmanager
def count():
    """Yields the `Counts` of the block, from all threads. Blocks may nest."""
    with ExitStack() as stack:
        if not _active:
            stack.enter_context(_listening())
        _active.append(Counts())
        stack.callback(_active.pop)
        yield _active[-1]
