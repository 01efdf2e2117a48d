"""Matches a state dict's keys to a module's, whichever wrappers either had."""

from collections.abc import Collection, Iterable

from gradslab import _torch
from gradslab.errors import UsageError

_PREFIX = "module."


def _depth(keys: Iterable[str]) -> int:
    """The most `module.` prefixes that any key has."""
    rest = [key.removeprefix(_PREFIX) for key in keys if key.startswith(_PREFIX)]
    return 1 + _depth(rest) if rest else 0


def renamed_keys(given: Collection[str], own: Collection[str]) -> dict[str, str]:
    """The new names of the keys that need one. A submodule may itself be called `module`, so all keys gain
    or lose the same number of prefixes: that with which the most of them match."""
    own_by_plain = {_torch.plain_name(key): key for key in own}
    plain = {key: _torch.plain_name(key) for key in given}

    def shifted(shift: int) -> dict[str, str]:
        extra, missing = _PREFIX * shift, _PREFIX * -shift
        return {key: missing + name.removeprefix(extra) for key, name in plain.items()}

    shifts = sorted(range(-_depth(own_by_plain), _depth(plain.values()) + 1), key=abs)
    best = max(shifts, key=lambda shift: len(own_by_plain.keys() & shifted(shift).values()))
    names = {key: own_by_plain.get(name, name) for key, name in shifted(best).items()}
    if len(set(names.values())) < len(names):
        return {}  # the state holds a tensor under two spellings, and torch's own rules pick one
    return {key: name for key, name in names.items() if name != key}


def check_not_lost(prefix: str, own: Iterable[str], unexpected: list[str]) -> None:
    """A parent hands a child only the keys under its exact prefix, so those cannot be renamed here."""

    def bare(key: str) -> str:
        return ".".join(part for part in _torch.plain_name(key).split(".") if part != "module")

    wanted = {bare(prefix + key): prefix + key for key in own}
    if lost := next((key for key in unexpected if bare(key) in wanted), None):
        raise UsageError(
            f"The state has {lost} where this model has {wanted[bare(lost)]}, so none of the wrapped model's "
            "weights would be loaded. Call load_state_dict on the LocalDDP itself, or rename the keys."
        )
