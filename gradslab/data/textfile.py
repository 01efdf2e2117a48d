"""Streams a file as text, whatever its compression, byte-order mark and line ends. It never guesses."""

import codecs
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradslab.errors import UsageError
from gradslab.optional import require

BLOCK_CHARACTERS = 1 << 18
MAX_RECORD_CHARACTERS = 1 << 27
READERS_VERSION = 2
"""Raised when the same paths come to give other tokens. Version 1 knew neither tables nor splits."""

# Text holds no NUL, so one search finds both those and the bytes that do not decode.
codecs.register_error("gradslab.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ReadOptions:
    keys: tuple[str, ...] = ("text",)
    encoding: str | None = None
    format: str = "auto"
    skip_missing: bool = False  # a null or missing field counts as empty, instead of being an error
    literal_quotes: bool = False  # in CSV and TSV
    version: int = READERS_VERSION
    progress: Callable[[int], object] = lambda count: None  # told of the bytes read
    notify: Callable[[str], None] = lambda message: None
    command: str = ""  # what messages put before a flag of the preprocessing command


@contextmanager
def open_input(path: Path) -> Iterator[io.BufferedReader]:
    """What goes wrong while the file is being read becomes a message that names it."""
    try:
        # By descriptor, so that it has no name and xopen goes by the contents.
        with open(os.open(path, os.O_RDONLY), "rb") as raw:
            if raw.peek().startswith(b"version https://git-lfs"):
                raise UsageError(f"{path} is a Git LFS pointer. Fetch the data with: git lfs pull")
            yield raw
    except UsageError:
        raise
    except MemoryError:
        raise UsageError(
            f"{path} is damaged, or has a part that is too large for this host's memory."
        ) from None
    except Exception as error:  # the libraries' errors share no base
        if isinstance(error, OSError) and error.errno:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        raise UsageError(f"{path} is truncated or damaged ({error}). Copy it again.") from None


def read_text(path: Path, options: ReadOptions) -> Iterator[str]:
    """Blocks of text in which every line ends with a line feed."""
    with open_input(path) as raw, _decode(path, raw, options.encoding) as text:
        line, last, done = 1, "\n", 0
        unconfirmed = not text.encoding.startswith("utf")
        while block := text.read(BLOCK_CHARACTERS):
            if "\0" in block:
                raise UsageError(
                    f"{path}, line {line + block.count(chr(10), 0, block.index(chr(0)))}: not "
                    f"{text.encoding.upper()} text (a NUL, or a byte that does not decode). Repair it, save "
                    f"it as UTF-8, or name its encoding with {options.command}--encoding, such as gb18030 "
                    "(Chinese, GBK), cp1252 (Western) or utf-16-le. Unpack an archive, save a workbook as "
                    "CSV, and end a Parquet file's name with .parquet."
                )
            if unconfirmed and not block.isascii():
                unconfirmed = False
                _refuse_utf8(path, block, text.encoding)
            if "\ufeff" in block:  # joining files with cat leaves their marks at the starts of lines
                block = (last + block).replace("\n\ufeff", "\n")[1:]
            options.progress(raw.tell() - done)
            line, last, done = line + block.count("\n"), block[-1:] or last, raw.tell()
            yield block
        if last != "\n":
            yield "\n"


def _decode(path: Path, raw: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    # Plain UTF-8 needs no package, so that a checkout trains on it with nothing installed.
    if encoding or not _is_utf8(raw.peek()):
        purpose = f"{path}, which is compressed or not UTF-8,"
        named = "zst" if path.suffix in (".zst", ".zstd") else None  # xopen does not recognize pzstd's files
        raw = require("xopen", purpose).xopen(raw, "rb", threads=0, format=named)
        marks = require("charset_normalizer.utils", purpose, "charset-normalizer")
        encoding = marks.identify_sig_or_bom(raw.peek(4))[0] or encoding
    return io.TextIOWrapper(raw, codecs.lookup(encoding or "utf-8").name, "gradslab.nul")


def _is_utf8(start: bytes) -> bool:
    return "\0" not in codecs.utf_8_decode(start, "gradslab.nul")[0]


def _refuse_utf8(path: Path, block: str, encoding: str) -> None:
    """Older encodings accept almost any bytes, while other text is almost never valid UTF-8."""
    data = block.encode(encoding, "replace")
    if _is_utf8(data) and not codecs.utf_8_decode(data)[0].isascii():
        raise UsageError(
            f"{path} is valid UTF-8, which --encoding {encoding} would garble. Leave the flag out for it, "
            "or convert the other files to UTF-8."
        )
