"""The thread that exchanges heartbeats, reaches a verdict and spreads it."""

import math
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from dataclasses import astuple, dataclass

from gradslab.health import status as rules
from gradslab.health.activity import SHARE_WINDOW_S, Activity
from gradslab.health.beacon import BeaconReader
from gradslab.health.links import Link, Message
from gradslab.health.output import say
from gradslab.health.status import Status, Summary, Verdict
from gradslab.health.stragglers import Stragglers


@dataclass(eq=False)
class Neighbour:
    link: Link
    status: Status
    beacon: BeaconReader | None
    summary: Summary | None = None
    """Of all the ranks on its side of the link."""
    silent_s: float = 0.0
    gone: bool = False

    def last_status(self) -> Status:
        if self.beacon is None:
            return self.status
        step, phase = self.beacon.read()
        return self.status._replace(step=step, phase=rules.clip(phase, 48))


class Watcher:
    """Owns the neighbours' state. Other threads only read its findings, `tell`, `expect` and `leave`."""

    def __init__(
        self,
        activity: Activity,
        neighbours: list[Neighbour],
        size: int,
        timeout_s: float,
        exit_on_failure: bool,
    ) -> None:
        self.verdict: Verdict | None = None
        self.decided = threading.Event()
        self.departure: Verdict | None = None
        """The first rank known to have left in good order. A fault only if a collective then fails."""
        self._own_ends: set[str] = set()
        hops = 2 * max(1, int(math.log2(size)))
        self._tick_s = max(0.05, min(0.25, timeout_s / (4 * hops)))
        self._hush_s = min(1.5, timeout_s / 2)
        self.settle_s = 2.0 + hops * self._tick_s / 2
        self._activity = activity
        self._neighbours = neighbours
        self._timeout_s = timeout_s
        self._exit_on_failure = exit_on_failure
        self._inbox: queue.SimpleQueue[tuple[Neighbour | None, Message]] = queue.SimpleQueue()
        self._own = activity.current()
        self._stragglers = Stragglers(min(10.0, timeout_s / 4), SHARE_WINDOW_S)
        self._leaving = False
        self.thread = threading.Thread(target=self._run, name="gradslab-health", daemon=True)
        for neighbour in neighbours:
            neighbour.link.start(lambda message, source=neighbour: self._inbox.put((source, message)))  # type: ignore[misc]
        self.thread.start()

    def tell(self, verdict: Verdict) -> None:
        self._inbox.put((None, {"verdict": astuple(verdict)}))

    def expect(self, kind: str) -> None:
        """This rank is ending in that way itself, so the same end of another rank is no news."""
        self._own_ends.add(kind)

    def leave(self, departure: Verdict, patience_s: float) -> None:
        self._inbox.put((None, {"leave": patience_s, "departure": astuple(departure)}))

    def _run(self) -> None:
        last_tick = time.monotonic()
        while not self._leaving:
            with suppress(queue.Empty):
                self._handle(*self._inbox.get(timeout=max(0.0, last_tick + self._tick_s - time.monotonic())))
            now = time.monotonic()
            if now - last_tick >= self._tick_s and not self._leaving:
                # Time in which this thread could not run (a suspended job, a held GIL) counts against nobody.
                self._tick(min(now - last_tick, 4 * self._tick_s))
                last_tick = now
        self._release()

    def _handle(self, source: Neighbour | None, message: Message) -> None:
        if source is not None:
            source.silent_s = 0.0
            source.gone = source.gone or "bye" in message
            if "status" in message:
                source.status = Status(*message["status"])
                source.summary = Summary.from_json(message["summary"])
            if "lost" in message:
                self._decide(self._explain_loss(source, message["lost"]))
        if message.get("verdict"):
            self._decide(Verdict(*message["verdict"]))
        if message.get("departure") and self.departure is None:
            self.departure = Verdict(*message["departure"])
            if "leave" not in message:
                self._post()
        if "leave" in message and not self._leaving:
            self._say_goodbye(message["leave"])

    def _explain_loss(self, neighbour: Neighbour, reason: str) -> Verdict:
        status = neighbour.last_status()
        if "timed out" in reason or "No route" in reason or "unreachable" in reason:
            return rules.silent(status._replace(silent_s=self._own.idle_s))
        return rules.died(status)

    def _tick(self, elapsed_s: float) -> None:
        self._own = self._activity.sample(elapsed_s)
        for neighbour in self._present():
            neighbour.silent_s += elapsed_s
            if neighbour.beacon and neighbour.beacon.writer_is_gone() and not neighbour.beacon.said_goodbye():
                neighbour.gone = True
                self._decide(rules.died(neighbour.last_status()))
        self._post()
        if self.verdict is None:
            summary = self._summary()
            verdict = rules.judge(summary, self._timeout_s, self.settle_s)
            if verdict is not None:
                self._decide(verdict)
            elif self.departure is not None and rules.is_missed(self.departure, self._own, self.settle_s):
                self._decide(self.departure)
            elif self._own.rank == 0 and (warning := self._stragglers.review(summary, time.monotonic())):
                say(f"gradslab: {warning}")

    def _present(self) -> list[Neighbour]:
        return [neighbour for neighbour in self._neighbours if not neighbour.gone]

    def _summary(self, without: Neighbour | None = None) -> Summary:
        parts = [Summary.of(self._own)]
        for neighbour in self._present():
            if neighbour is without:
                continue
            if neighbour.silent_s >= self._hush_s:
                parts.append(
                    Summary.of(neighbour.last_status()._replace(silent_s=round(neighbour.silent_s, 3)))
                )
            elif neighbour.summary is not None:
                parts.append(neighbour.summary)
        return rules.merge(parts)

    def _post(self, **more: bool) -> None:
        """Every message repeats all the news, so a link may drop one for a newer one."""
        news = {
            "status": self._own,
            "verdict": self.verdict and astuple(self.verdict),
            "departure": self.departure and astuple(self.departure),
            **more,
        }
        for neighbour in self._present():
            neighbour.link.post({"summary": self._summary(without=neighbour), **news})

    def _decide(self, verdict: Verdict) -> None:
        if self.verdict is not None:
            return
        self.verdict = verdict
        self._post()
        same_end = verdict.kind in self._own_ends
        if not same_end:
            say(f"gradslab, on rank {self._own.rank}: {verdict.text}")
        # The neighbours must have the verdict before this rank may go, or they would blame it instead.
        self._say_goodbye(1.0)
        if self._exit_on_failure and not same_end:
            _flush_output()
            os._exit(1)
        self.decided.set()

    def _say_goodbye(self, patience_s: float) -> None:
        self._leaving = True
        self._activity.beacon.note_goodbye()
        self._post(bye=True)
        deadline = time.monotonic() + patience_s
        for neighbour in self._present():
            if self.verdict is not None and neighbour.silent_s >= self._hush_s:
                continue
            while not neighbour.link.finished(0.05) and time.monotonic() < deadline:
                if neighbour.beacon and neighbour.beacon.writer_is_gone():
                    break

    def _release(self) -> None:
        for neighbour in self._neighbours:
            neighbour.link.close()
            if neighbour.beacon is not None:
                neighbour.beacon.close()
        self._neighbours = []
        self._activity.beacon.close()


def _flush_output() -> None:
    def flush() -> None:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            sys.stderr.flush()

    with suppress(RuntimeError):  # No new threads once the interpreter is shutting down.
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(0.2)
