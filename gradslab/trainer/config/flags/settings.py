"""A parsed command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Flags:
    """Each setting is an attribute: the value given, else the default."""

    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The flag that gave each setting, as it was typed."""

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self.defaults:
            raise AttributeError(key)
        return self.given.get(key, self.defaults[key])

    def with_defaults(self, **defaults: Any) -> "Flags":
        return replace(self, defaults={**self.defaults, **defaults})

    def without(self, *keys: str) -> "Flags":
        return replace(self, given={key: value for key, value in self.given.items() if key not in keys})
