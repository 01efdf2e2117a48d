"""Watches stock optimizers, which would step on unreduced gradients without a word."""

import weakref
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradslab import _torch
from gradslab.ddp.reducer import BucketReducer, LocalStatus
from gradslab.ddp.stand_in import ShardedGradient
from gradslab.ddp.status import SyncPoint
from gradslab.ddp.store import GradStore
from gradslab.errors import UsageError

_watches: "weakref.WeakSet[StepWatch]" = weakref.WeakSet()


class StepWatch:
    def __init__(self, order: int, gradients: GradStore, rounds: BucketReducer, ranks: int) -> None:
        self.order, self._gradients, self._rounds, self._ranks = order, gradients, rounds, ranks
        self._index_of = {id(parameter): index for index, parameter in enumerate(gradients.parameters)}
        self._widens = any(gradients.dtype_of(i) != p.dtype for i, p in enumerate(gradients.parameters))
        self.local_steps_allowed = False
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
        """Those that hold the model's parameters, each with the round count at its last step."""
        _install_hook()
        _watches.add(self)

    def stop(self) -> None:
        _watches.discard(self)

    def held_by(self, optimizer: torch.optim.Optimizer) -> list[int]:
        found = (self._index_of.get(id(p)) for group in optimizer.param_groups for p in group["params"])
        return [index for index in found if index is not None]

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        held = self.held_by(optimizer)
        if not held:
            return
        gradients, rounds = self._gradients, self._rounds
        if self._widens or gradients.sharded:
            self._check_usable_by(optimizer, held)
        rounds.check_usable()
        if self._ranks > 1 and not self.local_steps_allowed:
            # With no backward here, the others may be waiting in theirs.
            idle = self.optimizers.get(optimizer, 0) == rounds.count
            if rounds.unreduced and (name := self._first_unreduced(held)):
                problem = (
                    f"optimizer.step() would use this rank's own gradient of {name}, which has not been "
                    "averaged. Run the last backward outside no_sync(), or call model.allreduce_gradients()."
                )
                rounds.run(SyncPoint.STOCK_OPTIMIZER, LocalStatus(problem=problem))
            elif not rounds.unreduced and (idle or any(map(gradients.is_assigned, held))):
                rounds.run(SyncPoint.STOCK_OPTIMIZER)
        rounds.stepped = True
        self.optimizers[optimizer] = rounds.count

    def _first_unreduced(self, held: list[int]) -> str | None:
        gradients = self._gradients
        for index in held:
            bucket = gradients.bucket_of[index]
            if gradients.parameters[index].grad is not None and (bucket is None or bucket.dirty):
                return gradients.names[index]
        return None

    def _check_usable_by(self, optimizer: torch.optim.Optimizer, held: list[int]) -> None:
        kind, gradients = type(optimizer).__name__, self._gradients
        for index in held:
            parameter, name = gradients.parameters[index], gradients.names[index]
            if parameter.grad is None:
                continue
            if isinstance(parameter.grad, ShardedGradient):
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


def _takes_wide_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Unfused SGD does. A user's own optimizer may well have been written for `main_grad`."""
    stock = [kind for kind in type(optimizer).__mro__[:-2] if kind.__module__.startswith("torch.optim")]
    return not stock or (
        stock[0] is torch.optim.SGD and not any(g.get("fused") for g in optimizer.param_groups)
    )


def _check(optimizer: torch.optim.Optimizer) -> None:
    if not getattr(optimizer, "reduces_gradients_itself", False):
        for watch in sorted(_watches, key=lambda watch: watch.order):
            watch.check(optimizer)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if not _watches or torch.compiler.is_compiling():
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _check(optimizer)
        return None

    def checked() -> Any:
        loss = closure()  # the gradients are made in here
        _check(optimizer)
        return loss

    return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": checked})


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


_torch.hide_from_compiler(_check)
