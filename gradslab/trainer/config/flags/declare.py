"""What a flag declaration holds. The parser, `--help` and docs/flags.md are all made from these."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from typing import Any, Literal

from gradslab.arguments import Parse


@dataclass(frozen=True)
class Flag:
    names: tuple[str, ...]
    key: str
    """The setting that it writes. A switch and its opposite share one."""
    help: str
    """For a refused flag, the edit to make."""
    kind: Literal["core", "hint", "refuse"] = "core"
    parse: Parse | None = None
    """None for a switch."""
    default: Any = None
    sets: Any = True
    """The value that a switch writes."""
    nargs: int | str | None = None
    announce: bool = False
    """Megatron has no default here, so a run that leaves the flag out prints ours."""
    neutral: tuple[str, ...] = ()
    """Values at which a refused flag asks for nothing."""
    beside: str | None = None
    """A refused flag that only tunes the flag with this key, and is harmless unless that one is refused."""
    told: bool = False
    """A hint whose help is printed, since a user may be counting on the flag."""

    @property
    def name(self) -> str:
        return self.names[0]


def _spellings(names: str, key: str | None) -> tuple[tuple[str, ...], str]:
    spellings = tuple(names.split())
    return spellings, key or spellings[0][2:].replace("-", "_").lower()


def option(names: str, parse: Parse, default: Any, help: str, key: str | None = None, **more: Any) -> Flag:
    return Flag(*_spellings(names, key), help, parse=parse, default=default, **more)


def switch(names: str, help: str, key: str | None = None, sets: Any = True, default: Any = False) -> Flag:
    return Flag(*_spellings(names, key), help, default=default, sets=sets)


def switch_off(names: str, key: str, help: str, default: bool | None = True) -> Flag:
    return switch(names, help, key, sets=False, default=default)


def hint(names: str, help: str, told: bool = False) -> Flag:
    return Flag(*_spellings(names, None), help, kind="hint", parse=str, nargs="*", told=told)


def refuse(names: str, edit: str, *neutral: str, beside: str | None = None) -> Flag:
    return Flag(*_spellings(names, None), edit, "refuse", str, nargs="*", neutral=neutral, beside=beside)


class OneOf:
    """Parses one of some words, in any case. `others` maps further spellings to them."""

    def __init__(self, *words: str, **others: str) -> None:
        self.words = words
        self._by_spelling = {word.lower(): word for word in words} | others

    def __call__(self, text: str) -> str:
        if text.lower() not in self._by_spelling:
            raise ArgumentTypeError(f"{text!r} is not supported; use one of {', '.join(self.words)}")
        return self._by_spelling[text.lower()]
