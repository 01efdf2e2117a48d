"""The ranks that save or load together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from gradslab.agreement import run_on_all_ranks
from gradslab.errors import CheckpointError
from gradslab.runtime import all_gather_json, resolve_group


class Team:
    """The ranks of a process group; a single process where there is none."""

    def __init__(self, group: dist.ProcessGroup | None, context: str) -> None:
        """`context` begins the message of an unexpected error."""
        self.group = resolve_group(group)
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        self._run = partial(run_on_all_ranks, catch=(Exception,), raise_as=CheckpointError, context=context)

    def gather(self, value: Any) -> list[Any]:
        return all_gather_json(value, self.group)

    def run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        return self._run(self.gather, step)

    def run_on_first(self, step: Callable[[], Any]) -> Any:
        return self._run(lambda value: self.gather(value)[:1], step if self.rank == 0 else lambda: None)[0]
