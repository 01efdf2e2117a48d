"""The states of a step, and the record of one backward. The reducer alone changes them."""

from dataclasses import dataclass, field
from enum import Enum

import torch

from gradslab import _torch
from gradslab.health.frames import innermost_frames, outwards


class StepState(Enum):
    IDLE = "No backward has run since the last reduction."
    BACKWARD = "A backward is running, and buckets may be in flight."
    ACCUMULATED = "A backward has added gradients, and has sent nothing."
    REDUCING = "`finalize` is running."
    INTERRUPTED = "An exception has ended one of those two, and buckets may still be in flight."
    FAILED = "The ranks have refused a reduction. The gradients are undefined until they are cleared."
    NEEDS_RESET = (
        "The ranks parted ways over an exception in backward. Nothing but zero_grad_buffer() ends this."
    )


@dataclass(eq=False)
class BackwardPass:
    """One backward, with those nested in it."""

    syncs: bool
    reports: bool
    """Whether other ranks wait for this one at its end."""
    overlaps: bool
    epoch: int
    problem: str | None
    collectives_before: int | None = None
    own_collectives: int = 0
    awaited: set[int] = field(default_factory=set)
    missing: list[int] = field(default_factory=list)
    """How many gradients each bucket still waits for."""
    full: int = 0
    """How many buckets, from the first on, wait for none."""
    arrivals: list[int] = field(default_factory=list)
    graphs: dict[int, torch.Tensor] = field(default_factory=dict)
    """With `create_graph`, the gradients as autograd made them."""
    raised: bool = False
    two_threads: bool = False
    """Whether another thread may be adding to any gradient, so that only autograd may write or send one."""
    refusal: str | None = None


def backward_is_running() -> bool:
    """On this thread or any other."""
    if _torch.backward_id() != -1:
        return True
    stacks = map(outwards, innermost_frames().values())
    return any(frame.f_code is torch.autograd.backward.__code__ for stack in stacks for frame in stack)
