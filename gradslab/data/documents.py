"""The documents of an input file: each record of JSON, each row of a table, or the whole of a text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from gradslab.data.columnar import read_columnar
from gradslab.data.delimited import read_delimited
from gradslab.data.records import TWICE, read_records
from gradslab.data.textfile import ReadOptions, read_text
from gradslab.errors import UsageError

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".xz", ".zst", ".zstd", ".bz2")
HEAD_CHARACTERS = 1 << 12
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
KINDS = {type(None): "null", bool: "true or false", str: "a string", list: "a list", bytes: "bytes"}


class Document(NamedTuple):
    where: str
    fields: tuple[Sequence[Iterable[str]], ...]  # for each key its sequences, each as blocks of text


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    """A text file's blocks are read as they are used, so use each document before taking the next."""
    kind = FORMATS.get(suffix_of(path), "text") if options.format == "auto" else options.format
    if kind == "csv" and options.version == 1:
        options.notify(f"{path} is read as one document, as it was when this run began.")
        kind = "text"
    if kind in ("parquet", "arrow"):
        return _documents(f"{path}, row", read_columnar(path, kind, options), options)
    blocks = read_text(path, options)
    head = next(blocks, "")
    if len(head) < HEAD_CHARACTERS:  # the last line's end comes as a block of its own
        head += next(blocks, "")
    if kind == "json" or (options.format == "auto" and STARTS_LIKE_JSON.match(head)):
        return _documents(f"{path}, line", read_records(path, chain([head], blocks)), options)
    if kind in ("csv", "tsv"):
        return _documents(f"{path}, row", read_delimited(path, head, blocks, options), options)
    if options.format == "auto" and options.version > 1:
        _check_plain(path, head, options)
    if len(options.keys) > 1:
        raise UsageError(f"{path} is plain text, which has no fields for several --json-keys.")
    return iter([Document(str(path), ([_without_final_blank_lines(chain([head], blocks))],))] if head else [])


def _check_plain(path: Path, head: str, options: ReadOptions) -> None:
    """Editors and spreadsheets save other things than plain text under the name .txt."""
    if head.startswith(("{\\rtf1", "%PDF-")):
        raise UsageError(f"{path} is a rich text document or a PDF. Save it as plain text.")
    lines, key = head[:HEAD_CHARACTERS].split("\n", 3)[:-1], options.keys[0]
    if len(lines) < 2:
        return
    cells = [cell.strip('"') for cell in re.split("[\t,;]", lines[0].casefold())]
    if key.casefold() in cells or all("\t" in line.strip() for line in lines):
        options.notify(
            f"{path} is read as one document, though its lines start like a table's. If it is a table, "
            f"rename it to .tsv or .csv, or use {options.command}--input-format csv."
        )


def _without_final_blank_lines(blocks: Iterator[str]) -> Iterator[str]:
    """Editors add and remove them unseen. Blank lines elsewhere are part of the text."""
    held: list[str] = []
    any_text = False
    for block in blocks:
        if text := block.rstrip(" \t\n"):
            yield from (*held, text)
            held, any_text = [], True
        held.append(block[len(text) :])
    if any_text:
        yield "".join(held).partition("\n")[0] + "\n"


def _documents(place: str, records: Iterator[tuple[int, Any]], options: ReadOptions) -> Iterator[Document]:
    for number, record in records:
        where = f"{place} {number}"
        yield Document(where, tuple([_field(record, key, where, options) for key in options.keys]))


def _field(record: Any, key: str, where: str, options: ReadOptions) -> list[list[str]]:
    if not isinstance(record, dict):
        raise UsageError(f'{where}: the record is {_kind(record)}. Write each as {{"{key}": "..."}}.')
    value = record.get(key)
    if value is None and options.skip_missing:
        return []
    if value is None:
        others = ", ".join(json.dumps(name, ensure_ascii=False) for name in list(record)[:8]) or "none"
        cause = "is null." if key in record else f"is missing (the fields are {others})."
        rename = "" if key in record else "--json-keys names another field, and "
        raise UsageError(
            f'{where}: the field "{key}" {cause} {options.command}{rename}--skip-missing-text passes over '
            "such records."
        )
    if value is TWICE:
        raise UsageError(f'{where}: the field "{key}" is given twice, with different values. Keep one.')
    return [[_checked(text, key, where)] for text in (value if isinstance(value, list) else [value])]


def _checked(text: Any, key: str, where: str) -> str:
    if not isinstance(text, str):
        raise UsageError(
            f'{where}: the field "{key}" holds {_kind(text)}. Make it a string or a list of them.'
        )
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(
                f'{where}: the field "{key}" holds \\u{ord(text[error.start]):04x}, half of a surrogate '
                "pair, which is no character. Remove it or restore its other half."
            ) from None
    return text


def _kind(value: Any) -> str:
    other = "a number" if isinstance(value, Number) else f"a {type(value).__name__}"
    return KINDS.get(type(value), "an object" if isinstance(value, dict) else other)
