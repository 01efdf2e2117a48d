"""What the resolvers share."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from gradslab.errors import UsageError
from gradslab.trainer.config.flags import Flags

Notify = Callable[[str], None]
Config = TypeVar("Config")


def fill(config_class: Callable[..., Config], flags: Flags, **resolved: Any) -> Config:
    """A config whose fields come from the settings of the same name, unless they are `resolved`."""
    names = [field.name for field in fields(config_class)]  # type: ignore[arg-type]
    return config_class(**{name: getattr(flags, name) for name in names if name not in resolved}, **resolved)


def at_most_one(flags: Flags, *keys: str) -> None:
    given = [flags.spellings[key] for key in keys if flags.given.get(key)]
    if len(given) > 1:
        raise UsageError(f"{' and '.join(given)} exclude each other. Keep one.")
