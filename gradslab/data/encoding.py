"""Tokenizes a stream of documents in order and in constant memory, on several processes if asked."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np

from gradslab.data.documents import Document
from gradslab.data.tokenizer import ByteTokenizer, Ids, Tokenizer
from gradslab.data.workers import ordered_map
from gradslab.data.writer import dtype_for
from gradslab.errors import UsageError

# Tokenizers take over 100 bytes of memory a character and slow down with length, so long texts are cut.
PIECE_CHARACTERS = 1 << 11
RECORD_PIECE_CHARACTERS = 1 << 20  # JSON records stay whole where they can, as in Megatron
SEARCH_CHARACTERS = 1 << 15  # how far to look for a harmless cut
BATCH_CHARACTERS = 1 << 18
BATCH_PIECES = 4096
# Where no tokenizer joins characters: at the end of a word, before a space or Chinese punctuation.
WORD_END = re.compile(r"[^\W_](?=[ \n\t\u3001\u3002\uff0c])")
SPACE = re.compile(r"\S(?= )")


class Sink(Protocol):
    tokens: int

    def extend(self, ids: np.ndarray) -> None: ...
    def end_sequence(self) -> None: ...
    def end_document(self) -> None: ...


class Piece(NamedTuple):
    where: str
    field: int
    starts_sequence: bool
    ends_sequence: bool
    ends_document: bool
    text: str


class Encoded(NamedTuple):
    ids: np.ndarray
    lengths: list[int]


def encode_documents(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    sinks: Sequence[Sink],
    append_eod: bool,
    workers: int = 1,
) -> None:
    """Writes each field of each document to the sink of the same number."""
    eod = np.array([tokenizer.eod], dtype_for(tokenizer.vocab_size))
    has_tokens = False
    with closing(_encode_batches(_batches(_pieces(documents)), tokenizer, workers)) as results:
        for batch, (ids, lengths) in results:
            start = 0
            for piece, length in zip(batch, lengths, strict=True):
                sink = sinks[piece.field]
                if length:
                    if piece.starts_sequence:
                        sink.end_sequence()  # only now, since the end id joins the last one with tokens
                    sink.extend(ids[start : start + length])
                    start, has_tokens = start + length, True
                if piece.ends_document:
                    if append_eod and has_tokens:
                        sink.extend(eod)
                    sink.end_document()
                    has_tokens = False


def _pieces(documents: Iterable[Document]) -> Iterator[Piece]:
    for where, fields in documents:
        for field, sequences in enumerate(fields):
            if not sequences:
                yield Piece(where, field, False, False, True, "")
            for number, blocks in enumerate(sequences, 1):
                first = True
                for text, last in _cut(blocks):
                    yield Piece(where, field, first, last, last and number == len(sequences), text)
                    first = False


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Pieces of a sequence's text, and whether each is the last."""
    limit = RECORD_PIECE_CHARACTERS if isinstance(blocks, list) else PIECE_CHARACTERS
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > limit + SEARCH_CHARACTERS:
            span = start + limit, start + limit + SEARCH_CHARACTERS
            found = WORD_END.search(text, *span) or SPACE.search(text, *span)
            stop = found.end() if found else span[1]
            yield text[start:stop], False
            start = stop
        text = text[start:]
    yield text, True


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_batch(tokenizer: Tokenizer, batch: list[Piece]) -> Encoded:
    texts = [piece.text for piece in batch]
    try:
        rows = tokenizer.encode_pieces(texts, [not piece.starts_sequence for piece in batch])
    except UsageError as error:
        if len(batch) == 1:
            raise UsageError(f"{batch[0].where}: {error}") from None
        for piece in batch:  # to name the one at fault
            _encode_batch(tokenizer, [piece])
        raise
    dtype = dtype_for(tokenizer.vocab_size)
    prefix, suffix = np.array(tokenizer.prefix, dtype), np.array(tokenizer.suffix, dtype)
    parts, lengths = [], []
    for piece, row in zip(batch, rows, strict=True):
        framed = [_as_array(row, dtype)]
        if piece.starts_sequence and len(prefix):
            framed.insert(0, prefix)
        if piece.ends_sequence and len(suffix):
            framed.append(suffix)
        parts += framed
        lengths.append(sum(map(len, framed)))
    return Encoded(np.concatenate(parts), lengths)


def _as_array(ids: Ids, dtype: np.dtype) -> np.ndarray:
    return ids.astype(dtype) if isinstance(ids, np.ndarray) else np.fromiter(ids, dtype, len(ids))


def _encode_batches(
    batches: Iterator[list[Piece]], tokenizer: Tokenizer, workers: int
) -> Generator[tuple[list[Piece], Encoded], None, None]:
    first = list(islice(batches, 2))
    # Bytes are made faster than they are sent to a worker.
    if workers == 1 or len(first) < 2 or isinstance(tokenizer, ByteTokenizer):
        yield from ((batch, _encode_batch(tokenizer, batch)) for batch in chain(first, batches))
    else:
        yield from ordered_map(partial(_encode_in_worker, tokenizer), chain(first, batches), workers)


def _encode_in_worker(tokenizer: Tokenizer, batch: list[Piece]) -> Encoded:
    tokenizer.use_one_thread()
    return _encode_batch(tokenizer, batch)
