"""The status exchange that a process group's models share, so that a mix-up is seen and not waited out."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from gradslab.comm.control import Control, Reduced, control_for, meet
from gradslab.ddp import status as rules
from gradslab.ddp.sequencer import Sequencer
from gradslab.ddp.status import Call, CallHistory, Decision, RankStatus, Summary
from gradslab.errors import ReplicaError
from gradslab.health.interrupts import interrupts


class Member(Protocol):
    """What the coordinator needs of a model's reducer when a step goes wrong."""

    def notice_interruption(self) -> bool:
        """Whether an exception has ended its backward or its reduction."""

    def unblock(self) -> None:
        """After that, launch what other ranks may be blocked on."""

    def unfinished(self) -> Any:
        """What it has in flight, as JSON; None if it is idle."""

    def unwind(self, unfinished: list[Any], error: str | None, needs_reset: bool) -> None:
        """Given that from all ranks that are not idle, leave nothing in flight."""


class Coordinator:
    def __init__(self, control: Control) -> None:
        self.control = control
        self.epoch = 0
        """Counts the recoveries, so that late news of a failure that has been dealt with is ignored."""
        self.lock = threading.RLock()
        """Held while a hook or a call changes any of the models' gradients, or talks to the other ranks."""
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._history = CallHistory()
        self._unchecked: deque[Future[Reduced]] = deque()
        self._interruption: Future[Reduced] | None = None
        """The exchange in which a rank said that its backward had raised, until the recovery."""
        self._news_lock = threading.RLock()
        self._fatal: str | None = None
        self._run_out_round: Callable[[], object] = bool
        self.sequencer = Sequencer(self._swap_for_sequencer, control.gather_json)

    def register(self, member: Member) -> int:
        self._members[serial := self.control.next_serial()] = member
        return serial

    def unregister(self, serial: int) -> None:
        self._members.pop(serial, None)

    def may_go_ahead(self, call: Call) -> bool:
        return not self.sequencer.active and self._history.may_go_ahead(call)

    def exchange(self, status: RankStatus, timeout: timedelta, may_post: bool = False) -> Summary:
        """The ranks' statuses. Raises on all if they are not at the same call.

        With `may_post`, a call that was predicted does not wait: the others are taken to say the same, and
        a later exchange verifies that.
        """
        if (control := self.control).size == 1:
            return Summary(status, status, status)
        posts = may_post and self.may_go_ahead(Call.of(status))
        if posts:
            while self._unchecked and self._unchecked[0].done():
                self._check_matched(self._result(self._unchecked.popleft()))
            status = status._replace(went_ahead=1)
            summary = Summary(status, status, status)
            self._unchecked.append(control.post_row(status, timeout))
        else:
            sequencer = self.sequencer
            summary = sequencer.exchange(status, timeout) if sequencer.active else self._swap(status, timeout)
            if rules.decide(summary) is Decision.OUT_OF_STEP:
                self.fail(rules.out_of_step([RankStatus(*each) for each in control.gather_json(status)]))
        if summary.low.value != rules.Unfinished.ASKS:  # a rank that has posted it does not see the summary
            self._history.record(summary)
        return summary

    def post_request(self, status: RankStatus, timeout: timedelta) -> None:
        """For a predicted backward: ask for a round, which the ranks grant wherever they are."""
        self._unchecked.append(self.control.post_row(status._replace(went_ahead=-1), timeout))

    def take_turn(self, run_out: Callable[[], object]) -> None:
        """Before a model asks for a round of its buckets. `run_out` launches what is left of that.

        Only one model has launches due at a time: ranks that waited for different ones would wait for ever.
        """
        self._run_out_round()
        self._run_out_round = run_out

    def _swap_for_sequencer(self, status: RankStatus, timeout: timedelta) -> Summary:
        self._run_out_round()
        return self._swap(status, timeout)

    def _swap(self, status: RankStatus, timeout: timedelta) -> Summary:
        while self._unchecked:
            self._check_matched(self._result(self._unchecked.popleft()))
        row = self.control.reduce_row(status, timeout)
        summary = Summary(*map(RankStatus._make, row))
        went_ahead = summary.low.went_ahead or summary.high.went_ahead
        if (summary.high.threw or went_ahead) and self._check_matched(summary) is Decision.THREW:
            # That rank is in its handler, and may not be back until this one has been in its own.
            self._interruption = Future()
            self._interruption.set_result(row)
            raise ReplicaError(rules.uneven_exception(summary, self.control.size))
        return summary

    def _result(self, posted: Future[Reduced]) -> Summary:
        return Summary(*map(RankStatus._make, self.control.wait(posted.result)))

    def _check_matched(self, summary: Summary) -> Decision:
        if (decision := rules.decide(summary)) is Decision.UNMATCHED:
            self.fail_for_good(rules.unmatched(summary))
        return decision

    def fail(self, error: str) -> NoReturn:
        """Called by all ranks together."""
        self._unwind(error, needs_reset=False)
        raise ReplicaError(error)

    def fail_for_good(self, error: str) -> NoReturn:
        """For collectives that cannot be completed."""
        self._fatal = error
        raise ReplicaError(error)

    def report_interruption(self, epoch: int) -> None:
        """Tell the ranks that wait for this one that its backward has raised. Never blocks; any thread."""
        with self._news_lock:
            if epoch == self.epoch and self._interruption is None and self.control.size > 1:
                notice = RankStatus(threw=1, thrower=self.control.rank)
                self._interruption = self.control.post_row(notice, self.control.timeout)

    def recover(self) -> None:
        """Before any collective call: finish, with the other ranks, what an exception left in flight."""
        if self._fatal is not None:
            raise ReplicaError(self._fatal)
        interrupted = [member for member in list(self._members.values()) if member.notice_interruption()]
        if interrupted:
            self.report_interruption(self.epoch)
        for member in interrupted:
            member.unblock()
        if self._interruption is not None:
            self.sequencer.abandon()
            while self._unchecked:
                self._check_matched(self._result(self._unchecked.popleft()))
            self._check_matched(summary := self._result(self._interruption))
            # A rank that threw alone may retry while the others move on, so zero_grad() must not resume.
            error = rules.uneven_exception(summary, self.control.size)
            self._unwind(error, needs_reset=error is not None)
        elif interrupted:
            self._unwind(None, needs_reset=False)

    def _unwind(self, error: str | None, needs_reset: bool) -> None:
        with self._news_lock:
            self.epoch, self._interruption = self.epoch + 1, None
        members = sorted(self._members.items())
        rows = self.control.gather_json({str(serial): member.unfinished() for serial, member in members})
        for serial, member in members:
            if unfinished := [row[str(serial)] for row in rows if row.get(str(serial))]:
                member.unwind(unfinished, error, needs_reset)


_coordinators: "weakref.WeakKeyDictionary[dist.ProcessGroup, Coordinator]" = weakref.WeakKeyDictionary()


def coordinator_for(group: dist.ProcessGroup | None, device: torch.device | None) -> Coordinator:
    """The first call for a group needs all its ranks."""
    if group is None:
        return Coordinator(control_for(None))
    if group not in _coordinators:
        _coordinators[group] = Coordinator(control_for(group, device))
    return _coordinators[group]


def begin_call(group: dist.ProcessGroup | None, call: str, device: torch.device | None) -> None:
    """For a call that needs no wrapped model: waits for all ranks, and all raise if any is in another."""
    interrupts.postpone_handler()
    coordinator = None if group is None else _coordinators.get(group)
    if coordinator is not None and coordinator.control.is_own_thread:
        coordinator.recover()
        coordinator.sequencer.run_out()  # Ctrl-C may have ended a forward
    while not meet(group, call, device) and coordinator is not None:
        # A signal has ended the others' backward. They come here too, and finish its buckets first.
        coordinator.report_interruption(coordinator.epoch)
        coordinator.recover()
