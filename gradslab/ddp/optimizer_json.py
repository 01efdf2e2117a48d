"""An optimizer's settings and the shape of its state as JSON, for another rank to compare or copy."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import torch

from gradslab.tensors import dtype_name


def _plain(value: Any) -> Any:
    """None for all but a number or a tuple of them."""
    if torch.is_tensor(value):
        value = value.item() if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return None if None in (numbers := list(map(_plain, value))) else numbers
    return value if isinstance(value, int | float) else float(value) if isinstance(value, Real) else None


def plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's numbers, such as the learning rate, as JSON."""
    values = {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}
    return {key: value for key, value in values.items() if value is not None}


def _updated(old: Any, new: Any) -> Any:
    if isinstance(new, list):
        alike = isinstance(old, list | tuple) and len(old) == len(new)
        return (list if isinstance(old, list) else tuple)(map(_updated, old, new) if alike else new)
    return old.fill_(new) if torch.is_tensor(old) else new


def apply_settings(group: dict[str, Any], settings: dict[str, Any]) -> None:
    group.update({key: _updated(group.get(key), value) for key, value in settings.items()})


def parameters_of(optimizer: torch.optim.Optimizer, left_out: Collection[int]) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if id(p) not in left_out]


def describe_optimizer(optimizer: torch.optim.Optimizer, left_out: Collection[int]) -> dict[str, Any]:
    """Without the parameters that have those ids."""

    def describe(value: Any) -> Any:
        if torch.is_tensor(value):
            return {"shape": value.shape, "dtype": dtype_name(value.dtype), "cpu": value.is_cpu}
        return value if isinstance(value, int | float) else None

    parameters = parameters_of(optimizer, left_out)
    states = [(i, optimizer.state[p]) for i, p in enumerate(parameters) if optimizer.state.get(p)]
    return {
        "groups": [plain_settings(group) for group in optimizer.param_groups],
        "state": [(i, {key: describe(value) for key, value in state.items()}) for i, state in states],
    }


def rebuild_state(
    optimizer: torch.optim.Optimizer, wanted: dict[str, Any], left_out: Collection[int]
) -> None:
    """Give `optimizer` the described settings, and empty state tensors for a broadcast to fill."""

    def build(value: Any, parameter: torch.Tensor) -> Any:
        if not isinstance(value, dict):
            return value
        dtype, device = getattr(torch, value["dtype"]), "cpu" if value["cpu"] else parameter.device
        if tuple(value["shape"]) == parameter.shape:
            return torch.empty_like(parameter, dtype=dtype, device=device)
        return torch.empty(value["shape"], dtype=dtype, device=device)

    parameters = parameters_of(optimizer, left_out)
    for key in [key for key in optimizer.state if id(key) not in left_out]:
        del optimizer.state[key]
    for index, state in wanted["state"]:
        optimizer.state[parameters[index]] = {key: build(v, parameters[index]) for key, v in state.items()}
    for group, settings in zip(optimizer.param_groups, wanted["groups"], strict=True):
        apply_settings(group, settings)
