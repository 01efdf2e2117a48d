"""Holds back what a signal handler raises, such as KeyboardInterrupt, until all ranks end a backward.

There every rank has the weights and the optimizer's state of one whole step, and nothing is in flight, so
the program's `except` block can save. The handlers themselves run at once. Signals belong to the process,
and so does this module's one object.

With no backward, the exception comes after 2 s plus twice a step's time, but never inside a call of
gradslab's or an optimizer's step. A second signal counts as one from 0.5 s after the first.
"""

import os
import signal
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from gradslab.health.callers import in_library
from gradslab.health.frames import frame_of, module_of, outwards
from gradslab.health.loaders import LoaderGuard, in_worker
from gradslab.health.output import say
from gradslab.health.sigterm import SigtermDelay

Handler = Callable[[int, FrameType | None], Any]

_SIGNALS = [each for each in signal.Signals if each.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")]
_ECHO_S = 0.5
"""A terminal and a launcher may each pass on one Ctrl-C."""
_SPREAD_S = 1.0
"""Time enough for a signal to the job to reach every rank."""
_PATIENCE_S = 2.0
"""With no step for this long, beyond twice the usual time, the program has stopped training."""
_POLL_S = 0.05
_TORCH_STEPS = ("torch.autograd", "torch.autograd.graph", "torch.optim.optimizer")
_PASSAGES = ("gradslab.ddp.wrappers", "gradslab.ddp.fusion", "gradslab.data.", "gradslab.integrations.")
"""An evaluation spends all its time under these, and they leave nothing half done."""


class Vote(IntEnum):
    NONE = 0
    HELD = 1
    OVERDUE = 2
    """The signal was for some ranks only."""
    OVERDUE_CTRL_C = 3
    """The same, and it stops them all."""


class _Postponed(BaseException):
    """Leaves a handler that needs other ranks. It is run again when they are at the same point."""


@dataclass(eq=False)
class _Held:
    number: int
    action: Callable[[], Any]
    error: BaseException | None
    """None for a handler that is to be run again."""
    since: float
    agreed: bool = False

    @classmethod
    def raising(cls, number: int, error: BaseException) -> "_Held":
        return cls(number, partial(_throw, error), error, time.monotonic())


class _Wrapper:
    """Stands in for one of the program's handlers."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.handler is signal.default_int_handler and in_worker():
            return  # its rank still needs batches, and then ends it
        chained = signal.getsignal(number) is not self  # from a later handler
        if chained:
            self.handler(number, frame)
        else:
            interrupts.handle(self.handler, number, frame)


def _throw(error: BaseException) -> NoReturn:
    raise error


def _is_mid_call(frame: FrameType | None) -> bool:
    return any(
        module_of(each) in _TORCH_STEPS or (in_library(each) and not module_of(each).startswith(_PASSAGES))
        for each in outwards(frame)
    )


def _wrapped_signal(preferred: int) -> int | None:
    """One that will reach `Interrupts.handle`. A handler may have given its own back to the system."""
    return next((n for n in (preferred, *_SIGNALS) if isinstance(signal.getsignal(n), _Wrapper)), None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Interrupts:
    def __init__(self) -> None:
        self._loaders: LoaderGuard | None = None
        self.reset()

    def reset(self) -> None:
        self._stop_guarding()
        self._seen: dict[int, Any] = {}
        self._held: _Held | None = None
        self._last: _Held | None = None
        self._holding = self._alone = self._in_handler = self._postponed = False
        self.stopped_by_ctrl_c = False
        """Since the last training."""
        self._nudged = 0
        """The signal that `_watch` has sent, until it arrives."""
        self._active_at = self._ended_at = time.monotonic()
        self._periods: deque[float] = deque([0.0], maxlen=4)

    def expect_backward(self, ranks: int) -> None:
        """A model is being trained on that many ranks. Takes in the handlers set since the last call."""
        self._holding, self._alone, self._active_at = True, ranks == 1, time.monotonic()
        self.stopped_by_ctrl_c = False
        self._wrap_handlers()

    def _wrap_handlers(self) -> None:
        for number in _SIGNALS if _on_main_thread() else ():
            if (handler := signal.getsignal(number)) is not self._seen.get(number):
                ours = isinstance(getattr(handler, "__self__", handler), _Wrapper | SigtermDelay)
                if callable(handler) and not ours:
                    signal.signal(number, handler := _Wrapper(handler))
                self._seen[number] = handler

    def vote(self) -> Vote:
        """For this rank's status at the end of a backward."""
        if (held := self._held) is None:
            return Vote.NONE
        if time.monotonic() - held.since < _SPREAD_S:
            return Vote.HELD
        return Vote.OVERDUE_CTRL_C if isinstance(held.error, KeyboardInterrupt) else Vote.OVERDUE

    def count_votes(self, lowest: float, highest: float) -> None:
        """After a reduction that all ranks will follow with `deliver`."""
        now = time.monotonic()
        self._periods.append(now - self._ended_at)
        self._active_at = self._ended_at = now
        if highest == Vote.OVERDUE_CTRL_C:
            self._share_ctrl_c()
        if self._held is not None and (lowest >= Vote.HELD or highest >= Vote.OVERDUE):
            self._held.agreed = True

    def _share_ctrl_c(self) -> None:
        if self._held is None:
            self._held = self._last = _Held.raising(signal.SIGINT, KeyboardInterrupt())

    @property
    def can_stop(self) -> bool:
        """Whether an exception is being held."""
        return self._held is not None and self._held.error is not None

    def stop_now(self) -> NoReturn:
        """Raises that exception, or another rank's Ctrl-C, for want of a backward that all ranks end."""
        if not self.can_stop:
            self._take()
        self._share_ctrl_c()
        held = self._take()
        raise held.error if held and held.error else KeyboardInterrupt

    def deliver(self) -> None:
        """Raises what the ranks have agreed to stop for, if anything."""
        if self._held is not None and self._held.agreed:
            self._release()

    def postpone_handler(self) -> None:
        """Before a call that needs other ranks, whose own handlers have struck at other points."""
        if self._in_handler and _on_main_thread():
            self._postponed = True
            raise _Postponed

    def handle(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._nudged == number:
            self._nudged = 0
            if self._held is not None and not self._must_hold(frame):
                self._release()
            return
        now, last = time.monotonic(), self._last
        is_echo = last is not None and last.number == number and now - last.since < _ECHO_S
        if not is_echo and (self._held is not None or not self._must_hold(frame)):
            try:
                handler(number, frame)
            except BaseException as error:
                self._take()
                self.stopped_by_ctrl_c = isinstance(error, KeyboardInterrupt)
                raise
        elif (held := self._try(handler, number, frame)) is not None and not is_echo:
            self._hold(held)

    def _hold(self, held: _Held) -> None:
        self._held = self._last = held
        self._wrap_handlers()
        # A handler that exits may have closed what the loop needs. With no wrapper, no wait could be ended.
        if isinstance(held.error, SystemExit) or _wrapped_signal(held.number) is None:
            self._release()
            return
        self._loaders = LoaderGuard(partial(self._stop_loading, held))
        threading.Thread(target=self._watch, args=(held,), name="gradslab-interrupt", daemon=True).start()

    def _stop_loading(self, held: _Held) -> None:
        if self._held is held:
            self._release()
        elif held.error is not None:  # it was raised inside the loader, which has made its own error of it
            raise held.error

    def _stop_guarding(self) -> None:
        loaders, self._loaders = self._loaders, None
        if loaders is not None:
            loaders.close()

    def _try(self, handler: Handler, number: int, frame: FrameType | None) -> _Held | None:
        """Runs the handler. Returns what is left to do."""
        raised: BaseException | None = None
        self._in_handler, self._postponed = True, False
        try:
            handler(number, frame)
        except BaseException as error:
            raised = error.with_traceback(None)
        finally:
            self._in_handler = False
        if self._postponed:
            return _Held(number, partial(handler, number, frame), None, time.monotonic())
        return None if raised is None else _Held.raising(number, raised)

    def _must_hold(self, frame: FrameType | None) -> bool:
        patience_s = 0.0 if self._alone else _PATIENCE_S + 2 * statistics.median_low(self._periods)
        since = min(self._active_at, held.since) if (held := self._held) else self._active_at
        return self._holding and (time.monotonic() - since < patience_s or _is_mid_call(frame))

    def _take(self) -> _Held | None:
        held, self._held, self._holding = self._held, None, False
        self._stop_guarding()
        self.stopped_by_ctrl_c = held is not None and isinstance(held.error, KeyboardInterrupt)
        return held

    def _release(self) -> None:
        if (held := self._take()) is not None:
            held.action()

    def _watch(self, held: _Held) -> None:
        """If no backward comes, the main thread gets the signal again, which also ends a sleep."""
        main, said = threading.main_thread().ident or 0, False
        while self._held is held and threading.main_thread().is_alive():
            frame = frame_of(main)
            if not (self._nudged or self._must_hold(frame)):
                if (number := _wrapped_signal(held.number)) is None:
                    return  # the program has put in other handlers: the next backward delivers it
                self._nudged = number
                with suppress(OSError):
                    signal.pthread_kill(main, number)
            elif not said and time.monotonic() - held.since > _SPREAD_S + _ECHO_S:
                said = True
                say("gradslab: stopping when the ranks are between steps. Interrupt again to stop at once.")
            del frame
            time.sleep(_POLL_S)


interrupts = Interrupts()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=interrupts.reset)
