"""The stock optimizer that does the arithmetic, on whatever tensors it is handed."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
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
        self._scales, self._skips = self._try_kernel()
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
        kind = next(c for c in type(self._optimizer).__mro__ if c.__module__.startswith("torch.optim."))
        if _torch.runs_on_the_cpu_instead(f"_fused_{kind.__name__.lower()}_", self._device):
            return
        trial = self._stand_in()
        trial.grad = self._stand_in()
        try:
            self._build([trial], fused=True).step()
        except (RuntimeError, TypeError):
            return  # this device, or these settings, have no fused kernel
        self._defaults = self._defaults | {"fused": True}
        self._optimizer = self._build([self._stand_in()])

    def _try_kernel(self) -> tuple[bool, bool]:
        """Whether it honours `grad_scale`, and `found_inf`. Ascend's AdamW takes the first and ignores it."""

        def after(factor: float | None, **attributes: float) -> torch.Tensor:
            """Weight and state after a step, and a second one with its gradient times `factor`."""
            weight = self._stand_in() + 1
            optimizer = self._build([{"params": [weight], "lr": 0.5}])
            weight.grad = torch.full_like(weight, 0.25)
            optimizer.step()
            if factor is not None:
                weight.grad = torch.full_like(weight, -0.5 * factor)
                vars(optimizer).update({k: weight.new_full((), v) for k, v in attributes.items()})
                optimizer.step()
            state = filter(torch.is_tensor, optimizer.state[weight].values())
            return torch.cat([each.reshape(-1).cpu() for each in (weight, *state)])

        def honours(want: torch.Tensor, factor: float, **attributes: float) -> bool:
            try:
                return torch.equal(after(factor, **attributes), want) and not torch.equal(after(factor), want)
            except (RuntimeError, AssertionError):
                return False

        if not (type(self._optimizer).__module__.startswith("torch.optim") and self.defaults.get("fused")):
            return False, False
        return honours(after(1), 4, grad_scale=4), honours(after(None), math.nan, found_inf=1)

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

    def can_skip(self, groups: list[dict[str, Any]], tensors: Iterable[tuple[int, torch.Tensor]]) -> bool:
        """Whether a flag that only the device knows can skip a step of `tensors`, given with their groups."""
        if not (self._skips and all(group.get("fused") for group in groups)):
            return False
        # SGD's first step makes momentum buffers, and would leave them unwritten.
        return not isinstance(self._optimizer, torch.optim.SGD) or all(
            self.state.get(tensor) or not groups[group]["momentum"] for group, tensor in tensors
        )

    def step(
        self,
        groups: list[dict[str, Any]],
        tensors: list[list[torch.Tensor]],
        factor: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> None:
        """Update each group's `tensors` from `factor` times their `.grad`, unless `skip` is 1."""
        optimizer = self._optimizer
        for group, members in zip(groups, tensors, strict=True) if self._starts_with_state else ():
            if new := [tensor for tensor in members if not self.state.get(tensor)]:
                self.state.update(self._build([settings_of(group) | {"params": new}]).state)
        everything = list(chain.from_iterable(tensors))
        divides = self._scales and all(g.get("fused") for g in groups)
        divisor = None
        if factor is not None and factor.is_cpu and factor == 1:
            factor = None
        if factor is not None and divides and all(tensor.dtype == torch.float32 for tensor in everything):
            divisor = factor.reciprocal().float()
        elif factor is not None:
            _torch.multiply_each([tensor.grad for tensor in everything], factor)  # type: ignore[misc]
        vars(optimizer).update(grad_scale=divisor, found_inf=skip)
        batches = [tensors]
        if isinstance(optimizer, torch.optim.SGD):  # its fused kernel needs all or none to have momentum
            batches = [
                [[t for t in ts if bool(self.state.get(t)) == old] for ts in tensors] for old in (True, False)
            ]
        for batch in (batch for batch in batches if any(batch)):
            optimizer.param_groups = [
                settings_of(g) | {"params": ts} for g, ts in zip(groups, batch, strict=True)
            ]
            optimizer.step()
            for group, used in zip(groups, optimizer.param_groups, strict=True):
                group.update(settings_of(used))  # some optimizers keep counters there
