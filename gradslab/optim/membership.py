"""Which parameter is in which group. Users may edit `param_groups` at any time, so each call looks again."""

from operator import is_
from typing import Any

import torch
from torch import nn

from gradslab.errors import UsageError

Groups = list[dict[str, Any]]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class Membership:
    def __init__(self, named: dict[str, nn.Parameter], defaults: dict[str, Any]) -> None:
        self.names, self.parameters = list(named), list(named.values())
        self.index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self._defaults = defaults
        self.members: list[list[int]] = []
        """Each group's parameters, by their index in the model."""
        self.group_of: dict[int, int] = {}
        self.indices: frozenset[int] = frozenset()
        self._seen: list[list[torch.Tensor]] = []

    def follow(self, groups: Groups) -> None:
        """Changes nothing if it raises. `group_of` is a new object whenever it has changed."""
        for group in groups:
            if not group.keys() >= self._defaults.keys():
                group.update(self._defaults | group)
        lists = [group["params"] for group in groups]
        if len(lists) == len(self._seen) and all(map(_same, lists, self._seen)):
            return
        members = [list(map(self._index, params)) for params in lists]
        group_of: dict[int, int] = {}
        for number, indices in enumerate(members):
            for index in indices:
                if index in group_of:
                    raise UsageError(
                        f"{self.names[index]} is in the optimizer's param_groups twice. List each parameter "
                        "once, also if it is tied."
                    )
                group_of[index] = number
        self.members, self._seen = members, list(map(list, lists))
        if group_of != self.group_of:
            self.group_of, self.indices = group_of, frozenset(group_of)

    def _index(self, parameter: Any) -> int:
        if (index := self.index_of.get(id(parameter))) is not None:
            return index
        if not torch.is_tensor(parameter):
            raise UsageError(f"param_groups holds a {type(parameter).__name__}. Give it parameters only.")
        raise UsageError(
            f"A parameter of shape {tuple(parameter.shape)} is not in the wrapped model, so its "
            "gradient would not be averaged. Make it part of the module before wrapping."
        )


def _same(now: list[torch.Tensor], before: list[torch.Tensor]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
