"""Turns a mistake that one or all ranks notice into one message and one exit."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradslab import World
from gradslab.errors import CommunicationError, GradslabError, UsageError


class AgreedError(GradslabError):
    """Raised by every rank at the same point, so one of them can speak for all."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def together(world: World) -> Iterator[None]:
    """If the block fails on any rank, it fails on all. A collective in it must itself fail on all or none."""
    failure = None
    try:
        yield
    except CommunicationError:
        raise
    except GradslabError as error:
        failure = [str(error), 2 if isinstance(error, UsageError) else 1]
    failures = {rank: found for rank, found in enumerate(world.all_gather_json(failure)) if found}
    if failures:
        rank, (message, status) = next(iter(failures.items()))
        raise AgreedError(message if len(failures) == world.size else f"On rank {rank}: {message}", status)
