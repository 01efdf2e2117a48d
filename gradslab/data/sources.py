"""Opens what a data path names: an indexed dataset, or text that is tokenized on the way in."""

import difflib
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradslab.data.cache import Cache, key_of
from gradslab.data.corpus import Corpus, MemoryCorpus, check_ids
from gradslab.data.documents import Document, read_documents
from gradslab.data.encoding import Sink, encode_documents
from gradslab.data.folders import find_files
from gradslab.data.indexed import IndexedDataset
from gradslab.data.provenance import SUFFIX, TokenizerCheck
from gradslab.data.splits import parse_blend
from gradslab.data.textfile import ReadOptions
from gradslab.data.tokenizer import Tokenizer
from gradslab.data.writer import IndexedWriter, dtype_for
from gradslab.errors import UsageError

IN_MEMORY_BYTES = 4 << 20  # less text than this is tokenized at each start; more goes to the cache
FILES_PER_CORPUS = 12  # its two, and the index files of its three sets


class Sources:
    def __init__(self, tokenizer: Tokenizer, cache: Cache, options: ReadOptions, append_eod: bool) -> None:
        self._tokenizer = tokenizer
        self._cache = cache
        self._notify = options.notify
        self._options = options
        self._append_eod = append_eod
        self._opened: dict[tuple[str, str], Corpus] = {}
        self._check = TokenizerCheck(tokenizer, options.notify)

    def open(
        self, items: tuple[str, ...], flag: str, split: str = "train"
    ) -> tuple[list[Corpus], list[float] | None]:
        """The corpora of one data flag, and their weights. Bare text paths form a single corpus."""
        if len(items) == 1 and not _is_text(items[0]) and not _indexed_prefix(items[0]):
            words = tuple(items[0].split())
            if any(_is_text(word) or _indexed_prefix(word) for word in words):
                items = words  # a blend that the shell passed as one quoted word
        paths, weights = parse_blend(items, flag)
        _allow_open_files(FILES_PER_CORPUS * len(paths) + 256)
        if weights is None and all(map(_is_text, paths)):
            return [self._text(paths, split)], None
        if weights is None:  # a shell pattern such as data/* names all files of each dataset
            paths = _merge_pairs(paths)
        names = [(path, split if os.path.isdir(path) and _is_text(path) else "") for path in paths]
        for path, part in names:
            if (path, part) not in self._opened:
                corpus = self._text([path], split) if _is_text(path) else self._indexed(path, flag)
                self._opened[path, part] = corpus
        return [self._opened[name] for name in names], weights

    def python_manual(self) -> Corpus:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise UsageError("This Python has no pydoc_data to train on. Give --data-path.") from None
        if not self._tokenizer.reads_prose:
            raise UsageError(f"{self._tokenizer.name} cannot read prose. Give --data-path or --mock-data.")
        # Some topics repeat inside others. Each paragraph stays once, so held-out text is really unseen.
        paragraphs = (part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
        text = "\n\n".join(dict.fromkeys(paragraphs)) + "\n"
        self._notify(
            f"No --data-path: training on {len(text) // 1000} KB of Python's reference manual (pydoc_data)."
        )
        return self._in_memory("Python's manual", [Document("pydoc_data", ([[text]],))])

    def _indexed(self, path: str, flag: str) -> Corpus:
        prefix = _indexed_prefix(path)
        if prefix is None:
            raise UsageError(f"{flag}: there is no {path}, nor {path}.bin and .idx. {_suggestion(path)}")
        dataset = IndexedDataset(prefix)
        self._check.add(prefix)
        if dataset.warning:
            self._notify(dataset.warning)
        if dataset.tokens == 0:
            raise UsageError(f"{prefix} holds no tokens. Check the input that it was made from.")
        for ids in dataset.probes():
            check_ids(ids, self._tokenizer.vocab_size, prefix)
        return dataset

    def _text(self, paths: Sequence[str], split: str) -> Corpus:
        name = paths[0] if len(paths) == 1 else f"{paths[0]} with {len(paths) - 1} more"
        files = find_files(paths, self._options, split)
        if sum(file.stat().st_size for file in files) > IN_MEMORY_BYTES:
            try:
                return self._cached(name, files)
            except OSError as error:
                self._cache.report_unwritable(error)
        return self._in_memory(name, self._documents(files))

    def _cached(self, name: str, files: list[Path]) -> Corpus:
        contents = [(file.suffixes, _file_hash(file)) for file in files]
        key = key_of(
            self._options.version, self._tokenizer.identity(), self._options.keys, self._append_eod, contents
        )
        prefix = self._cache.folder / f"text-{key}"
        with suppress(UsageError):
            return _Renamed(name, IndexedDataset(prefix))
        self._notify(f"Tokenizing {name} into {self._cache.folder}; later runs will reuse it.")
        with self._cache.lock(prefix.name):
            with suppress(UsageError):  # another rank may have written it meanwhile
                return _Renamed(name, IndexedDataset(prefix))
            with IndexedWriter(prefix, dtype_for(self._tokenizer.vocab_size)) as writer:
                self._encode(name, self._documents(files), writer)
            return _Renamed(name, IndexedDataset(prefix))

    def _documents(self, files: list[Path]) -> Iterator[Document]:
        for file in files:
            yield from read_documents(file, self._options)

    def _in_memory(self, name: str, documents: Iterable[Document]) -> Corpus:
        sink = _MemorySink()
        self._encode(name, documents, sink)
        return MemoryCorpus(name, np.concatenate(sink.pieces), np.array(sink.lengths, np.int32))

    def _encode(self, name: str, documents: Iterable[Document], sink: Sink) -> None:
        encode_documents(documents, self._tokenizer, [sink], self._append_eod)
        if sink.tokens == 0:
            raise UsageError(f"{name} holds no text to train on.")


class _Renamed(Corpus):
    """Cached text, which should behave and be reported as the text that it came from."""

    def __init__(self, name: str, corpus: Corpus) -> None:
        self.name, self.lengths, self._corpus = name, corpus.lengths, corpus

    def __getitem__(self, sequence: int) -> np.ndarray:
        return self._corpus[sequence]

    def probes(self) -> Iterator[np.ndarray]:
        return self._corpus.probes()


class _MemorySink:
    def __init__(self) -> None:
        self.pieces: list[np.ndarray] = []
        self.lengths: list[int] = []
        self.tokens = 0
        self._open_tokens = 0

    def extend(self, ids: np.ndarray) -> None:
        self.pieces.append(ids)
        self._open_tokens += len(ids)

    def end_sequence(self) -> None:
        if self._open_tokens:
            self.lengths.append(self._open_tokens)
            self.tokens += self._open_tokens
            self._open_tokens = 0

    def end_document(self) -> None:
        self.end_sequence()


def _indexed_prefix(path: str) -> str | None:
    for prefix in (path, path[:-4]) if path.endswith((".bin", ".idx")) else (path,):
        if os.path.lexists(prefix + ".idx") or os.path.lexists(prefix + ".bin"):
            return prefix
    return None


def _is_text(path: str) -> bool:
    # Megatron keeps its caches in a folder named like the prefix, so the dataset comes first.
    return _indexed_prefix(path) is None and os.path.exists(path)


def _merge_pairs(paths: list[str]) -> list[str]:
    stems = {path[:-4] for path in paths if path.endswith(".bin")}
    companions = {stem + suffix for stem in stems for suffix in (".idx", SUFFIX)}
    return [path for path in paths if path not in companions]


def _suggestion(path: str) -> str:
    folder = Path(path).parent
    with suppress(OSError):
        names = sorted({name.removesuffix(".idx").removesuffix(".bin") for name in os.listdir(folder)})
        close = [name for name in names if name.startswith(Path(path).name + "_")]
        if close := close or difflib.get_close_matches(Path(path).name, names, 1):
            return f"Did you mean {folder / close[0]}?"
    return "Give a file of text, JSON or a table, a folder of them, or the prefix of a .bin/.idx pair."


def _file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


def _allow_open_files(count: int) -> None:
    """Each mapped file holds a descriptor, and large blends pass the usual soft limit of 1024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < count:
            wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
