"""Values on a command line. Each parser is an argparse `type`, and refuses what no command could use."""

import difflib
import errno
import math
import os
import re
import stat
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from gradslab.errors import UsageError

Parse = Callable[[str], Any]

_FLOAT32_MAX = 3.4e38


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.removeprefix('argument ')}. `{self.prog} --help` lists the flags.")


def number(
    expected: str, accept: Callable[[float], bool], most: float = _FLOAT32_MAX, whole: bool = False
) -> Parse:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or not accept(value) or (whole and not value.is_integer()):
            raise ArgumentTypeError(f"expected {expected}, not {text!r}")
        if value > most:
            raise ArgumentTypeError(f"{text} is too large; the most is {most:,}")
        return int(value) if whole else value

    return parse


def count_to(most: int) -> Parse:
    return number("a whole number above 0", lambda value: value > 0, most, whole=True)


def positive_to(most: float) -> Parse:
    return number("a number above 0", lambda value: value > 0, most)


def capped(parse: Parse, most: float) -> Parse:
    """For a limit, where people write a huge number to mean none."""
    return lambda text: min(parse(text), most)


count = count_to(2**31 - 1)
"""Of things that are held at once, such as layers or the samples of a batch."""
length = count_to(10**18)
"""Of things that pass by, such as iterations or tokens."""
limit = capped(number("a whole number above 0", lambda value: value > 0, whole=True), 10**18)
"""An interval or a bound that need never be reached."""
processes = count_to(1024)
"""To start on one host."""
index = number("a whole number, 0 or more", lambda value: value >= 0, 10**18, whole=True)
seed = number("a whole number from 1 to 4294967295", lambda value: 0 < value < 2**32, whole=True)
positive = positive_to(_FLOAT32_MAX)
amount = number("a number, 0 or more", lambda value: value >= 0)
fraction = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
share = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)

_BAD_PATHS = {
    errno.ELOOP: "its symbolic links form a loop",
    errno.ENAMETOOLONG: "the name is too long",
    errno.ENOTDIR: "a part of it is a file, not a folder",
}


def _examine(text: str) -> tuple[str, int | None]:
    """The path with ~ expanded, and the mode of what it names, if anything."""
    if not text:
        raise ArgumentTypeError("the path is empty; is a shell variable unset?")
    expanded = os.path.expanduser(text)
    first = expanded.partition("/")[0]
    if first.startswith("~") and not os.path.lexists(first):
        raise ArgumentTypeError(f"{text} starts at the home of {first[1:]!r}, and there is no such user")
    shown = text if len(text) < 200 else f"{text[:60]}..."
    try:
        return expanded, os.stat(expanded).st_mode
    except ValueError:
        raise ArgumentTypeError(f"{shown!r} cannot be a path") from None
    except OSError as error:
        # Below a missing folder, stat gives up before it sees a long name.
        too_long = any(len(os.fsencode(part)) > 255 for part in expanded.split("/"))
        if reason := _BAD_PATHS.get(errno.ENAMETOOLONG if too_long else error.errno or 0):
            raise ArgumentTypeError(f"cannot use {shown}: {reason}") from None
        return expanded, None


def stream(text: str) -> str:
    """A path that may also be a pipe or a device, such as /dev/null."""
    return _examine(text)[0]


def path(text: str) -> str:
    """A file, a folder, or a name that need not exist."""
    expanded, mode = _examine(text)
    if mode is not None and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ArgumentTypeError(f"{text} is a pipe, a socket or a device; give an ordinary file or folder")
    return expanded


def folder(text: str) -> str:
    """A folder, which need not exist yet."""
    expanded, mode = _examine(text)
    if mode is not None and not stat.S_ISDIR(mode):
        raise ArgumentTypeError(f"{text} is not a folder")
    return expanded


def near_miss(typed: str, known: Iterable[str]) -> str | None:
    """The name that `typed` is a slip for: one letter off, or two in a long name, and with its digits."""
    for name in difflib.get_close_matches(typed, known, cutoff=0.7):
        edits = difflib.SequenceMatcher(None, typed, name).get_opcodes()
        changed = sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in edits if tag != "equal")
        allowed = 2 if len(name) >= 16 or sorted(typed) == sorted(name) else 1
        if changed <= allowed and re.findall(r"\d", typed) == re.findall(r"\d", name):
            return name
    return None
