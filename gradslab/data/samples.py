"""Sample sets: numbered windows of S + 1 token ids, from one corpus or a blend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from gradslab.data.blend import blend_order
from gradslab.data.cache import Cache, key_of
from gradslab.data.corpus import Part, check_ids
from gradslab.data.order import build_order, plan_epochs


class SampleSet(ABC):
    seq_length: int
    vocab_size: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fill(self, index: int, out: np.ndarray) -> Part:
        """Reads one sample, and returns where it came from."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the order or the contents, but not with a path or the length of a blend.

        Of a corpus of more than 16 million tokens it covers every document's length and 64 runs of ids.
        """

    def __getitem__(self, index: int) -> np.ndarray:
        return self.batch([index])[0]

    def batch(self, indices: Iterable[int]) -> np.ndarray:
        """An int64 array with one row of S + 1 ids for each index."""
        indices = list(indices)
        ids = np.empty((len(indices), self.seq_length + 1), np.int64)
        parts = [self.fill(index, row) for index, row in zip(indices, ids, strict=True)]
        if ids.view(np.uint64).max(initial=0) >= self.vocab_size:  # negative ids too
            for part, row in zip(parts, ids, strict=True):
                check_ids(row, self.vocab_size, part.corpus.name)
        return ids


class WindowSet(SampleSet):
    """Windows over the shuffled documents of one part of a corpus."""

    def __init__(
        self, part: Part, requested: int, seq_length: int, seed: int, vocab_size: int, cache: Cache
    ) -> None:
        self.part = part
        self.seq_length = seq_length
        self.epochs = plan_epochs(part.tokens, seq_length, requested)
        self.vocab_size = vocab_size
        # The order depends on the corpus through its lengths alone.
        self._key = key_of("windows", part.lengths, self.epochs, seq_length, seed)
        order = cache.arrays(
            self._key,
            ("documents", "ends", "windows"),
            len(part.lengths) * self.epochs.count + self.epochs.windows,
            lambda: build_order(part.lengths, self.epochs, seed),
        )
        self._documents, self._ends, self._windows = order["documents"], order["ends"], order["windows"]

    def __len__(self) -> int:
        return self.epochs.windows

    @cached_property
    def fingerprint(self) -> str:
        return key_of(self._key, self.part.first, self.part.skipped, self.part.corpus.digest)

    def fill(self, index: int, out: np.ndarray) -> Part:
        start = self._windows.item(index) * self.seq_length
        place = int(self._ends.searchsorted(start, "right"))
        offset = start - (self._ends.item(place - 1) if place else 0)
        filled = 0
        while filled < len(out):
            count = min(self._ends.item(place) - start, len(out)) - filled
            out[filled : filled + count] = self.part.read(self._documents.item(place), offset, offset + count)
            filled, place, offset = filled + count, place + 1, 0
        return self.part


class BlendSet(SampleSet):
    """Members taking turns in proportion to their weights."""

    def __init__(
        self, members: Sequence[WindowSet], weights: Sequence[float], length: int, cache: Cache
    ) -> None:
        self.members = members
        self.seq_length, self.vocab_size = members[0].seq_length, members[0].vocab_size
        self._weights = np.array(weights, np.float64)
        order = cache.arrays(
            key_of("blend", self._weights, length),
            ("member", "sample"),
            length,
            lambda: blend_order(self._weights, length),
        )
        self._member, self._sample = order["member"], order["sample"]

    def __len__(self) -> int:
        return len(self._member)

    @cached_property
    def fingerprint(self) -> str:
        return key_of(self._weights, [member.fingerprint for member in self.members])

    def fill(self, index: int, out: np.ndarray) -> Part:
        member = self.members[int(self._member[index])]
        # Rounding can ask a member for more than it has. Megatron fails there; this starts it again.
        return member.fill(int(self._sample[index]) % len(member), out)
