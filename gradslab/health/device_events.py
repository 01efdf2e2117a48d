"""How far this rank's accelerator has got. Its host runs ahead, and so says nothing about that."""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import torch

from gradslab.device import is_capturing
from gradslab.health.status import Status, acting_time, clip, position


class _Event(NamedTuple):
    event: torch.Event
    position: int
    step: int | None
    phase: str
    recorded_at: float
    timeout_s: float


class DeviceEvents:
    """The events that the training has put into the device's queue, until they are seen to be done."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._pending: deque[_Event] = deque()
        self._done: _Event | None = None
        self._collectives = self._since_collective = 0

    def record(
        self, device: torch.device, collectives: int, step: int | None, phase: str, timeout_s: float | None
    ) -> bool:
        """Never waits. False where nothing can be recorded: in a graph capture."""
        if is_capturing(device):
            return False
        event = torch.accelerator.current_stream(device).record_event()
        with self._lock:
            self._since_collective = self._since_collective + 1 if collectives == self._collectives else 1
            self._collectives = collectives
            place = position(collectives, self._since_collective)
            limit_s = min(timeout_s or self._timeout_s, self._timeout_s)
            self._retire()
            self._pending.append(_Event(event, place, step, phase, time.monotonic(), limit_s))
        return True

    def add_to(self, status: Status, blocked_s: float) -> Status:
        """`status` with the device's side of it, for the watcher's thread.

        A query from that thread would break a graph capture, which it cannot see. So it asks only when the
        training thread has been blocked in one place for half of the timeout, as no capture is.
        """
        if not self._lock.acquire(blocking=False):  # A driver may hold the training thread in a query.
            return status
        try:
            asked = any(2 * blocked_s >= each.timeout_s for each in self._pending)
            if asked:
                with suppress(RuntimeError):  # The training thread gets a device's error too.
                    self._retire()
            pending, done = list(self._pending) if asked else [], self._done
        finally:
            self._lock.release()
        status = status._replace(device_reached=done.position if done else 0)
        if not pending:
            return status
        now, last = time.monotonic(), done or pending[0]
        return status._replace(
            step=last.step,
            phase=clip(last.phase, 48),
            device_awaited=pending[0].position,
            device_stalled_s=round(now - pending[0].recorded_at, 3),
            device_overdue=any(now - each.recorded_at >= acting_time(each.timeout_s) for each in pending),
        )

    def _retire(self) -> None:
        while self._pending and self._pending[0].event.query():
            self._done = self._pending.popleft()
