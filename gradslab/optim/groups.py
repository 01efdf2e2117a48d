"""What a parameter group holds: parameters, settings, and perhaps a class of its own."""

from typing import Any

import torch

Groups = list[dict[str, Any]]

CLASS = "optimizer"


def class_of(group: dict[str, Any]) -> Any:
    """Any other value under that key is a note. A built optimizer counts, so that it can be refused."""
    value = group.get(CLASS)
    return value if callable(value) or isinstance(value, torch.optim.Optimizer) else None


def without_class(group: dict[str, Any]) -> dict[str, Any]:
    return group if class_of(group) is None else {key: value for key, value in group.items() if key != CLASS}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in without_class(group).items() if key not in ("params", "param_names")}
