"""Runs the programs on real ranks, and says how each ended. The ranks are restarted after a failure."""

import functools
import gc
import time
import traceback

import torch
import torch.distributed as dist

from tests.complaints.systems import Plain
from tests.ranks import Job

COMPLAINTS = (
    "different_layers",
    "no_wrapping_policy",
    "tied_weights",
    "generate",
    "weight_read_outside_its_module",
    "lora",
    "no_sync_memory",
    "state_dict",
    "meta_device",
    "optimizer_built_early_or_late",
    "accumulation",
    "muon",
)
RIGHT, MARK = "right", "verdict: "
TOLERANCES = {"muon": {"rtol": 0, "atol": 1.5e-3}}
"""torch's Muon iterates in bf16. A step moves an element by about 5e-3."""


def _run(cases):
    from tests.complaints import programs

    gc.freeze()
    expected = functools.cache(lambda name: getattr(programs, name)(Plain()))
    print(f"{MARK}started")
    for name, make_system in cases:
        try:
            wanted, found = expected(name), getattr(programs, name)(make_system())
            theirs = [key for key in wanted if "of rank" in key and not key.endswith(f" {dist.get_rank()}")]
            torch.testing.assert_close(
                dict(found),
                {key: value for key, value in wanted.items() if key not in theirs},
                **TOLERANCES.get(name, {"rtol": 1e-4, "atol": 1e-5}),
            )
        except Exception as error:
            traceback.print_exc()
            print(f"{MARK}{type(error).__name__}: {' '.join(str(error).split())}")
            raise SystemExit(1) from None
        del found
        dist.barrier()
        print(f"{MARK}{RIGHT}")


def _follow(job, count, deadline):
    """The verdicts up to the first failure. A case hangs if it takes `deadline` seconds."""
    done, since = -1, time.monotonic()
    while True:
        codes = [process.exitcode for process in job.processes]
        said = [
            [line.removeprefix(MARK) for line in job.stdout(rank).splitlines() if line.startswith(MARK)]
            for rank in range(len(codes))
        ]
        if (right := min(each.count(RIGHT) + bool(each) for each in said) - 1) > done:
            done, since = right, time.monotonic()
        late = time.monotonic() - since > (deadline if done >= 0 else 10 * deadline)
        if done == count:
            return [RIGHT] * count
        if any(codes) or late:
            errors = [each[-1] for each in said if each[1:] and each[-1] != RIGHT]
            cause = "hangs" if late else errors[0] if errors else f"crashes, with exit codes {codes}"
            return [*[RIGHT] * done, f"{cause}\n{job.output()}"]
        time.sleep(0.05)


def verdicts(cases, size=3, deadline=90):
    """For each pair of a complaint and a system's maker: RIGHT, or a line on the failure and the output."""
    found = []
    while rest := cases[len(found) :]:
        with Job(size, _run, rest) as job:
            found += _follow(job, len(rest), deadline)
    return found
