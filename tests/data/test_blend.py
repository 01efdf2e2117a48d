import numpy as np
import pytest

from gradslab.data import blend

rng = np.random.default_rng(0)
WEIGHTS = {
    "one": [1],
    "ties": [0.3, 0.7],
    "neat": [5, 5, 10, 20, 60],
    "equal": [1] * 7,
    "rare": [0.31, 0.69, 4e-5, 2e-4],
    "wide": rng.lognormal(0, 4, 40),
    "many": rng.lognormal(0, 1, 300),
    "many and wide": rng.lognormal(0, 3, 300),
    "many ties": [1] * 100 + [3] * 60,
}


def one_by_one(weights, length):
    counts, order = np.zeros(len(weights)), []
    for position in range(length):
        member = (weights * max(position, 1) - counts).argmax()
        order.append((member, counts[member]))
        counts[member] += 1
    return np.array(order).reshape(length, 2).T


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_order_is_the_sequential_one(name):
    weights = np.array(WEIGHTS[name]) / np.sum(WEIGHTS[name])
    members, samples = one_by_one(weights, 60_001)
    for length in (0, 1, 2, 65, 1000, 60_001):
        order = blend.blend_order(weights, length)
        assert np.array_equal(order["member"], members[:length])
        assert np.array_equal(order["sample"], samples[:length])


@pytest.mark.parametrize("name", ["rare", "many and wide"])
def test_wrong_guesses_cost_time_but_not_exactness(name, monkeypatch):
    weights = np.array(WEIGHTS[name]) / np.sum(WEIGHTS[name])

    def all_to_the_last(weights, firsts, warm_up):
        return np.outer(firsts, np.arange(len(weights)) == len(weights) - 1)

    monkeypatch.setattr(blend, "_first_guess", all_to_the_last)
    assert np.array_equal(blend.blend_order(weights, 20_000)["member"], one_by_one(weights, 20_000)[0])


def test_rare_members_take_few_passes(monkeypatch):
    passes = []
    advance = blend._advance
    monkeypatch.setattr(blend, "_advance", lambda *arguments: passes.append(1) or advance(*arguments))
    weights = np.random.default_rng(1).lognormal(0, 5, 30)
    blend.blend_order(weights / weights.sum(), 1_000_000)
    assert 2 < len(passes) <= 7
