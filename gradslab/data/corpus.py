"""A corpus is a numbered list of token sequences. GPT training treats each sequence as a document."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradslab.errors import UsageError

WHOLE_PROBE_TOKENS = 1 << 24
PROBES = 64
PROBE_TOKENS = 2048


class Corpus(ABC):
    name: str
    lengths: np.ndarray

    @abstractmethod
    def __getitem__(self, sequence: int) -> np.ndarray:
        """One sequence's ids. Slicing the result reads only the slice."""

    def __len__(self) -> int:
        return len(self.lengths)

    @abstractmethod
    def probes(self) -> Iterator[np.ndarray]:
        """All the ids of a small corpus, or evenly spread runs of a large one."""

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for ids in self.probes():
            digest.update(ids.astype("<i4").data)
        return digest.hexdigest()


def spread_probes(ids: np.ndarray) -> Iterator[np.ndarray]:
    if len(ids) <= WHOLE_PROBE_TOKENS:
        yield from (ids[start : start + (1 << 20)] for start in range(0, len(ids), 1 << 20))
        return
    for probe in range(PROBES):
        start = (len(ids) - PROBE_TOKENS) * probe // (PROBES - 1)
        yield ids[start : start + PROBE_TOKENS]


def check_ids(ids: np.ndarray, vocab_size: int, corpus_name: str) -> None:
    if ids.size == 0 or (ids.min() >= 0 and ids.max() < vocab_size):
        return
    raise UsageError(
        f"{corpus_name} holds token id {ids.min() if ids.min() < 0 else ids.max()}, outside the tokenizer's "
        f"vocabulary of {vocab_size}. Name the tokenizer that wrote it (--tokenizer-type and its files), "
        "or give its size with --tokenizer-type NullTokenizer --vocab-size N."
    )


class MemoryCorpus(Corpus):
    def __init__(self, name: str, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.name = name
        self.lengths = lengths
        self._ids = ids
        self._ends = np.cumsum(lengths, dtype=np.int64)

    def __getitem__(self, sequence: int) -> np.ndarray:
        end = self._ends[sequence]
        return self._ids[end - self.lengths[sequence] : end]

    def probes(self) -> Iterator[np.ndarray]:
        return spread_probes(self._ids)


class MockCorpus(Corpus):
    """Megatron's --mock-data: 100,000 documents of random length that count up from 1."""

    LONGEST = 4096

    def __init__(self, vocab_size: int, eod: int) -> None:
        self.name = "the mock data"
        self.lengths = np.random.default_rng(0).integers(1, self.LONGEST, 100_000, dtype=np.int32)
        self._counting = np.arange(1, self.LONGEST) % vocab_size
        self._eod = eod

    def __getitem__(self, sequence: int) -> np.ndarray:
        return np.append(self._counting[: self.lengths[sequence] - 1], self._eod)

    def probes(self) -> Iterator[np.ndarray]:
        yield np.append(self._counting, self._eod)


@dataclass(frozen=True, eq=False)
class Part:
    """Consecutive sequences of a corpus. A cut by tokens shortens the first and the last."""

    corpus: Corpus
    first: int
    lengths: np.ndarray
    skipped: int = 0  # tokens of the first sequence that lie before the part

    @cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def read(self, sequence: int, start: int, stop: int) -> np.ndarray:
        shift = self.skipped if sequence == 0 else 0
        return self.corpus[self.first + sequence][start + shift : stop + shift]
