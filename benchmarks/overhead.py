"""What the checks and the statistics cost inside real steps of the `host` workload.

    torchrun --nproc-per-node 2 benchmarks/overhead.py [--steps 30]

A percent is far below the noise between two runs, so the functions that do that work are timed where they
run, with the caches as a step leaves them. The clock is the thread's: sleeping for a slower rank is no cost.
"""

import argparse
import statistics
import time
from collections import Counter

import gradslab
from gradslab.bench.contenders import BUILDERS
from gradslab.bench.models import Text, build_model
from gradslab.bench.workloads import WORKLOADS
from gradslab.ddp.backward import BackwardHooks
from gradslab.ddp.coordinator import Coordinator
from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.handle import Reducer
from gradslab.ddp.params import ParamBuffer
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.replicas import ReplicaWatch
from gradslab.ddp.stats import StepTimer
from gradslab.ddp.step_guard import StepGuard

# Time counts for the innermost of these, so the None entries take the reduction itself out of `finalize`.
PARTS = {
    "checks": [
        (BackwardHooks, "_before_gradient"),
        (BucketReducer, "begin_backward end_backward finalize"),
        (FlatStore, "fingerprint"),
        (Coordinator, "exchange"),
        (StepGuard, "check"),
    ],
    "replica checks": [(ReplicaWatch, "note_call annotate review review_weights")],
    "edits of shared weights": [(ParamBuffer, "edited")],
    "stats()": [(StepTimer, "begin_backward end_backward busy record"), (Reducer, "stats")],
    None: [(BucketQueue, "launch wait")],
}


def instrument(spent):
    running = []

    def timed(function, part):
        def call(*args, **kwargs):
            running.append(part)
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.thread_time() - start
                spent[running.pop()] += elapsed
                spent[running[-1] if running else None] -= elapsed

        return call

    for part, owners in PARTS.items():
        for owner, names in owners:
            for name in names.split():
                setattr(owner, name, timed(getattr(owner, name), part))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps, world, spent = parser.parse_args().steps, gradslab.init("cpu"), Counter()
    instrument(spent)
    text = Text(WORKLOADS["host"], world.rank, world.device)
    for name in ("local", "sharded"):
        contender, rows = BUILDERS[name](build_model(WORKLOADS["host"]), []), []
        for step in range(3 + steps):
            batches, start = text.micro_batches(step), time.perf_counter()
            spent.clear()
            contender.step(batches)
            contender.model.stats()
            rows.append(Counter(spent, step=time.perf_counter() - start))
        parts = ["step", *filter(None, PARTS)]
        ms = {part: 1e3 * statistics.median(row[part] for row in rows[3:]) for part in parts}
        parts.append(dearest := "replica checks, of weights")
        ms[dearest] = 1e3 * statistics.median(rows[step]["replica checks"] for step in (2, 4, 8))
        for part in parts if world.rank == 0 else ():
            print(f"{name:<9}{part:<28}{ms[part]:8.2f} ms {ms[part] / ms['step']:8.2%}")
    world.close()


if __name__ == "__main__":
    main()
