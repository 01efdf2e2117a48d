"""An optimizer's settings and the shape of its state as JSON, for another rank to compare or copy."""

from typing import Any

import torch

from gradslab.tensors import dtype_name


def plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's numbers, such as the learning rate, as JSON."""
    values = {key: value.item() if torch.is_tensor(value) else value for key, value in group.items()}
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    return numbers | ({"betas": [float(beta) for beta in group["betas"]]} if "betas" in group else {})


def apply_settings(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if torch.is_tensor(group.get(key)):
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if isinstance(value, list) else value


def describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    def describe(value: Any) -> Any:
        if torch.is_tensor(value):
            return {"shape": value.shape, "dtype": dtype_name(value.dtype), "cpu": value.is_cpu}
        return value if isinstance(value, int | float) else None

    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    states = [(i, optimizer.state[p]) for i, p in enumerate(parameters) if optimizer.state.get(p)]
    return {
        "groups": [plain_settings(group) for group in optimizer.param_groups],
        "state": [(i, {key: describe(value) for key, value in state.items()}) for i, state in states],
    }


def rebuild_state(optimizer: torch.optim.Optimizer, wanted: dict[str, Any]) -> None:
    """Give `optimizer` the described settings, and empty state tensors for a broadcast to fill."""

    def build(value: Any, parameter: torch.Tensor) -> Any:
        if not isinstance(value, dict):
            return value
        dtype, device = getattr(torch, value["dtype"]), "cpu" if value["cpu"] else parameter.device
        if tuple(value["shape"]) == parameter.shape:
            return torch.empty_like(parameter, dtype=dtype, device=device)
        return torch.empty(value["shape"], dtype=dtype, device=device)

    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    optimizer.state.clear()
    for index, state in wanted["state"]:
        optimizer.state[parameters[index]] = {key: build(v, parameters[index]) for key, v in state.items()}
    for group, settings in zip(optimizer.param_groups, wanted["groups"], strict=True):
        apply_settings(group, settings)
