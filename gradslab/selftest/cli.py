"""The `gradslab selftest` command. No torch here until the flags are read, so that --help is quick."""

import argparse
import os
from pathlib import Path

from gradslab.arguments import Parser, folder, positive_to, processes
from gradslab.errors import UsageError
from gradslab.selftest.table import Table


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        "gradslab selftest",
        description="Hold gradslab's main modes to one plain process, save and resume, look for waits for "
        "the device, and time a step beside torch DDP. It starts its own ranks, unless torchrun has.",
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="only these rows of the table")
    parser.add_argument(
        "--nproc-per-node",
        "--nproc_per_node",
        type=processes,
        metavar="N",
        help="ranks to start (default: one for each device, and at least 2)",
    )
    parser.add_argument("--device", help="cpu, cuda or npu (default: the accelerator, if there is one)")
    parser.add_argument("--backend", help="default: the device's own")
    parser.add_argument(
        "--folder", type=folder, help="for checkpoints; needed with several hosts, which must share it"
    )
    parser.add_argument(
        "--timeout",
        type=positive_to(1_000_000),
        default=300,
        help="seconds in all; one check may take a third (default: 300)",
    )
    arguments = parser.parse_args(argv)
    if not 0 < arguments.timeout < 1e6 or (
        arguments.nproc_per_node is not None and arguments.nproc_per_node < 1
    ):
        raise UsageError("Give a positive --nproc-per-node and --timeout.")
    if arguments.folder and not (Path(arguments.folder).is_dir() and os.access(arguments.folder, os.W_OK)):
        raise UsageError(f"Cannot write in {arguments.folder}. Give --folder a directory that exists.")
    return arguments


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    import torch

    from gradslab.selftest import launch, rank
    from gradslab.selftest.checks import CHECKS

    if unknown := [name for name in arguments.checks if name not in CHECKS]:
        raise UsageError(f"Unknown check {unknown[0]!r}. Choose from: {', '.join(CHECKS)}.")
    device, checks = rank.device_kind(arguments.device), list(dict.fromkeys(arguments.checks or CHECKS))
    native = rank.native_backend(device)
    if arguments.backend not in (None, native, "gloo" if device == "cuda" else None):
        raise UsageError(f"The {arguments.backend} back end does not serve {device}. Use {native}.")
    plan = rank.Plan(checks, device, arguments.backend, arguments.folder, arguments.timeout / 3)
    table = Table(speaks=os.environ.get("RANK", "0") == "0")
    if "RANK" in os.environ:
        rank.run(plan, table.add)
        return table.finish()
    count, can_share = (
        (0 if device == "cpu" else torch.accelerator.device_count()),
        native in ("nccl", "gloo"),
    )
    ranks = arguments.nproc_per_node or (max(count, 2) if can_share else count)
    if ranks > count and not can_share:
        raise UsageError(
            f"Ranks cannot share a device over {native}. Give --nproc-per-node {count} or fewer."
        )
    launch.run(plan, ranks, arguments.timeout, table)
    return table.finish()
