"""What this rank's training thread is doing. It writes a few attributes; the watcher samples them."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gradslab.errors import UsageError
from gradslab.health.beacon import Beacon
from gradslab.health.device_events import DeviceEvents
from gradslab.health.frames import frame_of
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

    def __init__(
        self, rank: int, count_collectives: Callable[[], int], device: torch.device, timeout_s: float
    ) -> None:
        self.beacon = Beacon()
        self.waiting = Waiting()
        self._timed_out = False
        self._identity = Status(rank, clip(socket.gethostname(), 64), os.getpid())
        self._count_collectives = count_collectives
        self._device = device
        self._events = DeviceEvents(timeout_s)
        self._reductions = 0
        self._thread = threading.get_ident()
        self._step: int | None = None
        self._phase = ""
        self._marks = 0
        self._last_seen: tuple[float, ...] = ()
        self._last_line = ""
        self._idle_s = self._blocked_s = self._timed_out_s = 0.0
        self._window = (time.monotonic(), 0.0)
        self._share: float | None = None

    def mark(self, step: int | None, phase: str | None) -> None:
        if step is not None:
            if not abs(float(step)) < 1e18:
                raise UsageError(f"step is {step}. Give the number of the training step.")
            self._step = int(step)
        if phase is not None:
            self._phase = str(phase)
        self._marks += 1
        self.beacon.write(self._step, self._phase)
        if self._device.type != "cpu":
            self._record_event(None)

    def note_reduction(self, device: torch.device, timeout_s: float | None) -> None:
        self._device = device
        if self._record_event(timeout_s):
            self._reductions += 1

    def _record_event(self, timeout_s: float | None) -> bool:
        return self._events.record(self._device, self._collectives(), self._step, self._phase, timeout_s)

    def _collectives(self) -> int:
        return self._count_collectives() + self._reductions

    @contextmanager
    def after_failed_collective(self, timed_out: bool) -> Iterator[None]:
        """Ranks that fail in one were waiting. Whoever neither waits nor fails is the one they waited for."""
        with self.waiting:
            self._timed_out = timed_out
            try:
                yield
            finally:
                self._timed_out = False

    def current(self) -> Status:
        return self._identity._replace(
            step=self._step, phase=clip(self._phase, 48), collectives=self._collectives()
        )

    def sample(self, elapsed_s: float) -> Status:
        status, waiting = self.current(), self.waiting.depth > 0
        seen = (self._marks, status.collectives, self.waiting.since, self.waiting.total_s)
        self._idle_s = self._idle_s + elapsed_s if seen == self._last_seen else 0.0
        line = self._line() if self._idle_s else ""
        blocked = self._idle_s and (waiting or line == self._last_line)
        self._blocked_s = self._blocked_s + elapsed_s if blocked else 0.0
        self._last_seen, self._last_line = seen, line
        self._timed_out_s = self._timed_out_s + elapsed_s if self._timed_out else 0.0
        return self._events.add_to(status, self._blocked_s)._replace(
            line=line,
            idle_s=round(self._idle_s, 3),
            waiting=waiting,
            timed_out_s=round(self._timed_out_s, 3),
            waiting_share=self._waiting_share(),
        )

    def _line(self) -> str:
        frame = frame_of(self._thread)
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
