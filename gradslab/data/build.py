"""From the trainer's data flags to its training, validation and test sets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from gradslab.data import splits
from gradslab.data.cache import Cache
from gradslab.data.corpus import Corpus, MockCorpus, Part
from gradslab.data.indexed import IndexedDataset
from gradslab.data.samples import BlendSet, SampleSet, WindowSet
from gradslab.data.sources import Sources
from gradslab.data.textfile import READERS_VERSION, ReadOptions
from gradslab.data.tokenizer import Tokenizer
from gradslab.errors import UsageError

RULES = ("head", "23.06", "ascendspeed")
DEFAULT_SPLIT = "969,30,1"
SET_NAMES = ("training", "validation", "test")
SPLITS = ("train", "validation", "test")
SET_FLAGS = ("--train-data-path", "--valid-data-path", "--test-data-path")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    data_path: tuple[str, ...] = ()
    train_data_path: tuple[str, ...] = ()
    valid_data_path: tuple[str, ...] = ()
    test_data_path: tuple[str, ...] = ()
    split: str | None = None
    seq_length: int
    seed: int
    mock: bool = False
    cache_path: str | None = None
    text_key: str = "text"  # these three are for data that is not tokenized yet
    append_eod: bool = True
    readers: int = READERS_VERSION
    rules: str = "head"  # whose rounding of splits and blends to follow

    @property
    def paths_by_set(self) -> tuple[tuple[str, ...], ...]:
        return self.train_data_path, self.valid_data_path, self.test_data_path

    @property
    def sources(self) -> tuple[str, ...]:
        """The words that name the data. With none, a run takes Python's manual."""
        return ("--mock-data",) if self.mock else sum(self.paths_by_set, self.data_path)


def build_datasets(
    config: DataConfig,
    tokenizer: Tokenizer,
    requested: tuple[int, int, int],
    notify: Callable[[str], None],
) -> tuple[SampleSet | None, SampleSet | None, SampleSet | None]:
    """Sets of at least the `requested` lengths, or None where there is no such data.

    Only a blend without weights can be shorter. A request of 0 from one corpus gives one epoch.
    """
    _check(config)
    train, valid, test = _Builder(config, tokenizer, notify).build(requested)
    return train, valid, test


def _check(config: DataConfig) -> None:
    if config.rules not in RULES:
        raise UsageError(f"Unknown data rules {config.rules!r}. Choose from {', '.join(RULES)}.")
    if config.seq_length < 1:
        raise UsageError(f"--seq-length must be at least 1, not {config.seq_length}.")
    if not 0 <= config.seed < 2**32:
        raise UsageError(f"--seed must be below 2**32 and not negative, but is {config.seed}.")
    if config.mock + bool(config.data_path) + any(config.paths_by_set) > 1:
        raise UsageError(
            f"Give only one source of data: --data-path, or {' with '.join(SET_FLAGS)}, or --mock-data."
        )


class _Builder:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, notify: Callable[[str], None]) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.notify = notify
        self.cache = Cache(config.cache_path, notify)
        options = ReadOptions(
            (config.text_key,), version=config.readers, notify=notify, command="gradslab preprocess "
        )
        self.sources = Sources(tokenizer, self.cache, options, config.append_eod)

    def build(self, requested: tuple[int, int, int]) -> list[SampleSet | None]:
        if any(self.config.paths_by_set):
            if self.config.split:
                self.notify("--split is not used: each set has its own corpus, which is taken whole.")
            return [self._whole_set(which, count) for which, count in enumerate(requested)]
        split = "1,1,1" if self.config.mock else self.config.split or DEFAULT_SPLIT
        shares = splits.parse_split(split)
        corpora, weights = self._shared_corpora()
        cuts = [self._cut(corpus, shares, split, alone=len(corpora) == 1) for corpus in corpora]
        sets: list[SampleSet | None] = []
        for which, count in enumerate(requested):
            parts = [cut[which] for cut in cuts]
            usable = shares[which] > 0 and all(self._usable(part, which, count, split) for part in parts)
            sets.append(self._combine(parts, weights, which, count) if usable else None)
        return sets

    def _shared_corpora(self) -> tuple[list[Corpus], list[float] | None]:
        if self.config.mock:
            return [MockCorpus(self.tokenizer.vocab_size, self.tokenizer.eod)], None
        if not self.config.data_path:
            return [self.sources.python_manual()], None
        return self.sources.open(self.config.data_path, "--data-path")

    def _whole_set(self, which: int, requested: int) -> SampleSet | None:
        if not self.config.paths_by_set[which]:
            return None
        corpora, weights = self.sources.open(self.config.paths_by_set[which], SET_FLAGS[which], SPLITS[which])
        parts = [Part(corpus, 0, corpus.lengths) for corpus in corpora]
        return self._combine(parts, weights, which, requested)

    def _cut(self, corpus: Corpus, shares: splits.Shares, split: str, alone: bool) -> list[Part]:
        parts = splits.cut_by_documents(corpus, shares, self.config.rules)
        empty = [which for which, part in enumerate(parts) if shares[which] > 0 and part.tokens == 0]
        if not empty:
            return parts
        if self.config.rules != "head" and isinstance(corpus, IndexedDataset) and alone and 0 not in empty:
            return parts  # the older versions run without those sets, and their order is kept
        documents = "is one document" if len(corpus) == 1 else f"has {len(corpus):,} documents"
        self.notify(f"{corpus.name} {documents}, too few for --split {split}, so it is cut by tokens.")
        # Less than a sample is no set: repeating a few tokens would give a meaningless loss.
        return [
            part if part.tokens > self.config.seq_length else Part(corpus, 0, part.lengths[:0])
            for part in splits.cut_by_tokens(corpus, shares)
        ]

    def _usable(self, part: Part, which: int, requested: int, split: str) -> bool:
        if part.tokens or requested == 0:
            return part.tokens > 0
        corpus = part.corpus
        problem = (
            f"--split {split} leaves nothing for the {SET_NAMES[which]} set of {corpus.name}, which has "
            f"{len(corpus):,} documents and {int(corpus.lengths.sum(dtype='i8')):,} tokens; "
            f"a sample takes {self.config.seq_length + 1:,}."
        )
        if which == 0:
            raise UsageError(f"{problem} Add data, or lower --seq-length.")
        if self.config.split and self.config.rules == "head":
            raise UsageError(f"{problem} Raise that share, or set it to 0.")
        self.notify(f"{problem} The run has no {SET_NAMES[which]} set.")
        return False

    def _combine(
        self, parts: list[Part], weights: list[float] | None, which: int, requested: int
    ) -> SampleSet | None:
        samples: SampleSet | None
        if weights is not None:
            samples = self._weighted(parts, weights, requested) if requested else None
        elif len(parts) == 1:
            samples = self._windows(parts[0], requested)
        else:
            samples = self._unweighted(parts, which, requested)
        return samples or None

    def _windows(self, part: Part, requested: int) -> WindowSet:
        config = self.config
        return WindowSet(
            part, requested, config.seq_length, config.seed, self.tokenizer.vocab_size, self.cache
        )

    def _weighted(self, parts: list[Part], weights: list[float], requested: int) -> BlendSet:
        rules = self.config.rules
        # The versions sum in different orders, and the last bit of a weight decides ties.
        *_, total = accumulate(weights)
        shares = splits.normalized(weights) if rules == "head" else tuple(each / total for each in weights)
        requests = [splits.member_request(requested, share, rules) for share in shares]
        members = [self._windows(part, count) for part, count in zip(parts, requests, strict=True)]
        lengths = {
            "head": sum(math.ceil(requested * share) for share in shares),
            "23.06": sum(requests),
            "ascendspeed": sum(map(len, members)),
        }
        return BlendSet(members, splits.normalized(shares), lengths[rules], self.cache)

    def _unweighted(self, parts: list[Part], which: int, requested: int) -> BlendSet | None:
        members = [member for part in parts if len(member := self._windows(part, 0))]
        available = sum(map(len, members))
        if available < requested:
            self.notify(
                f"The {SET_NAMES[which]} set has {available:,} samples and the run asks for {requested:,}. "
                "A blend without weights does not repeat: put a weight before each path if it should."
            )
        if not members:
            return None
        weights = splits.normalized([float(len(member)) for member in members])
        return BlendSet(members, weights, min(requested, available), self.cache)
