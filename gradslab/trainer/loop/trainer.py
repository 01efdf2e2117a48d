"""The training loop. On an accelerator the host runs ahead, and reports each iteration once it is done."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from gradslab import World, save_checkpoint
from gradslab.trainer.agreement import AgreedError
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.console import Console
from gradslab.trainer.logs.lines import Step
from gradslab.trainer.logs.profiling import Profiler
from gradslab.trainer.logs.reporter import Reporter
from gradslab.trainer.logs.timer import StepTimer
from gradslab.trainer.loop.diloco import Meetings
from gradslab.trainer.loop.exchange import Exchange, Totals
from gradslab.trainer.loop.feed import Feed, MicroBatch
from gradslab.trainer.loop.replica import Replica, Update
from gradslab.trainer.loop.scheduler import Scheduler
from gradslab.trainer.loop.stopping import StopRequests
from gradslab.trainer.record import Progress

_AFTER_NAN = "Lower --lr, or add --no-check-for-nan-in-loss-and-grad to go on after such steps."


def _due(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0


class _Unreported(NamedTuple):
    iteration: int
    consumed_before: int
    batch_size: int
    update: Update
    timer: StepTimer


@dataclass
class Trainer:
    config: TrainConfig
    world: World
    replica: Replica
    feed: Feed
    progress: Progress
    record: dict[str, Any]
    console: Console
    reporter: Reporter
    profiler: Profiler

    def __post_init__(self) -> None:
        options, replica = self.config.optimizer, self.replica
        self._scaled = self.config.compute.dtype == "fp16" or options.loss_scale is not None
        survives_skips = self._scaled or not options.check_for_nan
        # Replicas skip different steps and share one schedule, so under DiLoCo a skipped step advances it.
        self._meetings = Meetings(self.config.diloco, self.world) if self.config.diloco else None
        survives_skips &= self._meetings is None
        self._scheduler = Scheduler(
            replica.optimizer, replica.schedules, self.progress, self.world.device, survives_skips
        )
        self._exchange = Exchange(self.world, only_at_pauses=self._meetings is not None)
        self._unreported: deque[_Unreported] = deque()
        self._step_ms = math.inf
        """Of the last iteration reported."""
        self._failure: str | None = None
        """Why a reported iteration ends the run."""
        self._unsaved = False
        self._background_save: Any = None

    def train(self, requests: StopRequests) -> bool:
        """Trains and saves. False if the run stopped early."""
        reason = None
        batches = self.feed.micro_batches("train", self.progress.consumed_samples)
        self.console.open_bar(self.progress.iteration, self.config.batch.train_iters)
        while not reason and not self._finished():
            self.profiler.reach(self.progress.iteration)
            reason = self._iterate(batches, requests)
        self.profiler.finish()
        self.console.close_bar()
        if (diloco := self.replica.diloco) is not None:
            with diloco.shared_weights():  # no fragment is in flight then
                self.reporter.record(
                    "diloco", iteration=self.progress.iteration, bytes_sent=diloco.bytes_sent
                )
        self._save()
        self.finish_saving()
        if reason:
            unsaved = "" if self.config.checkpoint.save else " Nothing was saved: there is no --save."
            self.console.say(f"Stopped after iteration {self.progress.iteration} for {reason}.{unsaved}")
        return not reason

    def _finished(self) -> bool:
        batch, progress = self.config.batch, self.progress
        tokens = progress.consumed_samples * self.config.data.seq_length
        return progress.iteration >= batch.train_iters or tokens >= (batch.train_tokens or math.inf)

    def _iterate(self, batches: Iterator[MicroBatch], requests: StopRequests) -> str | None:
        """Steps, then logs, validates and saves, in Megatron's order. Returns any reason to stop."""
        config, consumed = self.config, self.progress.consumed_samples
        size = config.batch.sizes.at(consumed)
        self.progress.advance(size)
        iteration, self._unsaved = self.progress.iteration, True
        log = self.reporter.line_is_due(iteration)
        validate = (
            _due(iteration, config.batch.eval_interval) and iteration >= config.batch.start_eval_at_iter
        )
        save = _due(iteration, config.checkpoint.save_interval)
        leave = _due(iteration, config.checkpoint.exit_interval)
        last = leave or self._finished()
        pause = (self._meetings.is_due(iteration) if self._meetings else log) or validate or save or last

        self.world.mark(iteration, "data")
        timer = StepTimer(self.world.device)
        loss = self.replica.backward(timer.timed(batches), size, self.feed.masks_tokens)
        # Before the update, so that it does not queue behind the weights' gather.
        waits = self._exchange.send(loss, requests.votes(), self._failure is not None, pause, self._step_ms)
        timer.start_update()
        self._scheduler.set_rates()
        update = self.replica.update(self.reporter.figures_are_due(iteration))
        timer.stop()
        self._scheduler.count(update.outcome, size, consumed)
        self._unreported.append(_Unreported(iteration, consumed, size, update, timer))

        totals = self._report_finished(waits)
        if totals is None or not totals.all_wait:
            return None
        if self._meetings:
            self._meet(self._meetings)
        # Every rank is here and has read the same iterations, so they all decide alike.
        if self._failure:
            raise AgreedError(self._failure)
        # Also at the end, or a short run would have only its first step, which is unlike the others.
        if (log or last or totals.reason) and self.replica.local:
            stats = self.replica.local.stats().to_json()
            self.reporter.record("buckets", **{**stats, "iteration": iteration})
        if validate:
            self.evaluate("valid", final=False)
        if save:
            self._save()
        return totals.reason or ("--exit-interval" if leave else None)

    def _meet(self, meetings: Meetings) -> None:
        for text, rescaled in meetings.skips():
            if self.config.optimizer.check_for_nan and not rescaled:
                raise AgreedError(f"{text} The run stops as Megatron's does. {_AFTER_NAN}")
            self.console.say(text)

    def _report_finished(self, wait: bool) -> Totals | None:
        """Reports the iterations that the device has done, or `wait`s for all. Returns the last's totals."""
        totals = None
        while self._exchange.has_sent():
            oldest = self._unreported[0]
            if not (wait or (oldest.timer.ready() and oldest.update.outcome.ready())):
                break
            self.world.mark(phase="logging")
            totals = self._exchange.receive()
            self._unreported.popleft()
            if not self._failure:  # what ran after it never counts
                self._report(oldest, totals.loss)
        return totals

    def _report(self, done: _Unreported, loss: float) -> None:
        progress, (outcome, grad_norm, zeros, params_norm) = self.progress, done.update
        if self._meetings or not outcome.skipped:
            progress.count_update(done.batch_size, done.consumed_before)
        self._step_ms, data_ms, optimizer_ms = done.timer.read()
        step = Step(
            iteration=done.iteration,
            consumed_samples=done.consumed_before + done.batch_size,
            batch_size=done.batch_size,
            lr=self.config.schedule.rate(progress.schedule_samples, progress.lagged_samples),
            loss_scale=outcome.loss_scale,
            grad_norm=grad_norm.get(),
            skipped=outcome.skipped,
            nonfinite_ranks=outcome.nonfinite_ranks,
            step_ms=self._step_ms,
            data_ms=data_ms,
            optimizer_ms=optimizer_ms,
            zero_gradients=None if outcome.skipped else zeros,
            params_norm=params_norm.get() if params_norm else None,
            loss=loss,
        )
        self.reporter.step(step)
        if step.skipped and self._meetings:
            self._meetings.note_skip(step, rescaled=self._scaled and math.isfinite(loss))
        elif step.skipped:
            self._explain_skip(step)

    def _explain_skip(self, step: Step) -> None:
        ranks = ", ".join(f"rank {rank}" for rank in step.nonfinite_ranks) or "the sum over ranks"
        text = f"Iteration {step.iteration} is skipped on all ranks: the gradients are not finite on {ranks}."
        if self._scaled and math.isfinite(step.loss):
            self.console.say(f"{text} The loss scale is now {step.loss_scale:.0f}.")
        elif self.config.optimizer.check_for_nan:
            self._failure = (
                f"{text} The loss is {step.loss:g}, and the run stops as Megatron's does. {_AFTER_NAN}"
            )
        else:
            self.console.say(text)

    def evaluate(self, which: str, final: bool) -> None:
        batch, progress = self.config.batch, self.progress
        whole = which == "valid" and batch.full_validation
        if self.feed.sets[which] is None or not (whole or batch.eval_iters):
            return
        self.world.mark(progress.iteration, "evaluation")
        size = batch.sizes.final if self.config.dialect.head else batch.sizes.at(progress.consumed_samples)
        first = progress.consumed_valid_samples if which == "valid" else 0
        count = batch.eval_iters * (batch.eval_global_batch_size or size)
        batches = self.feed.whole_set(which) if whole else self.feed.micro_batches(which, first, count)
        with self.replica.shared_weights():
            loss = self.replica.evaluate(batches, short=whole and self.feed.lacks_last_batch(which))
        if which == "valid" and not whole:
            progress.consumed_valid_samples += count
        self.reporter.evaluation(which, progress.iteration, progress.consumed_samples, loss, final)

    def _save(self) -> None:
        options, local = self.config.checkpoint, self.replica.local
        if not (options.save and self._unsaved):
            return
        self.world.mark(self.progress.iteration, "checkpoint")
        started = time.perf_counter()
        self._scheduler.read_rates()
        state = {
            "progress": asdict(self.progress),
            "bucket_cap_mb": local.bucket_cap_mb if local else None,
            "sample_order": self.feed.fingerprint,
        }
        handle = save_checkpoint(
            options.save,
            self.replica.model,
            self.replica.optimizer if options.save_optim else None,
            iteration=self.progress.iteration,
            extra=self.record | state,
            keep_last=options.keep_last or (1 if options.save_retain_interval else None),
            keep_every=options.save_retain_interval,
            asynchronous=options.async_save,
            save_rng=options.save_rng,
        )
        self._unsaved = False
        if options.async_save:
            self._background_save = handle
            self.console.say(f"Saving {handle.path} in the background.")
        else:
            self.console.say(f"Saved {handle.path} in {time.perf_counter() - started:.2f} s.")

    def finish_saving(self) -> None:
        handle, self._background_save = self._background_save, None
        if handle is not None:
            handle.wait()
            self.console.say(f"Saved {handle.path}.")
