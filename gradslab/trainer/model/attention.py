"""Causal attention within documents and windows, with no mask of all queries by all keys.

FlashAttention takes both limits as arguments. Where it cannot run, the tokens are cut into pieces, each of
which is plainly causal or needs a mask of only a few queries.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PIECE = 256
"""The most queries under one mask."""


@dataclass(frozen=True)
class Documents:
    """Where each document starts, in a micro-batch's rows laid end to end, and where the last one ends."""

    bounds: list[int]
    """Compiled code must not read this, or it is compiled again for each number of documents."""
    on_device: Tensor
    """The same, in int32."""

    @classmethod
    def of(cls, positions: Tensor, device: torch.device | str = "cpu") -> "Documents":
        """From positions on the host that start again with each document."""
        bounds = [*(positions.flatten() == 0).nonzero().flatten().tolist(), positions.numel()]
        return cls(bounds, torch.tensor(bounds, dtype=torch.int32, device=device))


class Scope:
    """Which earlier keys a query sees. The layers of one pass that have the same window share one.

    Tensors are (batch, heads, length, size). Keys may have fewer heads, and begin with a cache's tokens.
    """

    def __init__(
        self, documents: Documents | None, window: int | None, flash: bool, compiled: bool = False
    ) -> None:
        self.documents, self.window, self.flash = documents, window, flash
        self._masks: dict[tuple[object, ...], Tensor] = {}
        self._cut = _never_compiled(Scope._in_pieces) if compiled else Scope._in_pieces
        if compiled and documents is not None:  # or each block is compiled twice, first for one number
            torch._dynamo.maybe_mark_dynamic(documents.on_device, 0)  # noqa: SLF001

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        cached = keys.shape[2] > queries.shape[2]
        if not (cached or self.window) and self.documents is None:
            return self._kernel(queries, keys, values, dropout)
        if self.flash and not cached:
            return self._flash(queries, keys, values, dropout)
        return self._cut(self, queries, keys, values, dropout)

    def _kernel(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float, mask: Tensor | None = None
    ) -> Tensor:
        if not (self.flash and mask is None):
            keys, values = _ungrouped(keys, queries), _ungrouped(values, queries)
        grouped = queries.shape[1] != keys.shape[1]
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal=mask is None, enable_gqa=grouped
        )

    def _flash(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        batch, _, length, _ = queries.shape
        if self.documents is not None:
            bounds = self.documents.on_device
        else:
            bounds = torch.arange(batch + 1, dtype=torch.int32, device=queries.device) * length
        packed = (each.transpose(1, 2).flatten(0, 1) for each in (queries, keys, values))
        left, right = (self.window - 1, 0) if self.window else (None, None)
        # The operator under torch's varlen_attn, which itself takes no dropout.
        mixed = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
            *packed,
            *(bounds, bounds, length, length, dropout),
            is_causal=not self.window,
            return_debug_mask=False,
            window_size_left=left,
            window_size_right=right,
        )[0]
        return mixed.unflatten(0, (batch, length)).transpose(1, 2)

    def _in_pieces(self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        if self.documents is None:
            return _join(list(self._one_document(queries, keys, values, dropout)))
        runs = list(_runs(self.documents.bounds))
        mixed: list[Tensor] = []
        sizes = [run[-1] - run[0] for run in runs]
        # One split, since the backward of each of many slices would fill a whole tensor.
        rows = (each.transpose(1, 2).flatten(0, 1).split(sizes) for each in (queries, keys, values))
        for run, *parts in zip(runs, *rows, strict=True):
            own_queries, own_keys, own_values = (part[None].transpose(1, 2) for part in parts)
            if len(run) == 2:
                mixed += self._one_document(own_queries, own_keys, own_values, dropout)
            else:
                mask = self._mask_of_run(run[0], run[-1], self.documents.on_device, queries.dtype)
                mixed.append(self._kernel(own_queries, own_keys, own_values, dropout, mask))
        return _join(mixed)[0].unflatten(1, (len(queries), -1)).transpose(0, 1)

    def _one_document(
        self, queries: Tensor, keys: Tensor, values: Tensor, dropout: float
    ) -> Iterator[Tensor]:
        length = keys.shape[2]
        seen, window = length - queries.shape[2], self.window or length
        if not seen and window >= length:
            yield self._kernel(queries, keys, values, dropout)
            return
        if not seen:  # once, or backward would keep a copy of the window for each piece
            keys, values = _ungrouped(keys, queries), _ungrouped(values, queries)
        causal = [] if seen else [0]
        edges = [*causal, *range(seen or window, length, PIECE), length]
        pieces = queries.split([stop - start for start, stop in pairwise(edges)], 2)
        for (start, stop), piece in zip(pairwise(edges), pieces, strict=True):
            # One key more than is seen, so that a round window gives rows as aligned as CUDA wants them.
            near = slice(max(start - window, 0), stop)
            mask = self._band(piece, stop - near.start) if start else None
            keys, own_keys = _Slice.apply(keys, near)
            values, own_values = _Slice.apply(values, near)
            yield self._kernel(piece, own_keys, own_values, dropout, mask)

    def _band(self, queries: Tensor, keys: int) -> Tensor:
        """For queries that are the last of that many keys."""
        if (key := ("band", queries.shape[2], keys)) not in self._masks:
            places = torch.arange(keys, device=queries.device)
            self._masks[key] = _as_mask(self._near(places[-queries.shape[2] :], places), queries.dtype)
        return self._masks[key]

    def _mask_of_run(self, start: int, stop: int, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        if (key := ("run", start)) not in self._masks:
            places = torch.arange(start, stop, dtype=bounds.dtype, device=bounds.device)
            owners = torch.searchsorted(bounds, places, right=True)
            self._masks[key] = _as_mask(self._near(places, places) & (owners[:, None] == owners), dtype)
        return self._masks[key]

    def _near(self, queries: Tensor, keys: Tensor) -> Tensor:
        back = queries[:, None] - keys
        return (back >= 0) & (back < self.window) if self.window else back >= 0


class _Slice(torch.autograd.Function):
    """A tensor, to take the next slice from, and some of its tokens.

    Backward adds all the slices' gradients to one tensor. Plain slices would each fill a whole one.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        ctx.tokens = tokens
        return whole.detach(), whole.detach()[:, :, tokens]

    @staticmethod
    def backward(ctx: Any, for_whole: Tensor, for_slice: Tensor) -> tuple[Tensor, None]:
        for_whole[:, :, ctx.tokens].add_(for_slice)
        return for_whole, None


def _ungrouped(heads: Tensor, queries: Tensor) -> Tensor:
    """CUDA's other fused kernel takes no groups, and torch would fall back on whole score matrices."""
    group = queries.shape[1] // heads.shape[1]
    if group == 1 or heads.is_cpu:
        return heads
    return heads[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


@cache
def _never_compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each batch has other pieces, and would be compiled anew. As a decorator this would slow each start."""
    return torch.compiler.disable(function)


def _as_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    if not (visible.is_cpu or visible.is_cuda):  # Ascend's fused kernel takes only booleans
        return visible
    # Given booleans, every layer would make and keep its own copy of this.
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def _runs(bounds: list[int]) -> Iterator[list[int]]:
    """The bounds of each long document, and of neighbouring short ones that fill a piece together."""
    run = bounds[:2]
    for bound in bounds[2:]:
        if bound - run[0] > PIECE:
            yield run
            run = run[-1:]
        run.append(bound)
    yield run


def _join(pieces: list[Tensor]) -> Tensor:
    """With the heads of a token side by side in memory, as the next layer reads them."""
    return torch.cat([piece.transpose(1, 2) for piece in pieces], 1).transpose(1, 2)


def may_use_flash(dtype: torch.dtype, head_size: int, dropout: float, device: torch.device) -> bool:
    """FlashAttention's published limits. Some GPUs take wider heads with dropout."""
    fits = head_size % 8 == 0 and head_size <= (192 if dropout else 256)
    return fits and dtype.itemsize == 2 and device.type != "cpu"


@cache
def flash_works(dtype: torch.dtype, head_size: int, device: torch.device) -> bool:
    """Whether the device has the kernel, and it honours documents, windows and groups in both directions."""
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(2, heads, 24, head_size, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
    )
    documents = Documents.of(torch.cat([torch.arange(length) for length in (9, 1, 14, 24)]), device)

    def results(window: int | None, flash: bool) -> Tensor:
        queries, keys, values = leaves = [each.detach().requires_grad_() for each in inputs]
        mixed = Scope(documents, window, flash).attend(queries, keys, values, 0.0)
        gradients = torch.autograd.grad(mixed, leaves, upstream)
        return torch.cat([each.detach().flatten().float() for each in (mixed, *gradients)])

    try:
        with torch.enable_grad():
            pairs = [(results(window, True), results(window, False)) for window in (None, 5)]
    except RuntimeError:
        return False
    return all((found - expected).norm() < 0.03 * expected.norm() for found, expected in pairs)
