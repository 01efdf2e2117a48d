"""What the ranks tell each other, and what follows from it. No tensors, processes or clocks."""

import math
from collections.abc import Sequence
from enum import Enum, IntEnum
from itertools import zip_longest
from typing import Any, NamedTuple

from gradslab.agreement import by_rank, name_ranks

ABSTAIN = math.nan
"""In a status: counts for neither the minimum nor the maximum."""

RECOVER = "To go on, call zero_grad_buffer() on every rank and skip the batch."


class SyncPoint(IntEnum):
    """Where a rank is. Ranks at the points before NORM take part in the same reduction."""

    BACKWARD = 0
    ALLREDUCE = 1
    JOINED = 2
    OPTIMIZER = 3
    STOCK_OPTIMIZER = 4
    NORM = 5
    UPDATE = 6
    GATHER = 7
    CHECK = 8
    BUFFERS = 9


class Operation(IntEnum):
    """A collective call of DistributedOptimizer, by its method's name."""

    step = 0
    clip_grad_norm_ = 1
    scale_gradients = 2
    count_zero_gradients = 3
    gather_gradients = 4


class Interleaving(IntEnum):
    """Whether other code launched collectives during this backward."""

    NO = 0
    UNKNOWN = 1
    YES = 2


class Unfinished(IntEnum):
    """The `value` of a status in backward, from a rank that will be back with another."""

    ASKS = -2
    """For a round."""
    ACCUMULATES = -1
    """Its backward was inside no_sync()."""


_WORDS = {
    SyncPoint.BACKWARD: "backward",
    SyncPoint.ALLREDUCE: "allreduce_gradients()",
    SyncPoint.JOINED: "Join",
    SyncPoint.STOCK_OPTIMIZER: "optimizer.step()",
    SyncPoint.NORM: "the gradient norm",
    SyncPoint.UPDATE: "the weight update",
    SyncPoint.GATHER: "a gather of state",
    SyncPoint.CHECK: "check_replicas()",
    SyncPoint.BUFFERS: "a forward that broadcasts the buffers",
}


class RankStatus(NamedTuple):
    """The message of a status exchange. Its size does not depend on the model or on the rank count."""

    model: float = ABSTAIN
    point: float = ABSTAIN
    operation: float = ABSTAIN
    optimizer: float = ABSTAIN
    mode: float = ABSTAIN
    """1 for sharded gradients, plus 2 for a communication hook."""
    buckets: float = 0
    """How many this rank has launched, or needs."""
    sparse: float = 0
    """Whether it has a sparse gradient that the others have not seen."""
    present: float = ABSTAIN
    """A checksum, as the next three are. Where one differs, the ranks swap the details."""
    averaged: float = ABSTAIN
    buffers: float = ABSTAIN
    arrivals: float = ABSTAIN
    """Of the order in which backward made the gradients."""
    interleaving: float = Interleaving.NO
    stepped: float = ABSTAIN
    unusual: float = 0
    weights_edited: float = ABSTAIN
    """A checksum of which sharded weights this rank has edited; 0 for none."""
    unchanged: float = 0
    """Whether this rank's gradients are as the last reduction left them."""
    went_ahead: float = 0
    """Whether this rank has acted without waiting for the others' statuses; -1 if it asks for a round."""
    threw: float = 0
    thrower: float = ABSTAIN
    active_rank: float = ABSTAIN
    """This rank, unless it has joined."""
    busy: float = ABSTAIN
    """See `StepTimer.busy`."""
    value: float = ABSTAIN
    """What the call wants summed or compared, such as this rank's part of a norm."""
    settings: float = ABSTAIN
    """A checksum of the optimizers' calls that have not been compared yet."""
    next_settings: float = ABSTAIN
    """Of the optimizers' groups as they are now. Where it differs, the next step waits."""
    late_settings: float = ABSTAIN
    """This and the next two come from the device, and are negative until they can be read."""
    late_edits: float = ABSTAIN
    weights: float = ABSTAIN
    shard_taken: float = ABSTAIN
    """Whether a sharded optimizer's `state_dict()` has been called."""
    local: float = 0
    """Whether this rank has taken a deliberate local step."""
    interrupt: float = 0
    """Whether this rank holds back a signal's exception: see `health.interrupts`."""
    need: float = ABSTAIN
    """What this rank needs of the others while weights are sharded: see `plans.encode`."""
    models: float = ABSTAIN
    """A checksum of which models with sharded weights it still has."""
    reads: float = ABSTAIN
    """Of its need, and of its use of sharded weights between passes. Where it differs, edits are counted."""
    edits: float = ABSTAIN
    """How many sharded weights it has edited, and not yet shown to the others."""
    reader_edits: float = ABSTAIN
    """The same, from a rank that needs weights and may thus be behind."""


class Summary(NamedTuple):
    """Each field's minimum, maximum and sum over the ranks."""

    low: RankStatus
    high: RankStatus
    total: RankStatus

    def differ(self, *fields: str) -> bool:
        return any(getattr(self.low, field) < getattr(self.high, field) for field in fields)


class Details(NamedTuple):
    """What the ranks swap when the summary is not enough. Masks have a byte for each parameter, in hex."""

    present: str
    averaged: str
    late: list[int]
    problem: str | None
    buffers: list[str]


class Decision(Enum):
    AGREED = "All ranks did the same."
    NEEDS_DETAILS = "They used other parameters, or something unusual happened on one."
    THREW = "Backward raised on some."
    OUT_OF_STEP = "They are at different calls."
    UNMATCHED = "They have launched collectives that do not pair up."


def decide(summary: Summary) -> Decision:
    low, high = summary.low, summary.high
    other_call = summary.differ("model", "operation", "optimizer") or (
        high.point > SyncPoint.STOCK_OPTIMIZER and summary.differ("point")
    )
    other_state = summary.differ("stepped", "present", "averaged", "buffers") or high.unusual
    if low.went_ahead < 0 and (other_call or high.threw):
        return Decision.UNMATCHED
    if high.went_ahead > 0 and (other_call or other_state or summary.differ("went_ahead", "weights_edited")):
        return Decision.UNMATCHED
    if high.threw:
        return Decision.THREW
    if other_call:
        return Decision.OUT_OF_STEP
    if other_state or summary.differ("mode") or low.point < high.point == SyncPoint.STOCK_OPTIMIZER:
        return Decision.NEEDS_DETAILS
    return Decision.AGREED


def find_refusal(statuses: Sequence[RankStatus], details: Sequence[Details], names: list[str]) -> str | None:
    """Why the reduction cannot be right, if it cannot."""
    if len({status.mode for status in statuses}) > 1:
        modes = [
            ("a sharded optimizer" if status.mode % 2 else "no sharding") + " and a hook" * (status.mode > 1)
            for status in statuses
        ]
        return (
            f"The ranks communicate in different ways ({by_rank(modes)}). Build the DistributedOptimizer, "
            "and register the communication hook, on every rank."
        )
    if problem := next((detail.problem for detail in details if detail.problem), None):
        ranks = [rank for rank, detail in enumerate(details) if detail.problem == problem]
        return problem if len(ranks) == len(details) else f"On {name_ranks(ranks)}: {problem}"
    active = [rank for rank, status in enumerate(statuses) if status.point != SyncPoint.JOINED]
    ahead = [rank for rank in active if statuses[rank].point == SyncPoint.STOCK_OPTIMIZER]
    if len(ahead) in (0, len(active)):
        ahead = [rank for rank in active if statuses[rank].stepped]
    if 0 < len(ahead) < len(active):
        return (
            f"The optimizer stepped on {name_ranks(ahead)} while the others were still reducing gradients. "
            "Run backward equally often outside no_sync() on every rank. A rank that has no loss from this "
            "model must call model.allreduce_gradients() instead; for ranks that run out of data, use Join. "
            "The weights may differ by now: load the same state on every rank before going on."
        )
    masks = (bytes.fromhex(details[rank].averaged) for rank in active)
    for name, row in zip(names, zip(*masks, strict=True), strict=True):
        if any(row) and not all(row):
            cleared = name_ranks(rank for rank, kept in zip(active, row, strict=True) if not kept)
            return (
                f"The gradient of {name} was cleared on {cleared} only, after it had been averaged. "
                "Call zero_grad() in the same way on every rank. With a sharding_strategy, clear or assign "
                "gradients only once every rank's backward passes are done."
            )
    for kinds in zip_longest(*(detail.buffers for detail in details), fillvalue="nothing"):
        if len(set(kinds)) > 1:
            return (
                f"A buffer of the model differs between the ranks ({by_rank(kinds)}). Register caches with "
                "persistent=False, or pass broadcast_buffers=False."
            )
    return None


def union(masks: Sequence[str]) -> bytes:
    return bytes(map(any, zip(*map(bytes.fromhex, masks), strict=True)))


def out_of_step(statuses: Sequence[RankStatus]) -> str:
    def ordinal(status: RankStatus, field: str, words: str) -> str:
        serials = sorted({value for each in statuses if (value := getattr(each, field)) >= 0})
        return f" of {words} {serials.index(getattr(status, field)) + 1}" if len(serials) > 1 else ""

    calls = [
        (
            f"{Operation(int(status.operation)).name}(){ordinal(status, 'optimizer', 'optimizer')}"
            if status.point == SyncPoint.OPTIMIZER
            else _WORDS[SyncPoint(int(status.point))]
        )
        + ordinal(status, "model", "wrapped model")
        for status in statuses
    ]
    if any(status.value == Unfinished.ASKS for status in statuses) and any("model" in call for call in calls):
        return (
            f"The ranks are out of step ({by_rank(calls)}). With sharded gradients, models that share a "
            "backward must run the same layers in the same order on every rank. Otherwise put them in one "
            "module, and wrap that."
        )
    return (
        f"The ranks are out of step ({by_rank(calls)}). Make the same calls on every rank, from one "
        "thread. A rank whose loss does not use a wrapped model must call that model's allreduce_gradients() "
        "instead. For ranks that run out of data, use Join."
    )


def uneven_exception(summary: Summary, ranks: int) -> str | None:
    count = int(summary.total.threw)
    more = f" and {count - 1} more" * (count > 1)
    text = f"backward() raised an exception on rank {summary.low.thrower:.0f}{more} only. {RECOVER}"
    return text if count < ranks else None


def unmatched(summary: Summary) -> str:
    if summary.high.threw:
        cause = f"backward raised on rank {summary.low.thrower:.0f}"
    elif summary.differ("went_ahead"):
        cause = "others made a further backward or another call, or changed their gradients"
    else:
        cause = "their weights or gradients had been changed in different ways since backward"
    return (
        f"The ranks are out of step: some went on with the optimizer, as in earlier steps, while {cause}. "
        "Make the same calls on every rank, with every backward but a step's last inside no_sync(). "
        "The weights may differ by now: restart from a checkpoint."
    )


def left_in_flight(unfinished: Sequence[dict[str, Any]], names: list[str]) -> tuple[int, bytes, str | None]:
    """After an exception: the most buckets launched, the gradients to keep, and why that cannot be done."""
    kept, cleared = ({i for each in unfinished for i, k in each["kept"] if k == want} for want in (1, 0))
    error = None
    if mixed := kept & cleared:
        error = (
            f"After backward() had raised, the gradient of {names[min(mixed)]} was cleared on "
            "some ranks only. Call zero_grad() in the same way on every rank."
        )
    return max(each["launched"] for each in unfinished), bytes(i in kept for i in range(len(names))), error


class Call(NamedTuple):
    """What tells one exchange of a step from another."""

    model: float
    point: float
    operation: float = -1
    optimizer: float = -1
    unchanged: float = 0

    @classmethod
    def of(cls, status: RankStatus) -> "Call":
        if status.point == SyncPoint.OPTIMIZER:
            return cls(status.model, status.point, status.operation, status.optimizer, status.unchanged)
        return cls(status.model, status.point)


class CallHistory:
    """Predicts the next call from the earlier ones. It sees only summaries, so all ranks predict alike.

    On an accelerator the ranks must launch collectives in one order. Only the predicted call may launch
    before it has the others' statuses, so no two ranks can go ahead with different things.
    """

    _LONGEST_RUN = 64

    def __init__(self) -> None:
        self._followers: dict[tuple[Call | None, int], Call] | None = {}
        """None once the ranks have been seen to differ: then nothing goes ahead but backward."""
        self._last: tuple[Call | None, int] = None, 0
        self._last_backward: Call | None = None

    def record(self, summary: Summary) -> None:
        call, (previous, run) = Call.of(summary.low), self._last
        if summary.differ("point", "weights_edited") or Call.of(summary.high) != call:
            self._followers = None
        if self._followers is not None:
            self._followers[self._last] = call
        self._last = call, min(run + 1, self._LONGEST_RUN) if call == previous else 0
        if call.point == SyncPoint.BACKWARD:
            self._last_backward = call

    def may_go_ahead(self, call: Call) -> bool:
        expected = (self._followers or {}).get(self._last)
        if expected is None or not (expected.unchanged or expected.point == SyncPoint.BACKWARD):
            expected = self._last_backward
        return call == expected
