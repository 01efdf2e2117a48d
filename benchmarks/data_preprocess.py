"""Times `gradslab preprocess` on each format, and watches its memory as the input grows tenfold.

    python benchmarks/data_preprocess.py speed --baseline ../older-checkout
    python benchmarks/data_preprocess.py memory

The command is timed from start to exit, in turns with the baseline, and medians are shown. The tokenizer is
a BPE that is trained here, unless --tokenizer-flags names another.
"""

import argparse
import csv
import gzip
import json
import os
import random
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[1]
PARAGRAPHS = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
TABLES = ("parquet", "arrow", "csv")
FORMATS = ("jsonl", "jsonl.gz", "json", "txt", *TABLES)


def make_documents(megabytes: float, paragraphs_each: int) -> list[str]:
    """No two are equal, so Parquet cannot store them as a small dictionary."""
    rng, documents, size = random.Random(0), [], 0
    while size < megabytes * 1e6:
        documents.append("\n\n".join([str(size), *rng.choices(PARAGRAPHS, k=paragraphs_each)]))
        size += len(documents[-1])
    return documents


def write(folder: Path, form: str, documents: list[str]) -> Path:
    path = folder / f"input.{form}"
    if form == "parquet":  # one row group, the hardest case for memory
        pq.write_table(pa.table({"text": documents}), path, row_group_size=len(documents))
    elif form == "arrow":  # as save_to_disk writes it
        table = pa.table({"text": documents})
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, 1000)
    else:
        with (gzip.open if form.endswith("gz") else open)(path, "wt", encoding="utf-8", newline="") as file:
            if form == "csv":
                csv.writer(file).writerows([("id", "text"), *enumerate(documents)])
            elif form == "json":
                json.dump([{"text": text} for text in documents], file)
            else:
                for text in documents:
                    file.write((text if form == "txt" else json.dumps({"text": text})) + "\n")
    return path


def trained_tokenizer(folder: Path) -> list[str]:
    import tokenizers

    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(PARAGRAPHS, 8000, special_tokens=["<|endoftext|>"], show_progress=False)
    vocab, merges = bpe.save_model(str(folder))
    return ["--vocab-file", vocab, "--merge-file", merges]


def start(checkout: Path, source: Path, flags: list[str]) -> subprocess.Popen:
    command = [sys.executable, checkout / "tools" / "preprocess_data.py", "--input", source, "--append-eod"]
    return subprocess.Popen(
        [*command, *flags, "--output-prefix", source.parent / "out"], stdout=subprocess.DEVNULL
    )


def finish(process: subprocess.Popen) -> None:
    if process.wait():
        sys.exit("preprocessing failed")


def timed(checkout: Path, source: Path, flags: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time in all processes."""
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    finish(start(checkout, source, flags))
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def bench_speed(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    megabytes = args.megabytes or 20
    documents = make_documents(megabytes, args.paragraphs)
    for form in args.formats or FORMATS:
        source = write(folder, form, documents)
        checkouts = {"here": ROOT} | (
            {"baseline": args.baseline} if args.baseline and form not in TABLES else {}
        )
        runs = [[timed(each, source, flags) for each in checkouts.values()] for _ in range(args.runs)]
        row = []
        for name, times in zip(checkouts, zip(*runs, strict=True), strict=True):
            clock, cpu = map(statistics.median, zip(*times, strict=True))
            row.append(f"{name} {megabytes / clock:6.1f} MB/s, {cpu:5.2f} s of CPU")
        print(f"{form:9}", "    ".join(row), flush=True)


def bench_memory(args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    largest = args.megabytes or 200
    for form in args.formats or ["parquet"]:
        for megabytes in (largest / 10, largest):
            source = write(folder, form, make_documents(megabytes, args.paragraphs))
            process, peak = start(ROOT, source, flags), 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    peak = max(peak, sum(each.memory_info().rss for each in [parent, *parent.children()]))
                time.sleep(0.05)
            finish(process)
            print(
                f"{form:9} {megabytes:5.0f} MB of text: peak {peak / 2**20:.0f} MiB in all processes",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("--baseline", type=Path, help="another checkout, timed on text and JSON")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, help="default: all, or parquet for memory")
    parser.add_argument("--megabytes", type=float, help="of text (default: 20, or 200 for memory)")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--paragraphs", type=int, default=20, help="in each document")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--tokenizer-flags", type=shlex.split, help="such as '--tokenizer-type ByteTokenizer'"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = args.tokenizer_flags or trained_tokenizer(Path(folder))
        bench = bench_speed if args.what == "speed" else bench_memory
        bench(args, [*flags, f"--workers={args.workers}"], Path(folder))


if __name__ == "__main__":
    main()
