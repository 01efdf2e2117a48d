"""run_on_all_ranks, with a thread for each rank."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradslab.agreement import by_rank, name_ranks, run_on_all_ranks
from gradslab.errors import CheckpointError, CommunicationError, UsageError


def outcomes(*results, **options):
    """What each rank gets, when its step returns or raises its entry of `results`."""
    board, barrier = [None] * len(results), threading.Barrier(len(results), timeout=30)

    def one_rank(rank):
        def gather(value):
            board[rank] = json.dumps(value)
            barrier.wait()
            return [json.loads(each) for each in board]

        def step():
            if isinstance(results[rank], Exception):
                raise results[rank]
            return results[rank]

        try:
            return run_on_all_ranks(gather, step, **options)
        except Exception as error:
            return type(error), str(error)

    with ThreadPoolExecutor(len(results)) as pool:
        return list(pool.map(one_rank, range(len(results))))


def test_every_rank_gets_all_results():
    assert outcomes(1, None, {"error": 2}) == [[1, None, {"error": 2}]] * 3


def test_an_error_keeps_its_type_and_names_the_ranks_unless_all_failed():
    assert outcomes(0, UsageError("no"), UsageError("no")) == [(UsageError, "On ranks 1, 2: no")] * 3
    assert outcomes(CheckpointError("a"), UsageError("b")) == [(CheckpointError, "a")] * 2


def test_other_errors_are_shared_only_on_request():
    shared = outcomes(0, KeyError("k"), catch=(KeyError,), raise_as=CheckpointError, context="Cannot")
    assert shared == [(CheckpointError, "On rank 1: Cannot: KeyError: 'k'")] * 2
    assert outcomes(KeyError("k")) == [(KeyError, "'k'")]


def test_a_broken_group_is_not_used_again():
    def step():
        raise CommunicationError("gone")

    with pytest.raises(CommunicationError, match="gone"):
        run_on_all_ranks(pytest.fail, step, catch=(Exception,))


def test_ranks_are_named_briefly():
    assert name_ranks(range(10)) == "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more"
    assert by_rank(["fp16", "bf16", "fp16"]) == "ranks 0, 2: fp16; rank 1: bf16"
