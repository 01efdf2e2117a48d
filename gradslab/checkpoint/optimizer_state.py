"""Optimizer state by parameter name, the same for DistributedOptimizer and for torch's optimizers."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from gradslab import _torch
from gradslab.checkpoint.backup import Backup
from gradslab.checkpoint.chunks import DTYPES, Chunk, check_storable, own_elements, split_window
from gradslab.checkpoint.items import Item, Kind, own_prefix
from gradslab.checkpoint.manifest import Json, Manifest
from gradslab.checkpoint.model_state import ModelState, some
from gradslab.checkpoint.reading import Reads, scratch_device
from gradslab.checkpoint.values import Encoder, decode
from gradslab.checkpoint.wrapped import unwrapped, wrapped
from gradslab.ddp.by_rank import plain
from gradslab.ddp.dtensors import is_dtensor
from gradslab.errors import ReplicaError, UsageError
from gradslab.shards import CLASS_NAME, MASTER, SCALAR_KEYS, TORN, TORN_MESSAGE, Extent, NamedState, Shard
from gradslab.tensors import flatten, unflatten

_KERNEL_CHOICES = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
"""Group keys that belong to this process, not to the training run."""
_REMEDY = "Build the optimizer as the saved run did, or load the weights without an optimizer."


class _StockOptimizer:
    """Gives any torch optimizer DistributedOptimizer's three methods for checkpoints."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[int, str]) -> None:
        self._optimizer = optimizer
        self._names = names
        self._parameters = {
            names[id(each)]: each for group in optimizer.param_groups for each in group["params"]
        }

    def extents(self) -> dict[str, Extent]:
        return {name: Extent.whole(own_elements(each)) for name, each in self._parameters.items()}

    def named_state(self) -> NamedState:
        packed, extents = dict(self._optimizer.state_dict()), self.extents()
        states, groups, parameters = packed.pop("state"), [], {}
        for saved, live in zip(packed.pop("param_groups"), self._optimizer.param_groups, strict=True):
            names = [self._names[id(parameter)] for parameter in live["params"]]
            groups.append({**saved, "params": names})
            for name, index in zip(names, saved["params"], strict=True):
                state = {k: _unspread(v, self._parameters[name]) for k, v in states.get(index, {}).items()}
                parameters[name] = {key: _as_shard(name, key, state[key], extents[name]) for key in state}
        return NamedState(parameters, groups, {"stock": packed} if packed else {})

    def load_named_state(self, state: NamedState) -> None:
        index = {name: number for number, name in enumerate(self._parameters)}
        states = {
            index[name]: {key: _as_tensor(value, self._parameters[name]) for key, value in values.items()}
            for name, values in state.parameters.items()
        }
        self._optimizer.load_state_dict(
            {
                **state.shared.get("stock", {}),
                "state": {number: values for number, values in states.items() if values},
                "param_groups": [
                    {**each, "params": [index[name] for name in each["params"]]} for each in state.groups
                ],
            }
        )


def _unspread(value: Any, parameter: Any) -> Any:
    """Any other DTensor is refused as it is stored."""
    value = plain(value)
    alike = is_dtensor(value) and is_dtensor(parameter) and value.shape == parameter.shape
    return own_elements(value) if alike and value.placements == parameter.placements else value


def _as_shard(name: str, key: str, value: Any, extent: Extent) -> Any:
    if (
        not isinstance(value, torch.Tensor)
        or tuple(value.shape) != extent.shape
        or unwrapped(value) is not value
    ):
        return value
    if not extent.shape and key in SCALAR_KEYS:
        return value
    check_storable(f"The optimizer's {key} of {name}", value)
    return Shard(flatten(value, extent.dim_order), extent)


def _as_tensor(value: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(value, Shard):
        return value
    tensor = unflatten(value.data, value.extent.shape, value.extent.dim_order)
    return _torch.dtensor_over(tensor, parameter) if is_dtensor(parameter) else tensor


def _kind(optimizer: torch.optim.Optimizer) -> str:
    """The algorithm's name. A subclass of one of torch's optimizers counts as that optimizer."""
    made_by = getattr(optimizer, "inner_class", type(optimizer))
    bases = [base for base in made_by.__mro__ if base is not torch.optim.Optimizer]
    known = (base.__name__ for base in bases if base.__module__.startswith("torch.optim."))
    return next(known, made_by.__name__)


def _earlier_kind(optimizer: torch.optim.Optimizer) -> str | None:
    """Earlier versions saved the name of the function that built it."""
    made_by = getattr(optimizer, "optimizer_class", type)
    return None if isinstance(made_by, type) else getattr(made_by, "__name__", "unknown")


class OptimizerState:
    """One rank's side of an optimizer, for one save or one load."""

    def __init__(self, optimizer: Any, model: ModelState) -> None:
        _check_optimizer(optimizer, names := model.names_by_id)
        ours = hasattr(optimizer, "named_state")
        self._optimizer = optimizer
        self._named: Any = optimizer if ours else _StockOptimizer(optimizer, names)
        self._state: NamedState = self._named.named_state()
        self._extents: dict[str, Extent] = self._named.extents()
        self._master_extents: dict[str, Extent] = optimizer.extents(masters=True) if ours else self._extents
        parameters = {
            name: parameter
            for named, live in zip(self._state.groups, optimizer.param_groups, strict=True)
            for name, parameter in zip(named["params"], live["params"], strict=True)
        }
        # The optimizer's own names differ from these when its model is only a part of the saved one.
        self._saved_as = {name: names[id(parameter)] for name, parameter in parameters.items()}
        self._devices = {name: parameter.device for name, parameter in parameters.items()}
        self._mastered = {name for name, each in parameters.items() if ours and each.element_size() < 4}
        self._windows = {name: split_window(name, parameter) for name, parameter in parameters.items()}
        self._rank_local = model.rank_local
        shared = (name for name, saved_as in self._saved_as.items() if saved_as not in self._rank_local)
        self._bits = {name: bit for bit, name in enumerate(shared)}
        """For the parameters that all ranks have."""

    def signature(self) -> list[str]:
        return [self._saved_as[name] for name in self._bits]

    def check_savable(self) -> None:
        if self._state.shared.get(TORN):
            raise ReplicaError(f"{TORN_MESSAGE} Nothing was saved.")

    def held_whole(self) -> int:
        """A bit for each parameter whose entire state this rank holds."""
        return sum(1 << bit for name, bit in self._bits.items() if self._holds_whole(name))

    def _holds_whole(self, name: str) -> bool:
        return self._extents[name].length == math.prod(self._extents[name].shape) and not self._windows[name]

    def _is_unsharded(self, name: str, replicated: int) -> bool:
        return name not in self._bits or bool(replicated >> self._bits[name] & 1)

    def _entries(self, name: str) -> tuple[dict[str, Shard], dict[str, Any]]:
        """A parameter's Shards, in one order on all ranks, and its other values."""
        entries = self._state.parameters.get(name, {})
        shards = {key: entries[key] for key in sorted(entries, key=str) if isinstance(entries[key], Shard)}
        if not all(isinstance(key, str | int) for key in shards):
            raise UsageError(f"The optimizer's state of {name} has a key that is no string. Rename it.")
        return shards, {key: unwrapped(value) for key, value in entries.items() if key not in shards}

    def items(self, replicated: int, any_rank_local: bool) -> list[Item]:
        items: list[Item] = []
        groups = []
        for group in self._state.groups:
            number, names = len(items), self._saved_names(group)
            settings = _in_order({key: group[key] for key in group if key not in _KERNEL_CHOICES})
            groups.append([names, settings])
            if (names := [name for name in names if name not in self._rank_local]) or not any_rank_local:
                label = f"the settings of optimizer group {number}"
                items.append(Item(Kind.SETTINGS, f"group {number}", label, [names, settings], names))
        if any_rank_local:
            items.append(Item(Kind.SETTINGS, "groups", "the optimizer's groups", groups, (), rank_local=True))
        label = "the loss scale or other state of the optimizer as a whole"
        items.append(Item(Kind.SETTINGS, "loss scale", label, self._state.shared, self.signature()))
        for name, saved_as in self._saved_as.items():
            extent, (shards, rest) = self._extents[name], self._entries(name)
            label = f"the optimizer's state of {saved_as}"
            if name not in self._bits or (extent.length and self._is_unsharded(name, replicated)):
                value = [_in_order(rest), {key: shard.data for key, shard in shards.items()}]
                items.append(Item(Kind.STATE, saved_as, label, value, [saved_as], name not in self._bits))
            elif extent.length and not self._holds_whole(name):
                items.append(Item(Kind.SHARDED, saved_as, label, [_in_order(rest), list(shards)], [saved_as]))
        return items

    def collect(
        self, encoder: Encoder, rank: int, replicated: int, local: set[str]
    ) -> tuple[list[Chunk], list[Chunk], Json]:
        """The tensors that all ranks hold, those that only this one does, and the values it answers for."""
        common: list[Chunk] = []
        own: list[Chunk] = []
        values: Json = {}
        for name, saved_as in self._saved_as.items():
            extent, everywhere = (
                self._extents[name],
                self._is_unsharded(name, replicated) and saved_as not in local,
            )
            (shards, rest), prefix = self._entries(name), own_prefix(rank) if saved_as in local else ""
            answers = rank == 0 if everywhere else saved_as in local or (extent.length and extent.offset == 0)
            (common if everywhere and extent.length else own).extend(
                Chunk(
                    prefix + _key(saved_as, key),
                    extent.shape,
                    extent.dim_order,
                    each.extent.offset,
                    each.data,
                ).within(self._windows[name])
                for key, each in shards.items()
                if each.extent.length or (answers and not extent.length)
            )
            if answers:
                keys = [key for key in self._state.parameters.get(name, {}) if key in shards]
                values[saved_as] = {"shards": keys, "values": encoder.encode(rest, saved_as)}
                values[saved_as] |= {"prefix": prefix} if prefix else {}
        return common, own, values

    def header(self, encoder: Encoder) -> Json:
        groups = [{**group, "params": self._saved_names(group)} for group in self._state.groups]
        return {
            "kind": _kind(self._optimizer),
            "groups": encoder.encode(groups, "optimizer.param_groups"),
            "shared": encoder.encode(self._state.shared, "optimizer"),
        }

    def _saved_names(self, group: dict[str, Any]) -> list[str]:
        return [self._saved_as[name] for name in group["params"]]

    def check_fit(self, reads: Reads) -> list[dict[str, Any]]:
        """The saved settings of each of this optimizer's groups."""
        header, path, kind = reads.manifest.document["optimizer"], reads.manifest.path, _kind(self._optimizer)
        if header["kind"] not in (kind, _earlier_kind(self._optimizer)):
            raise UsageError(f"{path} holds the state of {header['kind']}, not {kind}. {_REMEDY}")
        unmatched, groups = decode(header["groups"], reads.whole), []
        if strays := {name for group in unmatched for name in group["params"]} ^ {*self._saved_as.values()}:
            raise UsageError(f"Only one of {path} and this optimizer trains {some(strays)}. {_REMEDY}")
        for number, live in enumerate(self._state.groups):
            wanted = set(self._saved_names(live))
            found = next((at for at, group in enumerate(unmatched) if set(group["params"]) == wanted), None)
            if found is None:
                raise UsageError(f"{path} has no group like group {number} ({some(wanted)}). {_REMEDY}")
            saved = unmatched.pop(found)
            if (theirs := saved.get(CLASS_NAME, kind)) != (ours := live.get(CLASS_NAME, kind)):
                raise UsageError(
                    f"{path} holds the state of {theirs} for group {number}, not {ours}. {_REMEDY}"
                )
            groups.append(live | {key: saved[key] for key in saved if key not in _KERNEL_CHOICES})
        return groups

    def bytes_to_load(self) -> int:
        """An estimate: an fp32 master and two moments, with some to spare."""
        return 16 * sum(extent.length for extent in self._extents.values())

    def back_up(self, backup: Backup) -> None:
        optimizer, ours = self._optimizer, self._named is self._optimizer
        settings = [dict(group) for group in optimizer.param_groups]
        live = optimizer.named_state(hooks=False) if ours else NamedState(optimizer.state, [])
        old_states = _keep_states(backup, live.parameters, overwritten=ours)
        groups, shared = live.groups, copy.deepcopy(live.shared)

        def restore() -> None:
            if ours:
                optimizer.load_named_state(NamedState(old_states(), groups, shared), hooks=False)
            else:
                optimizer.state.clear()
                optimizer.state.update(old_states())
            for group, old in zip(optimizer.param_groups, settings, strict=True):
                for key in group.keys() - old.keys():
                    del group[key]
                group.update(old)

        backup.on_failure(restore)

    def state_to_load(self, reads: Reads, groups: list[dict[str, Any]]) -> NamedState:
        """State that `reads` will fill, on the parameters' devices. A stock optimizer loses its old one."""
        manifest = reads.manifest
        self._state.parameters.clear()
        saved = manifest.document["optimizer_values"]
        held = {name: saved[saved_as] for name, saved_as in self._saved_as.items() if saved_as in saved}
        sources = {name: self._sources(manifest, name, entry) for name, entry in held.items()}
        places = {device: device for device in self._devices.values()}
        if self._named is self._optimizer:
            # It copies what it is given, where a stock optimizer keeps it.
            size = sum(4 * self._extents[name].length * len(keys) for name, keys in sources.items())
            places = {device: scratch_device(device, 2 * size) for device in places}
        else:
            self._optimizer.state.clear()
        parameters = {}
        for name, entry in held.items():
            device, shards = places[self._devices[name]], {}
            for key, at in sources[name].items():
                extent = (self._master_extents if key == MASTER else self._extents)[name]
                shards[key] = Shard(reads.extent(at, extent, device, self._windows[name]), extent)
            # State with a shape of its own, such as a factor, is read by its parameter's owner alone.
            elsewhere = self._extents[name].length < min(1, math.prod(self._extents[name].shape))
            stored = partial(_absent, manifest) if elsewhere else partial(reads.whole, device=device)
            values = decode(entry["values"], stored)
            parameters[name] = {key: wrapped(value, elsewhere) for key, value in values.items()} | shards
        return NamedState(parameters, groups, decode(manifest.document["optimizer"]["shared"], reads.whole))

    def load(self, state: NamedState) -> None:
        self._named.load_named_state(state, **({"consume": True} if self._named is self._optimizer else {}))

    def _sources(self, manifest: Manifest, name: str, entry: Json) -> dict[str, str]:
        """Where each of a parameter's state tensors is stored. Saved fp32 weights can serve as masters."""
        saved_as, mastered = self._saved_as[name], name in self._mastered
        keys = (key for key in entry["shards"] if key != MASTER or mastered)
        sources = {key: entry.get("prefix", "") + _key(saved_as, key) for key in keys}
        weights = manifest.document["model"]["tensors"][saved_as]
        if mastered and manifest.document["tensors"][weights]["dtype"] == "float32":
            sources.setdefault(MASTER, weights)
        return sources


def _absent(manifest: Manifest, key: str) -> torch.Tensor:
    saved = manifest.document["tensors"][key]
    return torch.empty(0, *saved["shape"], dtype=DTYPES[saved["dtype"]], device="cpu")


def _in_order(values: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(values.items(), key=lambda item: str(item[0]))


def _keep_states(
    backup: Backup, states: Mapping[Any, Any], overwritten: bool
) -> Callable[[], dict[Any, Any]]:
    """A function that gives these states by parameter back."""
    plain = {owner: dict(state) for owner, state in states.items()}
    places, tensors = [], []
    for state in plain.values():
        for key, value in state.items():
            if isinstance(value, Shard | torch.Tensor):
                places.append((state, key, value.extent if isinstance(value, Shard) else None))
                tensors.append(value.data if isinstance(value, Shard) else value)
                state[key] = None
    kept = backup.keep(tensors, copy=overwritten)

    def old_states() -> dict[Any, Any]:
        for (state, key, extent), old in zip(places, kept, strict=True):
            state[key] = old.tensor() if extent is None else Shard(old.tensor(), extent)
        return plain

    return old_states


def _check_optimizer(optimizer: Any, names: dict[int, str]) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"The optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    if hasattr(optimizer, "consolidate_state_dict") and not hasattr(optimizer, "named_state"):
        raise UsageError("ZeroRedundancyOptimizer hides its shards. Use gradslab.DistributedOptimizer.")
    for number, group in enumerate(optimizer.param_groups):
        if any(id(parameter) not in names for parameter in group["params"]):
            raise UsageError(
                f"The optimizer's group {number} has a parameter that is not in the model, so it has no "
                "name to be saved under. Pass a module that holds them all, such as an nn.ModuleDict."
            )


def _key(name: str, state_key: str) -> str:
    return f"optimizer/{name}/{state_key}"
