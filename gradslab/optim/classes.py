"""The optimizer's classes: its own, and those that groups name under "optimizer"."""

import inspect
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gradslab.optim.groups import CLASS, Groups, class_of
from gradslab.optim.inner import InnerOptimizer, OptimizerFactory

_INHERITED = "lr", "weight_decay"
"""The keywords that mean the same to every class."""
_MOMENTA = "betas", "momentum"
"""OneCycleLR and CyclicLR cycle, in all groups, the first of these that the optimizer's `defaults` has."""


class Classes:
    """One inner optimizer for each, in the order in which they were first named."""

    def __init__(
        self, factory: OptimizerFactory, keywords: dict[str, Any], device: torch.device, fuse: bool
    ) -> None:
        self._factories, self._inners = [factory], [InnerOptimizer(factory, keywords, device, fuse)]
        self._inherited = {key: keywords[key] for key in _INHERITED if key in keywords}
        self._device, self._fuse = device, fuse
        self._fills: list[dict[str, Any]] = [{}]
        """What a group of each further class gets for the settings that it lacks."""
        self._withheld: dict[str, Any] = {}
        """The default class's `_MOMENTA`, once another class has no use for them."""

    @property
    def default(self) -> InnerOptimizer:
        return self._inners[0]

    def __iter__(self) -> Iterator[InnerOptimizer]:
        return iter(self._inners)

    def __len__(self) -> int:
        return len(self._inners)

    def number(self, group: dict[str, Any]) -> int:
        return 0 if (factory := class_of(group)) is None else self._factories.index(factory)

    def assign(self, group: dict[str, Any], number: int) -> None:
        """Give a group the class of that number. Another class's settings go."""
        if self.number(group) != number:
            for key in group.keys() - {"params", "param_names"}:
                del group[key]
            group[CLASS] = self._factories[number]

    def begin(self, groups: Groups, defaults: dict[str, Any], fresh: bool) -> None:
        """With the groups that the optimizer is built for. A constructor may change only `fresh` ones."""
        own = [group for group in groups if class_of(group) in (None, self._factories[0])]
        self._inners[0] = self._introduced(self.default, own if fresh else list(map(dict, own)), defaults)
        for label in (group.get(CLASS) for group in own if CLASS not in defaults):
            if isinstance(label, str) and label.lower() not in self.default.name.lower():
                warnings.warn(
                    f'A group has "{CLASS}": "{label}", which is only a note: {self.default.name} steps it. '
                    "To choose another, give the class itself.",
                    stacklevel=2,
                )

    def of_groups(self, groups: Groups, defaults: dict[str, Any]) -> list[InnerOptimizer]:
        """Each group's. A group gets the settings that it lacks: from `defaults`, or from its own class."""
        inners = []
        for group in groups:
            if (factory := class_of(group)) is not None and factory not in self._factories:
                self._add(factory, [each for each in groups if class_of(each) == factory])
                self._withhold_momenta(self._inners[-1], defaults)
            inners.append(inner := self._inners[number := self.number(group)])
            _complete(group, self._withheld | defaults if inner is self.default else self._fills[number])
        return inners

    def _withhold_momenta(self, inner: InnerOptimizer, defaults: dict[str, Any]) -> None:
        """Those schedulers then ask for `cycle_momentum=False`, and do not set a key that nothing reads."""
        if _cycled(inner.defaults) != _cycled(defaults):
            self._withheld |= {key: defaults.pop(key) for key in _MOMENTA if key in defaults}

    def _add(self, factory: OptimizerFactory, groups: Groups) -> None:
        known = self._inherited | groups[0]
        arguments = list(inspect.signature(factory).parameters.values())[1:] if callable(factory) else []
        required = {a.name: known[a.name] for a in arguments if a.default is a.empty and a.name in known}
        inner = InnerOptimizer(factory, required, self._device, self._fuse)
        inherited = {key: value for key, value in self._inherited.items() if _leaves_open(factory, key)}
        fill = {key: inherited.get(key, value) for key, value in inner.defaults.items()}
        self._inners.append(self._introduced(inner, groups, fill))
        self._fills.append(fill)
        self._factories.append(factory)

    def _introduced(self, inner: InnerOptimizer, groups: Groups, defaults: dict[str, Any]) -> InnerOptimizer:
        """A class may take note of its groups, or add to them, when it is built."""
        for group in groups:
            _complete(group, defaults)
        if inner.has_own_class:
            inner = inner.like_for(groups, self._device)
            for group, settings in zip(groups, inner.first_settings, strict=False):
                group.update(settings)
        return inner


def _cycled(defaults: dict[str, Any]) -> str | None:
    return next((key for key in _MOMENTA if key in defaults), None)


def _leaves_open(factory: OptimizerFactory, key: str) -> bool:
    """False where a partial has given the setting, or a function builds the optimizer without it."""
    if isinstance(factory, partial):
        return key not in factory.keywords and _leaves_open(factory.func, key)
    arguments = inspect.signature(factory).parameters.values()
    return isinstance(factory, type) or any(a.name == key or a.kind is a.VAR_KEYWORD for a in arguments)


def _complete(group: dict[str, Any], defaults: dict[str, Any]) -> None:
    if not group.keys() >= defaults.keys():
        group.update(defaults | group)
