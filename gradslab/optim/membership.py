"""Which parameter is in which group. Users may edit `param_groups` at any time, so each call looks again."""

from operator import is_
from typing import Any

import torch
from torch import nn

from gradslab.ddp.dtensors import index_by_id
from gradslab.ddp.structure import averaged_parameters, named_parameters, sparse_tables
from gradslab.errors import UsageError
from gradslab.optim.classes import Classes
from gradslab.optim.groups import Groups
from gradslab.optim.inner import InnerOptimizer


class Membership:
    def __init__(self, module: nn.Module, classes: Classes, defaults: dict[str, Any]) -> None:
        named = named_parameters(module)
        self.names, self.parameters = list(named), list(named.values())
        self.index_of, self._sparse = index_by_id(self.parameters), sparse_tables(module, self.parameters)
        self.averaged = len(averaged_parameters(module))
        """The parameters after that many are each rank's own."""
        self.classes, self._defaults = classes, defaults
        self.inners: list[InnerOptimizer] = []
        """Each group's class."""
        self.members: list[list[int]] = []
        """Each group's parameters, by their index in the model."""
        self.group_of: dict[int, int] = {}
        self.indices: frozenset[int] = frozenset()
        self._seen: list[list[torch.Tensor]] = []

    def follow(self, groups: Groups) -> None:
        """Changes nothing if it raises. `group_of` is a new object whenever it, or a class, has changed."""
        inners = self.classes.of_groups(groups, self._defaults)
        lists = [group["params"] for group in groups]
        if inners == self.inners and all(map(_same, lists, self._seen)):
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
                self._check(index)
                group_of[index] = number
        self.members, self._seen = members, list(map(list, lists))
        if group_of != self.group_of or inners != self.inners:
            self.inners, self.group_of, self.indices = inners, group_of, frozenset(group_of)

    def _check(self, index: int) -> None:
        name, parameter = self.names[index], self.parameters[index]
        if index in self._sparse and parameter.requires_grad:
            raise UsageError(
                f"{name} gets sparse gradients, which DistributedOptimizer cannot apply. Give it to a stock "
                "optimizer, such as SparseAdam, and pass the other parameters as `params`."
            )
        if index >= self.averaged and parameter.device != self.parameters[0].device:
            raise UsageError(
                f"{name} is on {parameter.device}, and the model on {self.parameters[0].device}. Move it, or "
                "give it to another optimizer."
            )

    def groups_of(self, inner: InnerOptimizer) -> list[int]:
        return [number for number, each in enumerate(self.inners) if each is inner]

    def in_use(self) -> list[InnerOptimizer]:
        """The classes that have a group."""
        return list(dict.fromkeys(self.inners))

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
