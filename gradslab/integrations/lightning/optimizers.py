"""Turns the optimizers that Lightning is given into sharded ones, and their state into the stock form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradslab import DistributedOptimizer, Reducer, UsageError
from gradslab.optim.state import FORMAT_VERSION
from gradslab.runtime import wait_for_peers
from gradslab.shards import TORN, TORN_MESSAGE, NamedState, Shard
from gradslab.tensors import unflatten


def distributed(optimizer: Any) -> DistributedOptimizer | None:
    """`optimizer` without Lightning's wrapper, which imitates its class; None for a stock one."""
    inner = vars(optimizer).get("_optimizer", optimizer)
    return inner if isinstance(inner, DistributedOptimizer) else None


@cache
def _named(name: str) -> Any:
    """LearningRateMonitor logs under the class's name."""
    return type(name, (DistributedOptimizer,), {"__module__": __name__})


def shard(reducer: Reducer, optimizer: Optimizer) -> Optimizer:
    if distributed(optimizer) is not None:
        return optimizer
    sharded = _named(type(optimizer).__name__)(reducer, optimizer)
    sharded.stock_fused = optimizer.defaults.get("fused")
    return sharded


class _Observer(LRScheduler):
    """Building a scheduler has the optimizer note its steps. Any scheduler warns if it does not."""

    def step(self, epoch: int | None = None) -> None:
        pass


def _with_parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for part in value if isinstance(value, list | tuple) else (value,):
            if isinstance(part, LRScheduler):
                yield from _with_parts(part)


def move_schedulers(schedulers: list[Any], old: Optimizer, new: Optimizer) -> None:
    """Lightning pairs schedulers with optimizers by identity, and its callbacks replace `param_groups`."""
    moved = [part for each in schedulers for part in _with_parts(each) if part.optimizer is old]
    for scheduler in moved:
        scheduler.optimizer = new
    if moved and all("initial_lr" in group for group in new.param_groups):
        _Observer(new)


def saved_state(optimizer: Any, rank: int) -> dict[str, Any]:
    """On rank 0, a state that a stock optimizer takes. All ranks call it."""
    state = optimizer.full_state_dict(to=0)
    if rank != 0:
        return {}
    if state.get("gradslab") == {"version": FORMAT_VERSION, "extents": {}}:
        del state["gradslab"]
    if "stock_fused" in vars(optimizer):  # else a stock run would take over our choice of kernel
        for group in filter(lambda group: "fused" in group, state["param_groups"]):
            group["fused"] = optimizer.stock_fused
    return state


class FinishedOptimizer(Optimizer):
    """A sharded optimizer after the fit: this rank's state on the CPU, and none of the model's buffers.

    It is made without the other ranks, so after an exception too. The state is gathered only for a save.
    """

    def __init__(self, optimizer: DistributedOptimizer) -> None:
        super().__init__([{"params": []}], {})
        self.param_groups, self.defaults = optimizer.param_groups, optimizer.defaults
        own = optimizer.named_state()
        states = {name: {k: _on_cpu(v) for k, v in each.items()} for name, each in own.parameters.items()}
        self._own: NamedState = replace(own, parameters=states)
        self._holds = {name for name, extent in optimizer.extents().items() if extent.length}
        self._whole: dict[str, Any] | None = None
        if "stock_fused" in vars(optimizer):
            self.stock_fused = optimizer.stock_fused

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}  # a scheduler's wrapper

    def step(self, closure: Any = None) -> NoReturn:
        raise UsageError("The fit of this sharded optimizer has ended. Call trainer.fit() to train on.")

    def consolidate_state_dict(self, to: int = 0) -> None:
        """For the next `state_dict()` on rank `to`. All ranks call it."""
        self._whole = self.full_state_dict(to) or None

    def full_state_dict(self, to: int | None = None) -> dict[str, Any]:
        """On rank `to`, or on all. All ranks call it."""
        if any(_gather(bool(self._own.shared.get(TORN)), None)):
            raise UsageError(TORN_MESSAGE)
        state, groups, number = {}, [], 0
        for group in self._own.groups:
            groups.append(group | {"params": list(range(number, number + len(group["params"])))})
            for name in group["params"]:
                # A view would be pickled with all of its storage.
                own = {k: _on_cpu(v, copy=True) for k, v in self._own.parameters.get(name, {}).items()}
                if entry := _joined(_gather((name in self._holds, own), to)):
                    state[number] = entry
                number += 1
        shared = dict(self._own.shared)
        added = shared.pop("stock", {})
        ours = {"gradslab": {"version": FORMAT_VERSION, "extents": {}} | shared}
        return (
            {"state": state, "param_groups": groups} | ours | added if to in (None, dist.get_rank()) else {}
        )

    def state_dict(self) -> dict[str, Any]:
        whole, self._whole = self._whole, None
        if whole is None:
            raise UsageError(
                "Each rank holds only a shard of this optimizer's state. Call trainer.save_checkpoint() on "
                "every rank; or consolidate_state_dict() on every rank, and then state_dict() on rank 0."
            )
        return whole


def _on_cpu(value: Any, copy: bool = False) -> Any:
    if isinstance(value, Shard):
        return replace(value, data=_on_cpu(value.data, copy))
    return value.detach().to("cpu", copy=copy) if torch.is_tensor(value) else value


def _gather(value: Any, to: int | None) -> list[Any]:
    """The ranks' values on rank `to`, or on all."""
    if not dist.is_initialized():
        raise UsageError(
            "The optimizer's state is sharded, and the process group has ended. Save before it is destroyed."
        )
    values: list[Any] = [None] * dist.get_world_size() * (to in (None, dist.get_rank()))
    if to is None:
        wait_for_peers(dist.group.WORLD, lambda: dist.all_gather_object(values, value))
    else:
        wait_for_peers(dist.group.WORLD, lambda: dist.gather_object(value, values or None, to))
    return values


def _joined(rows: list[tuple[bool, dict[str, Any]]]) -> dict[str, Any]:
    """One parameter's state. Each value comes from the first rank that holds that part of it."""
    holders_first = sorted(rows, key=lambda row: not row[0])
    entries = [entry for _, entry in reversed(holders_first)]
    whole = {key: value for entry in entries for key, value in entry.items()}
    for key, value in whole.items():
        if isinstance(value, Shard):
            flat = value.data.new_empty(torch.Size(value.extent.shape).numel())
            for part in (entry[key] for entry in entries if key in entry):
                flat[part.extent.offset : part.extent.offset + part.extent.length] = part.data
            whole[key] = unflatten(flat, value.extent.shape, value.extent.dim_order)
    return whole
