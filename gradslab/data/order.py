"""Megatron's sample order within one range of documents: shuffle them, join them, shuffle the windows."""

import os
from dataclasses import dataclass

import numpy as np

from gradslab.errors import UsageError


@dataclass(frozen=True)
class Epochs:
    """All that the order takes from the requested sample count."""

    count: int
    windows: int
    early_windows: int  # those before a last epoch that is shuffled apart; `windows` if there is none
    separate_last: bool


def plan_epochs(tokens: int, seq_length: int, requested: int) -> Epochs:
    count = max(1, -(-(requested * seq_length + 1) // tokens))
    windows = (count * tokens - 1) // seq_length
    early = ((count - 1) * tokens - 1) // seq_length
    # A last epoch that is only partly used stays apart, so that it does not thin out the whole ones.
    separate = count > 1 and requested - early < int(0.8 * ((tokens - 1) // seq_length))
    return Epochs(count, windows, early if separate else windows, separate)


def build_order(lengths: np.ndarray, epochs: Epochs, seed: int) -> dict[str, np.ndarray]:
    """`documents` in stream order, where each `ends` in the stream, and the `windows` in sample order.

    Megatron also tabulates where each window starts. A binary search in `ends` finds that when needed.
    """
    check_fits(16 * len(lengths) * epochs.count + 4 * epochs.windows, epochs.windows)
    random = np.random.RandomState(seed)
    documents = np.tile(_counting(len(lengths)), epochs.count)
    _shuffle_halves(random, documents, len(documents) - len(lengths) * epochs.separate_last)
    windows = _counting(epochs.windows)
    _shuffle_halves(random, windows, epochs.early_windows)
    ends = lengths[documents].astype(np.int64)
    return {"documents": documents, "ends": np.cumsum(ends, out=ends), "windows": windows}


def check_fits(index_bytes: int, samples: int) -> None:
    if hasattr(os, "sysconf") and index_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UsageError(
            f"The index of {samples:,} samples needs {index_bytes / 2**30:,.0f} GiB, more than this host "
            "has. Lower --train-iters or --train-samples, or --eval-iters for the validation set."
        )


def _counting(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint32 if count < 2**32 else np.int64)


def _shuffle_halves(random: np.random.RandomState, values: np.ndarray, cut: int) -> None:
    random.shuffle(values[:cut])
    random.shuffle(values[cut:])
