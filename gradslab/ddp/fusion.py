"""Large Linear and Embedding layers write their gradients straight into the buffer.

That spares a weight-sized temporary, and a pass over memory to copy it. In any unusual setting the layer
runs its stock code instead.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gradslab import _torch
from gradslab.ddp.backward import BackwardHooks
from gradslab.tensors import add_product
from gradslab.weak import weakly

SMALLEST_FUSED = 1 << 17
"""Elements. Below this, a Python autograd node costs more than the copy."""

_FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16

Claim = Callable[[Callable[[torch.Tensor, bool], None]], bool | None]
"""`BackwardHooks.write_directly` for one parameter."""


def _add_sum(rows: torch.Tensor, target: torch.Tensor, adds: bool) -> None:
    if adds or (rows.is_cpu and rows.dtype != target.dtype):  # a CPU would widen all the rows first
        (target.add_ if adds else target.copy_)(rows.sum(0))
    else:
        torch.sum(rows, 0, dtype=target.dtype, out=target)


def _add_rows(ids: torch.Tensor, rows: torch.Tensor, target: torch.Tensor, adds: bool) -> None:
    (target if adds else target.zero_()).index_add_(0, ids, rows.to(target.dtype))


class _Linear(torch.autograd.Function):
    """Computes in the type of `x`. Under autocast, `cast` is the weight in that type."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        cast: torch.Tensor | None,
        bias: torch.Tensor | None,
        claims: tuple[Claim, Claim],
    ) -> Any:
        ctx.save_for_backward(x, weight if cast is None else cast)
        ctx.weight, ctx.claims = weight, claims
        # Autocast would cache a parameter's cast with no graph, and autograd forbids in-place edits of a
        # view made in here.
        return functional.linear(
            x, (weight if cast is None else cast).detach(), None if bias is None else bias.detach()
        ).detach()

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        (x, used), weight = ctx.saved_tensors, ctx.weight
        if torch.is_grad_enabled():  # a second derivative needs the way back to the weight
            used = weight.to(x.dtype)
        rows, inputs = upstream.reshape(-1, weight.shape[0]), x.reshape(-1, weight.shape[1])
        for_input = rows.mm(used).view(x.shape) if ctx.needs_input_grad[0] else None
        for_weight = for_bias = None
        if not ctx.claims[0](partial(add_product, rows.t(), inputs)):
            for_weight = rows.t().mm(inputs).to(weight.dtype)
        if ctx.needs_input_grad[3] and not ctx.claims[1](partial(_add_sum, rows)):
            for_bias = rows.sum(0).to(weight.dtype)
        return for_input, for_weight, None, for_bias, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, weight: torch.Tensor, padding: int | None, claim: Claim) -> Any:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.claim = weight.shape, padding, claim
        return functional.embedding(ids, weight).detach()

    @staticmethod
    @_torch.never_compiled
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        ids, rows = ctx.saved_tensors[0].reshape(-1), upstream.reshape(-1, ctx.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        if ctx.claim(partial(_add_rows, ids, rows)):
            return None, None, None, None
        return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None


def _as_autocast_would(x: torch.Tensor) -> torch.Tensor:
    casts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if casts else x


class _FusedForward:
    """Stands as a layer's `forward`. A copy of the layer gets the stock one."""

    def __init__(self, layer: nn.Linear | nn.Embedding, claim_for: Callable[[Any], Claim]) -> None:
        self._layer, self._weight, self._bias = layer, layer.weight, getattr(layer, "bias", None)
        self._cast: Callable[[], torch.Tensor | None] = lambda: None
        self._cast_key: object = None
        self._claims = claim_for(self._weight), claim_for(self._bias)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        layer = self._layer
        if torch.compiler.is_compiling() or not self._applies(input):
            return type(layer).forward(layer, input)  # type: ignore[arg-type]
        if isinstance(layer, nn.Linear):
            x = _as_autocast_would(input)
            return _Linear.apply(x, self._weight, self._cast_weight(x), self._bias, self._claims)
        return _Embedding.apply(input, self._weight, layer.padding_idx, self._claims[0])

    def _cast_weight(self, x: torch.Tensor) -> torch.Tensor | None:
        """Calls of one weight share a copy while autograd keeps it, or a recurrent layer would hold many."""
        weight = self._weight
        if weight.dtype in (x.dtype, torch.float64) or not torch.is_autocast_enabled(x.device.type):
            return None
        key, cast = (_torch.write_count(weight), x.dtype), self._cast()
        if cast is None or key != self._cast_key:
            cast = torch.empty_like(weight, dtype=x.dtype)
            vars(cast)["cast_from"] = weight  # with sharded weights, autograd saves that and not the copy
            self._cast, self._cast_key = weakref.ref(cast), key
        cast.data.copy_(weight.detach())  # always, since an edit through `.data` leaves no trace
        return cast

    def _applies(self, input: torch.Tensor) -> bool:
        layer, weight = self._layer, self._weight
        return (
            torch.is_grad_enabled()
            and layer.weight is weight
            and getattr(layer, "bias", None) is self._bias
            and weight.requires_grad
            and type(input) is torch.Tensor
            and input.layout == torch.strided
            and not input.is_nested
            and _torch.plain_autograd()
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
    if weight is None or weight.numel() < SMALLEST_FUSED or weight.dtype not in _FLOATS:
        return False
    # On accelerators index_add_ is not deterministic.
    return isinstance(layer, nn.Linear) or weight.is_cpu


def fuse(module: nn.Module, parameters: list[nn.Parameter], backward: BackwardHooks) -> Callable[[], None]:
    """Returns the function that undoes it."""
    index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
    fused: dict[Any, _FusedForward] = {}

    def claim_for(parameter: Any) -> Claim:
        if id(parameter) not in index_of:
            return lambda write: False
        return partial(weakly(backward.write_directly), index_of[id(parameter)])

    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and _can_fuse(layer):
            fused[layer] = vars(layer)["forward"] = _FusedForward(layer, claim_for)

    def undo() -> None:
        for layer, forward in fused.items():
            if vars(layer).get("forward") is forward:
                del vars(layer)["forward"]

    return undo
