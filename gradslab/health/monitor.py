"""The health monitor as the training thread sees it."""

import os
import re
import sys
import threading
import time

import torch

from gradslab.errors import CommunicationError
from gradslab.health import status as rules
from gradslab.health.activity import Activity, Waiting
from gradslab.health.sigterm import SigtermDelay
from gradslab.health.watcher import Watcher

_NEWS_S = 0.4
"""Time enough for word of a death to cross the tree."""
_TIMEOUT = re.compile(r"timed[ -]?out|time-?out", re.IGNORECASE)
_BROKEN = re.compile(r"connection|broken pipe|socket|pair closure|\b(gloo|nccl|hccl)\b", re.IGNORECASE)


class Monitor:
    """Watches the other ranks of one process group from a background thread. See `start_monitor`."""

    def __init__(self, progress: Activity, watcher: Watcher, timeout_s: float, exit_on_failure: bool) -> None:
        self.closed = False
        self._activity = progress
        self._watcher = watcher
        self._timeout_s = timeout_s
        self._pid = os.getpid()
        self._explained: list[str] = []
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        self._sigterm = SigtermDelay(self._on_sigterm) if exit_on_failure or launched else None

    def mark(self, step: int | None = None, phase: str | None = None) -> None:
        """Record where this rank is. None keeps the earlier value."""
        self._activity.mark(step, phase)

    def note_reduction(self, device: torch.device, timeout_s: float | None = None) -> None:
        """See `runtime.note_device_progress`."""
        self._activity.note_reduction(device, timeout_s)

    @property
    def saw_failure(self) -> bool:
        """Whether a rank is known to have died, frozen, or left after an error."""
        departure = self._watcher.departure
        return self._watcher.verdict is not None or (departure is not None and departure.kind == "failed")

    @property
    def faulty_rank(self) -> int | None:
        """The one that is known to have died, frozen or left."""
        verdict = self._watcher.verdict
        return None if verdict is None else verdict.rank

    @property
    def dead_rank(self) -> int | None:
        verdict = self._watcher.verdict
        return verdict.rank if verdict and verdict.kind in ("died", "crashed", "terminated") else None

    def waiting(self) -> Waiting:
        """`with monitor.waiting():` where the training thread blocks on its peers. It may be nested."""
        return self._activity.waiting

    def explain(self, error: BaseException) -> CommunicationError | None:
        """The rank that `error` is due to, or None if the peers look healthy. Waits a few seconds at most.

        With `exit_on_failure`, the process exits in here when a rank is at fault.
        """
        watcher = self._watcher
        if watcher.verdict is None and not self.closed and _describe(error) not in self._explained:
            self._await_verdict(error)
            self._explained = [_describe(error)]
        if watcher.verdict is None:
            return None
        watcher.decided.wait(2)
        explanation = CommunicationError(watcher.verdict.text)
        explanation.__cause__ = error
        return explanation

    def close(self) -> None:
        """Say goodbye, so that this rank's exit is not taken for a death. Others may go on running."""
        error = sys.exc_info()[1]
        self._leave(error if isinstance(error, Exception) else None, min(self._timeout_s, 60.0))

    def close_at_exit(self) -> None:
        """Like `close`, but an uncaught exception is a failure of this rank, unless a peer caused it."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if isinstance(error, Exception) and not hasattr(sys, "ps1") and self._is_open():
            self._watcher.expect("crashed")
            if self.explain(error) is None:
                self._watcher.tell(rules.crashed(self._activity.current(), _describe(error)))
        self.close()

    def forget_in_child(self) -> None:
        """After a fork: the child is no rank, and must not speak for its parent."""
        self.closed = True
        self._activity.beacon.close()
        if self._sigterm is not None:
            self._sigterm.remove()

    def _is_open(self) -> bool:
        return not self.closed and os.getpid() == self._pid

    def _await_verdict(self, error: BaseException) -> None:
        watcher, text = self._watcher, _describe(error)
        timed_out = _TIMEOUT.search(text) is not None
        if not (
            timed_out
            or isinstance(error, (CommunicationError, ConnectionError, EOFError))
            or _BROKEN.search(text)
        ):
            watcher.decided.wait(_NEWS_S)
            return
        deadline = time.monotonic() + watcher.settle_s * 1.5
        with self._activity.after_failed_collective(timed_out):
            while not watcher.decided.wait(_NEWS_S) and time.monotonic() < deadline:
                if watcher.departure is not None:
                    watcher.tell(watcher.departure)

    def _leave(self, error: BaseException | None, patience_s: float) -> None:
        if not self._is_open():
            return
        self.closed = True
        self._watcher.leave(
            rules.left(self._activity.current(), _describe(error) if error else ""), patience_s
        )
        if threading.current_thread() is not self._watcher.thread:
            self._watcher.thread.join(patience_s + 10)
        if self._sigterm is not None:
            self._sigterm.remove()

    def _on_sigterm(self) -> None:
        watcher = self._watcher
        watcher.expect("terminated")
        if self._is_open():
            if not watcher.decided.wait(_NEWS_S):
                watcher.tell(rules.terminated(self._activity.current()))
            watcher.decided.wait(2)


def _describe(error: BaseException) -> str:
    return rules.clip(f"{type(error).__name__}: {error}", 300)
