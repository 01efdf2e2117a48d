"""The trainer's step in each precision on 2 ranks, and the share of it spent waiting for data.

    python benchmarks/trainer_step.py [SHAPE ...]
    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 python benchmarks/trainer_step.py

The second form stands in for a CPU with no 16-bit instructions.
"""

import statistics
import subprocess
import tempfile

from trainer_runs import HOST, NO_DROPOUT, chosen_shapes, read_metrics, trainer_command

WARM_UP = 4
SHAPES = {
    "tiny": f"--seq-length 64 --micro-batch-size 6 --disable-bias-linear {NO_DROPOUT} --train-iters 80",
    "host": f"{HOST} --micro-batch-size 1 --train-iters 18",
    "heavy": f"{HOST} --micro-batch-size 4 --global-batch-size 16 --train-iters 9",
}
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --initial-loss-scale 1024"}


def steps(flags: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as run_dir:
        command = [*trainer_command(flags), "--nproc-per-node=2", f"--run-dir={run_dir}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [step for step in read_metrics(run_dir, "train")[WARM_UP:] if not step["skipped"]]


def main() -> None:
    shapes = chosen_shapes(__doc__, SHAPES)
    print(f"{'shape':<7}{'type':<6}{'step ms':>9}{'of fp32':>9}{'data':>8}")
    for name in shapes:
        medians = {}
        for precision, flag in PRECISIONS.items():
            run = steps(f"{SHAPES[name]} {flag}")
            median = medians[precision] = statistics.median(step["step_ms"] for step in run)
            data = sum(step["data_ms"] for step in run) / sum(step["step_ms"] for step in run)
            print(
                f"{name:<7}{precision:<6}{median:>9.1f}{median / medians['fp32']:>9.2f}{data:>8.2%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
