"""Decides where each tensor's values come from, and hands them out as the wrapper asks for them."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks, some
from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.ddp.meta import defaults
from gradslab.ddp.meta.given import GivenWeights
from gradslab.ddp.meta.paging import Page, Pager
from gradslab.ddp.meta.stand_ins import Place, places_in, replaced, stand_in_for
from gradslab.errors import CommunicationError, GradslabError, ReplicaError, UsageError
from gradslab.groups import rank_device
from gradslab.runtime import pick_device

InitialWeights = Mapping[str, Any] | Callable[[Any], object] | None

_REMEDY = (
    "Give the module a reset_parameters() that sets all its tensors, or pass initial_weights: a function "
    "that initialises the model, or saved weights."
)


def is_on_meta(module: nn.Module) -> bool:
    return any(place.tensor.is_meta for place in places_in(module))


def device_for(module: nn.Module, group: dist.ProcessGroup | None, named: Any) -> torch.device:
    """Where a model that is on the meta device will be."""
    if named is not None:
        return pick_device(named)
    real = (each.device for each in module.parameters() if each.device.type not in ("cpu", "meta"))
    return next(real, None) or (pick_device() if group is None else rank_device(group))


def check_initial_weights(module: nn.Module, weights: Any) -> None:
    if isinstance(weights, nn.Module) or not (isinstance(weights, Mapping) or callable(weights)):
        raise UsageError(
            f"initial_weights is a {type(weights).__name__}. Give a state dict, gradslab.open_weights(path), "
            "or a function that initialises the model."
        )
    if not is_on_meta(module):
        raise UsageError(
            "initial_weights is for a model on the meta device. Build it under torch.device('meta'), or call "
            "load_state_dict."
        )


class _Agreed(Exception):
    """Carries an error that all ranks have, out through the initialisation code."""


class Start:
    """Built by all ranks together, and a context in which the wrapper takes the values.

    Afterwards the model's own tensors are on `device`, and the buffers have their values. A parameter that
    was on the meta device must not be read before `fill`. On an error, those not filled go back to meta.
    """

    def __init__(
        self,
        module: nn.Module,
        weights: InitialWeights,
        device: torch.device,
        control: Control,
        channel: Channel | None,
    ) -> None:
        self._module, self._device, self._control, self._channel = module, device, control, channel
        self._pages: dict[int, Page] = {}
        """By the id of the model's tensor."""
        self._given: GivenWeights | None = None
        self._keys: dict[int, str] = {}
        self._unfilled: dict[int, torch.Tensor] = {}
        self._places = places_in(module)
        if not any(place.tensor.is_meta for place in self._places):
            return
        self._on_all(partial(self._plan, weights))
        if self._pages.keys() - self._keys.keys():
            with self._first_ranks_generators():
                self._initialize(weights if callable(weights) else None)
        self._on_all(self._read_buffers)
        self._swap_in()
        if self._given and control.rank == 0:
            self._given.warn_of_unused()

    def _on_all(self, step: Callable[[], object]) -> None:
        gather, context = self._control.gather_json, "Cannot give the model its initial weights"
        run_on_all_ranks(gather, step, catch=(Exception,), raise_as=UsageError, context=context)

    def _firsts(self) -> Iterator[Place]:
        return (place for place in self._places if place.first)

    def _plan(self, weights: InitialWeights) -> None:
        adapters = {id(tensor): known for tensor, known in defaults.adapter_tensors(self._module)}
        if isinstance(weights, Mapping):
            self._given = GivenWeights(self._module, weights, optional=adapters)
            self._keys = self._given.keys
        self._refuse_loose_tensors()
        loads = [0] * self._control.size
        for name, _, _, _, tensor, _ in self._firsts():
            if not tensor.is_meta:
                continue
            if not (adapters.get(id(tensor), True) or id(tensor) in self._keys or callable(weights)):
                raise UsageError(
                    f"{name} is on the meta device, and only plain LoRA can be initialised there. Pass "
                    "initial_weights that hold it, or a function that sets it."
                )
            keeper = loads.index(min(loads)) if isinstance(tensor, nn.Parameter) else None
            self._pages[id(tensor)] = Page(name, tensor, self._device, keeper)
            if keeper is not None:
                loads[keeper] += tensor.nbytes

    def _refuse_loose_tensors(self) -> None:
        held = {id(place.tensor) for place in self._places}
        for prefix, module in self._module.named_modules():
            for key, value in vars(module).items():
                if any(each.is_meta and id(each) not in held for each in _torch.tensors_in(value)):
                    raise UsageError(
                        f"{f'{prefix}.{key}'.lstrip('.')} is a tensor on the meta device, but no parameter "
                        "or buffer. Register it as a buffer, or create it on a real device."
                    )

    @contextmanager
    def _first_ranks_generators(self) -> Iterator[None]:
        """All ranks draw rank 0's numbers. One that was seeded apart gets its own stream back."""
        generators: list[tuple[Any, Any]] = [(torch.get_rng_state, torch.set_rng_state)]
        if self._device.type != "cpu":
            kind = torch.get_device_module(self._device)
            generators.append(
                (partial(kind.get_rng_state, self._device), partial(kind.set_rng_state, device=self._device))
            )
        own = [get() for get, _ in generators]
        first = [state.clone() for state in own]
        if self._channel is not None:
            self._channel.broadcast(first, 0)
        for (_, put), state in zip(generators, first, strict=True):
            put(state)
        try:
            yield
        finally:
            for (_, put), mine, theirs in zip(generators, own, first, strict=True):
                if not torch.equal(mine, theirs):
                    put(mine)

    def _initialize(self, function: Callable[[Any], object] | None) -> None:
        wanted = {key: page for key, page in self._pages.items() if key not in self._keys}
        pager = Pager(wanted.values(), self._control.rank, self._fetch)

        def choose(place: Place) -> torch.Tensor:
            page = wanted.get(id(place.tensor))
            if function is not None:
                return page.tensor if page else place.tensor
            # As in an ordinary build, a layer whose weight is tied to an earlier one's does not set it.
            return page.tensor if page and place.first else stand_in_for(place.tensor, "meta")

        failure: Exception | None = None
        try:
            with replaced(self._places, choose), torch.no_grad(), pager.watching():
                (function or defaults.initialize)(self._module)
                for place in self._firsts():
                    if page := wanted.get(id(place.tensor)):
                        _take_assigned(page, place.table[place.key])
            pager.keep_only([])
        except _Agreed as agreed:
            raise agreed.args[0] from None
        except CommunicationError:
            raise
        except Exception as error:
            failure = error
        self._agree("the end", failure)
        self._check_set(list(wanted.values()))
        if function is None:
            self._on_all(partial(self._check_constructors, wanted))

    def _agree(self, point: str, failure: Exception | None = None) -> None:
        def step() -> int:
            if failure is not None:
                raise failure
            return zlib.crc32(point.encode())

        gather, context = self._control.gather_json, "Cannot initialise the model"
        if (
            len(set(run_on_all_ranks(gather, step, catch=(Exception,), raise_as=UsageError, context=context)))
            > 1
        ):
            raise ReplicaError("The ranks initialise the model in different ways. Run the same code on all.")

    def _fetch(self, page: Page) -> None:
        try:
            self._agree(page.name)
        except GradslabError as error:
            raise _Agreed(error) from None
        self._share(page)

    def _share(self, page: Page) -> None:
        if self._channel is not None and page.keeper is not None:
            for piece in page.pieces():
                self._channel.broadcast([piece], page.keeper)

    def _check_set(self, pages: list[Page]) -> None:
        mine = [page for page in pages if (page.keeper or 0) == self._control.rank]
        found = self._control.gather_json([page.name for page in mine if not page.is_set()])
        if unset := [name for names in found for name in names]:
            raise UsageError(f"The model is on the meta device, and nothing sets {some(unset)}. {_REMEDY}")

    def _check_constructors(self, pages: dict[int, Page]) -> None:
        """A meta tensor counts the writes to it, which shows a constructor that has a scheme of its own."""
        trusted = defaults.inside_transformers(self._module)
        for place in self._firsts():
            if (page := pages.get(id(place.tensor))) and place.module not in trusted:
                count = _torch.write_count(place.tensor)
                frozen = isinstance(place.tensor, nn.Parameter) and not place.tensor.requires_grad
                if count > _torch.write_count(page.tensor) or (not count and (frozen or _is_swapped(place))):
                    raise UsageError(
                        f"{place.name} was given values on the meta device, where they are lost, by other "
                        f"code than a reset_parameters(). {_REMEDY}"
                    )

    def _read_buffers(self) -> None:
        """And the given values of tensors that are real already."""
        for place in self._firsts():
            key, page = self._keys.get(id(place.tensor)), self._pages.get(id(place.tensor))
            if page is not None and page.keeper is None:
                page.allocate()
            if self._given and key and (page is None or page.keeper is None):
                self._given.read(key, page.tensor if page else place.tensor)

    def _swap_in(self) -> None:
        for place in self._firsts():
            tensor, page = place.tensor, self._pages.get(id(place.tensor))
            if page is not None:
                _torch.swap_contents(tensor, page.tensor)
                if page.keeper is not None:
                    self._unfilled[id(tensor)], page.tensor = page.tensor, tensor
            elif tensor.device != self._device:
                moved = stand_in_for(tensor, self._device)
                moved.data.copy_(tensor.data)
                _torch.swap_contents(tensor, moved)

    def pending(self, tensor: torch.Tensor) -> bool:
        """Whether it is still to be filled, and so needs no broadcast."""
        return id(tensor) in self._unfilled

    def fill(self, parameters: Iterable[torch.Tensor]) -> None:
        """Called by all ranks. Those of `parameters` that are pending become whole, with equal values."""
        keys = list(dict.fromkeys(id(each) for each in parameters if self.pending(each)))

        def prepare() -> None:
            for key in keys:
                (page := self._pages[key]).allocate()
                if self._given and key in self._keys and page.keeper == self._control.rank:
                    self._given.read(self._keys[key], page.tensor)

        if keys:
            self._on_all(prepare)
        for key in keys:
            self._share(self._pages[key])
            del self._pages[key], self._unfilled[key]  # They would keep the storage alive.

    def fill_rest(self) -> None:
        self.fill([self._pages[key].tensor for key in self._unfilled])

    def __enter__(self) -> "Start":
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        try:
            if kind is None:
                self.fill_rest()
        finally:
            for key, on_meta in self._unfilled.items():
                _torch.swap_contents(self._pages[key].tensor, on_meta)
            self._unfilled, self._pages, self._given = {}, {}, None


def _is_swapped(place: Place) -> bool:
    """For a tensor with no writes. torch's layers write to all their parameters, and a copy shows none."""
    if not (isinstance(place.tensor, nn.Parameter) and type(place.module).__module__.startswith("torch.nn.")):
        return False
    counts = [_torch.write_count(each) for each in place.module.parameters(recurse=False)]
    return len(counts) == 1 or any(counts)


def _take_assigned(page: Page, held: torch.Tensor | None) -> None:
    """The code may have put a new tensor, or new `.data`, in the place of the one that it was given."""
    if held is None or held.is_meta or held.untyped_storage() is page.storage:
        return
    if held.shape != page.own_data.shape:
        raise UsageError(f"Initialisation changes the shape of {page.name}. Set it in the constructor.")
    values = held.detach()
    page.tensor.data = page.own_data
    page.tensor.copy_(values)
