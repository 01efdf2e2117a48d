"""Turns a mistake that one or all ranks notice into one message and one exit."""

from collections.abc import Callable
from typing import TypeVar

from gradslab import World
from gradslab.agreement import run_on_all_ranks
from gradslab.errors import CommunicationError, GradslabError, UsageError

T = TypeVar("T")


class AgreedError(GradslabError):
    """Raised by every rank at the same point, so one of them can speak for all."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def run_stage(world: World, stage: Callable[[], T]) -> T:
    """This rank's result of `stage`, or an AgreedError on every rank."""
    results: list[T] = []
    try:
        run_on_all_ranks(world.all_gather_json, lambda: results.append(stage()))
    except CommunicationError:
        raise
    except GradslabError as error:
        raise AgreedError(str(error), 2 if isinstance(error, UsageError) else 1) from error
    return results[0]
