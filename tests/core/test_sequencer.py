"""The order of gathers and reductions, with threads for ranks and no tensors."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradslab.ddp.plans import REVIEW_PASSES, Entry, Level, decode, encode, look_ahead, merge
from gradslab.ddp.sequencer import Sequencer
from gradslab.ddp.status import RankStatus, Summary, SyncPoint
from gradslab.errors import ReplicaError

TIMEOUT = timedelta(seconds=30)
entries = st.builds(Entry, st.integers(0, 3), st.integers(0, 6), st.integers(0, 2))


class Model:
    in_backward = False

    def __init__(self):
        self.launches, self.whole, self.most = [], set(), 0

    def share(self, unit):
        return 1

    def gather(self, unit):
        self.launches.append(("gather", unit))
        self.whole.add(unit)
        self.most = max(self.most, len(self.whole))

    def evict(self, unit, reusable):
        self.whole.remove(unit)

    def reduce(self, unit, part):
        self.launches.append(("reduce", unit))

    def before_waiting(self):
        pass

    def trace_reads(self):
        return ()


class Rank:
    def __init__(self, number, rows, barrier):
        self.number, self._rows, self._barrier, self.exchanges = number, rows, barrier, 0
        self.model, self.sequencer = Model(), Sequencer(self._swap, self._gather)
        self.sequencer.add(0, self.model, TIMEOUT)

    def _gather(self, value):
        self._rows[self.number] = value
        self._barrier.wait()
        rows = list(self._rows)
        self._barrier.wait()
        return rows

    def _swap(self, status, timeout):
        self.exchanges += 1
        rows, launches = zip(*self._gather((status, list(self.model.launches))), strict=True)
        assert launches.count(launches[0]) == len(launches), "a rank waits for steps that another has not"
        return Summary(*(RankStatus(*f.reduce(np.array(rows))) for f in (np.fmin, np.fmax, np.add)))

    def use(self, level, unit):
        self.sequencer.use(level, Entry(0, unit))
        assert unit in self.model.whole

    def forward(self, units):
        for unit in units:
            self.use(Level.FORWARD, unit)
        self.sequencer.end(Level.FORWARD_END)

    def step(self, units):
        """Returns the launches and the number of exchanges."""
        start, exchanges = len(self.model.launches), self.exchanges
        self.forward(units)
        for unit in reversed(units):
            self.use(Level.BACKWARD, unit)
            before = len(self.model.launches)
            self.sequencer.use(Level.BACKWARD, Entry(0, unit, 1))
            assert ("reduce", unit) in self.model.launches[before:]
        self.sequencer.exchange(RankStatus(point=SyncPoint.BACKWARD), TIMEOUT)
        self.sequencer.evict_all(0)
        return self.model.launches[start:], self.exchanges - exchanges


def on_ranks(count, program):
    rows, barrier = [None] * count, threading.Barrier(count, timeout=TIMEOUT.seconds)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(program, [Rank(number, rows, barrier) for number in range(count)]))


@given(st.sampled_from(Level), entries, st.sampled_from(Level), entries)
def test_a_need_survives_a_float_and_lower_levels_come_first(level, entry, other, another):
    assert decode(float(encode(level, entry))) == (level, entry)
    assert level >= other or encode(level, entry) < encode(other, another)


@given(st.lists(st.lists(entries, max_size=8), max_size=4))
def test_a_merged_plan_holds_every_sequence_in_its_order(sequences):
    merged = merge(Level.BACKWARD, sequences)
    for sequence in sequences:
        rest = iter(merged)
        assert all(entry in rest for entry in sequence)


def test_small_units_are_gathered_further_ahead():
    steps = [Entry(0, 0), Entry(0, 0, 1), Entry(0, 1), Entry(0, 0), Entry(0, 2), Entry(0, 3)]
    assert look_ahead(steps, 0, lambda entry: 1) == ([Entry(0, 0), Entry(0, 1)], 3)
    assert look_ahead(steps, 0, lambda entry: 0.5) == ([Entry(0, 0), Entry(0, 1), Entry(0, 2)], 5)


def test_a_repeated_step_gathers_ahead_and_keeps_the_last_units_for_backward():
    def program(rank):
        rank.step([0, 1, 2, 3])
        return *rank.step([0, 1, 2, 3]), rank.model.most

    forward = [("gather", unit) for unit in range(4)]
    backward = [("reduce", 3), ("gather", 1), ("reduce", 2), ("gather", 0), ("reduce", 1), ("reduce", 0)]
    assert on_ranks(2, program) == [(forward + backward, 4, 2)] * 2


def test_layers_of_one_rank_are_learnt_and_then_forgotten():
    def program(rank):
        own = [0, 1 + rank.number, 4]
        learnt = [rank.step(own)[1] for _ in range(2)][-1]
        launches = [rank.step([0, 4])[0] for _ in range(2 * REVIEW_PASSES)]
        return learnt, {unit for _, unit in launches[0]}, {unit for _, unit in launches[-1]}

    (exchanges, before, after), *others = on_ranks(3, program)
    assert exchanges <= 8 and before == {0, 1, 2, 3, 4} and after == {0, 4}
    assert others == [(exchanges, before, after)] * 2


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_needs_is_served_in_one_order(seed):
    def program(rank):
        draw = random.Random(10 * seed + rank.number)
        for _ in range(6):
            for _ in range(draw.randrange(3)):
                rank.use(Level.READ, draw.randrange(6))
            for _ in range(draw.randrange(2)):
                rank.forward(draw.choices(range(6), k=3))
            rank.step(draw.choices(range(6), k=draw.randrange(6)))
        return rank.model.launches, rank.model.most

    first, *others = on_ranks(3, program)
    assert others == [first] * 2 and first[1] == 2


def test_a_model_that_one_rank_has_dropped_is_refused():
    def program(rank):
        second = Model()
        rank.sequencer.add(1, second, TIMEOUT)
        if rank.number == 0:
            with pytest.raises(ReplicaError, match="has dropped this model"):
                rank.sequencer.use(Level.READ, Entry(1, 0))
            assert not second.launches
        else:
            del second
            gc.collect()
        return rank.step([0, 1])[0]

    first, second = on_ranks(2, program)
    assert first == second
