"""The tokenizer interface, and the two tokenizers that need no library."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gradslab.data import hf_export
from gradslab.errors import UsageError

Ids = Sequence[int] | np.ndarray


class Tokenizer(ABC):
    name: str
    vocab_size: int
    added_tokens = 0  # how many of the ids come after the trained vocabulary
    eod: int
    bos: int | None = None
    pad: int | None = None  # None too when the padding id doubles as another special token
    named_pad: int | None = None  # a Hugging Face tokenizer's padding id, whatever else it stands for
    prefix: tuple[int, ...] = ()  # ids that encoding puts around every text
    suffix: tuple[int, ...] = ()
    reads_prose = True

    @abstractmethod
    def encode_pieces(self, texts: Sequence[str], continued: Sequence[bool]) -> Sequence[Ids]:
        """Ids without prefix and suffix. A `continued` text is the rest of a longer one."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _save(self, folder: Path) -> None: ...

    @abstractmethod
    def spellings(self) -> list[str | None]:
        """Each id's token, as a tokenizer.json spells it."""

    def identity(self) -> object:
        """Equal for tokenizers that give the same ids."""
        return self.name, self.vocab_size

    def use_one_thread(self) -> None:  # noqa: B027 (only some have threads)
        """For a process that is one of many workers."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self.encode_pieces(texts, [False] * len(texts))
        return [[*self.prefix, *np.asarray(row).tolist(), *self.suffix] for row in rows]

    def decode(self, ids: Iterable[int]) -> str:
        """Ids in the padding of a model's vocabulary stand for nothing and are left out."""
        return self._decode([token for token in map(int, ids) if 0 <= token < self.vocab_size])

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes files that transformers' AutoTokenizer loads with no custom code."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._save(Path(folder))


class ByteTokenizer(Tokenizer):
    """The bytes of UTF-8, and id 256 for the end of a document."""

    name = "ByteTokenizer"
    vocab_size = 257
    eod = 256

    def encode_pieces(self, texts: Sequence[str], continued: Sequence[bool]) -> Sequence[Ids]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def spellings(self) -> list[str | None]:
        return [*hf_export.byte_spellings(), hf_export.END_OF_TEXT]

    def _decode(self, ids: list[int]) -> str:
        end = hf_export.END_OF_TEXT.encode()
        return b"".join(end if token == self.eod else bytes([token]) for token in ids).decode(
            errors="replace"
        )

    def _save(self, folder: Path) -> None:
        hf_export.save(hf_export.from_bytes(), folder, self.eod)


class NullTokenizer(Tokenizer):
    """Text that is already ids, separated by spaces. The last id ends a document."""

    name = "NullTokenizer"
    reads_prose = False

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.eod = vocab_size - 1

    def encode_pieces(self, texts: Sequence[str], continued: Sequence[bool]) -> Sequence[Ids]:
        return [self._parse(text) for text in texts]

    def spellings(self) -> list[str | None]:
        return list(map(str, range(self.vocab_size)))

    def _parse(self, text: str) -> list[int]:
        try:
            ids = list(map(int, text.split()))
        except ValueError as error:
            raise UsageError(
                f"NullTokenizer reads ids separated by spaces, not {str(error).partition(': ')[2][:40]}. "
                "Choose another --tokenizer-type for prose."
            ) from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise UsageError(
                f"Token id {min(ids) if min(ids) < 0 else max(ids)} is outside the vocabulary of "
                f"{self.vocab_size}. Check --vocab-size."
            )
        return ids

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def _save(self, folder: Path) -> None:
        hf_export.save(hf_export.from_numbers(self.vocab_size), folder, self.eod)
