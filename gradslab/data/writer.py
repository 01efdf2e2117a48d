"""Writes Megatron's indexed datasets, byte for byte, in constant memory."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from gradslab.data.indexed import DTYPES, HEADER, MAGIC, IndexedDataset
from gradslab.data.provenance import SUFFIX, TokenizerRecord
from gradslab.errors import UsageError

MAX_SEQUENCE_TOKENS = 2**31 - 1  # the index stores lengths as int32
BLOCK_BYTES = 1 << 20


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedWriter:
    """A context manager: the files appear when the block ends without an error, and not otherwise."""

    def __init__(
        self, prefix: str | os.PathLike[str], dtype: DTypeLike, record: TokenizerRecord | None = None
    ) -> None:
        self.prefix = os.fspath(prefix)
        self.dtype = np.dtype(dtype)
        codes = [code for code, name in DTYPES.items() if np.dtype(name) == self.dtype]
        if not codes:
            raise UsageError(f"An indexed dataset cannot hold {self.dtype} ids. Use uint16 or int32.")
        self._code = codes[0]
        self._record = record
        self._modes = bytearray()
        self.sequences = self.documents = self.empty_documents = self.tokens = 0
        self._open_tokens = self._last_boundary = 0

    def __enter__(self) -> "IndexedWriter":
        folder = Path(self.prefix + ".bin").parent
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._bin = self._open_partial(stack, ".bin")
            self._idx = self._open_partial(stack, ".idx")
            self._record_file = self._open_partial(stack, SUFFIX)
            self._boundaries = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._cleanup = stack.pop_all()
        self._idx.write(bytes(HEADER.size))
        self._boundaries.write(bytes(8))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if error_type is None:
                self.finish()
                self._publish()

    def add_document(self, *sequences: Sequence[int] | np.ndarray) -> None:
        for ids in sequences:
            self.extend(ids)
            self.end_sequence()
        self.end_document()

    def add_dataset(self, dataset: IndexedDataset, with_modes: bool = False) -> None:
        """Appends a dataset of the same dtype as it is, with its empty sequences and documents."""
        with open(dataset.name + ".bin", "rb") as ids:
            size = dataset.tokens * self.dtype.itemsize
            for start in range(0, size, BLOCK_BYTES):
                self._bin.write(ids.read(min(BLOCK_BYTES, size - start)))
        self._idx.write(dataset.lengths.data)
        ends = dataset.document_boundaries[1:]
        if len(dataset) > (ends[-1] if len(ends) else 0):  # its last document would run into the next dataset
            ends = np.append(ends, len(dataset))
        self._boundaries.write((self.sequences + ends).astype("<i8").data)
        if with_modes:
            self._modes += dataset.modes.data
        self.tokens += dataset.tokens
        self.documents += len(ends)
        self.sequences = self._last_boundary = self.sequences + len(dataset)

    def extend(self, ids: Sequence[int] | np.ndarray) -> None:
        """Adds ids to the open sequence."""
        given = np.asarray(ids)
        stored = np.ascontiguousarray(given, self.dtype)
        if given.dtype != self.dtype and not np.array_equal(given, stored):
            raise UsageError(f"Ids from {given.min()} to {given.max()} do not fit {self.dtype}. Use int32.")
        self._open_tokens += stored.size
        if self._open_tokens > MAX_SEQUENCE_TOKENS:
            raise UsageError(
                f"Document {self.documents + 1} has more than {MAX_SEQUENCE_TOKENS:,} tokens, the most that "
                "an index can record. Cut it into several files or records."
            )
        self._bin.write(stored.data)

    def end_sequence(self) -> None:
        """A sequence with no tokens is left out, as in Megatron."""
        if self._open_tokens:
            self._idx.write(self._open_tokens.to_bytes(4, "little"))
            self.sequences += 1
            self.tokens += self._open_tokens
            self._open_tokens = 0

    def end_document(self) -> None:
        self.end_sequence()
        self._boundaries.write(self.sequences.to_bytes(8, "little"))
        self.documents += 1
        self.empty_documents += self.sequences == self._last_boundary
        self._last_boundary = self.sequences

    def finish(self) -> None:
        """Completes the files under their temporary names, so that several outputs can appear together."""
        if self._idx.closed:
            return
        if self._open_tokens:
            self.end_document()
        for offsets in self._offset_blocks():
            self._idx.seek(0, os.SEEK_END)
            self._idx.write(offsets.data)
        self._boundaries.seek(0)
        while block := self._boundaries.read(BLOCK_BYTES):
            self._idx.write(block)
        self._idx.write(self._modes)
        self._idx.seek(0)
        self._idx.write(HEADER.pack(MAGIC, 1, self._code, self.sequences, self.documents + 1))
        if self._record:
            self._bin.flush()
            self._idx.flush()
            self._record_file.write(self._record.to_bytes(self._bin.name, self._idx.name))
        for file in (self._bin, self._idx, self._record_file):
            file.flush()
            os.fsync(file.fileno())
            file.close()

    def _offset_blocks(self) -> Iterator[np.ndarray]:
        end = 0
        for start in range(0, 4 * self.sequences, BLOCK_BYTES):
            self._idx.seek(HEADER.size + start)
            lengths = np.frombuffer(self._idx.read(min(BLOCK_BYTES, 4 * self.sequences - start)), "<i4")
            sizes = lengths.astype(np.int64) * self.dtype.itemsize
            yield (end + np.cumsum(sizes) - sizes).astype("<i8")
            end += int(sizes.sum())

    def _publish(self) -> None:
        # Without its index a dataset does not open, so an old index or record can never meet the new ids.
        Path(self.prefix + ".idx").unlink(missing_ok=True)
        os.replace(self._bin.name, self.prefix + ".bin")
        if self._record:
            os.replace(self._record_file.name, self.prefix + SUFFIX)
        else:
            Path(self.prefix + SUFFIX).unlink(missing_ok=True)
        os.replace(self._idx.name, self.prefix + ".idx")

    def _open_partial(self, stack: ExitStack, suffix: str) -> IO[bytes]:
        final = Path(self.prefix + suffix)
        if final.is_dir():  # found now, and not after hours of work
            raise IsADirectoryError(errno.EISDIR, f"{final} is a folder")
        path = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
        file = path.open("x+b", buffering=BLOCK_BYTES)
        stack.callback(_discard, file, path)
        return file


def _discard(file: IO[bytes], path: Path) -> None:
    with suppress(OSError):  # closing flushes, which fails again on a full disk
        file.close()
    path.unlink(missing_ok=True)
