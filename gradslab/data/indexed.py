"""Reads Megatron's indexed datasets: PREFIX.bin holds the ids, PREFIX.idx says where each sequence lies."""

import mmap
import os
import struct
from collections.abc import Iterator

import numpy as np

from gradslab.data.corpus import Corpus, spread_probes
from gradslab.errors import UsageError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
FLOAT_CODES = (6, 7)
CHECK_BLOCK = 1 << 20
REMEDY = "Copy it again, or rebuild it with gradslab preprocess."


def map_file(path: str) -> np.ndarray:
    """The file's bytes, read-only. A plain array, since slicing np.memmap is several times slower."""
    if os.path.exists(path) and not os.path.isfile(path):  # opening a pipe would wait for ever
        raise UsageError(f"{path} is not a regular file. An indexed dataset is two ordinary files.")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                return np.empty(0, np.uint8)
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing. An indexed dataset needs both its .bin and its .idx.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


class IndexedDataset(Corpus):
    """Memory-mapped. The whole index is checked on opening, so that no later read can go astray."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.name = os.fspath(prefix)
        index = map_file(self.name + ".idx")
        self.dtype, sequences, boundaries = self._read_header(index)
        self.lengths = np.frombuffer(index, "<i4", sequences, HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", sequences, HEADER.size + 4 * sequences)
        self.document_boundaries = np.frombuffer(index, "<i8", boundaries, HEADER.size + 12 * sequences)
        self.modes = index[HEADER.size + 12 * sequences + 8 * boundaries :]  # empty unless multimodal
        self.tokens = self._check_sequences()
        self._check_boundaries()
        data = map_file(self.name + ".bin")
        needed = self.tokens * self.dtype.itemsize
        if len(data) < needed:
            raise UsageError(
                f"{self.name}.bin is truncated: it has {len(data):,} bytes and its index describes "
                f"{needed:,}. {REMEDY}"
            )
        self._ids = data[:needed].view(self.dtype)
        self.warning = self._explain_surplus(len(data) - needed)

    def __getitem__(self, sequence: int) -> np.ndarray:
        start = int(self._offsets[sequence]) // self.dtype.itemsize
        return self._ids[start : start + int(self.lengths[sequence])]

    def probes(self) -> Iterator[np.ndarray]:
        return spread_probes(self._ids)

    def _damaged(self, cause: str) -> UsageError:
        return UsageError(f"{self.name}.idx is damaged: {cause}. {REMEDY}")

    def _read_header(self, index: np.ndarray) -> tuple[np.dtype, int, int]:
        head = index[: HEADER.size].tobytes()
        self._check_magic(head)
        if len(head) < HEADER.size:
            raise self._damaged(f"it has {len(head)} bytes, less than a header")
        _, version, code, sequences, boundaries = HEADER.unpack(head)
        if version != 1:
            raise self._damaged(f"its version is {version}, and only version 1 exists")
        if code not in DTYPES:
            kind = "floating-point numbers" if code in FLOAT_CODES else "no known type"
            raise self._damaged(f"its dtype code {code} stands for {kind}, not token ids")
        size = HEADER.size + 12 * sequences + 8 * boundaries
        if len(index) not in (size, size + sequences):  # multimodal data adds a byte a sequence
            raise self._damaged(
                f"its header counts {sequences:,} sequences and {boundaries:,} document boundaries, which "
                f"take {size:,} bytes, but the file has {len(index):,}"
            )
        return np.dtype(DTYPES[code]), sequences, boundaries

    def _check_magic(self, head: bytes) -> None:
        if head.startswith(b"TNTIDX\0\0"):
            raise UsageError(
                f"{self.name}.idx is in Megatron's old lazy/cached format (TNTIDX). Only the mmap format is "
                "read: rebuild it with gradslab preprocess, or with Megatron's --dataset-impl mmap."
            )
        if head.startswith(b"version https://git-lfs"):
            raise UsageError(f"{self.name}.idx is a Git LFS pointer. Fetch the data with: git lfs pull")
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise self._damaged("it does not start with MMIDIDX, so it may not be a Megatron index at all")

    def _check_sequences(self) -> int:
        """Sequences lie back to back, so lengths and offsets vouch for each other. Returns the tokens."""
        tokens = 0
        for first in range(0, len(self), CHECK_BLOCK):
            lengths = self.lengths[first : first + CHECK_BLOCK].astype(np.int64)
            if lengths.min() < 0:
                raise self._damaged(f"sequence {first + lengths.argmin()} has length {lengths.min()}")
            ends = tokens + np.cumsum(lengths)
            expected = (ends - lengths) * self.dtype.itemsize
            wrong = np.flatnonzero(self._offsets[first : first + CHECK_BLOCK] != expected)
            if len(wrong):
                raise self._damaged(
                    f"sequence {first + wrong[0]} starts at byte {self._offsets[first + wrong[0]]:,}, but "
                    f"those before it end at byte {expected[wrong[0]]:,}"
                )
            tokens = int(ends[-1])
        return tokens

    def _check_boundaries(self) -> None:
        # The last need not be N: some writers never end a document, and training does not use them.
        for first in range(0, len(self.document_boundaries), CHECK_BLOCK):
            block = self.document_boundaries[first : first + CHECK_BLOCK + 1]
            if block[0] < 0 or block[-1] > len(self) or (block[1:] < block[:-1]).any():
                raise self._damaged(f"its document boundaries do not rise from 0 to {len(self)}")

    def _explain_surplus(self, surplus: int) -> str | None:
        if surplus == 0:
            return None
        documents = np.count_nonzero(np.diff(self.document_boundaries))
        if surplus == documents * self.dtype.itemsize:
            return (
                f"{self.name}.bin has one token per document more than its index counts: Megatron 23.06's "
                "--append-eod wrote such files. It is read as Megatron reads it, with document ends out of "
                "place. Rebuild it with gradslab preprocess to repair it."
            )
        return (
            f"{self.name}.bin has {surplus:,} bytes more than its index describes. They are not read; "
            "check that the two files belong together."
        )
