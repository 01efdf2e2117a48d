"""Which tokenizer wrote a dataset: the record in PREFIX.tokenizer, and whether a run's tokenizer fits it."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields

from gradslab.data.tokenizer import NullTokenizer, Tokenizer
from gradslab.errors import UsageError

SUFFIX = ".tokenizer"
VERSION = 1
# These three are part of the format.
SAMPLE = "The quick brown Fox doesn't jump over 12345 lazy dogs,  and then there is nothing else.\n"
RUNS = 64
RUN_BYTES = 1 << 16


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    vocab_size: int
    vocabulary: str  # a hash of each id's token, so no path or file format counts; empty for NullTokenizer
    sample: str  # a hash of the ids of SAMPLE
    end_id: int  # -1 if none was appended

    @classmethod
    def of(cls, tokenizer: Tokenizer, append_eod: bool) -> "TokenizerRecord":
        size, end_id = tokenizer.vocab_size, tokenizer.eod if append_eod else -1
        return cls(tokenizer.name, size, _vocabulary(tokenizer, size), _sample(tokenizer), end_id)

    def __str__(self) -> str:
        return f"{self.name} with {self.vocab_size:,} ids"

    def to_bytes(self, bin_path: str, idx_path: str) -> bytes:
        stored = {"version": VERSION, "tokenizer": asdict(self), "dataset": _dataset(bin_path, idx_path)}
        return (json.dumps(stored, indent=2) + "\n").encode()


def read_record(prefix: str) -> TokenizerRecord | None:
    """None for a dataset that has no record, such as Megatron's."""
    path = prefix + SUFFIX
    if not os.path.lexists(path):
        return None
    remedy = "Run gradslab preprocess again, or delete that file to use the dataset unchecked."
    try:
        if not os.path.isfile(path):
            raise ValueError("not a regular file")
        with open(path, "rb") as file:
            stored = json.loads(file.read(1 << 16))
        version = stored["version"]
        if version == VERSION:
            record, dataset = TokenizerRecord(**stored["tokenizer"]), stored["dataset"]
            if any(type(getattr(record, field.name)) is not field.type for field in fields(record)):
                raise ValueError("a value has the wrong type")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as the record of a tokenizer ({error}). {remedy}") from None
    if version != VERSION:
        raise UsageError(
            f"{path} has version {version}, and this gradslab reads {VERSION}. Upgrade gradslab."
        )
    if dataset != _dataset(prefix + ".bin", prefix + ".idx"):
        raise UsageError(
            f"{path} is stale: the .bin or .idx has been rewritten since it recorded the tokenizer {record}. "
            f"{remedy}"
        )
    return record


class TokenizerCheck:
    """Holds the datasets of a run against its tokenizer."""

    def __init__(self, tokenizer: Tokenizer, notify: Callable[[str], None]) -> None:
        self._tokenizer, self._notify = tokenizer, notify
        self._seen: dict[TokenizerRecord, str] = {}

    def add(self, prefix: str) -> None:
        tokenizer, record = self._tokenizer, read_record(prefix)
        if record is None or record in self._seen:
            return
        self._seen[record] = prefix
        if isinstance(tokenizer, NullTokenizer):  # it takes any ids, so only the datasets can disagree
            check_alike([(name, each) for each, name in self._seen.items() if each.vocabulary])
        contrast = (
            f"{prefix} was tokenized by {record}, but this run has {tokenizer.name} with "
            f"{tokenizer.vocab_size:,} ids"
        )
        if not _fits(record, tokenizer):
            raise UsageError(
                f"{contrast}, and the two give ids other meanings. Give the tokenizer flags that wrote the "
                "dataset, or run gradslab preprocess again with this run's."
            )
        if record.end_id not in (-1, tokenizer.eod):
            self._notify(f"{contrast}. Its documents end with id {record.end_id}, not with {tokenizer.eod}.")
        elif record.vocabulary and tokenizer.reads_prose and record.sample != _sample(tokenizer):
            self._notify(f"{contrast}. The ids mean the same, but the two turn a text into different ones.")


def check_alike(records: Sequence[tuple[str, TokenizerRecord]]) -> None:
    for prefix, record in records[1:]:
        first_prefix, first = records[0]
        if (record.vocabulary, record.vocab_size) != (first.vocabulary, first.vocab_size):
            raise UsageError(
                f"{first_prefix} was tokenized by {first}, and {prefix} by another tokenizer, {record}. Run "
                "gradslab preprocess again on one of them, with the other's tokenizer flags."
            )


def _fits(record: TokenizerRecord, tokenizer: Tokenizer) -> bool:
    if not record.vocabulary:  # ids that came from elsewhere
        return tokenizer.reads_prose or record.end_id in (-1, tokenizer.eod)
    if isinstance(tokenizer, NullTokenizer):
        return True
    # Tokens that were added later, such as one for padding, leave the others as they were.
    if not 0 <= tokenizer.vocab_size - record.vocab_size <= tokenizer.added_tokens:
        return False
    return record.vocabulary == _vocabulary(tokenizer, record.vocab_size)


def _vocabulary(tokenizer: Tokenizer, size: int) -> str:
    return "" if isinstance(tokenizer, NullTokenizer) else _hash(tokenizer.spellings()[:size])


def _sample(tokenizer: Tokenizer) -> str:
    with suppress(UsageError):  # not every vocabulary can spell it
        return _hash(tokenizer.encode(SAMPLE))
    return ""


def _hash(values: list) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _dataset(*paths: str) -> str:
    """A hash of the files' sizes, and of all their bytes or evenly spread runs. A copy has the same."""
    digest = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            digest.update(size.to_bytes(8, "little"))
            spread = [(size - RUN_BYTES) * run // (RUNS - 1) for run in range(RUNS)]
            for start in spread if size > RUNS * RUN_BYTES else range(0, size, RUN_BYTES):
                file.seek(start)
                digest.update(file.read(RUN_BYTES))
    return digest.hexdigest()
