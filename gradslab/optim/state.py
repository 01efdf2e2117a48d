"""Converts between state by parameter and torch's `state_dict` form."""

from itertools import chain
from typing import Any

import torch

from gradslab.ddp.gradients import ShardedGradients
from gradslab.errors import UsageError
from gradslab.optim.segments import State
from gradslab.shards import SCALAR_KEYS, Extent, Shard
from gradslab.tensors import dtype_name, flatten, shaped_like

FORMAT_VERSION = 1


class StateView(dict[Any, Any]):
    """`optimizer.state` is assembled on demand, so an assignment to it would be lost."""

    def __missing__(self, key: Any) -> Any:
        if torch.is_tensor(key):
            return StateView()
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.get(key) is not value:
            self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(
            "optimizer.state is a view. Change it with load_state_dict(), or assign {} to reset it."
        )

    __delitem__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def covers(held: Extent, wanted: Extent) -> bool:
    inside = held.offset <= wanted.offset and wanted.offset + wanted.length <= held.offset + held.length
    return held.shape == wanted.shape and (inside or not wanted.length)


def to_tensors(state: State, parameter: torch.Tensor) -> dict[str, Any]:
    """A whole Shard in the parameter's shape, as torch has it; a partial one flat."""

    def convert(shard: Shard) -> torch.Tensor:
        return shaped_like(shard.data, parameter) if shard.extent.length == parameter.numel() else shard.data

    return {key: convert(value) if isinstance(value, Shard) else value for key, value in state.items()}


def from_tensors(saved: dict[str, Any], parameter: torch.Tensor, extent: Extent) -> State:
    """The inverse of `to_tensors`, for state that was saved with the given extent."""
    whole = extent.length == parameter.numel()
    shape = parameter.shape if whole else (extent.length,)

    def convert(key: str, value: Any) -> Any:
        if not torch.is_tensor(value) or key in SCALAR_KEYS or value.shape != shape:
            return value
        return Shard(flatten(value, extent.dim_order) if whole else value, extent)

    return {key: convert(key, value) for key, value in saved.items()}


def pack(
    groups: list[dict[str, Any]],
    index_of: dict[int, int],
    states: dict[int, dict[str, Any]],
    extents: dict[int, Extent],
    shared: dict[str, Any],
) -> dict[str, Any]:
    """A `state_dict`, which numbers parameters by their place in `groups`. `index_of` takes their ids."""
    members = [[index_of[id(parameter)] for parameter in group["params"]] for group in groups]
    key_of = {index: key for key, index in enumerate(chain.from_iterable(members))}
    held = {key_of[index]: [extent.offset, extent.length] for index, extent in extents.items()}
    return {
        "state": {key: states[index] for index, key in key_of.items() if states.get(index)},
        "param_groups": [
            group | {"params": [key_of[index] for index in indices]}
            for group, indices in zip(groups, members, strict=True)
        ],
        "gradslab": {"version": FORMAT_VERSION, "extents": held} | shared,
    }


def unpack(
    state_dict: dict[str, Any],
) -> tuple[list[tuple[dict[str, Any], list[int] | None]], dict[str, Any]]:
    """Each parameter's state, with its offset and length if it is a shard; and the values that all share."""
    shared = state_dict.get("gradslab", {})
    if shared.get("version", 0) > FORMAT_VERSION:
        raise UsageError("This optimizer state was saved by a newer gradslab. Upgrade to load it.")
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    return [(state_dict["state"].get(key, {}), shared.get("extents", {}).get(key)) for key in keys], shared


def check_fits(name: str, state: State, wanted: Extent, sharded: bool) -> None:
    for key, value in state.items():
        if isinstance(value, Shard) and not covers(value.extent, wanted):
            raise other_shard_error(name)
        if sharded and torch.is_tensor(value) and value.dim():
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


def gather_states(gradients: ShardedGradients, states: dict[int, State]) -> dict[int, dict[str, Any]]:
    """Whole state tensors on every rank's CPU. Called by all ranks together."""

    def describe(value: Any) -> dict[str, Any]:
        tensor = value.data if isinstance(value, Shard) else value
        if not torch.is_tensor(tensor):
            return {"plain": value}
        scalar = {} if isinstance(value, Shard) else {"scalar": tensor.item()}
        return scalar | {"dtype": dtype_name(tensor.dtype)}

    rows = gradients.gather_json([(i, {k: describe(v) for k, v in s.items()}) for i, s in states.items()])
    whole: dict[int, dict[str, Any]] = {}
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
        parts = {index: states[index][key].data for index in indices if index in states}
        for index, tensor in gradients.gather_whole(parts, indices, getattr(torch, dtype)).items():
            whole[index][key] = tensor
    return whole
