"""Shards the optimizer inside Accelerate's wrapper, and clips and saves through it."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from gradslab import DistributedOptimizer, Reducer, UsageError, _torch


class _Origin(NamedTuple):
    built: torch.optim.Optimizer
    reducer: Reducer
    shapes: dict[int, torch.Size]


_origins: "weakref.WeakKeyDictionary[Any, _Origin]" = weakref.WeakKeyDictionary()
"""Of the DistributedOptimizers that were made here."""


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_distributed(wrapper: Any) -> bool:
    return isinstance(wrapper.optimizer, DistributedOptimizer)


def is_users(wrapper: Any) -> bool:
    return is_distributed(wrapper) and wrapper.optimizer not in _origins


def _put(wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
    wrapper.__setstate__({"optimizer": optimizer})  # which also renews the methods that it keeps for a scaler


def shard(wrapper: Any, reducer: Reducer) -> None:
    built = wrapper.optimizer
    sharded = DistributedOptimizer(reducer, built)
    _origins[sharded] = _Origin(built, reducer, {id(p): p.shape for p in parameters_of(built)})
    _put(wrapper, sharded)
    # A script that saves this on one rank would otherwise learn only at its resume that the rest is lost.
    wrapper.state_dict = sharded.full_state_dict


def check_usable(wrapper: Any) -> None:
    if (origin := _origins.get(wrapper.optimizer)) is not None and not origin.reducer.attached:
        raise UsageError(
            "This optimizer was sharded for a model that has since been detached, or prepared for another "
            "stage. Build a new one, and load a checkpoint if you need the state. For a Trainer, make a new "
            "Trainer."
        )


def can_move(wrapper: Any, old: Sequence[Reducer], ids: set[int]) -> bool:
    """Whether it was sharded here over one of the `old` reducers, and suits a model with these parameters."""
    if (origin := _origins.get(wrapper.optimizer)) is None or origin.reducer not in old:
        return False
    return all(id(p) in ids and origin.shapes.get(id(p), p.shape) == p.shape for p in parameters_of(wrapper))


def unshard(wrapper: Any) -> dict[str, Any]:
    """Puts the user's optimizer back, and returns the whole state, which it does not have yet."""
    sharded = wrapper.optimizer
    state, built = sharded.full_state_dict(), _origins.pop(sharded).built
    _torch.hand_over_hooks(sharded, built)
    built.param_groups = sharded.param_groups
    _put(wrapper, built)
    del wrapper.state_dict
    return state


def _trained(parameters: Sequence[torch.Tensor]) -> set[int]:
    """Unlike which gradients exist, this is the same on all ranks before a reduction too."""
    return {id(each) for each in parameters if each.requires_grad or each.grad is not None}


def holding(wrappers: Sequence[Any], parameters: Sequence[torch.Tensor]) -> list[DistributedOptimizer]:
    """The DistributedOptimizers of these parameters. Where two have the same, the later is the one in use."""
    found, wanted = [], _trained(parameters)
    for optimizer in (wrapper.optimizer for wrapper in reversed(wrappers) if is_distributed(wrapper)):
        origin, own = _origins.get(optimizer), _trained(parameters_of(optimizer))
        if wanted & own and (origin is None or origin.reducer.attached):
            found.append(optimizer)
            wanted -= own
    return found


def divide_exactly(optimizers: Sequence[DistributedOptimizer], parameters: Sequence[torch.Tensor]) -> bool:
    held = [_trained(parameters_of(optimizer)) for optimizer in optimizers]
    wanted = _trained(parameters)
    return wanted == set().union(*held) and len(wanted) == sum(map(len, held))


def clip_together(optimizers: Sequence[DistributedOptimizer], max_norm: float, order: float) -> torch.Tensor:
    if len(optimizers) == 1:
        return optimizers[0].clip_grad_norm_(max_norm, order)
    norms = torch.stack([optimizer.clip_grad_norm_(math.inf, order) for optimizer in optimizers])
    norm = torch.linalg.vector_norm(norms, float(order))
    if max_norm < math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1).nan_to_num(1)  # a NaN stays in its gradient
        for optimizer in optimizers:
            optimizer.scale_gradients(factor)
    return norm


@contextmanager
def whole_states(wrappers: Sequence[Any], everywhere: bool) -> Iterator[None]:
    """In this context `state_dict()` needs no other rank, and is whole on the first, or else `everywhere`."""
    with ExitStack() as stack:
        for wrapper in filter(is_distributed, wrappers):
            state, own = wrapper.optimizer.full_state_dict(to=None if everywhere else 0), vars(wrapper)
            if "state_dict" in own:
                stack.callback(own.update, state_dict=own["state_dict"])
            else:
                stack.callback(own.pop, "state_dict")
            wrapper.state_dict = state.copy
        yield
