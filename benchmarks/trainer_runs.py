"""What the trainer's benchmarks share."""

import argparse
import json
import sys
from pathlib import Path

NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
HOST = (
    "--num-layers 6 --hidden-size 512 --num-attention-heads 8 --seq-length 128 --pad-vocab-size-to 8192"
    f" --untie-embeddings-and-output-weights {NO_DROPOUT}"
)


def trainer_command(flags: str) -> list[str]:
    return [sys.executable, "-m", "gradslab", "pretrain", "--device=cpu", "--eval-iters=0", *flags.split()]


def read_metrics(run_dir: str, kind: str) -> list[dict]:
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def chosen_shapes(description: str, shapes: dict[str, str]) -> list[str]:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: {' '.join(shapes)}")
    chosen = parser.parse_args().shapes
    if unknown := [name for name in chosen if name not in shapes]:
        parser.error(f"there is no shape {unknown[0]}. Choose from: {', '.join(shapes)}.")
    return chosen or list(shapes)
