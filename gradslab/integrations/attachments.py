"""Gives prepared models a reducer, whatever an earlier stage or another model has left on their parameters.

A parameter has one reducer. So models that share parameters, or a sharded optimizer, are attached together.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from gradslab import Reducer, UsageError, _torch, attach
from gradslab.ddp.dropped import DroppedWrapper
from gradslab.ddp.handle import reducer_holding
from gradslab.ddp.hooks import ModuleHook

InUse = Callable[[], Sequence[nn.Module] | None]
"""The models that a framework may still train without preparing them again."""

_made_here: "weakref.WeakKeyDictionary[Reducer, InUse]" = weakref.WeakKeyDictionary()
_COPY_TRAINS = (
    "{name} is in a copy of a prepared model, so its gradients are not averaged and each rank trains alone. "
    "Prepare the copy too, or call gradslab.detach(copy) if that is meant."
)


def ids_of(*modules: nn.Module) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters()}


def reducers_of(parameters: Iterable[nn.Parameter]) -> list[Reducer]:
    """In an order that all ranks share."""
    return list(dict.fromkeys(filter(None, (reducer_holding({id(each)}) for each in parameters))))


def is_users(reducer: Reducer) -> bool:
    return reducer not in _made_here


def covers(reducer: Reducer, models: Sequence[nn.Module]) -> bool:
    try:
        reducer.check_unchanged()
    except UsageError:
        return False
    return ids_of(*models) <= ids_of(reducer.module)


def joined(lists: Iterable[list[nn.Parameter]]) -> list[list[nn.Parameter]]:
    """Those that have a parameter in common become one."""
    groups: list[dict[int, nn.Parameter]] = []
    for parameters in lists:
        group = {id(each): each for each in parameters}
        for other in [each for each in groups if not group.keys().isdisjoint(each)]:
            groups = [each for each in groups if each is not other]
            group = other | group
        groups.append(group)
    return [list(group.values()) for group in groups]


def with_companions(models: Sequence[nn.Module], old: Sequence[Reducer]) -> list[nn.Module]:
    """`models`, and those in use that would be left without a reducer once the `old` ones have gone."""
    if any(map(is_users, old)):
        raise UsageError(
            "Some parameters of this model, or of its optimizer, are attached or wrapped already, and the "
            "others would not be averaged with them. Call gradslab.detach(model) first, or attach one module "
            "that holds them all."
        )
    in_use = (model for reducer in old for model in _made_here[reducer]() or ())
    served = (model for model in in_use if any(each in old for each in reducers_of(model.parameters())))
    return list(dict.fromkeys([*models, *served]))


def watch_copies(module: nn.Module) -> None:
    """A copy of torch's DDP goes on averaging. One of an attached module does not, and must say so."""
    if isinstance(hook := vars(module).get("no_sync"), ModuleHook):
        hook.on_copy = partial(_watch_copy, weakref.ref(module))


def _watch_copy(original: "weakref.ref[nn.Module]", memo: dict[int, Any]) -> None:
    named = () if (module := original()) is None else module.named_parameters()
    copies = {name: memo[id(p)] for name, p in named if memo.get(id(p), p) is not p}
    DroppedWrapper(list(copies), list(copies.values()), _COPY_TRAINS)


def _outermost(models: Sequence[nn.Module]) -> list[nn.Module]:
    kept: list[nn.Module] = []
    for model in sorted(models, key=lambda each: -len(ids_of(each))):
        if not any(ids_of(model) <= ids_of(other) for other in kept):
            kept.append(model)
    return kept


def attach_together(
    models: Sequence[nn.Module], old: Sequence[Reducer], options: dict[str, Any], in_use: InUse
) -> Reducer:
    """In place of the `old` reducers. Called by all ranks."""
    roots, ids = _outermost(models), ids_of(*models)
    if len(roots) > 1 and any(map(_torch.names_that_ddp_ignores, roots)):
        raise UsageError(
            "These models share parameters or a sharded optimizer, and one has a list of names for DDP to "
            "ignore. Put them in one module, give that the list, and prepare it."
        )
    for reducer in old:
        left = {name: p for name, p in reducer.module.named_parameters() if id(p) not in ids}
        reducer.detach()
        DroppedWrapper(list(left), list(left.values()))  # warns should they be trained on
    reducer = attach(roots[0] if len(roots) == 1 else nn.ModuleList(roots), **options)
    _made_here[reducer] = in_use
    return reducer
