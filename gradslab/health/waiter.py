"""Runs a blocking call on another thread, so that the caller can give up on it."""

import os
import queue
import threading
import weakref
from collections.abc import Callable

from gradslab.health.deadlines import wait_awake

_idle = threading.local()
"""Each calling thread's waiter, which ends with it."""


class Waiter:
    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.pid = os.getpid()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        queues = self._calls, self._outcomes
        threading.Thread(target=_serve, args=queues, name="gradslab-waiter", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def run(self, call: Callable[[], object]) -> "Waiter":
        self._calls.put(call)
        return self

    def ended(self, seconds: float) -> bool:
        """Whether the call returned or raised in time. After True, only `error` may be read."""
        return wait_awake(self._poll, seconds)

    def _poll(self, milliseconds: float) -> bool:
        try:
            self.error = self._outcomes.get(timeout=milliseconds / 1e3)
        except queue.Empty:
            return False
        if self.error is None:
            _idle.waiter = self
        return True


def start(call: Callable[[], object]) -> Waiter:
    """A waiter is used again only after its call has returned."""
    idle = vars(_idle).pop("waiter", None)
    return (idle if idle is not None and idle.pid == os.getpid() else Waiter()).run(call)


def _serve(
    calls: "queue.SimpleQueue[Callable[[], object] | None]",
    outcomes: "queue.SimpleQueue[BaseException | None]",
) -> None:
    while call := calls.get():
        try:
            call()
        except BaseException as error:
            del call
            outcomes.put(error.with_traceback(None))
        else:
            del call  # now, while the caller still keeps the interpreter from exiting
            outcomes.put(None)
