"""Converts between state by parameter and torch's `state_dict` form."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import is_dtensor, leaf
from gradslab.ddp.gradients import ShardedGradients
from gradslab.errors import UsageError
from gradslab.optim.batches import State, is_dense, is_per_element
from gradslab.optim.placed import PlacedTensor
from gradslab.shards import MASTER, SCALAR_KEYS, Extent, Shard
from gradslab.tensors import dtype_name, flatten, shaped_like
from gradslab.windows import Window

FORMAT_VERSION = 1
EXTENTS = "extents", "master_extents"

Extents = Callable[[str], Extent]
"""By state key. A master may lie on other ranks than the rest."""


def covers(held: Extent, wanted: Extent) -> bool:
    inside = held.offset <= wanted.offset and wanted.offset + wanted.length <= held.offset + held.length
    return held.shape == wanted.shape and (inside or not wanted.length)


def _cut(shard: Shard, wanted: Extent) -> Shard:
    if shard.extent == wanted:
        return shard
    start = max(wanted.offset - shard.extent.offset, 0)
    return Shard(shard.data[start : start + wanted.length], replace(wanted, dim_order=shard.extent.dim_order))


def narrowed(state: State, extents: Extents) -> State:
    """From Shards that cover their `extents`."""
    return {key: _cut(v, extents(key)) if isinstance(v, Shard) else v for key, v in state.items()}


def to_tensors(state: State, parameter: torch.Tensor) -> dict[str, Any]:
    """A whole Shard in the parameter's shape, as torch has it; a partial one flat."""

    def convert(shard: Shard) -> torch.Tensor:
        return shaped_like(shard.data, parameter) if shard.extent.length == parameter.numel() else shard.data

    return {key: convert(value) if isinstance(value, Shard) else value for key, value in state.items()}


def spread(tensors: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """Beside a DTensor, state for each local element is a DTensor too, as a stock optimizer's is."""
    if not is_dtensor(owner := leaf(parameter)):
        return tensors
    own = (k for k, v in tensors.items() if is_dense(v) and is_per_element(k, v.shape, parameter.shape))
    return tensors | {key: _torch.dtensor_over(tensors[key], owner) for key in own}


def unspread(saved: dict[str, Any], parameter: torch.Tensor, name: str, is_cut: bool) -> dict[str, Any]:
    """The inverse of `spread`. Unless the state `is_cut` into extents, a plain tensor may be the whole."""
    owner = leaf(parameter)

    def convert(key: str, value: Any) -> Any:
        if not is_dtensor(value):
            whole = is_dtensor(owner) and type(value) is torch.Tensor and value.shape == owner.shape
            return Window.of(owner, name).cut(value) if whole and not is_cut else value
        if Window.of(value, f"The saved {key} of {name}") != Window.of(owner, name):
            raise UsageError(
                f"The saved {key} of {name} is a DTensor that is not placed as the parameter is. Load it "
                "through torch.distributed.checkpoint, or give its full_tensor()."
            )
        return _torch.local_tensor(value)

    return {key: convert(key, value) for key, value in saved.items()}


def _from_placed(value: PlacedTensor, parameter: torch.Tensor) -> Any:
    data, extent = value.plain(), value.whereabouts.extent
    if data.shape == extent.shape:
        return Shard(flatten(data, extent.dim_order), extent)
    return Shard(data, extent) if data.dim() == 1 and extent.shape == parameter.shape else data


def from_tensors(
    saved: dict[str, Any], parameter: torch.Tensor, held: Extent, master: Extent | None = None
) -> State:
    """The inverse of `to_tensors`, for state that was saved with the extent `held`, or a `master`'s own."""

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, PlacedTensor):
            return _from_placed(value, parameter)
        extent = master if key == MASTER and master is not None else held
        whole = extent.length == parameter.numel()
        shape = parameter.shape if whole else (extent.length,)
        if not is_dense(value) or key in SCALAR_KEYS or value.shape != shape:
            return value
        return Shard(flatten(value, extent.dim_order) if whole else value, extent)

    return {key: convert(key, value) for key, value in saved.items()}


def pack(
    groups: list[dict[str, Any]],
    members: list[list[int]],
    states: dict[int, dict[str, Any]],
    extents: dict[str, dict[int, Extent]],
    shared: dict[str, Any],
) -> dict[str, Any]:
    """A `state_dict`, which numbers parameters by their place in `groups`."""
    key_of = {index: key for key, index in enumerate(chain.from_iterable(members))}
    held = {
        name: {key_of[i]: [e.offset, e.length] for i, e in each.items()} for name, each in extents.items()
    }
    return {
        "state": {key: states[index] for index, key in key_of.items() if states.get(index)},
        "param_groups": [
            group | {"params": [key_of[index] for index in indices]}
            for group, indices in zip(groups, members, strict=True)
        ],
        "gradslab": {"version": FORMAT_VERSION, "extents": {}} | held | shared,
    }


def unpack(
    state_dict: dict[str, Any],
) -> tuple[list[tuple[dict[str, Any], list[Any]]], dict[str, Any]]:
    """Each parameter's state, with an offset and length, or None, for each of `EXTENTS`; and the rest."""
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not (
        isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
        and isinstance(state_dict.get("state"), Mapping)
    ):
        raise UsageError("This is no optimizer's state_dict, which has 'state' and 'param_groups'.")
    shared = state_dict.get("gradslab", {})
    if shared.get("version", 0) > FORMAT_VERSION:
        raise UsageError("This optimizer state was saved by a newer gradslab. Upgrade to load it.")
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    return [
        (_entry(state_dict["state"], key), [shared.get(name, {}).get(key) for name in EXTENTS])
        for key in keys
    ], shared


def _entry(state: Mapping[Any, Any], key: Any) -> Any:
    """torch.distributed.checkpoint loads what is no tensor under the key as a string."""
    entry = state.get(key, {})
    return _merged(entry, state[str(key)]) if isinstance(key, int) and str(key) in state else entry


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, list) and isinstance(new, list) and any(True for _ in _torch.tensors_in(old)):
        return [each if newer is None else _merged(each, newer) for each, newer in zip_longest(old, new)]
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    known = {str(key): key for key in old}
    return {**old} | {known.get(k, k): _merged(old.get(known.get(k, k)), v) for k, v in new.items()}


def check_fits(name: str, state: State, extents: Extents, elementwise: bool) -> None:
    for key, value in state.items():
        wanted, tensor = extents(key), value.data if isinstance(value, Shard) else value
        if isinstance(value, Shard) and (
            tensor.layout != torch.strided or tensor.shape != (value.extent.length,)
        ):
            raise UsageError(f"The saved {key} of {name} is not a dense tensor of the size that it states.")
        if isinstance(value, Shard) and not covers(value.extent, wanted):
            raise other_shard_error(name)
        if (elementwise or key == MASTER) and torch.is_tensor(value) and value.dim():
            raise UsageError(
                f"The saved {key} of {name} has shape {tuple(value.shape)}, and the parameter "
                f"{wanted.shape}. Load a state that was saved from the same model."
            )


def other_shard_error(name: str) -> UsageError:
    return UsageError(
        f"This state holds another rank's shard of {name}: state_dict() gives each rank its own. Save and "
        "load it on every rank, or use optimizer.full_state_dict() or gradslab.save_checkpoint(), which "
        "load anywhere."
    )


def gather_states(
    gradients: ShardedGradients, states: dict[int, State], keep: bool
) -> dict[int, dict[str, Any]]:
    """Whole state tensors, on the CPU of each rank that will `keep` them. Called by all ranks together."""

    def describe(value: Any) -> dict[str, Any]:
        tensor = value.data if isinstance(value, Shard) else value
        if not torch.is_tensor(tensor):
            return {"plain": value}
        scalar = {} if isinstance(value, Shard) else {"scalar": tensor.item()}
        return scalar | {"dtype": dtype_name(tensor.dtype)}

    sharded = list(filter(gradients.is_sharded, states))
    held = (i for i in sharded if gradients.extent(i).length or not gradients.parameters[i].numel())
    rows = gradients.gather_json([(i, {k: describe(v) for k, v in states[i].items()}) for i in held])
    whole = {i: to_tensors(states[i], gradients.parameters[i]) for i in states if not gradients.is_sharded(i)}
    wanted: dict[tuple[str, str], set[int]] = {}
    for index, kinds in {index: kinds for row in rows for index, kinds in row}.items():
        if not gradients.can_update(index):
            whole[index] = to_tensors(states[index], gradients.parameters[index])
            continue
        whole[index] = {key: kind.get("plain") for key, kind in kinds.items()}
        for key, kind in kinds.items():
            if "scalar" in kind:
                whole[index][key] = torch.tensor(kind["scalar"], dtype=getattr(torch, kind["dtype"]))
            elif "dtype" in kind:
                wanted.setdefault((key, kind["dtype"]), set()).add(index)
    for (key, dtype), indices in wanted.items():
        mine = (index for index in indices if gradients.extent(index).length)
        parts = {i: _cut(states[i][key], gradients.extent(i)).data for i in mine}
        for index, tensor in gradients.gather_whole(parts, indices, getattr(torch, dtype), keep).items():
            whole[index][key] = tensor
    return whole
