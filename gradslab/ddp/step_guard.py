"""Watches stock optimizers, which would step on unreduced gradients without a word."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.distributed.algorithms.join import Joinable
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from gradslab import _torch
from gradslab.ddp import dropped
from gradslab.ddp.by_rank import RankLocalState
from gradslab.ddp.dtensors import index_by_id
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.stand_in import GradientStandIn
from gradslab.ddp.status import RankStatus, SyncPoint
from gradslab.ddp.step import StepState
from gradslab.ddp.store import LOCAL
from gradslab.errors import UsageError

_guards: "weakref.WeakSet[StepGuard]" = weakref.WeakSet()


class StepGuard:
    def __init__(
        self, module: torch.nn.Module, reducer: BucketReducer, local_steps_allowed: Callable[[], bool]
    ) -> None:
        self.serial, self._reducer, self._local_steps_allowed = reducer.serial, reducer, local_steps_allowed
        store = reducer.store
        self._index_of = index_by_id(store.parameters)
        self._widens = any(store.dtype_of(i) != p.dtype for i, p in enumerate(store.parameters))
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Those that hold the model's parameters, each with the reducer's count at its last step."""
        self._parts: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those inside a ZeroRedundancyOptimizer, which hold this rank's share, or nothing."""
        control, any_own = reducer.control, reducer.structure.any_rank_local
        self._rank_local = RankLocalState(module) if any_own and control.size > 1 else None
        _install_hook()
        _guards.add(self)

    def stop(self) -> None:
        _guards.discard(self)
        if self._rank_local is not None:
            self._rank_local.remove()

    def check(self, optimizer: Optimizer, after_closure: bool) -> None:
        if self._rank_local is not None:
            self._rank_local.watch(optimizer)
        found = (self._index_of.get(id(p)) for group in optimizer.param_groups for p in group["params"])
        if held := [index for index in found if index is not None]:
            with self._reducer.lock:
                self._check(optimizer, held, after_closure)

    def _check(self, optimizer: Optimizer, held: list[int], after_closure: bool) -> None:
        reducer, store = self._reducer, self._reducer.store
        reducer.check_usable()
        if self._widens or store.sharded:
            self._check_usable_by(optimizer, held)
        if isinstance(optimizer, Joinable) and isinstance(
            part := getattr(optimizer, "optim", None), Optimizer
        ):
            self._parts.add(part)
        if join := reducer.join:
            join.before_stock_step(optimizer)
        if self._local_steps_allowed():
            reducer.replicas.note_local_step(optimizer)
        elif reducer.control.size > 1 and not (join and join.joined) and optimizer not in self._parts:
            self._check_shared(optimizer, held, after_closure)
        reducer.note_step()
        self.optimizers[optimizer] = reducer.count

    def _check_shared(self, optimizer: Optimizer, held: list[int], after_closure: bool) -> None:
        reducer, store, replicas = self._reducer, self._reducer.store, self._reducer.replicas
        here, accumulated = (
            RankStatus(point=SyncPoint.STOCK_OPTIMIZER),
            reducer.state is StepState.ACCUMULATED,
        )
        store.observe(held)
        unsent = (store.names[index] for index in held if store.states[index] == LOCAL)
        local = next(unsent, None) if LOCAL in store.states else None
        if accumulated and local:
            reducer.finalize(
                here,
                f"optimizer.step() would use this rank's own gradient of {local}, which has not been "
                "averaged. Run the last backward outside no_sync(), or call model.allreduce_gradients().",
            )
        if replicas.enabled:
            replicas.note_call(optimizer)
        # An optimizer that calls the closure itself may have perturbed this rank's weights for it.
        waits = (
            replicas.enabled and replicas.step_waits and reducer.state is StepState.IDLE and not after_closure
        )
        # With no backward here, the others may be waiting in theirs.
        skipped_backward = not accumulated and self.optimizers.get(optimizer, 0) == reducer.count
        if local or skipped_backward or (waits and reducer.join is None):
            reducer.finalize(here)

    def _check_usable_by(self, optimizer: Optimizer, held: list[int]) -> None:
        kind, gradients = type(optimizer).__name__, self._reducer.store
        held = [index for index in held if index not in gradients.sparse]
        if gradients.pooled and held:
            raise UsageError(
                f"{kind} cannot update {gradients.names[held[0]]}: the model's sharding_strategy leaves each "
                f"rank only a shard of its gradient. Use gradslab.DistributedOptimizer(model, {kind}, ...)."
            )
        for index in held:
            parameter, name = gradients.parameters[index], gradients.names[index]
            if parameter.grad is None:
                continue
            if isinstance(parameter.grad, GradientStandIn):
                raise UsageError(
                    f"{kind} cannot update {name}: a DistributedOptimizer has sharded the gradients. "
                    "Give all its parameters to DistributedOptimizers, or build that one with shard=False. "
                    "To go back to a stock optimizer, detach() the model and wrap it again."
                )
            if parameter.grad.dtype != parameter.dtype and not _takes_wide_gradients(optimizer):
                raise UsageError(
                    f"{kind} cannot apply the {parameter.grad.dtype} gradient of the {parameter.dtype} "
                    f"parameter {name}. Use gradslab.DistributedOptimizer(model, {kind}, ...), which keeps "
                    "fp32 master weights, or pass accumulate_allreduce_grads_in_fp32=False."
                )


def _takes_wide_gradients(optimizer: Optimizer) -> bool:
    """Unfused SGD does. A user's own optimizer may well have been written for `main_grad`."""
    stock = [kind for kind in type(optimizer).__mro__[:-2] if kind.__module__.startswith("torch.optim")]
    return not stock or (
        stock[0] is torch.optim.SGD and not any(g.get("fused") for g in optimizer.param_groups)
    )


@_torch.never_compiled
def _check(optimizer: Optimizer, after_closure: bool) -> None:
    if getattr(optimizer, "reduces_gradients_itself", False):
        return
    for guard in sorted(_guards, key=lambda guard: guard.serial):
        guard.check(optimizer, after_closure)
    for watch in list(dropped.watches):
        watch.warn_if_held(parameter for group in optimizer.param_groups for parameter in group["params"])


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not (_guards or dropped.watches) or torch.compiler.is_compiling():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _check(optimizer, after_closure=False)
        return None

    def checked() -> Any:
        loss = closure()  # the gradients are made in here
        _check(optimizer, after_closure=True)
        return loss

    return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)
