"""Finds a model's tensors among weights that were saved from it, or from the model inside it."""

import re
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.agreement import some
from gradslab.ddp.meta.converted import Readers, converted
from gradslab.ddp.meta.defaults import is_transformers_model
from gradslab.ddp.prefixes import renamed_keys
from gradslab.errors import UsageError

_ADDED_BY_PEFT = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\."
)


class GivenWeights:
    """A value is taken from the mapping only when it is read, so the mapping may be lazy."""

    def __init__(self, module: nn.Module, weights: Mapping[str, Any], optional: Collection[int]) -> None:
        """`optional` has the ids of the tensors that the mapping need not have."""
        if not all(isinstance(key, str) for key in weights):
            raise UsageError("initial_weights has keys that are no names. Pass a state dict.")
        state = module.state_dict(keep_vars=True)
        own = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        needed = {name: id(each) for name, each in own.items() if each.is_meta and id(each) not in optional}
        inner = next(filter(is_transformers_model, module.modules()), None)
        base = getattr(inner, "base_model_prefix", "")
        self._readers: Readers = {key: partial(weights.__getitem__, key) for key in weights}
        self._match(own, base)
        if inner is not None and not self.keys.keys() >= set(needed.values()):
            self._readers = converted(inner, self._readers)
            self._match(own, base)
        if missing := [name for name, key in needed.items() if key not in self.keys]:
            strays = f" It has {some(self._unused)}, which the model lacks." if self._unused else ""
            raise UsageError(
                f"initial_weights lacks {some(missing)}.{strays} Give the weights under the model's names. A "
                "layer that is new can be built off the meta device, and then keeps its values."
            )

    def _match(self, own: dict[str, torch.Tensor], base: str) -> None:
        """Transformers saves a model with its head or, under `base`, without, and loads either as either."""
        renamed = renamed_keys(self._readers, own)
        keys = {renamed.get(key, key): key for key in self._readers}
        self.keys: dict[int, str] = {}
        """By the tensor's id."""
        self._unused = set(self._readers)
        for name, tensor in own.items():
            bare = _ADDED_BY_PEFT.sub("", _torch.plain_name(name))
            spellings = (name, bare, bare.removeprefix(f"{base}."), f"{base}.{bare}")
            if key := next((keys[each] for each in spellings if each in keys), None):
                self.keys.setdefault(id(tensor), key)
                self._unused.discard(key)

    def warn_of_unused(self) -> None:
        if self._unused:
            warnings.warn(f"initial_weights has {some(self._unused)}, which the model lacks.", stacklevel=2)

    def read(self, key: str, into: torch.Tensor) -> None:
        value = self._readers[key]()
        if not isinstance(value, torch.Tensor) or value.is_meta:
            raise UsageError(f"initial_weights[{key!r}] is no tensor with values. Pass a saved state dict.")
        if value.shape != into.shape:
            raise UsageError(
                f"{key} is {list(value.shape)} in initial_weights and {list(into.shape)} in the model. Build "
                "the model that was saved."
            )
        into.data.copy_(value.detach())
