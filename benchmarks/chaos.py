"""SIGKILL the real trainer at random moments, and check that each run ends bit-equal to an unbroken one.

python -m benchmarks.chaos --kills 200
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from gradslab import cli
from gradslab.checkpoint import load_checkpoint
from gradslab.checkpoint.manifest import Manifest
from gradslab.checkpoint.reading import Reads
from gradslab.checkpoint.team import Team
from tests.ranks import Job

ITERATIONS = 30
DEADLINE_S = 40
TINY_GPT = (
    "--num-layers 1 --hidden-size 48 --num-attention-heads 2 --seq-length 16 --micro-batch-size 2 "
    "--global-batch-size 12 --hidden-dropout 0.1 --attention-dropout 0.1 --lr 0.003 --device cpu "
    "--eval-iters 1 --log-interval 1"
)
SETUPS = [
    (2, "--collective shm --use-distributed-optimizer"),
    (2, "--collective shm --use-distributed-optimizer --async-save"),
    (3, "--collective ring --use-distributed-optimizer --bf16 --async-save"),
    (2, "--DDP-impl torch"),
    (3, "--collective backend"),
    (2, "--collective ring --use-distributed-optimizer --grad-compression int8"),
    (1, "--fp16 --initial-loss-scale 262144 --loss-scale-window 5 --async-save"),
]


class Failure(Exception):
    pass


def pretrain(flags):
    raise SystemExit(cli.main(["pretrain", *flags]))


def arguments(flags, directory):
    schedule = f"--train-iters {ITERATIONS} --eval-interval 7 --save-interval 3 --keep-last 2"
    return [*f"{TINY_GPT} {schedule} {flags}".split(), "--save", str(directory), "--load", str(directory)]


def pretrain_briefly(flags):
    faulthandler.dump_traceback_later(DEADLINE_S - 5)  # So that the report of a hang says where.
    pretrain(flags)


def launch(size, flags, directory):
    return Job(size, pretrain_briefly, arguments(flags, directory), start_group=False)


def saved_tensors(directory):
    """Every weight and optimizer tensor of the last checkpoint, and the counters and settings beside them."""
    manifest = Manifest.read(load_checkpoint(directory).path)
    document = manifest.document
    keys = [key for key in document["tensors"] if key.startswith(("model/", "optimizer/"))]
    values = [document[key] for key in ("iteration", "optimizer", "optimizer_values")]
    reads = Reads(Team(None, "Cannot read"), manifest)
    tensors = {key: reads.whole(key) for key in keys}
    reads.run()
    return tensors, [*values, document["extra"]["progress"]]


def check_equal(directory, unbroken):
    (tensors, values), (expected, expected_values) = saved_tensors(directory), saved_tensors(unbroken)
    if tensors.keys() != expected.keys() or values != expected_values:
        raise Failure(f"{directory} and {unbroken} differ in their names, counters or settings")
    for key, tensor in tensors.items():
        if not torch.equal(tensor, expected[key]):
            raise Failure(f"{key} differs between {directory} and {unbroken}")


def leftovers(directory):
    """The hidden files of a save in progress."""
    return {name for name in os.listdir(directory) if name.startswith(".iter_")}


def wait_for(job, condition):
    """False if the job ended first."""
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        if any(process.exitcode is not None for process in job.processes):
            return False
        if time.monotonic() > deadline:
            raise Failure(f"the job hangs\n{job.output()}")
        time.sleep(0.002)
    return True


def await_moment(job, directory, draw, old):
    """In start-up and loading, in training, or in a save."""
    speaker, aim = len(job.processes) - 1, draw.choices(["start", "training", "save"], [1, 4, 5])[0]
    if not wait_for(job, lambda: job.stdout(speaker)):
        return False
    iterations = 0 if aim == "start" else draw.randint(1, 6)
    if not wait_for(job, lambda: job.stdout(speaker).count("lm loss:") >= iterations):
        return False
    time.sleep(draw.uniform(0, 0.05 if iterations else 0.4))
    if aim == "save":
        if not wait_for(job, lambda: leftovers(directory) - old):
            return False
        time.sleep(draw.uniform(0, 0.02))
    return True


def kill(job, draw, counts, delays):
    """One rank or all. False if they had already finished."""
    ranks = range(len(job.processes))
    victims = list(ranks) if draw.random() < 0.4 else [draw.choice(ranks)]
    for rank in victims:
        job.processes[rank].kill()
    killed_at = time.monotonic()
    codes = job.wait(DEADLINE_S)
    if -9 not in codes:
        return False
    counts["kills of every rank" if len(victims) == len(ranks) else "kills of one rank"] += 1
    finishing = f"{ITERATIONS} on test set" in job.stdout(ranks[-1]) or 0 in codes
    if len(victims) < len(ranks) and not finishing:
        delays.append(time.monotonic() - killed_at)
        for rank in set(ranks) - set(victims):
            if not re.search(rf"rank {victims[0]} \(host .*\) died", job.stderr(rank)):
                raise Failure(f"rank {rank} did not name rank {victims[0]}\n{job.output()}")
    return True


def check_nothing_lost(job, directory):
    announced = re.findall(r"Saved \S+iter_(\d+)", job.stdout(len(job.processes) - 1))
    loaded = load_checkpoint(directory)
    if loaded and any("damaged" in notice for notice in loaded.notices):
        raise Failure(f"a kill damaged a checkpoint: {loaded.notices}")
    if announced and (loaded is None or loaded.iteration < int(announced[-1])):
        raise Failure(f"iteration {announced[-1]} was saved and is lost")


def broken_run(size, flags, directory, draw, most_kills, counts, delays):
    directory.mkdir()
    while True:
        old = leftovers(directory)
        with launch(size, flags, directory) as job:
            wanted = counts["kills"] < most_kills and await_moment(job, directory, draw, old)
            if not (wanted and kill(job, draw, counts, delays)):
                if any(job.wait(DEADLINE_S)):
                    raise Failure(f"the job failed by itself\n{job.output()}")
                return
            counts["kills"] += 1
            counts["kills inside a save"] += bool(leftovers(directory) - old)
            check_nothing_lost(job, directory)


def chaos(kills, seed, root, setups=SETUPS):
    """Raises Failure unless every run ends bit-equal. Returns what was counted."""
    draw, counts, delays = random.Random(seed), Counter(), []
    while counts["kills"] < kills:
        number = (seed + counts["runs"]) % len(setups)
        size, flags = setups[number]
        unbroken, directory = root / f"unbroken-{number}", root / f"run-{counts['runs']}"
        if not unbroken.exists():
            broken_run(size, flags, unbroken, draw, 0, counts, delays)
        broken_run(size, flags, directory, draw, kills, counts, delays)
        check_equal(directory, unbroken)
        counts["runs"] += 1
    return {
        **counts,
        "deaths named": len(delays),
        "slowest exit of survivors, s": round(max(delays, default=0), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warm = ["torch._dynamo", "gradslab.trainer.pretrain", "gradslab.optim.distributed", "gradslab.cli"]
    multiprocessing.set_forkserver_preload(warm)
    with tempfile.TemporaryDirectory() as root:
        print(json.dumps(chaos(options.kills, options.seed, Path(root))))


if __name__ == "__main__":
    main()
