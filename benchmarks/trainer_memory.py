"""Compares --dry-run's memory per rank with the measured peak. Linux only.

    python benchmarks/trainer_memory.py [SHAPE ...]

The peak is that of the ranks' summed proportional set size, divided by their number, so that shared
memory counts once. It is sampled, with the default allocator settings.

`500M` shards the weights over 4 ranks that share no memory. It trains, saves and resumes, and takes 12 GB of
memory and 12 GB in the temporary folder. Its peak is the kernel's record of the largest rank's resident size.
`6B` only plans AscendSpeed's example for 8 accelerators of 32 GB.
"""

import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil
from trainer_runs import HOST, NO_DROPOUT, chosen_shapes, trainer_command

RANKS = 2
WIDE = f"--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --micro-batch-size 1 {NO_DROPOUT}"
SHAPES = {
    "wide": WIDE,
    "long": "--num-layers 6 --hidden-size 256 --num-attention-heads 8 --seq-length 1024 --micro-batch-size 1",
    "vocabulary": f"{HOST} --num-layers 2 --pad-vocab-size-to 50304 --seq-length 256 --micro-batch-size 2",
    "chunks": (
        "--num-layers 2 --hidden-size 128 --num-attention-heads 2 --pad-vocab-size-to 131072"
        f" --seq-length 1024 --micro-batch-size 1 --window-size 255,0 {NO_DROPOUT}"
    ),
    "llama": f"{HOST} --family llama --num-layers 8 --seq-length 512 --micro-batch-size 3 --bf16",
    "recomputed": f"{HOST} --num-layers 8 --seq-length 512 --micro-batch-size 1 --checkpoint-activations",
    "torch": f"{HOST} --num-layers 12 --micro-batch-size 1 --DDP-impl torch",
    "optim_grads": f"{WIDE} --data-parallel-sharding-strategy optim_grads",
    "optim_grads_params": f"{WIDE} --data-parallel-sharding-strategy optim_grads_params",
    "muon": f"{HOST} --num-layers 12 --micro-batch-size 1 --optimizer muon --muon-num-ns-steps 1",
    "500M": (
        "--num-layers 24 --hidden-size 1280 --num-attention-heads 20 --pad-vocab-size-to 32000"
        f" --seq-length 32 --micro-batch-size 1 {NO_DROPOUT} --nproc-per-node 4"
        " --use-megatron-fsdp --collective ring"
    ),
    "6B": (
        "--DDP-impl local --num-layers 30 --hidden-size 4096 --num-attention-heads 32 --micro-batch-size 4"
        " --global-batch-size 32 --seq-length 2048 --nproc-per-node 8 --device cuda --device-memory-gb 32"
    ),
}


def output_of(flags: str) -> str:
    return subprocess.run(trainer_command(flags), check=True, stdout=subprocess.PIPE, text=True).stdout


def predicted(flags: str) -> float:
    number, unit = re.search(
        r"memory: +([\d.]+) (MiB|GiB) per rank", output_of(f"{flags} --dry-run")
    ).groups()
    return float(number) * (2**30 if unit == "GiB" else 2**20)


def proportional_size(process: psutil.Process) -> int:
    with suppress(psutil.Error):  # It has just ended.
        return process.memory_full_info().pss
    return 0


def measured(flags: str) -> float:
    peak = 0
    with psutil.Popen(trainer_command(flags), stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            peak = max(peak, sum(map(proportional_size, launcher.children())))
            time.sleep(0.01)
    if launcher.returncode:
        raise SystemExit(f"the trainer failed with: {flags}")
    return peak / RANKS


def largest_rank(flags: str, expected: str) -> int:
    """The highest resident size of any process of the job, which no sampling can miss."""
    with subprocess.Popen(trainer_command(flags), stdout=subprocess.PIPE, text=True) as launcher:
        output = launcher.stdout.read()
        _, status, usage = os.wait4(launcher.pid, 0)
    if status or expected not in output:
        raise SystemExit(f"the trainer failed with: {flags}\n{output}")
    return usage.ru_maxrss * 1024


def show(name: str, plan: float, peak: float) -> None:
    print(f"{name:<20}{plan / 2**20:>12.0f}{peak / 2**20:>10.0f}{plan / peak - 1:>+8.1%}", flush=True)


def train_save_and_resume(name: str) -> None:
    parameters = re.search(r"([\d,]+) parameters", output_of(f"{SHAPES[name]} --dry-run"))[1]
    limit = 8 * int(parameters.replace(",", ""))
    with tempfile.TemporaryDirectory() as folder:
        flags = f"{SHAPES[name]} --train-iters 4 --exit-interval 2 --save {folder} --load {folder}"
        plan, peaks = predicted(flags), []
        for stage, expected in (("saved", "Saved "), ("resumed", "Resumed from")):
            peaks.append(largest_rank(flags, expected))
            show(f"{name}, {stage}", plan, peaks[-1])
    print(f"  {parameters} parameters; their weights and gradients take {limit / 2**20:.0f} MiB")
    if max(peaks) >= limit:
        raise SystemExit("a rank has held that much")


def follow_advice(name: str) -> None:
    advice = re.search("It would fit, .* with: (.*)", output_of(f"{SHAPES[name]} --dry-run"))
    verdict = output_of(f"{SHAPES[name]} {advice[1]} --dry-run").splitlines()[-1]
    print(f"{name}: {advice[0]}\n  With these flags: {verdict}")


def main() -> None:
    shapes = chosen_shapes(__doc__, SHAPES)
    print(f"{'shape':<20}{'dry run MiB':>12}{'peak MiB':>10}{'error':>8}")
    for name in shapes:
        if special := {"500M": train_save_and_resume, "6B": follow_advice}.get(name):
            special(name)
        else:
            flags = f"{SHAPES[name]} --nproc-per-node {RANKS} --train-iters 3"
            show(name, predicted(flags), measured(flags))


if __name__ == "__main__":
    main()
