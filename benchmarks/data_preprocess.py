"""Times `gradslab preprocess` beside the bare tokenizer, and watches its memory as the input grows.

    python benchmarks/data_preprocess.py speed --vocab-file vocab.json --merge-file merges.txt
    python benchmarks/data_preprocess.py memory

The command is timed from start to exit. The bare tokenizer is loaded beforehand, gets the documents as a
list in memory, uses all cores, and returns ids that are thrown away.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil

PARAGRAPHS = [part for name in sorted(topics) for part in topics[name].split("\n\n")]


def make_documents(megabytes: float, paragraphs_each: int) -> list[str]:
    rng, documents, size = random.Random(0), [], 0
    while size < megabytes * 1e6:
        documents.append("\n\n".join(rng.choices(PARAGRAPHS, k=paragraphs_each)))
        size += len(documents[-1])
    return documents


def write(path: Path, documents: list[str]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in documents:
            file.write((text if path.suffix == ".txt" else json.dumps({"text": text})) + "\n")
    return path


def start(source: Path, flags: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "gradslab", "preprocess", "--input", str(source), "--append-eod", *flags]
    return subprocess.Popen(
        [*command, "--output-prefix", str(source.parent / "out")], stdout=subprocess.DEVNULL
    )


def finish(process: subprocess.Popen) -> None:
    if process.wait():
        sys.exit("preprocessing failed")


def bare_encoder(args: argparse.Namespace) -> Any:
    if args.tokenizer_model:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=args.tokenizer_model)
        return lambda texts: model.encode(texts, num_threads=args.workers)
    import tokenizers

    bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(args.vocab_file, args.merge_file))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return lambda texts: [encoding.ids for encoding in bpe.encode_batch_fast(texts)]


def bench_speed(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    documents, encode = make_documents(args.megabytes, args.paragraphs), bare_encoder(args)
    batches = [documents[first : first + 1000] for first in range(0, len(documents), 1000)]
    seconds = {"bare tokenizer": 0.0}
    for turn, name in enumerate(("input.jsonl", "input.txt", None)):  # in turns, since machines drift
        started = time.perf_counter()
        for batch in batches[turn::3]:
            encode(batch)
        seconds["bare tokenizer"] += time.perf_counter() - started
        if name:
            source = write(folder / name, documents)
            started = time.perf_counter()
            finish(start(source, flags))
            seconds[name] = time.perf_counter() - started
    for name, taken in seconds.items():
        print(
            f"{name:16} {args.megabytes / taken:5.1f} MB/s, {seconds['bare tokenizer'] / taken:.0%} of bare"
        )


def bench_memory(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    for name in ("input.jsonl", "input.txt"):
        for megabytes in (args.megabytes / 10, args.megabytes):
            process, peak = start(write(folder / name, make_documents(megabytes, 1)), flags), 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    peak = max(peak, sum(each.memory_info().rss for each in [parent, *parent.children()]))
                time.sleep(0.05)
            finish(process)
            print(f"{name:12} {megabytes:5.0f} MB: peak {peak / 2**20:.0f} MiB in all processes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--paragraphs", type=int, default=20, help="in each document of the speed test")
    passed_on = ("--vocab-file", "--merge-file", "--tokenizer-model")
    for flag in passed_on:
        parser.add_argument(flag)
    args = parser.parse_args()
    if args.what == "speed" and not (args.vocab_file or args.tokenizer_model):
        parser.error("speed needs --vocab-file and --merge-file, or a SentencePiece --tokenizer-model")
    values = (args.vocab_file, args.merge_file, args.tokenizer_model)
    flags = [f"{flag}={value}" for flag, value in zip(passed_on, values, strict=True) if value]
    with tempfile.TemporaryDirectory() as folder:
        bench = bench_speed if args.what == "speed" else bench_memory
        bench(args, [*flags, f"--workers={args.workers}"], Path(folder))


if __name__ == "__main__":
    main()
