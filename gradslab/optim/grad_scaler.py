"""Lets a stock `torch.amp.GradScaler` drive a sharded optimizer.

The scaler checks and unscales `.grad` with one operation, which the stand-ins pass on to here. Its flag then
covers all shards, so the ranks' scales stay equal. The factor is folded into the update, as a clip's is.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count

import torch

from gradslab.ddp.protocol import Gradients
from gradslab.ddp.status import Operation
from gradslab.errors import UsageError
from gradslab.optim.groups import Groups
from gradslab.optim.updater import Updater

_ages = count()


class ShardUnscaler:
    def __init__(self, gradients: Gradients, updater: Updater, groups: Callable[[], Groups]) -> None:
        self._updater, self._groups = updater, groups
        self.age = next(_ages)
        gradients.serve_grad_scalers(self)

    def _by_dtype(self) -> list[list[torch.Tensor]]:
        """As the scaler divides the gradients among its calls."""
        found: dict[torch.dtype, list[torch.Tensor]] = {}
        for gradient in (p.grad for group in self._groups() or () for p in group["params"]):
            if gradient is not None:
                found.setdefault(gradient.dtype, []).append(gradient)
        return list(found.values())

    def holds(self, gradients: Sequence[torch.Tensor]) -> bool:
        return set(map(id, gradients)) in (set(map(id, each)) for each in self._by_dtype())

    def unscale(
        self, gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor
    ) -> None:
        calls = self._by_dtype()
        if whole := next((each for each in calls if all(type(g) is torch.Tensor for g in each)), None):
            raise UsageError(
                f"The optimizer's {whole[0].dtype} gradients are whole and its others sharded, so a "
                "GradScaler would unscale some twice. Call optimizer.gather_gradients() first, on every rank."
            )
        if gradients[0].dtype != calls[-1][0].dtype:
            return  # the last call serves for all
        self._updater.call(Operation.scale_gradients, _factor(inverse))
        # A CPU has often measured the 2-norm already. On a device, only the largest value cannot overflow.
        norm = self._updater.call(Operation.clip_grad_norm_, math.inf, 2.0 if inverse.is_cpu else math.inf)
        found_inf.add_(~(norm < math.inf))


def step_factor(scale: torch.Tensor | None, found_inf: torch.Tensor) -> float | torch.Tensor:
    """For a step that the scaler has left to the optimizer, so as not to wait for the device.

    A NaN has it skipped even if the overflow has since been edited away, as by clipping values.
    """
    inverse = torch.ones_like(found_inf) if scale is None else scale.reciprocal()
    return _factor(inverse.masked_fill(found_inf != 0, math.nan))


def _factor(value: torch.Tensor) -> float | torch.Tensor:
    return float(value) if value.is_cpu else value.reshape(())
