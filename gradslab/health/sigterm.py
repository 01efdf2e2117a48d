"""Puts off SIGTERM's default action for a moment.

torchrun terminates the survivors as soon as it sees a death, which can be before they have named it.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class SigtermDelay:
    """Calls `farewell` on SIGTERM and then ends the process. A program's own handler always wins."""

    def __init__(self, farewell: Callable[[], None]) -> None:
        self._farewell = farewell
        self._ending = threading.Lock()
        self._writer: int | None = None
        self._pid = os.getpid()
        if os.name != "posix" or not _on_main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return
        # Python runs handlers between bytecodes only. The wake-up pipe also works while a collective blocks.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if previous != -1:
            signal.set_wakeup_fd(previous)
            os.close(reader)
            os.close(writer)
            return
        self._writer = writer
        signal.signal(signal.SIGTERM, self._handle)
        threading.Thread(target=self._watch, args=(reader,), name="gradslab-sigterm", daemon=True).start()

    def remove(self) -> None:
        if self._writer is None or not _on_main_thread():
            return
        if self._in_charge():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        current = signal.set_wakeup_fd(-1)
        if current != self._writer:
            signal.set_wakeup_fd(current)
        os.close(self._writer)
        self._writer = None

    def _in_charge(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._in_charge():  # Not when a later handler merely chains to this one.
            self._end()

    def _watch(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            if signal.SIGTERM in numbers and self._in_charge():
                self._end()
        os.close(reader)

    def _end(self) -> None:
        try:
            if os.getpid() == self._pid:
                self._ending.acquire(timeout=5)  # Whoever comes second waits here for the end.
                self._farewell()
        finally:
            os._exit(128 + signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
