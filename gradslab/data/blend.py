"""Megatron's blend order, exactly, at array speed.

Position i goes to the member with the largest deficit, weight * max(i, 1) - count. That is sequential, but
it forgets its past: runs from nearly the same counts soon coincide. So the positions are cut into lanes
that start from guessed counts and advance together as rows of one array. A lane whose start is not the end
of the lane before is run again. When every start matches, the result is the sequential one, by induction.
"""

import math

import numpy as np

from gradslab.data.order import check_fits

SHORTLIST_FROM = 128  # members; below this, comparing all of them is quicker than choosing which to compare


def blend_order(weights: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """For each position, its `member` and which `sample` of that member. Weights sum to 1."""
    check_fits(8 * length, length)
    member_type = np.min_scalar_type(len(weights))
    sample_type = np.uint32 if length < 2**31 else np.int64
    if (weights == weights[0]).all():
        sample, member = np.divmod(np.arange(length, dtype=sample_type), len(weights))
        return {"member": member.astype(member_type), "sample": sample}
    steps = max(1, min(length, max(8 * math.isqrt(length), 32 * len(weights))))
    firsts = np.arange(0, max(length, 1), steps, dtype=np.float64)
    member = np.empty((len(firsts), steps), member_type)
    sample = np.empty((len(firsts), steps), sample_type)
    starts = _first_guess(weights, firsts, warm_up=steps // 4)
    ends, lowest = starts.copy(), np.zeros(len(firsts))
    stale = np.arange(len(firsts))
    while len(stale):
        counts = starts[stale]
        member[stale], sample[stale], lowest[stale] = _advance(weights, counts, firsts[stale], steps)
        ends[stale] = counts
        stale = _correct_starts(weights, starts, ends, firsts, lowest)
    return {"member": member.ravel()[:length], "sample": sample.ravel()[:length]}


def _first_guess(weights: np.ndarray, firsts: np.ndarray, warm_up: int) -> np.ndarray:
    """Largest-remainder shares a little before each lane, run forward so that most errors die out."""
    earlier = firsts[1:] - warm_up
    shares = earlier[:, None] * weights
    counts = np.floor(shares)
    place = np.argsort(np.argsort(counts - shares, axis=1, kind="stable"), axis=1)
    counts += place < (earlier - counts.sum(axis=1))[:, None]
    if len(counts):
        _advance(weights, counts, earlier, warm_up)
    return np.vstack([np.zeros_like(weights), counts])


def _correct_starts(
    weights: np.ndarray, starts: np.ndarray, ends: np.ndarray, firsts: np.ndarray, lowest: np.ndarray
) -> np.ndarray:
    """Moves each start to the best guess at the end of the lane before. Returns the lanes that changed."""
    stale: list[int] = []
    idle = ends == starts
    for lane in range(1, len(starts)):
        start = ends[lane - 1]
        if stale and stale[-1] == lane - 1:
            # An error in a rare member's count outlives many lanes. Its correction is carried through
            # those in which the member cannot have won, or the truth would advance by one lane a pass.
            before, shares = starts[lane - 1], weights * firsts[lane]
            unserved = idle[lane - 1] & (shares - before < lowest[lane - 1])
            start = np.where(unserved, before, np.maximum(start, before))
            while start.sum() < firsts[lane]:
                start[np.where(idle[lane - 1], -np.inf, shares - start).argmax()] += 1
            while start.sum() > firsts[lane]:
                start[np.where(start > before, shares - start, np.inf).argmin()] -= 1
        if not np.array_equal(start, starts[lane]):
            starts[lane] = start
            stale.append(lane)
    return np.array(stale, dtype=np.int64)


def _advance(
    weights: np.ndarray, counts: np.ndarray, firsts: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runs each row of `counts` on, in place. Returns by lane: members, samples, least winning deficit."""
    member = np.empty((steps, len(counts)), np.min_scalar_type(len(weights)))
    sample = np.empty((steps, len(counts)), np.uint32 if firsts[-1] + steps < 2**32 else np.int64)
    lowest = np.full(len(counts), np.inf)
    stride = 2 * math.isqrt(len(weights)) if len(weights) >= SHORTLIST_FROM else 64
    lanes = np.arange(len(counts))[:, None]
    for step in range(0, steps, stride):
        block = slice(step, min(step + stride, steps))
        positions = np.maximum(np.arange(block.start, block.stop)[:, None] + firsts, 1)
        listed = _shortlist(weights, counts, positions)
        listed_counts = counts[lanes, listed]
        chosen, sample[block] = _choose(weights[listed], listed_counts, positions)
        member[block] = listed.ravel()[chosen]
        counts[lanes, listed] = listed_counts
        np.minimum(lowest, (weights[member[block]] * positions - sample[block]).min(axis=0), out=lowest)
    return member.T, sample.T, lowest


def _shortlist(weights: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each lane, the members that can win in these steps, in order, padded with some that cannot."""
    if len(weights) < SHORTLIST_FROM:
        return np.tile(np.arange(len(weights)), (len(counts), 1))
    # In n steps one of the n largest deficits is still unserved, and every winner must match it.
    deficits = positions[0][:, None] * weights - counts
    deficits.partition(-len(positions), axis=1)
    hopeless = positions[-1][:, None] * weights - counts < deficits[:, -len(positions), None]
    width = len(weights) - hopeless.sum(axis=1).min()
    return np.ascontiguousarray(np.argsort(hopeless, axis=1, kind="stable")[:, :width])


def _choose(weights: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rule itself, with Megatron's rounding and ties. Returns flat indices into `counts`, and samples."""
    chosen = np.empty(positions.shape, np.int64)
    sample = np.empty(positions.shape)
    deficits = np.empty_like(counts)
    flat = counts.reshape(-1)
    row_starts = np.arange(0, counts.size, counts.shape[1])
    for step, position in enumerate(positions[:, :, None]):
        np.multiply(weights, position, out=deficits)
        deficits -= counts
        winners = np.add(deficits.argmax(axis=1), row_starts, out=chosen[step])
        sample[step] = served = flat[winners]
        flat[winners] = served + 1
    return chosen, sample
