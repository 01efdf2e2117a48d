"""The strategy as Fabric uses it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradslab import LocalDDP, UsageError, _torch
from gradslab.ddp.handle import reducers_holding
from gradslab.integrations.common import mark_step
from gradslab.integrations.lightning.base import BaseSide
from gradslab.integrations.lightning.optimizers import distributed, saved_state, shard


class _SyncControl:
    def no_backward_sync(self, module: LocalDDP, enabled: bool = True) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


class FabricSide(BaseSide):
    """Fabric's DDPStrategy with LocalDDP. Keywords that DDPStrategy does not know go to LocalDDP.

    `shard` is True to shard the optimizers' state, or one of LocalDDP's sharding strategies.
    """

    def __init__(self, *args: Any, shard: bool | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backward_sync_control = _SyncControl()
        self._steps = 0
        self._take_options(shard)

    def setup_module(self, module: nn.Module) -> LocalDDP:
        return self._wrap(module, device_ids=None if self.root_device.type == "cpu" else [self.root_device])

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if not self._shards:
            return optimizer
        found = reducers_holding({id(p) for group in optimizer.param_groups for p in group["params"]})
        if len(found) != 1:
            raise UsageError(
                f"To be sharded, this {type(optimizer).__name__} must hold parameters of one model that has "
                "been set up. Set up one module that holds them all, and then the optimizer."
            )
        return shard(found[0], optimizer)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, **kwargs)
        self._steps += 1
        mark_step(self._steps)
        return result

    def _unscale(self, optimizer: Optimizer) -> None:
        if (scaler := getattr(self.precision, "scaler", None)) and _torch.takes_loss_scale(optimizer):
            scaler.unscale_(optimizer)  # Fabric would refuse
        else:
            self.precision.unscale_gradients(optimizer)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        if (ours := distributed(optimizer)) is None:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self._unscale(ours)
        norm = ours.clip_grad_norm_(max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The gradients' norm of order {norm_type} is non-finite, so they cannot be clipped. To skip "
                "such a step instead, pass error_if_nonfinite=False."
            )
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if (ours := distributed(optimizer)) is None:
            super().clip_gradients_value(module, optimizer, clip_val)
            return
        self._unscale(ours)
        ours.gather_gradients()
        nn.utils.clip_grad_value_(self.precision.main_params(ours), clip_val)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        ours = distributed(optimizer)
        return super().get_optimizer_state(optimizer) if ours is None else saved_state(ours, self.global_rank)
