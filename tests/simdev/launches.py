"""Each rank's record of the collectives that it launched, and the rules that span ranks and threads."""

import itertools
import json
import os
import threading
from collections import defaultdict
from pathlib import Path

import torch

FOLDER_VARIABLE = "SIMDEV_LAUNCHES"


class Violation(AssertionError):
    """Something that the real back end forbids. No RuntimeError, so that the library does not handle it."""


def in_autograd_thread():
    """Whether this is the device's autograd thread, working for a caller who is blocked in backward."""
    foreign = isinstance(threading.current_thread(), threading._DummyThread)
    return foreign and torch._C._current_graph_task_id() != -1


def record(rank, communicator, operation, peers):
    """Written at once, since the rank may be killed. `peers` are the global ranks that take part."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        job = "-".join(os.environ.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))
        thread = None if in_autograd_thread() else threading.current_thread().name
        with open(Path(folder) / f"{job}.{rank}.launches", "a") as log:
            log.write(json.dumps([f"{operation} on group {communicator}", peers, thread]) + "\n")


def check(folder):
    """Raises if a rank launched from two threads, or two ranks launched in different orders."""
    jobs = defaultdict(dict)
    for path in Path(folder).glob("*.launches"):
        job, rank, _ = path.name.split(".")
        jobs[job][int(rank)] = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    for logs in jobs.values():
        for rank, log in sorted(logs.items()):
            if len(threads := {thread for *_, thread in log if thread}) > 1:
                raise Violation(f"rank {rank} launched collectives from several threads: {sorted(threads)}")
        for one, other in itertools.combinations(sorted(logs), 2):
            ours = [what for what, peers, _ in logs[one] if other in peers]
            theirs = [what for what, peers, _ in logs[other] if one in peers]
            # One list is shorter if its rank failed.
            for position, pair in enumerate(zip(ours, theirs, strict=False)):
                if pair[0] != pair[1]:
                    raise Violation(
                        f"ranks launched collectives in different orders. From number {position} on:\n"
                        f"rank {one}: {ours[position : position + 3]}\n"
                        f"rank {other}: {theirs[position : position + 3]}"
                    )
