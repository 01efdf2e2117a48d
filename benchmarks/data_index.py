"""Times the sample index and the blend order, beside megatron-core's if that is installed.

    python benchmarks/data_index.py corpus [--documents 10_000_000]
    python benchmarks/data_index.py blend [--samples 10_000_000] [--members 2 22 100 1000]

The corpus is a sparse file, so it takes no disk space. Results are compared with megatron-core's too.
"""

import argparse
import importlib.util
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gradslab.data import DataConfig, TokenizerConfig, build_datasets, build_tokenizer
from gradslab.data.blend import blend_order
from gradslab.data.indexed import HEADER, MAGIC

SEQ_LENGTH, SEED, VOCAB_SIZE = 2048, 1234, 50257
HAVE_MEGATRON = importlib.util.find_spec("megatron") is not None


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def peak_mib(function: Callable[[], Any]) -> float:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def write_sparse_corpus(prefix: str, documents: int) -> int:
    lengths = np.random.default_rng(0).integers(1, 2000, documents, dtype=np.int64)
    with open(prefix + ".idx", "wb") as file:
        file.write(HEADER.pack(MAGIC, 1, 8, documents, documents + 1))
        for array in (lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(documents + 1)):
            array.tofile(file)
    with open(prefix + ".bin", "wb") as file:
        file.truncate(2 * int(lengths.sum()))
    return int(lengths.sum())


def megatron_builder(prefix: str, samples: int, cache: str) -> Callable[[], Any]:
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.tokenizers import MegatronTokenizer

    config = GPTDatasetConfig(
        random_seed=SEED,
        sequence_length=SEQ_LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=VOCAB_SIZE),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return lambda: BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def bench_corpus(documents: int, folder: Path) -> None:
    prefix = str(folder / "corpus")
    tokens = write_sparse_corpus(prefix, documents)
    samples = (tokens - 1) // SEQ_LENGTH
    tokenizer = build_tokenizer(TokenizerConfig(vocab_size=VOCAB_SIZE))

    def build(cache: str) -> Any:
        config = DataConfig(
            data_path=(prefix,), split="1", seq_length=SEQ_LENGTH, seed=SEED, cache_path=str(folder / cache)
        )
        return build_datasets(config, tokenizer, (samples, 0, 0), print)[0]

    ours, seconds = timed(lambda: build("ours"))
    print(f"{tokens:,} tokens, {documents:,} documents, {len(ours):,} samples")
    print(f"  gradslab       {seconds:.2f} s, from the cache {timed(lambda: build('ours'))[1]:.2f} s", end="")
    print(f", peak {peak_mib(lambda: build('traced')):.0f} MiB")
    ours.batch(range(5000))
    print(
        f"  one sample     {timed(lambda: ours.batch(range(5000)))[1] / 5000 * 1e6:.1f} us, pages in memory"
    )
    if HAVE_MEGATRON:
        theirs, seconds = timed(megatron_builder(prefix, samples, str(folder / "theirs")))
        same = np.array_equal(theirs.document_index, ours._documents)
        same &= np.array_equal(theirs.shuffle_index, ours._windows)
        print(f"  megatron-core  {seconds:.2f} s, same order: {same}")


def bench_blend(samples: int, members: int, spread: float) -> None:
    weights = np.random.default_rng(members).lognormal(0, spread, members)
    weights /= weights.sum()
    ours, seconds = timed(lambda: blend_order(weights, samples))
    line = f"{members:5} members, least weight {weights.min():.0e}: gradslab {seconds:5.2f} s"
    if HAVE_MEGATRON:
        from megatron.core.datasets.helpers import build_blending_indices

        member, sample = np.zeros(samples, np.int16), np.zeros(samples, np.int64)
        _, seconds = timed(lambda: build_blending_indices(member, sample, weights, members, samples, False))
        same = np.array_equal(member, ours["member"]) and np.array_equal(sample, ours["sample"])
        line += f", megatron-core {seconds:5.2f} s, same order: {same}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("corpus", "blend"))
    parser.add_argument("--documents", type=int, nargs="+", default=[2_500_000, 10_000_000])
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--members", type=int, nargs="+", default=[2, 22, 100, 1000])
    parser.add_argument("--spread", type=float, nargs="+", default=[1, 3], help="sigma of log-normal weights")
    args = parser.parse_args()
    if args.what == "corpus":
        for documents in args.documents:
            with tempfile.TemporaryDirectory() as folder:
                bench_corpus(documents, Path(folder))
    else:
        for members in args.members:
            for spread in args.spread:
                bench_blend(args.samples, members, spread)


if __name__ == "__main__":
    main()
