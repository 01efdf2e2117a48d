"""What this rank's training thread is doing. It writes a few attributes; the watcher samples them."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable

from gradslab.health.beacon import Beacon
from gradslab.health.status import Status, clip

SHARE_WINDOW_S = 10.0


class Waiting:
    """A context manager around the time that the training thread spends blocked on its peers."""

    __slots__ = ("depth", "since", "total_s")

    def __init__(self) -> None:
        self.depth = 0
        self.since = 0.0
        self.total_s = 0.0

    def __enter__(self) -> None:
        if not self.depth:
            self.since = time.monotonic()
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.total_s += time.monotonic() - self.since


class Activity:
    """Create it on the training thread."""

    def __init__(self, rank: int, count_collectives: Callable[[], int]) -> None:
        self.beacon = Beacon()
        self.waiting = Waiting()
        self.timed_out = False
        self.crashing = False
        self._identity = Status(rank, clip(socket.gethostname(), 64), os.getpid())
        self._count_collectives = count_collectives
        self._thread = threading.get_ident()
        self._step: int | None = None
        self._phase = ""
        self._marks = 0
        self._last_seen: tuple[float, ...] = ()
        self._idle_s = self._timed_out_s = 0.0
        self._window = (time.monotonic(), 0.0)
        self._share: float | None = None

    def mark(self, step: int | None, phase: str | None) -> None:
        if step is not None:
            self._step = int(step)
        if phase is not None:
            self._phase = str(phase)
        self._marks += 1
        self.beacon.write(self._step, self._phase)

    def current(self) -> Status:
        return self._identity._replace(step=self._step, phase=clip(self._phase, 48))

    def sample(self, elapsed_s: float) -> Status:
        collectives = self._count_collectives()
        seen = (self._marks, collectives, self.waiting.since, self.waiting.total_s)
        self._idle_s = self._idle_s + elapsed_s if seen == self._last_seen else 0.0
        self._last_seen = seen
        self._timed_out_s = self._timed_out_s + elapsed_s if self.timed_out else 0.0
        return self.current()._replace(
            line=self._line() if self._idle_s >= 0.5 else "",
            collectives=collectives,
            idle_s=round(self._idle_s, 3),
            waiting=self.waiting.depth > 0,
            timed_out_s=round(self._timed_out_s, 3),
            waiting_share=self._waiting_share(),
        )

    def _line(self) -> str:
        frame = sys._current_frames().get(self._thread)
        if frame is None:
            return ""
        code = frame.f_code
        return clip(f"{code.co_name} ({os.path.basename(code.co_filename)}:{frame.f_lineno})", 96)

    def _waiting_share(self) -> float | None:
        now, waiting = time.monotonic(), self.waiting
        start, waited_before = self._window
        if now - start >= SHARE_WINDOW_S:
            waited = waiting.total_s + (now - waiting.since if waiting.depth else 0.0)
            self._share = round(min(1.0, max(0.0, (waited - waited_before) / (now - start))), 3)
            self._window = (now, waited)
        return self._share
