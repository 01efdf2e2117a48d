"""The records of JSON Lines, of a JSON array, or of indented objects one after another.

Python's own parser reads each record, as in Megatron. The streaming parsers refuse the NaN that Python
writes, and turn half a surrogate pair into a question mark.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gradslab.data.textfile import MAX_RECORD_CHARACTERS
from gradslab.errors import UsageError

TWICE = object()  # the value of a key that is given twice: JSON does not say which one counts
RECORD_START = re.compile(r"[^\s,\[\]]|\Z")


def read_records(path: Path, blocks: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record, with the line on which it starts."""
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    held, line, arrays, unparsed = "", 1, 0, 0
    for block in chain(blocks, [None]):
        held, end = held + (block or ""), 0
        if block is not None and len(held) <= min(2 * unparsed, MAX_RECORD_CHARACTERS):
            continue  # parsing a long record again stays linear
        while True:
            start = RECORD_START.search(held, end).start()  # type: ignore[union-attr]
            gap = held[end:start]
            line, arrays = line + gap.count("\n"), arrays + gap.count("[") - gap.count("]")
            try:
                value, end = decode(held, start)
            except json.JSONDecodeError as error:
                # No token spans lines, so only an error on the last line can be for want of more text.
                if start == len(held) or (block is not None and held.find("\n", error.pos) < 0):
                    break
                raise _invalid(path, line, start, error) from None
            except (RecursionError, ValueError):
                raise UsageError(f"{path}, line {line}: nested too deeply, or too long a number.") from None
            yield line, value
            line += held.count("\n", start, end)
        held, unparsed = held[start:], len(held) - start
        if unparsed > MAX_RECORD_CHARACTERS:
            raise UsageError(
                f"{path}, line {line}: a record has more than {MAX_RECORD_CHARACTERS:,} characters. Cut it "
                "into several, or save it as a plain text file."
            )
    if arrays:
        raise UsageError(f"{path}, line {line - 1}: a JSON array lacks a bracket, so the file is cut short.")


def _object(pairs: list[tuple[str, Any]]) -> dict:
    record = dict(pairs)
    if len(record) < len(pairs):
        record.update({key: TWICE for key, value in pairs if value != record[key]})
    return record


def _invalid(path: Path, line: int, start: int, error: json.JSONDecodeError) -> UsageError:
    text, at = error.doc, error.pos
    cause = "the line ends inside a string" if text[at : at + 1] == "\n" else error.msg.removesuffix(" at")
    return UsageError(
        f"{path}, line {line}: not valid JSON ({cause}) on line {line + text.count(chr(10), start, at)}, "
        f"near {text[max(start, at - 30) : at + 30]!r}. Repair the record. If the file is plain text, use "
        "gradslab preprocess --input-format text."
    )
