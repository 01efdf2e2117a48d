"""The tree and the verdicts, at sizes that no test can launch."""

import json
import random

import pytest

from gradslab.health.links import MESSAGE_BYTES, neighbours
from gradslab.health.status import (
    Status,
    Summary,
    clip,
    crashed,
    judge,
    left,
    merge,
    position,
)
from gradslab.health.stragglers import Stragglers


def summary_at(rank, statuses, came_from=None):
    """What `rank` learns from its neighbours' heartbeats."""
    others = [peer for peer in neighbours(rank, len(statuses)) if peer != came_from]
    return merge([Summary.of(statuses[rank]), *(summary_at(peer, statuses, rank) for peer in others)])


def job_of(size, **fields):
    return [Status(rank, "host", 1, step=5, collectives=9)._replace(**fields) for rank in range(size)]


def warnings_in(seconds, summary_by):
    """The times and texts, at four heartbeats a second."""
    stragglers = Stragglers(patience_s=10, window_s=10)
    said = ((beat / 4, stragglers.review(summary_by(beat / 4), beat / 4)) for beat in range(4 * seconds))
    return [(now, text) for now, text in said if text]


@pytest.mark.parametrize("size", [*range(1, 20), 1000, 1024])
def test_the_links_form_a_shallow_tree(size):
    links = [neighbours(rank, size) for rank in range(size)]
    assert max(map(len, links)) <= 3 and sum(map(len, links)) == 2 * (size - 1)
    assert all(rank in links[peer] for rank in range(size) for peer in links[rank])
    reached = {0}
    for _ in range(size.bit_length() - 1):
        reached |= {peer for rank in reached for peer in links[rank]}
    assert len(reached) == size


@pytest.mark.parametrize("says_it_waits", [True, False])
def test_one_hung_rank_in_1024_is_found_from_anywhere(says_it_waits):
    draw = random.Random(0)
    for victim in (0, 1023, draw.randrange(1024)):
        statuses = job_of(1024, idle_s=61, waiting=says_it_waits)
        statuses[victim] = statuses[victim]._replace(waiting=False, collectives=9 if says_it_waits else 8)
        summary = summary_at(draw.randrange(1024), statuses)
        assert judge(summary, timeout_s=60, settle_s=2).rank == victim
        assert judge(summary, timeout_s=65, settle_s=2) is None
        assert Stragglers(patience_s=10, window_s=10).review(summary, 0).startswith(f"rank {victim} ")


@pytest.mark.parametrize("fields", [{}, {"waiting": True}, {"waiting": True, "timed_out_s": 9}])
def test_nobody_is_blamed_when_all_are_busy_or_all_wait(fields):
    summary = summary_at(3, job_of(8, idle_s=1e4, **fields))
    assert judge(summary, timeout_s=60, settle_s=2) is None and not warnings_in(60, lambda now: summary)


def test_a_rank_that_is_a_little_slow_in_every_step_is_a_straggler():
    statuses = job_of(8, waiting_share=0.6)
    assert not warnings_in(60, lambda now: summary_at(0, statuses))
    statuses[6] = statuses[6]._replace(waiting_share=0.1)
    times, texts = zip(*warnings_in(400, lambda now: summary_at(0, statuses)), strict=True)
    assert times == (20.25, 320.25) and all(text.startswith("rank 6 ") for text in texts)


@pytest.mark.parametrize("offset_s", [0, 1, 5, 9])
@pytest.mark.parametrize("change_s", [30, 32, 35, 39])
def test_ranks_that_all_begin_to_wait_more_have_no_straggler(offset_s, change_s):
    def share(now, offset_s):
        """Of the last whole window. All ranks wait from `change_s` on, for a minute."""
        end = (now - offset_s) // 10 * 10 + offset_s
        return max(0, min(end, change_s + 60) - max(end - 10, change_s)) / 10

    gaps = []

    def summary_by(now):
        own, heard = share(now, 0), share(now - 0.5, offset_s)
        gaps.append(abs(own - heard))
        return summary_at(0, [Status(0, "a", 1, waiting_share=own), Status(1, "b", 1, waiting_share=heard)])

    assert not warnings_in(130, summary_by) and max(gaps) >= 0.5


@pytest.mark.parametrize("character", ['"', "\\", "汉", "\0", "\ud800"])
def test_the_longest_message_fits(character):
    def text(size):
        return clip(character * 1000, size)

    status = Status(
        2**31,
        text(64),
        2**31,
        2**63,
        text(48),
        text(96),
        2**63,
        1e9 + 0.001,
        False,
        1e9,
        0.123,
        1e9,
        2**63,
        2**63,
        1e9 + 0.001,
        False,
    )
    verdicts = [vars(make(status, text(300))) for make in (crashed, left)]
    message = {"status": status, "summary": Summary.of(status), "verdicts": verdicts, "bye": True}
    assert len(json.dumps(message, ensure_ascii=False).encode()) <= MESSAGE_BYTES


def stalled_job(size):
    """Every device is inside collective 8, and every host is blocked further on."""
    device = {"device_reached": position(7, 4), "device_awaited": position(8, 1), "device_overdue": True}
    statuses = job_of(size, idle_s=61, device_stalled_s=61, **device)
    statuses[1] = statuses[1]._replace(collectives=8)  # Its host blocked sooner, which is no fault.
    return statuses


def test_the_stuck_device_is_the_one_before_the_collective():
    statuses = stalled_job(1024)
    statuses[700] = statuses[700]._replace(device_reached=position(7, 3), device_awaited=position(7, 4))
    verdict = judge(summary_at(5, statuses), timeout_s=60, settle_s=2)
    assert (verdict.kind, verdict.rank) == ("device", 700)


def test_no_rank_is_blamed_when_the_devices_stall_alike():
    statuses = stalled_job(8)
    statuses[0] = statuses[0]._replace(device_reached=position(7, 5))  # It makes a mark of its own.
    verdict = judge(summary_at(5, statuses), timeout_s=60, settle_s=2)
    assert verdict.kind == "devices" and "rank" not in verdict.text


def test_a_hung_host_is_found_although_the_others_devices_stall():
    statuses = stalled_job(8)
    statuses[6] = Status(6, "host", 1, collectives=7, idle_s=61, device_reached=position(7, 2))
    verdict = judge(summary_at(5, statuses), timeout_s=60, settle_s=2)
    assert (verdict.kind, verdict.rank) == ("hung", 6)


def test_long_work_on_every_device_is_left_alone():
    device = {"device_reached": position(9, 1), "device_awaited": position(9, 2), "device_overdue": True}
    assert judge(summary_at(0, job_of(8, idle_s=1e4, **device)), timeout_s=60, settle_s=2) is None
