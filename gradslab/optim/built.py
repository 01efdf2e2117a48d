"""Takes over an optimizer that is already built: its class, settings, attributes, hooks and state."""

import copy
import inspect
from typing import Any, NoReturn

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor, local_part
from gradslab.errors import UsageError
from gradslab.optim.batches import State
from gradslab.optim.groups import class_of
from gradslab.optim.inner import OptimizerFactory, is_torchs
from gradslab.optim.state import from_tensors
from gradslab.shards import Extent

_KERNELS = "fused", "foreach"


def factory_of(built: torch.optim.Optimizer) -> tuple[OptimizerFactory, dict[str, Any]]:
    """What makes optimizers like this one for other tensors, and the keywords to call it with."""
    kind = type(built)
    if any(name.endswith("_hooks") and not hasattr(built, name) for name in _common_attributes()):
        raise _cannot_take_over(kind, "has not run Optimizer.__init__, as one that wraps another may not")
    for number, group in enumerate(built.param_groups):
        if class_of(group) not in (None, kind):
            raise UsageError(
                f'Group {number} names a class under "optimizer", but this {kind.__name__} is already built, '
                "and has filled the group with its own settings. Pass the class and the groups, as in "
                f"DistributedOptimizer(model, {kind.__name__}, groups)."
            )
    if _refuse in _torch.state_dict_hooks(built, loading=False)[0]:
        _refuse(built)
    taken = list(inspect.signature(kind).parameters)[1:]
    given = {key: value for key, value in built.defaults.items() if key in taken}
    if is_torchs(kind) or (not any(_own_state(built)) and given and len(given) == len(taken)):
        return kind, {key: value for key, value in given.items() if key not in _KERNELS or value is not None}
    return _Copies(built), {}


def _common_attributes() -> set[str]:
    return vars(torch.optim.Optimizer([{"params": []}], {})).keys() | _torch.SET_BY_SCHEDULERS


def _cannot_take_over(kind: type, problem: str) -> UsageError:
    return UsageError(
        f"This {kind.__name__} {problem}, so DistributedOptimizer cannot take it over. Pass its class "
        "and settings, or a function that builds it for given parameters."
    )


def _own_state(built: torch.optim.Optimizer) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The attributes that are its class's own, and the state that is no parameter's."""
    common = _common_attributes()
    own = {key: value for key, value in vars(built).items() if key not in common}
    return own, {key: value for key, value in built.state.items() if not torch.is_tensor(key)}


class _Copies:
    """Where only its attributes tell what it was built with, they are copied and no constructor runs."""

    def __init__(self, built: torch.optim.Optimizer) -> None:
        self._kind, self.__name__ = type(built), type(built).__name__
        own, loose = _own_state(built)
        self._template = object.__new__(self._kind)
        seen: dict[int, Any] = {id(built): self._template}
        problem = "holds another optimizer, or its own list of the parameters"
        try:
            if not any(isinstance(value, torch.optim.Optimizer) for value in own.values()):
                self._attributes, self._loose = copy.deepcopy(
                    (own | {"defaults": built.defaults}, loose), seen
                )
                if not any(id(p) in seen for group in built.param_groups for p in group["params"]):
                    return
        except Exception as error:
            problem = f"cannot be copied ({type(error).__name__}: {error})"
        raise _cannot_take_over(self._kind, problem)

    def __call__(self, params: Any) -> torch.optim.Optimizer:
        made = object.__new__(self._kind)
        attributes, loose = copy.deepcopy((self._attributes, self._loose), {id(self._template): made})
        vars(made).update(attributes)
        torch.optim.Optimizer.__init__(made, params, attributes["defaults"])
        made.state.update(loose)
        return made


def take_over(
    built: torch.optim.Optimizer, successor: torch.optim.Optimizer, index_of: dict[int, int]
) -> dict[int, State]:
    """Returns the state by parameter. The groups stay shared, so that a scheduler of `built` still works."""
    for group in built.param_groups if successor.defaults.get("fused") else ():
        if all(key in group and group[key] is None for key in _KERNELS):
            group["fused"] = True
    states = {
        index_of[id(parameter)]: _own_part(state, parameter)
        for parameter, state in built.state.items()
        if id(parameter) in index_of
    }
    built.state.clear()
    _torch.hand_over_hooks(built, successor)
    built.register_step_pre_hook(_refuse)
    built.register_state_dict_pre_hook(_refuse)
    built.register_load_state_dict_pre_hook(_refuse)
    return states


def _own_part(state: dict[str, Any], parameter: Any) -> State:
    part = local_part(parameter)
    local = {key: value.to_local() if is_dtensor(value) else value for key, value in state.items()}
    return from_tensors(local, part, Extent.whole(part))


def _refuse(built: torch.optim.Optimizer, *ignored: Any) -> NoReturn:
    raise UsageError(
        f"A DistributedOptimizer has taken over this {type(built).__name__} and its state. Use that one."
    )
