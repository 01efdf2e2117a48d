"""What a DistributedOptimizer cannot be built for."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from gradslab.ddp import consistency
from gradslab.ddp.handle import Reducer
from gradslab.ddp.optimizer_json import plain_settings
from gradslab.errors import ReplicaError, UsageError
from gradslab.optim.groups import Groups
from gradslab.optim.membership import Membership
from gradslab.runtime import resolve_group


def check_model(reducer: Reducer | None, named: dict[str, nn.Parameter], params: Any, shard: bool) -> None:
    if reducer is not None:
        reducer.check_unchanged()
    if not (params is None or isinstance(params, Iterable)) or torch.is_tensor(params):
        raise UsageError(
            f"params is a {type(params).__name__}. Give a list of parameters or groups, and the "
            "optimizer's settings by keyword, as in lr=1e-3."
        )
    if not named:
        raise UsageError("The model has no parameters to optimize.")
    if shard and reducer is None and (group := resolve_group(None)) is not None and group.size() > 1:
        raise UsageError("Sharding needs LocalDDP or attach(). Wrap the model first, or pass shard=False.")
    if shard and reducer is not None and not reducer.options.use_contiguous_buffers:
        raise UsageError(
            "Sharding needs contiguous buffers. Turn use_contiguous_buffers on, or pass shard=False."
        )
    if shard and any(parameter.is_complex() for parameter in named.values()):
        raise UsageError("Complex parameters cannot be sharded. Pass shard=False.")


def check_same_everywhere(reducer: Reducer, groups: Groups, membership: Membership, options: Any) -> None:
    lines = [f"(class, shard, loss_scale, share_weights, skip_nonfinite) = {options}"]
    lines += [f"group {number} is {inner.name}'s" for number, inner in enumerate(membership.inners)]
    lines += [f"group {number} has {plain_settings(group)}" for number, group in enumerate(groups)]
    lines += [
        f"{membership.names[i]} is in group {number}"
        for i, number in sorted(membership.group_of.items())
        if i < membership.averaged
    ]
    if difference := consistency.first_difference(reducer.control, lines):
        raise ReplicaError(f"The ranks' optimizers differ ({difference}). Build the same one on every rank.")
