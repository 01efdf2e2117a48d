"""--profile: a trace of a few iterations, for Perfetto."""

from pathlib import Path

import torch

from gradslab.errors import UsageError
from gradslab.trainer.config.schema import LogConfig
from gradslab.trainer.logs.console import Console


class Profiler:
    def __init__(self, config: LogConfig, rank: int, ranks: int, console: Console) -> None:
        self._config, self._console = config, console
        self._chosen = config.profile and rank in (config.profile_ranks or range(ranks))
        self._path = Path(config.run_dir or ".", f"trace-rank{rank}.json")
        self._session: torch.profiler.profile | None = None
        self._tracing = self._traced = False
        if config.profile and max(config.profile_ranks, default=0) >= ranks:
            raise UsageError(f"--profile-ranks names a rank that is not there. The last one is {ranks - 1}.")

    def reach(self, iteration: int) -> None:
        """Called before each iteration, with the number that are done."""
        config = self._config
        if not config.profile or self._tracing == (
            config.profile_step_start <= iteration < config.profile_step_end
        ):
            return
        if self._tracing:
            self._write()
            return
        self._tracing = True
        if self._chosen:
            self._session = torch.profiler.profile(
                with_stack=config.profile_with_stack,
                profile_memory=config.profile_with_memory,
                acc_events=True,
            )
            self._session.start()

    def finish(self) -> None:
        if self._tracing:
            self._write()
        elif self._config.profile and not self._traced:
            self._console.notice("No trace was written: the run did not cover --profile-step-start.")

    def _write(self) -> None:
        self._tracing, self._traced = False, True
        if self._session:
            self._session.stop()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._session.export_chrome_trace(str(self._path))
            self._session = None
        self._console.say(f"Wrote {self._path.with_name('trace-rank*.json')}, for ui.perfetto.dev.")
