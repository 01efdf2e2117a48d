"""Large Linear and Embedding layers write their weight gradients straight into the buffer.

That spares a weight-sized temporary, and a pass over memory to copy it. In any unusual setting the layer
runs its stock code instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gradslab import _torch
from gradslab.ddp.backward import Backward
from gradslab.weak import weakly

SMALLEST_FUSED = 1 << 17
"""Elements. Below this, a Python autograd node costs more than the copy."""

Claim = Callable[[], tuple[torch.Tensor, bool] | None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, claim: Claim
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.claim = claim
        # Detached, since autograd forbids in-place edits of a view made in here.
        return functional.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        rows, inputs = upstream.reshape(-1, weight.shape[0]), x.reshape(-1, weight.shape[1])
        for_input = rows.mm(weight).view(x.shape) if ctx.needs_input_grad[0] else None
        for_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        claimed = ctx.claim()
        if claimed is None:
            return for_input, rows.t().mm(inputs), for_bias, None
        target, adds = claimed
        target.addmm_(rows.t(), inputs, beta=int(adds))
        return for_input, None, for_bias, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, padding: int | None, claim: Claim) -> Any:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.claim = weight.shape, padding, claim
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        ids, rows = ctx.saved_tensors[0].reshape(-1), upstream.reshape(-1, ctx.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        claimed = ctx.claim()
        if claimed is None:
            return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None
        target, adds = claimed
        (target if adds else target.zero_()).index_add_(0, ids, rows)
        return None, None, None, None


class _FusedForward:
    """Stands as a layer's `forward`. A copy of the layer gets the stock one."""

    def __init__(self, layer: nn.Linear | nn.Embedding, claim: Claim) -> None:
        self._layer, self._weight, self._claim = layer, layer.weight, claim

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        layer = self._layer
        if torch.compiler.is_compiling() or not self._applies(input):
            return type(layer).forward(layer, input)  # type: ignore[arg-type]
        if isinstance(layer, nn.Linear):
            return _Linear.apply(input, self._weight, layer.bias, self._claim)
        return _Embedding.apply(input, self._weight, layer.padding_idx, self._claim)

    def _applies(self, input: torch.Tensor) -> bool:
        layer, weight = self._layer, self._weight
        return (
            torch.is_grad_enabled()
            and layer.weight is weight
            and weight.requires_grad
            and type(input) is torch.Tensor
            and input.layout == torch.strided
            and not input.is_nested
            and _torch.plain_autograd(weight.device.type)
            and (
                isinstance(layer, nn.Linear)
                or not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse)
            )
        )

    def __reduce__(self) -> Any:
        return partial, (type(self._layer).forward, self._layer)


def _can_fuse(layer: nn.Module) -> bool:
    if "forward" in vars(layer) or type(layer).forward not in (nn.Linear.forward, nn.Embedding.forward):
        return False
    weight = _torch.member_tables(layer)[0].get("weight")
    if (
        weight is None
        or weight.numel() < SMALLEST_FUSED
        or weight.dtype not in (torch.float32, torch.float64)
    ):
        return False
    # On accelerators index_add_ is not deterministic.
    return isinstance(layer, nn.Linear) or weight.is_cpu


def fuse(module: nn.Module, parameters: list[nn.Parameter], backward: Backward) -> Callable[[], None]:
    """Returns the function that undoes it."""
    index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
    fused: dict[Any, _FusedForward] = {}
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and _can_fuse(layer):
            claim = partial(weakly(backward.claim), index_of[id(layer.weight)])
            fused[layer] = vars(layer)["forward"] = _FusedForward(layer, claim)

    def undo() -> None:
        for layer, forward in fused.items():
            if vars(layer).get("forward") is forward:
                del vars(layer)["forward"]

    return undo


_torch.hide_from_compiler(_Linear.backward, _Embedding.backward)
