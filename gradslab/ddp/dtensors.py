"""DTensor parameters, as the plain tensors that this rank holds of them.

The module keeps its DTensors, so that stock optimizers and torch's checkpoints see what they expect.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.errors import UsageError

_parts: "weakref.WeakValueDictionary[int, LocalPart]" = weakref.WeakValueDictionary()
"""By the id of the DTensor, which each keeps alive."""


def is_dtensor(value: object) -> bool:
    home = sys.modules.get("torch.distributed.tensor")
    return home is not None and isinstance(value, home.DTensor)


def _of_owner(name: str) -> Any:
    return property(lambda part: getattr(part.owner, name), lambda part, v: setattr(part.owner, name, v))


class LocalPart(nn.Parameter):
    """Shares its memory, its gradient and its hooks with `owner`. Autograd never sees it."""

    owner: Any
    _gradient_writes: int

    requires_grad = _of_owner("requires_grad")
    grad_dtype = _of_owner("grad_dtype")

    def requires_grad_(self, requires_grad: bool = True) -> "LocalPart":
        self.owner.requires_grad_(requires_grad)
        return self

    @property
    def data(self) -> torch.Tensor:
        return _torch.local_tensor(self.owner).data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _torch.local_tensor(self.owner).data = value
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @property
    def _version(self) -> int:  # type: ignore[override]
        return _torch.write_count(self.owner)

    @property
    def grad(self) -> torch.Tensor | None:
        gradient = self.owner.grad
        if gradient is None:
            return None
        if not is_dtensor(gradient):
            return gradient.local() if hasattr(gradient, "local") else gradient
        if gradient.placements != self.owner.placements:
            raise UsageError(
                f"A gradient has the placements {gradient.placements}, and its parameter "
                f"{self.owner.placements}. Call redistribute() before you assign it."
            )
        local = _torch.local_tensor(gradient)
        if (writes := _torch.write_count(gradient)) != self._gradient_writes:
            self._gradient_writes = writes
            torch.autograd.graph.increment_version(local)  # an edit counts only on the DTensor
        return local

    @grad.setter
    def grad(self, local: Any) -> None:
        if local is self.grad:
            return
        if local is None:
            self.owner.grad = None
        elif hasattr(local, "for_shape"):  # a stand-in, whose refusals a DTensor would bypass
            self.owner.grad = local.for_shape(self.owner.shape)
        else:
            self.owner.grad = _torch.dtensor_over(local, self.owner)
            self._gradient_writes = 0

    def register_hook(self, hook: Callable[[Any], object]) -> Any:
        """`hook` cannot replace the gradient. It is first given the parameter's placements."""
        placements = self.owner.placements

        @_torch.never_compiled
        def placed(gradient: Any) -> Any:
            # With sequence parallelism, a replicated weight's gradient is still a sum over the mesh.
            if gradient is not None and gradient.placements != placements:
                gradient = gradient.redistribute(placements=placements)
            hook(gradient)
            return gradient

        vars(placed)["__torch_unserializable__"] = True
        return self.owner.register_hook(placed)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> Any:
        return self.owner.register_post_accumulate_grad_hook(hook)


def local_part(parameter: nn.Parameter) -> nn.Parameter:
    """The same object for as long as it is used, and the DTensor's memory stays. A plain one is its own."""
    if not is_dtensor(parameter):
        return parameter
    local, part = _torch.local_tensor(parameter), _parts.get(id(parameter))
    if part is None or (part.data_ptr(), part.dtype) != (local.data_ptr(), local.dtype):
        part = _parts[id(parameter)] = LocalPart(local.data, requires_grad=False)
        vars(part).update(owner=parameter, _gradient_writes=0)
    return part


def leaf(parameter: Any) -> Any:
    """The parameter as the module, autograd and optimizers know it."""
    return parameter.owner if type(parameter) is LocalPart else parameter


def index_by_id(parameters: Iterable[nn.Parameter]) -> dict[int, int]:
    return {id(leaf(parameter)): index for index, parameter in enumerate(parameters)}


def is_split(parameter: nn.Parameter) -> bool:
    """Whether other ranks of its mesh hold other elements of it."""
    return type(parameter) is LocalPart and replicas(parameter) < parameter.owner.device_mesh.size()


def replicas(part: LocalPart) -> int:
    """How many ranks of its mesh hold each element."""
    pairs = zip(part.owner.device_mesh.shape, part.owner.placements, strict=True)
    return math.prod(size for size, placement in pairs if placement.is_replicate())


def ranks_of(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())
