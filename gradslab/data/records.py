"""Streams JSON values from JSON Lines, a JSON array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradslab.errors import UsageError

MAX_RECORD_CHARACTERS = 1 << 27
NOT_SPACE = re.compile(r"\S")


def read_records(path: Path, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each record, with the line on which it starts."""
    stream = _Stream(path, blocks)
    while first := stream.peek():
        if first == "[":
            yield from _array_items(stream)
        else:
            yield stream.line, stream.value()


def _array_items(stream: "_Stream") -> Iterator[tuple[int, Any]]:
    stream.skip()
    while (first := stream.peek()) != "]":
        if not first:
            raise stream.error("the file ends inside a JSON array, so it is cut short")
        yield stream.line, stream.value()
        if stream.peek() == ",":
            stream.skip()
        elif stream.peek() not in ("]", ""):
            raise stream.error("a comma is missing between the items of a JSON array")
    stream.skip()


class _Repeated(dict):
    """An object that names some keys twice. JSON does not say which value counts."""

    repeated: frozenset[str]


def repeated_keys(record: dict) -> frozenset[str]:
    return record.repeated if isinstance(record, _Repeated) else frozenset()


def _object(pairs: list[tuple[str, Any]]) -> dict:
    record = dict(pairs)
    if len(record) == len(pairs):
        return record
    marked = _Repeated(record)
    marked.repeated = frozenset(key for key, value in pairs if value != record[key])
    return marked


class _Stream:
    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self.line = 1
        self._path, self._blocks = path, blocks
        self._text, self._at = "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode

    def peek(self) -> str:
        """Moves to the next character that is not white space and returns it; nothing at the end."""
        while not (found := NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an error before a line feed is not for want of more text.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self.error("a record is nested too deeply or holds too long a number") from None
            else:
                if end - self._at > MAX_RECORD_CHARACTERS:
                    raise self._too_long()
                self._move(end)
                return value

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self._path}, line {self.line}: {cause}.")

    def _too_long(self) -> UsageError:
        return self.error(
            f"a record has more than {MAX_RECORD_CHARACTERS:,} characters. Cut it into several, or save it "
            "as a plain text file"
        )

    def _invalid(self, error: json.JSONDecodeError) -> UsageError:
        lines_on = self._text.count("\n", self._at, error.pos)
        place = f" on line {self.line + lines_on}" if lines_on else ""
        near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        if self._text[error.pos : error.pos + 1] == "\n":
            cause = "the line ends inside a string"
        return self.error(
            f"not valid JSON: {cause}{place}, near {near!r}. Repair the record. If the file is plain text, "
            "use gradslab preprocess --input-format text"
        )

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that parsing a long record again stays linear."""
        unread = self._text[self._at :]
        if len(unread) > MAX_RECORD_CHARACTERS:
            raise self._too_long()
        more: list[str] = []
        wanted = min(len(unread), MAX_RECORD_CHARACTERS - len(unread))
        while wanted >= 0 and (block := next(self._blocks, "")):
            more.append(block)
            wanted -= len(block)
        if more:
            self._text, self._at = "".join([unread, *more]), 0
        return bool(more)
