"""The meaning of --split and of the weights in --data-path."""

import math
import re
from itertools import accumulate, pairwise

import numpy as np

from gradslab.data.corpus import Corpus, Part
from gradslab.errors import UsageError

Shares = tuple[float, ...]
SURPLUS = 1.005  # Megatron builds each member of a blend this much longer than its share


def parse_split(split: str) -> Shares:
    numbers = [_number(item) for item in re.split(r"\s*[,/]\s*|\s+", split.strip())]
    shares = [number for number in numbers if number is not None and number >= 0]
    if len(shares) != len(numbers) or len(shares) > 3 or not 0 < sum(shares) < math.inf:
        raise UsageError(
            f"--split {split!r} is not understood. Give up to three shares for training, validation and "
            "test, none negative and not all zero, such as 98,2,0."
        )
    return normalized(shares + [0.0] * (3 - len(shares)))


def parse_blend(items: tuple[str, ...], flag: str) -> tuple[list[str], list[float] | None]:
    """Paths and their weights, from `PATH`, `PATH PATH ...` or `WEIGHT PATH WEIGHT PATH ...`."""
    weights = [_number(item) for item in items[::2]]
    if len(items) == 1 or all(weight is None for weight in weights):
        return [item.strip() for item in items], None
    if len(items) % 2 or None in weights:
        raise UsageError(
            f"{flag} has weights for some paths only. Write WEIGHT PATH for each, or no weights at all "
            "(and ./NAME for a path that looks like a number)."
        )
    positive = [weight for weight in weights if weight is not None and weight > 0]
    if len(positive) != len(weights):
        raise UsageError(f"The weights in {flag} must be above zero. Leave out a corpus that is not wanted.")
    return [item.strip() for item in items[1::2]], positive


def normalized(values: list[float] | Shares) -> Shares:
    array = np.array(values, np.float64)
    return tuple((array / array.sum()).tolist())


def boundaries(shares: Shares, count: int, rules: str) -> list[int]:
    """Four numbers that cut 0..count into training, validation and test."""
    if rules == "head":
        return [0, *(round(share * count) for share in accumulate(shares))]
    sums = list(accumulate(round(share * count) for share in shares))
    return [0, *(max(0, total - (sums[-1] - count)) for total in sums)]


def cut_by_documents(corpus: Corpus, shares: Shares, rules: str) -> list[Part]:
    cuts = boundaries(shares, len(corpus), rules)
    return [Part(corpus, start, corpus.lengths[start:stop]) for start, stop in pairwise(cuts)]


def cut_by_tokens(corpus: Corpus, shares: Shares) -> list[Part]:
    ends = np.cumsum(corpus.lengths, dtype=np.int64)
    starts = ends - corpus.lengths
    parts = []
    for start, stop in pairwise(boundaries(shares, int(ends[-1]), "head")):
        first = min(int(ends.searchsorted(start, "right")), len(ends) - 1)
        span = slice(first, int(starts.searchsorted(stop, "left")))
        lengths = np.minimum(ends[span], stop) - np.maximum(starts[span], start)
        parts.append(Part(corpus, first, lengths.astype(np.int32), start - int(starts[first])))
    return parts


def member_request(requested: int, weight: float, rules: str) -> int:
    share = requested * weight
    return math.ceil((math.ceil(share) if rules == "head" else share) * SURPLUS)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
