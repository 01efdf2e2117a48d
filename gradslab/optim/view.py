"""`optimizer.state`: real dictionaries, whose edits are taken over at the optimizer's next call.

What a program still holds of them after that call is brought up to date. The rest is dropped, so it costs
a step nothing.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor, leaf
from gradslab.ddp.protocol import Gradients
from gradslab.errors import UsageError
from gradslab.optim.batches import State, is_dense
from gradslab.optim.membership import Membership
from gradslab.optim.part import Place, StatePart, elements_for, local
from gradslab.optim.segments import Segments
from gradslab.optim.state import to_tensors
from gradslab.shards import MASTER, SCALAR_KEYS, Extent, Shard
from gradslab.tensors import flatten


class _Entry(dict[str, Any]):
    """One parameter's. Unlike a dict, it can be referred to weakly."""

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which `weights_only` loading allows


class _Table(defaultdict[Any, Any]):
    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


class _Shown(NamedTuple):
    value: Any
    """What the entry was given."""
    held: Any
    """As the segments have it."""
    address: int = 0
    writes: int = 0
    before: torch.Tensor | None = None
    """The values of a tensor that is a copy, because the live one serves several parameters."""


@dataclass
class _Loan:
    entry: _Entry
    version: object = None
    shown: dict[str, _Shown] = field(default_factory=dict)


class StateView:
    def __init__(self, segments: Segments, gradients: Gradients, membership: Membership) -> None:
        self._segments, self._gradients, self._inner = segments, gradients, membership.classes.default
        self._index_of, self._leaves = membership.index_of, list(map(leaf, gradients.parameters))
        self._table: _Table | None = None
        self._loans: dict[int, _Loan] = {}
        self._lapsed: dict[int, Any] = {}
        """The loans during a call, as weak references."""
        self._asked = False
        """Whether `table` has been called since the last commit. Only then is a device worth waiting for."""

    def table(self) -> _Table:
        self._asked = True
        if self._table is None:
            self._table = _Table(_Entry)
            self._show({}, keep_loans=True)
        return self._table

    def assign(self, state: Mapping[Any, Any]) -> None:
        if not isinstance(state, Mapping):
            raise UsageError(f"optimizer.state must be a dict by parameter, not a {type(state).__name__}.")
        if state is not self.table():
            self._table = state if isinstance(state, _Table) else _Table(_Entry, state)

    def forget(self) -> None:
        """After a load, what was shown is the old state, as with a stock optimizer."""
        self._table, self._loans, self._lapsed = None, {}, {}

    def _entries(self) -> dict[int, Mapping[str, Any]]:
        if self._table is None:
            return {index: loan.entry for index, loan in self._loans.items()}
        known = ((self._index_of.get(id(key)), entry) for key, entry in self._table.items())
        return {index: {} for index in self._loans} | {i: entry for i, entry in known if i is not None}

    def _commit(self) -> bool:
        """Take over the edits, or raise and take none. Returns whether there were any."""
        if self._table is None and not self._loans:
            return False
        entries, written = self._entries(), self._written()
        changed = {
            index: self._taken(index, entry)
            for index, entry in entries.items()
            if self._differs(index, entry, written)
        }
        if changed:
            self._segments.replace(changed, keep_masters=True)
        if self._table is not None:
            for key in self._loose(self._inner.state):
                del self._inner.state[key]
            self._inner.state.update(self._loose(self._table))
        adopted: dict[int, int] = {}
        for index, entry in entries.items():
            loan = self._loans.get(index) or _Loan(_Entry())
            own = isinstance(entry, _Entry) and adopted.setdefault(id(entry), index) == index
            kept = {key: shown for key, shown in loan.shown.items() if entry.get(key) is shown.value}
            self._loans[index] = _Loan(entry if own else _Entry(), loan.version, kept)  # type: ignore[arg-type]
        self._asked = False
        return bool(changed or written)

    @contextmanager
    def taken_over(self) -> Iterator[bool]:
        """Around whatever uses the state. Yields whether it had been edited."""
        with torch.no_grad():
            edited = self._commit()
        with self._suspended():
            yield edited

    @staticmethod
    def _loose(state: Mapping[Any, Any]) -> dict[Any, Any]:
        """Some classes keep a counter there, under a name."""
        return {key: value for key, value in state.items() if not torch.is_tensor(key)}

    def _written(self) -> set[tuple[int, str]]:
        """The tensors that have been edited in place. Through `.data`, only copies can tell."""
        written, doubtful = set(), {}
        for index, loan in self._loans.items():
            for key, shown in loan.shown.items():
                if is_dense(shown.value) and key != MASTER:
                    value = local(shown.value)
                    if _torch.write_count(value) != shown.writes or value.data_ptr() != shown.address:
                        written.add((index, key))
                    elif shown.before is not None and value.is_cpu:
                        written.update([] if torch.equal(value, shown.before) else [(index, key)])
                    elif shown.before is not None and self._asked:
                        doubtful[index, key] = (value != shown.before).any()
        differ = torch.stack(list(doubtful.values())).tolist() if doubtful else []
        return written.union(place for place, differs in zip(doubtful, differ, strict=True) if differs)

    def _differs(self, index: int, entry: Mapping[str, Any], written: set[tuple[int, str]]) -> bool:
        if not isinstance(entry, Mapping):
            raise UsageError(
                f"optimizer.state holds a {type(entry).__name__} for {self._gradients.names[index]}. "
                "Give it a dict, or delete the entry."
            )
        shown = self._loans[index].shown if index in self._loans else {}
        return entry.keys() != shown.keys() or any(
            entry[key] is not each.value
            or ((index, key) in written and (each.before is not None or _moved(each)))
            for key, each in shown.items()
        )

    def _taken(self, index: int, entry: Mapping[str, Any]) -> State:
        shown = self._loans[index].shown if index in self._loans else {}
        state = {}
        for key, value in entry.items():
            earlier = shown.get(key)
            if earlier is not None and earlier.value is value and key == MASTER:
                continue
            state[key] = self._converted(index, key, value, earlier and earlier.held)
        return state

    def _converted(self, index: int, key: str, value: Any, held: Any) -> Any:
        parameter, extent = self._gradients.parameters[index], self._segments.extent(index, key)
        value = value.to_local() if is_dtensor(value) else value
        if not is_dense(value):
            return value
        was_shard, name = isinstance(held, Shard), f"{key} of {self._gradients.names[index]}"
        if (
            isinstance(value, StatePart)
            and index in self._segments.wholes
            and value.place.extent.shape != extent.shape
        ):
            shape = value.place.extent.shape
            data = elements_for(Place(name, parameter, value.place.extent, shape), value)
            return data if extent.length else data.new_empty(0, *shape)
        if isinstance(value, StatePart):
            extent = value.place.extent if value.place.parameter is parameter else extent
        elif value.shape == parameter.shape and (value.dim() or key not in SCALAR_KEYS):
            return Shard(flatten(value, extent.dim_order), type(extent).whole(parameter))
        elif not (was_shard or (value.dim() and self._segments.is_elementwise(index))):
            return value
        elif value.shape != (extent.length,) or not self._gradients.is_sharded(index):
            raise UsageError(
                f"optimizer.state was given a tensor of shape {tuple(value.shape)} as {name}. Give it the "
                f"parameter's shape, {extent.shape}{', or a single number' * (not was_shard)}."
            )
        place = Place(name, parameter, extent, extent.shape)
        data = elements_for(place, value) if isinstance(value, StatePart) else value
        return Shard(flatten(data, extent.dim_order) if data.dim() > 1 else data.detach().reshape(-1), extent)

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        if self._table is None and not self._loans:
            yield
            return
        table = None if self._table is None else weakref.ref(self._table)
        weak = {
            index: (
                weakref.ref(loan.entry),
                loan.version,
                {key: weakref.ref(s.value) for key, s in loan.shown.items() if is_dense(s.value)},
            )
            for index, loan in self._loans.items()
        }
        self._table, self._loans, self._lapsed = None, {}, weak
        try:
            yield
        finally:
            self._table, tensors = table() if table is not None and weak is self._lapsed else None, {}
            for index, (entry, version, references) in self._lapsed.items():
                alive = {key: t for key, reference in references.items() if (t := reference()) is not None}
                if (kept := entry()) is not None or alive or self._table is not None:
                    self._loans[index], tensors[index] = (
                        _Loan(_Entry() if kept is None else kept, version),
                        alive,
                    )
            self._show(tensors, keep_loans=False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _show(self, tensors: dict[int, dict[str, torch.Tensor]], keep_loans: bool) -> None:
        """Fill the entries. Those of `tensors` that still stand for the same state follow it."""
        table, parameters = self._table, self._leaves
        states = self._segments.state(None if table is not None else self._loans)
        if keep_loans:
            states = {index: state for index, state in states.items() if index not in self._loans}
        for index in (index for index, state in states.items() if state and index not in self._loans):
            self._loans[index] = _Loan(_Entry())
        for index in states.keys() & self._loans.keys() if keep_loans else self._loans:
            loan, version = self._loans[index], self._segments.version(index)
            loan.shown = self._shown(
                index, states.get(index, {}), tensors.get(index, {}), version is not loan.version
            )
            loan.version = version
            loan.entry.clear()
            loan.entry.update({key: shown.value for key, shown in loan.shown.items()})
        if table is not None:
            listed = {id(key) for key, entry in table.items() if isinstance(entry, _Entry)}
            table.clear()
            for index, loan in sorted(self._loans.items()):
                if loan.entry or keep_loans or id(parameters[index]) in listed:
                    table[parameters[index]] = loan.entry
            table.update(self._loose(self._inner.state))

    def _shown(
        self, index: int, state: State, earlier: dict[str, torch.Tensor], moved: bool
    ) -> dict[str, _Shown]:
        parameter, sharded = self._gradients.parameters[index], self._gradients.is_sharded(index)
        whole = index in self._segments.wholes
        live, shown = self._segments.inner_state(self._segments.segment_of(index)), {}
        for key, value in to_tensors(state, parameter).items():
            held = state[key]
            if not is_dense(value):
                shown[key] = _Shown(copy.copy(value) if sharded and not whole else value, held)
                continue
            extent = held.extent if isinstance(held, Shard) else _extent_of(value) if whole else None
            copied = key == MASTER or (sharded and extent is None)
            if not sharded and key in live and parameter.dim():
                value = live[key]  # whatever its memory order
            value = data = value.clone() if copied else value.detach()
            if sharded and extent is not None:
                name = f"{key} of {self._gradients.names[index]}"
                value = StatePart.of(
                    data if extent.length else data.view(-1), Place(name, parameter, extent, extent.shape)
                )
            if (old := earlier.get(key)) is not None and key != MASTER:
                value = _followed(old, value, moved or copied)
            before = data.clone() if copied and key != MASTER else None
            shown[key] = _Shown(value, held, data.data_ptr(), _torch.write_count(local(value)), before)
        return shown


def _extent_of(value: torch.Tensor) -> Extent | None:
    """Of state with a shape of its own, such as a factor: all on the owner, else none. None for a number."""
    elsewhere = value.shape[:1] == (0,)
    shape = tuple(value.shape[elsewhere:])
    return Extent(0, value.numel(), shape, tuple(range(len(shape)))) if shape else None


def _moved(shown: _Shown) -> bool:
    """As by `tensor.data = ...`."""
    return local(shown.value).data_ptr() != shown.address


def _followed(old: torch.Tensor, new: torch.Tensor, moved: bool) -> torch.Tensor:
    """`old`, showing `new`'s memory; but `new` if the optimizer has itself replaced the tensor."""
    with _torch.without_subclass_hooks():
        if type(old) is not type(new) or old.device != new.device:
            return new
        if not moved:
            return old if old.data_ptr() == new.data_ptr() else new
        old.data = new.data
        vars(old).update(vars(new))
        return old
