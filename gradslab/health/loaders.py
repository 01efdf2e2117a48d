"""A signal to the job also reaches a DataLoader's workers. Their end must not take the signal's place."""

import signal
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from gradslab import _torch
from gradslab.health.frames import module_of, outwards


def in_worker() -> bool:
    return get_worker_info() is not None


class LoaderGuard:
    """Until `close`, calls `stop` where a loader would fail, or wait for a worker that has ended."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop: Callable[[], None] | None = stop
        self._unwatch = _torch.on_loader_failure(stop)
        present = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        self.handler: Any = present.handler if isinstance(present, LoaderGuard) else present
        if callable(self.handler):  # torch's raises at any line, once a worker has been killed
            signal.signal(signal.SIGCHLD, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        with suppress(RuntimeError):
            self.handler(number, frame)
        in_loader = any(module_of(each) == "torch.utils.data.dataloader" for each in outwards(frame))
        if in_loader and (stop := self._stop) is not None:
            stop()

    def close(self) -> None:
        """SIGCHLD stays quiet, as it may yet strike the save. A loader still notices a dead worker."""
        self._stop = None
        self._unwatch()
