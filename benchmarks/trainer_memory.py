"""Compares --dry-run's memory per rank with the measured peak. Linux only.

    python benchmarks/trainer_memory.py [SHAPE ...]

The peak is that of the ranks' summed proportional set size, divided by their number, so that shared
memory counts once. It is sampled, with the default allocator settings.
"""

import re
import subprocess
import time
from contextlib import suppress

import psutil
from trainer_runs import HOST, NO_DROPOUT, chosen_shapes, trainer_command

RANKS = 2
SHAPES = {
    "wide": f"--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --micro-batch-size 1 {NO_DROPOUT}",
    "long": "--num-layers 6 --hidden-size 256 --num-attention-heads 8 --seq-length 1024 --micro-batch-size 1",
    "vocabulary": f"{HOST} --num-layers 2 --pad-vocab-size-to 50304 --seq-length 256 --micro-batch-size 2",
    "llama": f"{HOST} --family llama --num-layers 8 --seq-length 512 --micro-batch-size 3 --bf16",
    "recomputed": f"{HOST} --num-layers 8 --seq-length 512 --micro-batch-size 1 --checkpoint-activations",
    "torch": f"{HOST} --num-layers 12 --micro-batch-size 1 --DDP-impl torch",
}


def predicted(flags: str) -> float:
    output = subprocess.run(trainer_command(f"{flags} --dry-run"), check=True, capture_output=True, text=True)
    number, unit = re.search(r"memory: +([\d.]+) (MiB|GiB) per rank", output.stdout).groups()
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


def main() -> None:
    shapes = chosen_shapes(__doc__, SHAPES)
    print(f"{'shape':<12}{'dry run MiB':>12}{'peak MiB':>10}{'error':>8}")
    for name in shapes:
        flags = f"{SHAPES[name]} --nproc-per-node {RANKS} --train-iters 3"
        plan, peak = predicted(flags), measured(flags)
        print(f"{name:<12}{plan / 2**20:>12.0f}{peak / 2**20:>10.0f}{plan / peak - 1:>+8.1%}", flush=True)


if __name__ == "__main__":
    main()
