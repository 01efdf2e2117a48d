"""Streams a file as text, whatever its compression, byte-order mark and line ends. It never guesses."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from gradslab.errors import UsageError
from gradslab.optional import require

BLOCK_BYTES = 1 << 18
ZSTD_FEED_BYTES = 1 << 10  # small, because the library puts no bound on what one call returns
MARKS = (  # UTF-32 first: its little-endian mark starts like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (b"\x841\x953", "gb18030"),
)
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as text",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines",
    b"ARROW1\0": "an Arrow file. Convert it to JSON Lines",
    b"%PDF-": "a PDF. Extract its text",
    b"{\\rtf1": "a rich text document. Save it as plain text",
    b"MMIDIDX\0": "a Megatron index, which is already tokenized",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with: git lfs pull",
}


def read_text(
    path: Path, encoding: str | None, command: str, progress: Callable[[int], object]
) -> Iterator[str]:
    """Blocks of text in which every line ends with a line feed. `progress` is told of the bytes read."""
    decoder = None
    for block in _read_bytes(path, progress):
        decoder = decoder or _Decoder(path, block, encoding, command)
        if text := decoder.decode(block):
            yield text
    if decoder and (text := decoder.decode(b"")):
        yield text


def _read_bytes(path: Path, progress: Callable[[int], object]) -> Iterator[bytes]:
    try:
        with open(path, "rb") as raw:
            done = 0
            for block in _decompress(raw):
                progress(raw.tell() - done)
                done = raw.tell()
                yield block
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        raise UsageError(f"{path} is a truncated or damaged archive ({error}). Copy it again.") from None


def _decompress(raw: io.BufferedReader) -> Iterator[bytes]:
    head = raw.peek(10)[:10]
    stream: io.BufferedIOBase = raw
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return _unzstd(raw)
    if head.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif head.startswith(b"\xfd7zXZ\0"):
        stream = lzma.LZMAFile(raw)  # noqa: SIM115 (the caller closes the file beneath)
    elif head.startswith(b"BZh") and head[4:] == b"1AY&SY":
        stream = bz2.BZ2File(raw)
    return iter(lambda: stream.read(BLOCK_BYTES), b"")


def _unzstd(raw: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, because the library's stream reader takes a truncated file for a shorter one."""
    zstandard = require("zstandard", "Reading .zst files")
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame, data, out = None, b"", bytearray()
    while data := data or raw.read(ZSTD_FEED_BYTES):
        frame = frame or decompressor.decompressobj()
        try:
            out += frame.decompress(data)
        except zstandard.ZstdError as error:
            raise EOFError(error) from None
        frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        while len(out) >= BLOCK_BYTES:
            yield bytes(out[:BLOCK_BYTES])
            del out[:BLOCK_BYTES]
    if frame:
        raise EOFError("it ends inside a frame")
    if out:
        yield bytes(out)


class _Decoder:
    def __init__(self, path: Path, head: bytes, encoding: str | None, command: str) -> None:
        self._path, self._command = path, command
        for magic, kind in NOT_TEXT.items():
            if head.startswith(magic):
                raise UsageError(f"{path} is {kind}.")
        if head[257:263] in (b"ustar\0", b"ustar "):
            raise UsageError(f"{path} is a tar archive. Unpack it and give the folder.")
        marked = next((name for mark, name in MARKS if head.startswith(mark)), None)
        self._encoding = marked or encoding or "utf-8"
        self._characters = codecs.getincrementaldecoder(self._encoding)()
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line = 1
        self._last = "\n"
        self._unconfirmed = not self._encoding.startswith("utf-")

    def decode(self, block: bytes) -> str:
        """An empty block ends the file."""
        if self._unconfirmed and not block.isascii():
            self._unconfirmed = False
            self._refuse_utf8(block)
        state = self._characters.getstate()
        try:
            text = self._newlines.decode(self._characters.decode(block, not block), not block)
        except UnicodeError as error:
            raise self._undecodable(error, state[0] + block) from None
        if "\0" in text:
            line = self._line + text.count("\n", 0, text.index("\0"))
            raise UsageError(
                f"{self._path}, line {line}: a NUL character, which text does not hold. Remove it if it is a "
                f"stray. For UTF-16 without a byte-order mark, use "
                f"{self._command}--encoding {_wide_encoding(block)}."
            )
        if "\ufeff" in text:  # joining files with cat leaves their marks at the starts of lines
            text = (self._last + text).replace("\n\ufeff", "\n")[1:]
        self._line += text.count("\n")
        self._last = text[-1:] or self._last
        return text + "\n" if not block and self._last != "\n" else text

    def _refuse_utf8(self, block: bytes) -> None:
        """Older encodings accept almost any bytes, while other text is almost never valid UTF-8."""
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(block)
        except UnicodeDecodeError:
            return
        if not text.isascii():
            raise UsageError(
                f"{self._path} is valid UTF-8, which --encoding {self._encoding} would garble. Leave the "
                "flag out for it, or convert the other files to UTF-8."
            )

    def _undecodable(self, error: UnicodeError, data: bytes) -> UsageError:
        start = getattr(error, "start", 0)
        before = self._newlines.decode(data[:start].decode(self._encoding, "replace"), True)
        line = self._line + before.count("\n")
        problem = (
            f"{self._path}, line {line}: byte 0x{data[start]:02x} is not valid {self._encoding.upper()}."
        )
        if self._encoding != "utf-8" or not before.isascii() or "end of data" in str(error):
            advice = (
                "The file is cut short, damaged there, or mixes encodings. Repair it, or name its encoding"
            )
            return UsageError(f"{problem} {advice} with {self._command}--encoding.")
        guesses = f"{_wide_encoding(data)}" if b"\0" in data else "gb18030 (Chinese, GBK) or cp1252 (Western)"
        return UsageError(
            f"{problem} Save the file as UTF-8, or name its encoding with {self._command}--encoding, "
            f"such as {guesses}."
        )


def _wide_encoding(data: bytes) -> str:
    return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
