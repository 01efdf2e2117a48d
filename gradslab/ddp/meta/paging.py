"""Runs initialisation code on every rank, as if the model were whole, while each rank keeps a share of it.

Each parameter has a keeper. On the other ranks its storage is freed as soon as the code turns to another
parameter. If the code comes back for the values, the keeper sends them.
"""

import math
import mmap
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.meta.stand_ins import stand_in_for
from gradslab.tensors import own_mapping

_OVERWRITES = ("bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_")
"""Operators that do not read their first operand."""


class PageState(Enum):
    UNSET = "Nothing has been written."
    HERE = "This rank has the values."
    AWAY = "Only the keeper has them. It is in this state too, so that all ranks decide alike."
    SPOILED = "It was used before it was set, and its type has no NaN to show where."


class Page:
    """A stand-in for one tensor, whose memory can be freed and allocated again under all its views."""

    def __init__(self, name: str, like: torch.Tensor, device: torch.device, keeper: int | None) -> None:
        """`keeper` is None if every rank keeps it."""
        self.name, self.keeper, self.state = name, keeper, PageState.UNSET
        self._mapping = own_mapping(like.nbytes, device)
        flat = self._mapping and torch.frombuffer(self._mapping, dtype=like.dtype)
        self.tensor = stand_in_for(like, device, flat)
        self.storage, self.own_data = self.tensor.untyped_storage(), self.tensor.data
        self.free()

    def allocate(self) -> None:
        if self.storage.nbytes() != self.own_data.nbytes:
            self.storage.resize_(self.own_data.nbytes)

    def free(self) -> None:
        if self._mapping is None:
            self.storage.resize_(0)
        else:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def pieces(self) -> tuple[torch.Tensor, ...]:
        """To send one at a time, since a broadcast copies what it sends."""
        flat = self.own_data.as_strided((self.own_data.numel(),), (1,))
        return flat.split((4 if flat.is_cpu else 32) * 2**20 // flat.itemsize)

    @property
    def has_nan(self) -> bool:
        return self.tensor.is_floating_point() or self.tensor.is_complex()

    def is_set(self) -> bool:
        """On a rank that keeps it."""
        if self.state in (PageState.UNSET, PageState.SPOILED):
            return not self.tensor.numel()
        return not (self.has_nan and self.tensor.itemsize > 1 and bool(self.tensor.isnan().any()))


class Pager:
    """Inside `watching()`, every operator finds the pages that it uses in memory."""

    def __init__(self, pages: Iterable[Page], rank: int, fetch: Callable[[Page], None]) -> None:
        """`fetch` brings a page's values from its keeper, and is called by all ranks together."""
        self._by_storage = {id(page.storage): page for page in pages}
        self._rank, self._fetch = rank, fetch
        self._resident: list[Page] = []

    def watching(self) -> Any:
        return _torch.intercept_operators(self._run)

    def _page_of(self, tensor: torch.Tensor) -> Page | None:
        plain = tensor.layout == torch.strided and not tensor.is_meta
        return self._by_storage.get(id(tensor.untyped_storage())) if plain else None

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator.__name__.partition(".")[0]
        operands = list(_torch.tensors_in((args, kwargs)))
        if name in _OVERWRITES and operands[0].is_meta:  # It stands for a tensor that needs no values.
            return args[0]
        used = [(tensor, page) for tensor in operands if (page := self._page_of(tensor))]
        if used:
            self.keep_only([page for _, page in used])
        for tensor, page in reversed(used):  # what is read comes before what is overwritten
            page.allocate()
            overwrites = name in _OVERWRITES and tensor is operands[0] and tensor.nbytes == page.tensor.nbytes
            if overwrites and sum(other is page for _, other in used) == 1:
                page.state = PageState.HERE
            elif not (operator.is_view or name.startswith("new_") or name.endswith("_like")):
                self._need_values(page)
        return operator(*args, **kwargs)

    def _need_values(self, page: Page) -> None:
        if page.state is PageState.AWAY:
            self._fetch(page)
            page.state = PageState.HERE
        elif page.state is PageState.UNSET and page.has_nan:
            page.tensor.data.fill_(math.nan)
            page.state = PageState.HERE
        elif page.state is PageState.UNSET:
            page.state = PageState.SPOILED

    def keep_only(self, pages: list[Page]) -> None:
        for page in self._resident:
            if page not in pages and page.keeper is not None:
                if page.state is PageState.HERE:
                    page.state = PageState.AWAY
                if page.keeper != self._rank:
                    page.free()
        self._resident = pages
