"""What the reducer decides from the ranks' statuses. No process is started."""

import numpy as np
import pytest

from gradslab.ddp import status as rules
from gradslab.ddp.status import (
    Call,
    CallHistory,
    Decision,
    Details,
    Operation,
    RankStatus,
    Summary,
    SyncPoint,
)

BACKWARD = RankStatus(0, SyncPoint.BACKWARD, mode=0, buckets=3, present=7, averaged=0, buffers=0, stepped=0)
CLIP = BACKWARD._replace(
    point=SyncPoint.OPTIMIZER, operation=Operation.clip_grad_norm_, optimizer=5, buckets=0, unchanged=1
)
STEP = CLIP._replace(operation=Operation.step, weights_edited=0)
STOCK = BACKWARD._replace(point=SyncPoint.STOCK_OPTIMIZER)
JOINED = RankStatus(0, SyncPoint.JOINED, mode=0, present=7, buffers=0)
CHECK = RankStatus(0, SyncPoint.CHECK)
THREW = RankStatus(threw=1, thrower=1)
DETAILS = Details("0101", "0000", [], None, ["float32 (4,)"])


def summary(*statuses):
    rows = np.array(statuses, dtype=float)
    return Summary(*(RankStatus(*how.reduce(rows)) for how in (np.fmin, np.fmax, np.add)))


def ahead(status):
    return status._replace(went_ahead=1)


@pytest.mark.parametrize(
    ("first", "second", "decision"),
    [
        (BACKWARD, BACKWARD._replace(buckets=1, busy=9, arrivals=4), Decision.AGREED),
        (BACKWARD, BACKWARD._replace(point=SyncPoint.ALLREDUCE), Decision.AGREED),
        (BACKWARD, CLIP, Decision.AGREED),
        (STEP, JOINED, Decision.AGREED),
        (STOCK, STOCK, Decision.AGREED),
        (ahead(STEP), ahead(STEP), Decision.AGREED),
        (STEP, STEP._replace(weights_edited=1), Decision.AGREED),
        *(
            (BACKWARD, BACKWARD._replace(**{field: 1}), Decision.NEEDS_DETAILS)
            for field in ("present", "averaged", "buffers", "stepped", "unusual", "mode")
        ),
        (BACKWARD, STOCK, Decision.NEEDS_DETAILS),
        (BACKWARD, THREW, Decision.THREW),
        (BACKWARD, BACKWARD._replace(model=1), Decision.OUT_OF_STEP),
        (BACKWARD, CHECK, Decision.OUT_OF_STEP),
        (CLIP, STEP, Decision.OUT_OF_STEP),
        (STEP, STEP._replace(optimizer=6), Decision.OUT_OF_STEP),
        (ahead(CLIP), BACKWARD, Decision.UNMATCHED),
        (ahead(CLIP), CLIP._replace(unchanged=0), Decision.UNMATCHED),
        (ahead(CLIP), THREW, Decision.UNMATCHED),
        (ahead(STEP), ahead(STEP._replace(weights_edited=1)), Decision.UNMATCHED),
    ],
)
def test_the_decision_does_not_depend_on_which_rank_says_what(first, second, decision):
    assert rules.decide(summary(first, second)) is rules.decide(summary(second, first, second)) is decision


@pytest.mark.parametrize(
    ("status", "details", "says"),
    [
        (BACKWARD, DETAILS._replace(present="0100", late=[1]), None),
        (JOINED, DETAILS._replace(averaged="0101"), None),
        (BACKWARD._replace(mode=3), DETAILS, "rank 1: a sharded optimizer and a hook"),
        (BACKWARD, DETAILS._replace(problem="It broke."), "On rank 1: It broke."),
        (STOCK, DETAILS, "stepped on rank 1 while"),
        (BACKWARD._replace(stepped=1), DETAILS, "stepped on rank 1 while"),
        (BACKWARD, DETAILS._replace(averaged="0001"), "bias was cleared on ranks 0, 2 only"),
        (BACKWARD, DETAILS._replace(buffers=[]), "rank 1: nothing"),
    ],
)
def test_refusals(status, details, says):
    refusal = rules.find_refusal(
        [BACKWARD, status, BACKWARD], [DETAILS, details, DETAILS], ["weight", "bias"]
    )
    assert refusal is None if says is None else says in refusal


def test_messages_name_the_calls_and_the_ranks():
    text = rules.out_of_step([CLIP, STEP._replace(optimizer=8), CHECK])
    assert "clip_grad_norm_() of optimizer 1; rank 1: step() of optimizer 2; rank 2: check_replicas()" in text
    assert "on rank 1 and 1 more only" in rules.uneven_exception(summary(BACKWARD, THREW, THREW), 3)
    assert rules.uneven_exception(summary(THREW, THREW), 2) is None


def allowed(*calls):
    """For each call, whether it could have gone ahead. A pair stands for ranks that differ."""
    history, answers = CallHistory(), []
    candidates = {Call.of(each) for each in (BACKWARD, BACKWARD._replace(model=1), CLIP, STEP)}
    for call in calls:
        statuses = (call,) if isinstance(call, RankStatus) else call
        assert sum(map(history.may_go_ahead, candidates)) <= 1
        answers.append(int(history.may_go_ahead(Call.of(statuses[0]))))
        history.record(summary(*statuses))
    return answers


def test_a_step_goes_ahead_once_it_has_been_seen():
    assert allowed(*[BACKWARD, CLIP, STEP] * 2) == [0, 0, 0, 1, 1, 1]
    assert allowed(*[BACKWARD, BACKWARD, STEP] * 2) == [0, 1, 0, 1, 1, 1]
    assert allowed(*[BACKWARD] * 200) == [0] + [1] * 199


def test_a_further_backward_waits_where_others_may_have_gone_ahead():
    assert allowed(BACKWARD, STEP, BACKWARD, BACKWARD, STEP)[3:] == [0, 0]


def test_a_call_that_has_gradients_to_reduce_never_goes_ahead():
    reducing = CLIP._replace(unchanged=0)
    assert allowed(*[reducing, STEP] * 3)[2:] == [0, 1, 0, 1]


@pytest.mark.parametrize("pair", [(CLIP, BACKWARD), (STEP, STEP._replace(weights_edited=1))])
def test_after_ranks_have_differed_only_backward_goes_ahead(pair):
    assert allowed(BACKWARD, pair, *[BACKWARD, CLIP, STEP] * 3)[-3:] == [1, 0, 0]
