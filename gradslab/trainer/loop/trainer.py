"""The training loop."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from gradslab import World, save_checkpoint
from gradslab.trainer.agreement import AgreedError
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.console import Console
from gradslab.trainer.logs.lines import Step
from gradslab.trainer.logs.profiling import Profiler
from gradslab.trainer.logs.reporter import Reporter
from gradslab.trainer.loop.feed import Feed
from gradslab.trainer.loop.replica import Replica, mean_loss
from gradslab.trainer.loop.stopping import REASONS, StopRequests
from gradslab.trainer.record import Progress

SETTLE_MS = 250
"""Ranks exchange their losses and stop requests about this often. Doing so in every iteration would cost a
small model a tenth of its time."""


def _due(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0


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
    _unsettled: list[tuple[Step, torch.Tensor]] = field(default_factory=list)
    _settle_every: int = 1
    _unsaved: bool = False
    _background_save: Any = None

    def train(self, requests: StopRequests) -> bool:
        """Trains and saves. False if the run stopped early."""
        reason = None
        self.console.open_bar(self.progress.iteration, self.config.batch.train_iters)
        while not reason and not self._finished():
            self.profiler.reach(self.progress.iteration)
            step, loss = self.replica.train_step(self.feed, self.progress)
            self._unsettled.append((step, loss))
            self._unsaved = True
            reason = self._after(step, requests)
        self.profiler.finish()
        self.console.close_bar()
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

    def _after(self, step: Step, requests: StopRequests) -> str | None:
        """Logs, validates and saves, in Megatron's order. Returns a reason to stop, if there is one."""
        iteration, checkpoint = step.iteration, self.config.checkpoint
        log = self.reporter.line_is_due(iteration)
        validate = _due(iteration, self.config.batch.eval_interval)
        save = _due(iteration, checkpoint.save_interval)
        leave = _due(iteration, checkpoint.exit_interval)
        waited = len(self._unsettled) >= self._settle_every
        if not (log or validate or save or leave or waited or step.skipped or self._finished()):
            return None
        reason = self._settle(requests)
        if log and self.replica.local:
            self.reporter.record(
                "buckets", **{**self.replica.local.stats().to_json(), "iteration": iteration}
            )
        if step.skipped:
            self._explain_skip(step)
        if validate:
            self.evaluate("valid", final=False)
        if save:
            self._save()
        return reason or ("--exit-interval" if leave else None)

    def _settle(self, requests: StopRequests) -> str | None:
        """One all-reduce for the losses since the last one, the votes to stop, and when to do this again."""
        steps, losses = zip(*self._unsettled, strict=True)
        self._unsettled.clear()
        self.world.mark(steps[-1].iteration, "logging")
        proposal = max(1, int(SETTLE_MS / steps[-1].step_ms)) if self.world.rank == 0 else 0
        control = torch.tensor([proposal, *requests.votes()], dtype=torch.float32, device=self.world.device)
        mine = torch.cat([control, *losses])
        # A row each: the back end's order of summing varies with the length, which depends on timing.
        rows = mine.new_zeros(self.world.size, len(mine))
        rows[self.world.rank] = mine
        summed = [sum(values) for values in self.world.all_sum(rows).t().tolist()]
        (every, *votes), totals = summed[: len(control)], summed[len(control) :]
        self._settle_every = int(every)
        for step, numerator, denominator in zip(steps, totals[::2], totals[1::2], strict=True):
            step.loss = mean_loss(numerator, denominator)
            self.reporter.step(step)
        return next((reason for reason, vote in zip(REASONS, votes, strict=True) if vote), None)

    def _explain_skip(self, step: Step) -> None:
        ranks = ", ".join(f"rank {rank}" for rank in step.nonfinite_ranks) or "the sum over ranks"
        options = self.config.optimizer
        scaled = self.config.compute.dtype == "fp16" or options.loss_scale is not None
        text = f"Iteration {step.iteration} is skipped on all ranks: the gradients are not finite on {ranks}."
        if scaled and math.isfinite(step.loss):
            self.console.say(f"{text} The loss scale is now {step.loss_scale:.0f}.")
        elif options.check_for_nan:
            raise AgreedError(
                f"{text} The loss is {step.loss:g}, and the run stops as Megatron's does. Lower --lr, or add"
                " --no-check-for-nan-in-loss-and-grad to go on after such steps."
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
        count = batch.eval_iters * size
        batches = self.feed.whole_set(which) if whole else self.feed.micro_batches(which, first, count)
        loss = self.replica.evaluate(batches)
        if which == "valid" and not whole:
            progress.consumed_valid_samples += count
        self.reporter.evaluation(which, progress.iteration, progress.consumed_samples, loss, final)

    def _save(self) -> None:
        options, local = self.config.checkpoint, self.replica.local
        if not (options.save and self._unsaved):
            return
        self.world.mark(self.progress.iteration, "checkpoint")
        started = time.perf_counter()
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
            keep_last=options.keep_last,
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
