"""Finds input files and reads their documents: a record of a JSON file, or the whole of a text file."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from gradslab.data.records import read_records, repeated_keys
from gradslab.data.textfile import read_text
from gradslab.errors import UsageError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
COMPRESSION_SUFFIXES = (".gz", ".xz", ".zst", ".zstd", ".bz2")
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
JSON_KINDS = {type(None): "null", bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class Document(NamedTuple):
    where: str
    fields: tuple[Sequence[Iterable[str]], ...]  # for each key its sequences, each as blocks of text


@dataclass(frozen=True)
class ReadOptions:
    keys: tuple[str, ...] = ("text",)
    encoding: str | None = None
    format: str = "auto"  # or "json" or "text"
    skip_missing: bool = False  # a null or missing field counts as empty, instead of being an error
    progress: Callable[[int], object] = lambda count: None
    command: str = ""  # what messages put before a flag of the preprocessing command


def find_files(paths: Sequence[str], notify: Callable[[str], None]) -> list[Path]:
    """Files as given, and the sorted contents of folders and patterns."""
    files: list[Path] = []
    for given in paths:
        matches = [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True))
        if not matches:
            raise UsageError(f"There is no {given}. Give a text or JSON Lines file, a folder or a pattern.")
        named = []
        for path in map(Path, matches):
            if not path.is_dir() and not path.is_file():
                raise UsageError(f"{path} is not a regular file. Save the input to a file first.")
            named += _folder_files(path, notify) if path.is_dir() else [path]
        files += dict.fromkeys(named)  # ** matches both a folder and its files
    return files


def _folder_files(folder: Path, notify: Callable[[str], None]) -> list[Path]:
    found = sorted(_walk(folder, ()))
    files = [path for path in found if _suffix(path) in JSON_SUFFIXES + TEXT_SUFFIXES]
    if any(_suffix(path) in JSON_SUFFIXES for path in files):  # a published data set, with its card
        files = [path for path in files if not path.name.lower().startswith(("readme", "license"))]
    if not files:
        index = next((path for path in found if path.suffix == ".idx"), None)
        remedy = (
            f"For an indexed dataset give its prefix: {index.with_suffix('')}" if index else "Name the files."
        )
        raise UsageError(f"{folder} has no {', '.join(JSON_SUFFIXES + TEXT_SUFFIXES)} files. {remedy}")
    if others := sorted(set(found) - set(files)):
        notify(f"{folder}: left out {len(others):,} of {len(found):,} files by name, such as {others[0]}.")
    return files


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        return
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    for path in entries:
        if path.is_dir():
            yield from _walk(path, (*ancestors, folder.resolve()))
        elif path.is_file():
            yield path
        elif not path.exists():
            raise UsageError(f"{path} is a link to a file that is missing. Restore or remove it.")


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    """A text file's blocks are read as they are used, so use each document before taking the next."""
    blocks = read_text(path, options.encoding, options.command, options.progress)
    head = next(blocks, "")
    blocks = chain([head] if head else [], blocks)
    by_look = _suffix(path) in JSON_SUFFIXES or STARTS_LIKE_JSON.match(head)
    if options.format == "json" or (options.format == "auto" and by_look):
        for line, record in read_records(path, blocks):
            where = f"{path}, line {line}"
            yield Document(where, tuple([_field(record, key, where, options) for key in options.keys]))
    elif len(options.keys) > 1:
        raise UsageError(f"{path} is plain text, which has no fields for several --json-keys.")
    elif head:
        yield Document(str(path), ([_without_final_blank_lines(blocks)],))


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
    if key in repeated_keys(record):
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
    return JSON_KINDS.get(type(value), "an object" if isinstance(value, dict) else "a number")
