"""`make gpu-check`: the self-test, the device tests and the device benchmarks.

It needs no install and no network. Its first argument is cuda (the default), npu, or sim for a rehearsal. The
second is core or trainer, each of which takes under 9 minutes; without it both run.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
GRACE_S = 4
"""Between the interrupt, at which pytest prints what it has, and the kill."""


def parts(device, half):
    """Each part's name, its limit in seconds, and its commands, which run side by side."""
    python, rehearsal = [sys.executable], device == "sim"
    gradslab = [*python, "-m", "tests.simdev"] * rehearsal + [*python, "-m", "gradslab"]
    bench = [*gradslab, "bench", f"--device={device}", f"--json={os.devnull}", *["--small"] * rehearsal]
    pytest = [*python, "-m", "pytest", "tests/device", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider"]
    # Most of a device test is the start of its ranks, which leaves the device idle.
    shares = min(3, max(1, len(os.sched_getaffinity(0)) // 4))
    core = [
        ("selftest", 130, [[*gradslab, "selftest", f"--device={device}", "--timeout=115"]]),
        ("one device's step", 80, [[*bench, "step", "step-bf16"]]),
        ("device tests", 260, [["env", f"TEST_SHARE={n + 1}/{shares}", *pytest] for n in range(shares)]),
        ("two devices' step", 40, [[*bench, "host", "--contenders=torch-25,zero,local,sharded"]]),
    ]
    # Only CUDA is sure to have a compiler. Two steps a turn leave the time to compiling.
    peers = "torch-compiled-blocks,trainer-compiled,trainer" if device == "cuda" else "trainer"
    large = [*bench, "trainer-1.3b", "--ranks=1", "--rounds=5", "--steps=2", f"--contenders={peers}"]
    loss = [*python, "benchmarks/trainer_loss.py", f"--device={device}", "--dtype=bf16", "--hidden=2048"]
    compiled = [*python, "-m", "pytest", "tests/trainer/test_compiled_cuda.py", *pytest[4:]]
    trainer = [("a 1.3B Llama", 300, [large])]
    trainer += [("the loss", 40, [loss])] * (not rehearsal)
    trainer += [("compiling and TF32", 170, [compiled])] * (device == "cuda")
    return {"core": core, "trainer": trainer, None: core + trainer}[half]


def signal_all(processes, number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def finish_by(processes, end):
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(max(0, end - time.monotonic()))
    return all(process.poll() is not None for process in processes)


def run(commands, limit, environment):
    """The verdict and the commands' output. No process of theirs outlives the limit."""
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        processes = [
            subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            for command, log in zip(commands, logs, strict=True)
        ]
        stack.callback(signal_all, processes, signal.SIGKILL)
        if not (in_time := finish_by(processes, time.monotonic() + limit)):
            signal_all(processes, signal.SIGINT)
            finish_by(processes, time.monotonic() + GRACE_S)
        for log in logs:
            log.seek(0)
        verdict = "FAILED" if any(process.returncode for process in processes) else "ok"
        return verdict if in_time else "OUT OF TIME", "\n".join(log.read() for log in logs)


def main(device="cuda", half=None):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for CUDA would spoil it for forked ranks
        "TEST_ACCELERATOR": device,  # so that a missing device fails, and does not skip
    }
    if device == "sim":
        environment.setdefault("SIMDEV_DEVICES", "1")
    summary = []
    for name, limit, commands in parts(device, half):
        print(f"== {name} (at most {limit} s)", flush=True)
        start = time.monotonic()
        verdict, output = run(commands, limit, environment)
        print(output, flush=True)
        summary.append((name, verdict, time.monotonic() - start))
        if "over gloo, sharing devices" in output:  # the self-test's ranks could not share one over NCCL
            environment.setdefault("TEST_BACKEND", "gloo")
    print("== summary", *(f"{name:<20}{verdict:<13}{s:.0f} s" for name, verdict, s in summary), sep="\n")
    return int(any(verdict != "ok" for _, verdict, _ in summary))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
