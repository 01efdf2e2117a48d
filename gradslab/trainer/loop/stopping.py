"""The reasons for which one rank may want the whole run to save and stop."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from gradslab.trainer.config.schema import CheckpointConfig

REASONS = ("Ctrl-C", "SIGTERM", "--exit-duration-in-mins")


class StopRequests:
    """Once entered, Ctrl-C (and SIGTERM, if asked) only leave a note. A second Ctrl-C stops at once."""

    def __init__(self, config: CheckpointConfig, started: float) -> None:
        minutes = config.exit_duration_in_mins
        self._deadline = started + 60 * minutes if minutes else None
        self._signals = [signal.SIGINT, *([signal.SIGTERM] if config.exit_signal_handler else [])]
        self._received: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in self._signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            # Not KeyboardInterrupt: the clean-up would wait for ranks that are in another phase.
            os._exit(130)
        self._received.add(number)

    def votes(self) -> list[bool]:
        """One for each of REASONS."""
        overdue = self._deadline is not None and time.time() >= self._deadline
        return [signal.SIGINT in self._received, signal.SIGTERM in self._received, overdue]
