"""The schedulers and the loss scaler of a training loop, which fall behind on a rank that has joined.

Nothing refers to them but the user's code, so they are looked for among the live objects.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler


def _is_number(value: Any) -> bool:
    return all(map(_is_number, value)) if isinstance(value, list) else isinstance(value, int | float)


def _children(scheduler: LRScheduler) -> list[LRScheduler]:
    lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
    return [each for value in lists for each in value if isinstance(each, LRScheduler)]


def _with_descendants(schedulers: Iterable[LRScheduler]) -> Iterator[LRScheduler]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_descendants(_children(scheduler))


def _live() -> list[Any]:
    kinds = LRScheduler, torch.amp.GradScaler
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


class Companions:
    def __init__(self, all_groups: Sequence[list[dict[str, Any]]]) -> None:
        """`all_groups` are the optimizers' `param_groups`, in the same order on all ranks."""
        if len(found := _live()) > 1:  # some may be garbage, and on this rank only
            del found
            gc.collect()
            found = _live()
        scalers = [each for each in found if isinstance(each, torch.amp.GradScaler) and each.is_enabled()]
        self._members: list[Any] = []
        self._members += scalers if len(scalers) == 1 else ()  # of several, which is whose?
        for groups in all_groups:
            own = [s for s in found if getattr(getattr(s, "optimizer", None), "param_groups", None) is groups]
            nested = {id(child) for scheduler in own for child in _children(scheduler)}
            roots = (scheduler for scheduler in own if id(scheduler) not in nested)
            self._members.extend(_with_descendants(sorted(roots, key=lambda each: type(each).__name__)))

    def describe(self) -> list[tuple[str, dict[str, Any]]]:
        """Each one's class and numbers, as JSON."""
        states = (vars(m) if isinstance(m, LRScheduler) else m.state_dict() for m in self._members)
        numbers = ({key: value for key, value in state.items() if _is_number(value)} for state in states)
        return [(type(member).__name__, state) for member, state in zip(self._members, numbers, strict=True)]

    def load(self, described: list[tuple[str, dict[str, Any]]]) -> None:
        """If this rank has others, it keeps them, and the replica checks will say if that matters."""
        if [name for name, _ in described] == [type(member).__name__ for member in self._members]:
            for member, (_, state) in zip(self._members, described, strict=True):
                (vars(member).update if isinstance(member, LRScheduler) else member.load_state_dict)(state)
