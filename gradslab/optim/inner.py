"""The stock optimizer that does the arithmetic, on whatever tensors it is handed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradslab import _torch
from gradslab.errors import UsageError

OptimizerFactory = Callable[..., torch.optim.Optimizer]
_ELEMENTWISE = (
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ASGD",
)


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class InnerOptimizer:
    def __init__(
        self, factory: OptimizerFactory, defaults: dict[str, Any], device: torch.device, fuse: bool
    ) -> None:
        if not callable(factory) or isinstance(factory, torch.optim.Optimizer):
            raise UsageError(
                "Pass the optimizer's class, as in DistributedOptimizer(model, torch.optim.AdamW, lr=1e-3)."
            )
        self.name = getattr(factory, "__name__", repr(factory))
        self._factory, self._defaults, self._device = factory, defaults, device
        try:
            self._optimizer = self._build([self._stand_in()])
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name} rejects its settings: {error}") from error
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UsageError(
                f"{self.name} is not elementwise and runs the model itself, so it cannot be sharded or given "
                "master weights. Use it directly on model.parameters()."
            )
        if fuse and "fused" in self._optimizer.defaults and not {"fused", "foreach"} & set(defaults):
            self._try_fused()
        self._starts_with_state = bool(self._optimizer.state)
        self.state = self._optimizer.state
        self.state.clear()

    @property
    def defaults(self) -> dict[str, Any]:
        return dict(self._optimizer.defaults)

    def _stand_in(self) -> torch.Tensor:
        return torch.zeros(2, 2, dtype=torch.float32, device=self._device)

    def _build(self, params: list[Any], **more: Any) -> torch.optim.Optimizer:
        return self._factory(params, **self._defaults, **more)

    def _try_fused(self) -> None:
        trial = self._stand_in()
        trial.grad = self._stand_in()
        try:
            self._build([trial], fused=True).step()
        except (RuntimeError, TypeError):
            return  # this device, or these settings, have no fused kernel
        self._defaults = self._defaults | {"fused": True}
        self._optimizer = self._build([self._stand_in()])

    def check_elementwise(self) -> None:
        """An unknown optimizer is tried: a matrix must end the same whole as in flat parts."""
        if self._factory in [getattr(torch.optim, name) for name in _ELEMENTWISE]:
            return
        try:
            elementwise = torch.allclose(self._trial(whole=True), self._trial(whole=False), rtol=1e-3, atol=0)
        except Exception:
            elementwise = False
        if not elementwise:
            raise UsageError(
                f"{self.name} is not elementwise: its update of one element depends on others, so it cannot "
                "work on flat shards. Pass shard=False."
            )

    def _trial(self, whole: bool) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        dtype = torch.float64 if self._device.type == "cpu" else torch.float32

        def draw() -> torch.Tensor:
            values = (
                torch.randn(64, 128, generator=generator, device="cpu")
                * torch.logspace(-1, 1, 64, device="cpu")[:, None]
            )
            return values.to(self._device, dtype)

        def cut(matrix: torch.Tensor) -> Sequence[torch.Tensor]:
            return [matrix] if whole else matrix.view(-1).split([1024, 7168])

        weight = draw()
        start, parts = weight.clone(), cut(weight)
        optimizer = self._build(list(parts))
        for _ in range(8):
            for part, gradient in zip(parts, cut(draw()), strict=True):
                part.grad = gradient
                optimizer.step()
                part.grad = None
        return weight - start

    def placed(self, key: str, value: torch.Tensor) -> torch.Tensor:
        """A copy of loaded state on the device that torch's optimizers expect it on."""
        defaults = self._optimizer.defaults
        on_host = key in ("step", "mu_product") and not (defaults.get("fused") or defaults.get("capturable"))
        return value.to("cpu" if on_host else self._device, copy=True)

    def step(self, groups: list[dict[str, Any]], tensors: list[list[torch.Tensor]], factor: float) -> None:
        """Update each group's `tensors` from `factor` times their `.grad`."""
        optimizer = self._optimizer
        for group, members in zip(groups, tensors, strict=True) if self._starts_with_state else ():
            if new := [tensor for tensor in members if not self.state.get(tensor)]:
                self.state.update(self._build([settings_of(group) | {"params": new}]).state)
        batches = [tensors]
        if isinstance(optimizer, torch.optim.SGD):  # its fused kernel needs all or none to have momentum
            batches = [
                [[t for t in ts if bool(self.state.get(t)) == old] for ts in tensors] for old in (True, False)
            ]
        for batch in filter(any, batches):
            optimizer.param_groups = [
                settings_of(g) | {"params": ts} for g, ts in zip(groups, batch, strict=True)
            ]
            self._scale(batch, factor)
            optimizer.step()
            for group, used in zip(groups, optimizer.param_groups, strict=True):
                group.update(settings_of(used))  # some optimizers keep counters there

    def _scale(self, batch: list[list[torch.Tensor]], factor: float) -> None:
        vars(self._optimizer).pop("grad_scale", None)
        single = all(
            tensor.dtype == torch.float32 for tensors in batch for tensor in tensors
        )  # as the scale is
        if factor > 1e-30 and factor != 1 and single and _torch.divides_gradients_itself(self._optimizer):
            vars(self._optimizer)["grad_scale"] = torch.tensor(
                1 / factor, dtype=torch.float32, device=self._device
            )
        elif factor != 1:
            for tensor in (tensor for tensors in batch for tensor in tensors):
                tensor.grad.mul_(factor)  # type: ignore[union-attr]
