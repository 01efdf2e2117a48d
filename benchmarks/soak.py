"""Run the real trainer for 5,000 steps, with saves and validation, and watch memory, descriptors and threads.

python -m benchmarks.soak [trainer flags]
"""

import argparse
import re
import statistics
import sys
import tempfile
import time

import psutil

from benchmarks.chaos import pretrain
from tests.ranks import Job

STEPS, RANKS = 5000, 2
FLAGS = (
    "--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2 "
    f"--global-batch-size 4 --device cpu --train-iters {STEPS} --log-interval 25 --eval-interval 100 "
    "--eval-iters 1 --save-interval 100 --keep-last 2 --async-save"
)
EARLY, LATE = range(500, 1500), range(STEPS - 1000, STEPS)
ALLOWED_GROWTH = {"MiB": 2.0, "descriptors": 0, "threads": 0}


def usage(process):
    return {
        "MiB": process.memory_info().rss / 2**20,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }


def watch(job):
    """(step, each rank's usage), ten times a second."""
    processes, samples = [psutil.Process(process.pid) for process in job.processes], []
    while all(process.is_alive() for process in job.processes):
        steps = re.findall(r"iteration +(\d+)/", job.stdout(RANKS - 1)[-2000:])
        if steps and int(steps[-1]) < STEPS - 50:
            samples.append((int(steps[-1]), [usage(process) for process in processes]))
        time.sleep(0.1)
    return samples


def main():
    _, flags = argparse.ArgumentParser(description=__doc__).parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        arguments = [*FLAGS.split(), "--save", directory, *flags]
        with Job(RANKS, pretrain, arguments, start_group=False) as job:
            samples = watch(job)
            if any(job.wait(60)):
                sys.exit(job.output())
    flat = True
    for rank in range(RANKS):
        for kind, allowed in ALLOWED_GROWTH.items():
            # A save in progress holds a thread and a file, so the counts are compared at their lowest.
            pick = statistics.median if kind == "MiB" else min
            early, late = (
                pick(used[rank][kind] for step, used in samples if step in span) for span in (EARLY, LATE)
            )
            print(f"rank {rank}, {kind}: {early:.1f} around step 1,000, {late:.1f} around step 4,500")
            flat = flat and late - early <= allowed
    sys.exit(None if flat else "Not flat.")


if __name__ == "__main__":
    main()
