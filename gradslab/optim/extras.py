"""What a `state_dict` has beyond torch's form, on its way through torch.distributed.checkpoint.

`get_state_dict` keeps only the state and the groups, so the rest travels in the first group. A load fills
only the entries that it is given. It puts what is no tensor under the key as a string, so "0" beside 0.
"""

from collections.abc import Mapping
from typing import Any

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.optim.groups import CLASS
from gradslab.optim.state import EXTENTS
from gradslab.shards import CLASS_NAME, MASTER

_OURS, _KEYS = "gradslab", "state_keys"
LAYOUT = ("version", _KEYS, *EXTENTS)
"""The entries that describe the `state_dict` itself, and are no state."""
_HELD, _LEFT_OUT = 0, 1


def note_keys(packed: dict[str, Any], held: list[list[str]], left_out: list[list[Any]]) -> None:
    """For each averaged parameter: the state that all ranks list, and the keys that only its owner does."""
    packed[_OURS][_KEYS] = {_HELD: held, _LEFT_OUT: left_out}


def completed(entry: Mapping[Any, Any], shared: Mapping[str, Any], number: int, name: str) -> dict[Any, Any]:
    """A parameter's state with the keys that were left out. Raises if a load has passed over some of it."""
    notes = shared.get(_KEYS, {})
    saved, left_out = (notes.get(key, ())[number : number + 1] for key in (str(_HELD), _LEFT_OUT))
    if saved and (lost := sorted(set(saved[0]) - {MASTER, *map(str, entry)})):
        raise UsageError(
            f"The checkpoint holds {' and '.join(lost)} of {name}, which this optimizer did not have yet, so "
            "torch.distributed.checkpoint has not read that. Load into a new optimizer, through "
            "get_state_dict() and set_state_dict() or by passing the optimizer itself."
        )
    return (dict.fromkeys(left_out[0]) if left_out and entry else {}) | dict(entry)


def stow(packed: dict[str, Any], live: list[dict[str, Any]], options: Any) -> None:
    """For `get_state_dict`. Adds nothing that it need not, since a stock optimizer's file would lack it."""
    kept = {key: value for key, value in packed[_OURS].items() if key not in LAYOUT}
    if kept and options.flatten_optimizer_state_dict:
        raise UsageError(
            "With flatten_optimizer_state_dict, set_state_dict() would drop the loss scale and whatever else "
            "belongs to the optimizer as a whole. Leave that option out."
        )
    has_masters = any(MASTER in state for state in packed["state"].values())
    if (kept or has_masters) and _KEYS in packed[_OURS]:  # after a skipped step, they are all the state
        kept[_KEYS] = packed[_OURS][_KEYS]
    if options.full_state_dict:  # broadcast_from_rank0 would scramble any other memory order
        packed["state"] = _torch.map_tensors(lambda tensor: tensor.contiguous(), packed["state"])
    for group, own in zip(packed["param_groups"], live, strict=True):
        group.pop(CLASS_NAME, None)
        if options.flatten_optimizer_state_dict and CLASS in own:  # it looks for each key of the live group
            group.setdefault(CLASS, _OURS)
    if kept and not options.flatten_optimizer_state_dict:
        packed["param_groups"][0][_OURS] = kept


def _is_mark(key: str, value: Any) -> bool:
    return key == CLASS and isinstance(value, str) and value == _OURS


def unstowed(packed: Any) -> Any:
    """The inverse of `stow`. What is no `state_dict` is refused later."""
    groups = packed.get("param_groups") if isinstance(packed, Mapping) else None
    if not (isinstance(groups, list) and groups and all(isinstance(group, Mapping) for group in groups)):
        return packed
    plain = [{k: v for k, v in group.items() if k != _OURS and not _is_mark(k, v)} for group in groups]
    return {**packed, "param_groups": plain} | ({_OURS: groups[0][_OURS]} if _OURS in groups[0] else {})
