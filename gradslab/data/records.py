"""The records of JSON Lines, of a JSON array, or of indented objects one after another."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gradslab.data.textfile import MAX_RECORD_CHARACTERS
from gradslab.errors import UsageError
from gradslab.optional import require

Records = Iterator[tuple[int, Any]]
TWICE = object()  # the value of a key that is given twice: JSON does not say which one counts
HALF_PAIR = re.compile(r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])")
DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read_records(path: Path, head: str, rest: Iterable[str]) -> Records:
    """Each record, with the line on which it starts."""
    if head.lstrip().startswith("["):  # an array may be one line of any length
        yield from _streamed(path, _lines(path, chain([head], rest), '"'))
        return
    # Python's own parser takes the NaN that Python writes, and is what Megatron reads lines with.
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    lines = _lines(path, chain([head], rest), "\n")
    for number, line in lines:
        if text := line.strip():
            try:
                value, end = decode(text)
            except (ValueError, RecursionError):
                end = 0
            if end < len(text) or isinstance(value, list):  # not one record to a line
                yield from _streamed(path, chain([(number, line)], lines))
            else:
                yield number, value


class _Object(dict):
    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value if self.get(key, value) == value else TWICE)


def _object(pairs: list[tuple[str, Any]]) -> dict:
    record = dict(pairs)
    if len(record) < len(pairs):
        record.update({key: TWICE for key, value in pairs if value != record[key]})
    return record


def _lines(path: Path, blocks: Iterable[str], cut_after: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that spans blocks is cut only after `cut_after`."""
    number, held = 1, ""
    for block in blocks:
        before, found, after = block.rpartition(cut_after)
        if found:
            lines, held = (held + before + found).split("\n"), ""
            yield from enumerate(lines, number)
            number += len(lines) - 1
        held += after
        _check_size(path, number, len(held))
    yield from enumerate(held.split("\n"), number)


def _streamed(path: Path, lines: Iterator[tuple[int, str]]) -> Records:
    """ijson is fed line by line, so that a message can name the line."""
    ijson = require("ijson", f"{path}, which does not hold one valid JSON record to a line,")
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    depth = size = start = previous = 0
    fed = ""
    try:
        for number, line in lines:
            if not line:
                continue
            fed, size, previous = line if number == previous else "\n" + line, size + len(line), number
            if HALF_PAIR.search(line) and HALF_PAIR.search(line.replace("\\\\", "_")):
                raise ValueError("half of a surrogate pair")  # ijson would make it a question mark
            parser.send(fed.encode())
            for event, value in events:
                if depth == 0:
                    if event.endswith("_array"):  # the array that holds the records
                        continue
                    builder, start, size = ijson.ObjectBuilder(_Object), number, 0
                builder.event(event, value)
                depth += DEPTH_CHANGE.get(event, 0)
                if depth == 0:
                    yield start, builder.value
            events.clear()
            _check_size(path, start, size if depth else 0)
        parser.send(b"\n")
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = "half of a surrogate pair" if isinstance(error, UnicodeError) else str(error).split("\n")[0]
        raise UsageError(
            f"{path}, line {start if depth else previous}: not valid JSON ({cause.rstrip('.')}) on line "
            f"{previous}, in {fed.strip()[:60]!r}. Repair the record. If the file is plain text, use "
            "gradslab preprocess --input-format text."
        ) from None


def _check_size(path: Path, line: int, characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UsageError(
            f"{path}, line {line}: a record has more than {MAX_RECORD_CHARACTERS:,} characters. Cut it into "
            "several, or save it as a plain text file."
        )
