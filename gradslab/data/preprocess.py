"""`gradslab preprocess`: text to Megatron's indexed datasets, under Megatron's flags and output names."""

import argparse
import codecs
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gradslab.arguments import count, count_to, near_miss, path, processes
from gradslab.data.command import Parser, interrupt_on_sigterm
from gradslab.data.documents import Document, read_documents
from gradslab.data.encoding import encode_documents
from gradslab.data.folders import find_files
from gradslab.data.progress import ProgressBar
from gradslab.data.provenance import TokenizerRecord
from gradslab.data.textfile import ReadOptions
from gradslab.data.tokenizer import Tokenizer
from gradslab.data.tokenizer_choice import TOKENIZER_TYPES, TokenizerConfig, build_tokenizer
from gradslab.data.writer import IndexedWriter, dtype_for
from gradslab.errors import UsageError

# Megatron's and AscendSpeed's flags that cannot change these files.
WITHOUT_EFFECT = (
    "--log-interval",
    "--chunk-size",
    "--lang",
    "--seq-length",
    "--make-vocab-size-divisible-by",
    "--pad-vocab-size-to",
    "--keep-newlines",
    "--streaming",
)
INPUT_FORMATS = ("auto", "json", "text", "parquet", "arrow", "csv", "tsv")
FROM_HUB = "Download the data set and give its folder to --input."
REFUSED = {
    "--split-sentences": "GPT needs whole documents. To split them, make the field a list of sentences.",
    "--datasets": FROM_HUB,
    "--hf-datasets-params": FROM_HUB,
}


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding such as gb18030 or cp1252") from None
    return codecs.lookup(text).name


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="gradslab preprocess",
        description="Tokenizes text into PREFIX_KEY_document.bin and .idx. A JSON record or a table's "
        "row is one document, and so is a whole plain text file.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("input").add_argument
    add("--input", type=path, nargs="+", required=True, help="files, folders or patterns; may be compressed")
    add("--input-format", choices=INPUT_FORMATS, default="auto", help="default: by name and look")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="a dataset for each (default: text)")
    add("--encoding", type=_encoding, help="of files with no byte-order mark (default: UTF-8)")
    add("--skip-missing-text", action="store_true", help="pass over records whose field is null or missing")
    add("--literal-quotes", action="store_true", help="in CSV and TSV, quotes are part of the text")
    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-type", help=f"{', '.join(TOKENIZER_TYPES)} (default: as the files suggest, else bytes)")
    add("--vocab-file", type=path, help="GPT-2's vocab.json")
    add("--merge-file", type=path, help="GPT-2's merges.txt")
    add(
        "--tokenizer-model",
        "--tokenizer-name-or-path",
        type=path,
        help="a SentencePiece file, a hub name or a folder",
    )
    add("--tokenizer-not-use-fast", action="store_true", help="ask transformers for its slow tokenizer")
    add("--vocab-size", type=count, help="for NullTokenizer, whose last id ends a document")
    add("--null-adds-eod", action="store_true", help="one more id for that, as in Megatron to core 0.16")
    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", type=path, required=True, metavar="PREFIX")
    add("--append-eod", action="store_true", help="end each document with the end-of-document id")
    add("--workers", type=processes, default=1, help="tokenizing processes; the order is kept (default: 1)")
    add("--partitions", type=count_to(1024), default=1, metavar="N", help="order records as N parts would")
    add("--keep-sequential-samples", action="store_true", help="keep the input order despite --partitions")
    add("--dataset-impl", choices=("mmap", "infer"), help="only the mmap format is written")
    add("--handler-name", choices=("", "GeneralPretrainHandler"), help=argparse.SUPPRESS)
    add(*WITHOUT_EFFECT, nargs="?", help=argparse.SUPPRESS)
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    flags = [word.partition("=")[0] for word in argv]
    if refused := [f"Remove {flag}. {remedy}" for flag, remedy in REFUSED.items() if flag in flags]:
        raise UsageError("\n".join(refused))
    parser = _parser()
    known = list(parser._option_string_actions)  # noqa: SLF001 - argparse has no public list
    for flag in flags:
        if flag.startswith("--") and flag not in known:
            close = near_miss(flag, known)
            hint = f"Did you mean {close}?" if close else "See gradslab preprocess --help."
            raise UsageError(f"Unknown flag {flag}. {hint}")
    args = parser.parse_args(argv)
    if ignored := [flag for flag in WITHOUT_EFFECT if flag in flags]:
        _notify(f"Without effect here: {' '.join(ignored)}")
    return args


def main(argv: list[str]) -> int:
    with interrupt_on_sigterm():
        _run(_parse(argv))
    return 0


def _run(args: argparse.Namespace) -> None:
    keys = tuple(dict.fromkeys(args.json_keys))
    options = ReadOptions(
        keys, args.encoding, args.input_format, args.skip_missing_text, args.literal_quotes, notify=_notify
    )
    files = find_files(args.input, options)
    tokenizer = _tokenizer(args)
    started = time.perf_counter()
    try:
        writers = _write(args, files, options, tokenizer)
    except OSError as error:
        raise UsageError(
            f"Cannot write {args.output_prefix}_*: {error.strerror}. Choose another --output-prefix."
        ) from None
    _report(writers, tokenizer, time.perf_counter() - started)


def _write(
    args: argparse.Namespace, files: list[Path], options: ReadOptions, tokenizer: Tokenizer
) -> list[IndexedWriter]:
    passes = 1 if args.keep_sequential_samples else args.partitions
    dtype, record = dtype_for(tokenizer.vocab_size), TokenizerRecord.of(tokenizer, args.append_eod)
    writers = [IndexedWriter(f"{args.output_prefix}_{key}_document", dtype, record) for key in options.keys]
    workers = min(args.workers, max(2, os.cpu_count() or 1))  # more would only take memory
    with ExitStack() as stack:
        for writer in writers:
            stack.enter_context(writer)
        progress = stack.enter_context(ProgressBar(passes * sum(file.stat().st_size for file in files)))
        documents = _documents(files, replace(options, progress=progress.advance), passes)
        encode_documents(documents, tokenizer, writers, args.append_eod, workers)
        for key, writer in zip(options.keys, writers, strict=True):
            if writer.tokens == 0:
                raise UsageError(f'{" ".join(args.input)} is empty, or every "{key}" field in it is.')
            writer.finish()
    return writers


def _tokenizer(args: argparse.Namespace) -> Tokenizer:
    return build_tokenizer(
        TokenizerConfig(
            args.tokenizer_type,
            args.vocab_file,
            args.merge_file,
            args.tokenizer_model,
            args.vocab_size,
            not args.tokenizer_not_use_fast,
            args.null_adds_eod,
        )
    )


def _documents(files: list[Path], options: ReadOptions, passes: int) -> Iterator[Document]:
    """Megatron deals records round-robin to its partitions and joins those. A pass a partition equals it."""
    for number in range(passes):
        everything = (document for file in files for document in read_documents(file, options))
        yield from islice(everything, number, None, passes)


def _report(writers: list[IndexedWriter], tokenizer: Tokenizer, seconds: float) -> None:
    for writer in writers:
        plural = "" if writer.documents == 1 else "s"
        empty = f" ({writer.empty_documents:,} without text)" if writer.empty_documents else ""
        documents = f"{writer.documents:,} document{plural}{empty}"
        print(f"{writer.prefix}.bin and .idx: {documents}, {writer.tokens:,} tokens")
    print(f"Tokenized by {tokenizer.name} in {seconds:.1f} s.")
    print(f"Train with --data-path {writers[0].prefix} and the same tokenizer flags.")


def _notify(message: str) -> None:
    print(message, file=sys.stderr)
