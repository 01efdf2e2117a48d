"""What the commands that write datasets share."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gradslab.errors import UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """So that a scheduler's stop removes the partial files, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
