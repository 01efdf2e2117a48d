"""Steps that succeed on every rank, or raise the same error on every rank."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradslab.errors import CheckpointError, CommunicationError, GradslabError, UsageError
from gradslab.runtime import all_gather_json, resolve_group


class Team:
    """The ranks of a process group; a single process where there is none."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = resolve_group(group)
        self.rank, self.size = (0, 1) if self.group is None else (self.group.rank(), self.group.size())

    def gather(self, value: Any) -> list[Any]:
        return all_gather_json(value, self.group)

    def run(self, purpose: str, step: Callable[[], Any]) -> list[Any]:
        """Each rank's JSON result of `step`. `purpose` begins the message of an unexpected error."""
        cause = None
        try:
            outcome = {"value": step()}
        except CommunicationError:
            raise
        except Exception as error:
            cause = error
            outcome = {"error": _describe(purpose, error), "usage": isinstance(error, UsageError)}
        outcomes = self.gather(outcome)
        failed = [rank for rank, each in enumerate(outcomes) if "error" in each]
        if not failed:
            return [each["value"] for each in outcomes]
        first = outcomes[failed[0]]
        where = "" if len(failed) == self.size or failed == [0] else f" (on rank {failed[0]})"
        raise (UsageError if first["usage"] else CheckpointError)(first["error"] + where) from cause

    def run_on_first(self, purpose: str, step: Callable[[], Any]) -> Any:
        return self.run(purpose, step if self.rank == 0 else lambda: None)[0]


def _describe(purpose: str, error: Exception) -> str:
    if isinstance(error, GradslabError):
        return str(error)
    return (
        f"{purpose}: {error}" if isinstance(error, OSError) else f"{purpose}: {type(error).__name__}: {error}"
    )
