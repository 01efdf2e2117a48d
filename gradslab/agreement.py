"""Steps that succeed on every rank, or raise the same error on every rank."""

from collections.abc import Callable, Iterable
from typing import Any

from gradslab.errors import CheckpointError, CommunicationError, GradslabError, ReplicaError, UsageError

GatherJson = Callable[[Any], list[Any]]
"""All-gathers a JSON value."""

_KEPT_TYPES = (UsageError, ReplicaError, CheckpointError, GradslabError)


def run_on_all_ranks(
    gather: GatherJson,
    step: Callable[[], Any],
    *,
    catch: tuple[type[Exception], ...] = (),
    raise_as: type[Exception] = GradslabError,
    context: str = "",
) -> list[Any]:
    """Each rank's JSON result of `step`. If it fails on any rank, all raise the first such rank's error.

    gradslab's errors keep their type. Those in `catch` become `raise_as`, with `context` before their text.
    Any other, like a CommunicationError, leaves this rank alone. A collective in `step` must be reached by
    all ranks or by none.
    """
    types: tuple[type[Exception], ...] = (*_KEPT_TYPES, raise_as)
    cause: Exception | None = None
    try:
        outcome = {"value": step()}
    except CommunicationError:
        raise
    except GradslabError as error:
        kind = next(index for index, each in enumerate(types) if isinstance(error, each))
        cause, outcome = error, {"error": str(error), "type": kind}
    except catch as error:
        parts = (context, "" if isinstance(error, OSError) else type(error).__name__, str(error))
        outcome = {"error": ": ".join(filter(None, parts)), "type": len(_KEPT_TYPES)}
        cause = error
    outcomes = gather(outcome)
    failures = {rank: each for rank, each in enumerate(outcomes) if "error" in each}
    if not failures:
        return [each["value"] for each in outcomes]
    first = next(iter(failures.values()))
    alike = name_ranks(rank for rank, each in failures.items() if each == first)
    where = "" if len(failures) == len(outcomes) else f"On {alike}: "
    raise types[first["type"]](where + first["error"]) from cause


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def name_ranks(ranks: Iterable[int]) -> str:
    listed = [str(rank) for rank in ranks]
    if len(listed) > 8:
        return f"ranks {', '.join(listed[:8])} and {len(listed) - 8} more"
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {', '.join(listed)}"


def by_rank(values: Iterable[str]) -> str:
    """For example "ranks 0, 2: fp16; rank 1: bf16"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(group)}: {value}" for value, group in ranks.items())
