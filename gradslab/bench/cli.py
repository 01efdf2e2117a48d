"""The `gradslab bench` command."""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradslab.arguments import Parser, count_to, number, processes, stream
from gradslab.bench.hosts import HostsUnavailable, two_hosts
from gradslab.bench.launch import run_job
from gradslab.bench.summary import summarize
from gradslab.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, Job
from gradslab.errors import UsageError


def _parse(argv: list[str]) -> argparse.Namespace:
    listing = "\n".join(
        f"  {name:<12} {w.summary}\n  {'':<12} {', '.join(w.contenders)}" for name, w in WORKLOADS.items()
    )
    parser = Parser(
        "gradslab bench",
        description="Time gradslab beside its peers, taking turns. Run nothing else meanwhile.",
        epilog=f"workloads and their contenders:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(DEFAULT_WORKLOADS)}"
    )
    parser.add_argument(
        "--contenders", type=lambda text: text.split(","), help="only these, separated by commas"
    )
    parser.add_argument(
        "--ranks", type=processes, default=2, help="one thread each (default: 2; step has one)"
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or npu")
    parser.add_argument(
        "--rounds", type=count_to(100_000), default=7, help="turns for each contender (default: 7)"
    )
    parser.add_argument("--steps", type=count_to(100_000), default=4, help="steps in a turn (default: 4)")
    parser.add_argument("--small", action="store_true", help="a tiny model, only to try the command")
    speed = number("a number from 0.001 to 10000", lambda value: value >= 0.001, 10_000)
    parser.add_argument("--gbit", type=speed, default=1.0, help="the link's speed in Gbit/s (default: 1)")
    parser.add_argument(
        "--json",
        type=lambda text: Path(stream(text)),
        metavar="FILE",
        help="write the JSON here rather than after the tables",
    )
    arguments = parser.parse_args(argv)
    arguments.workloads = arguments.workloads or list(DEFAULT_WORKLOADS)
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        raise UsageError(f"Unknown workload {unknown[0]!r}. Choose from: {', '.join(WORKLOADS)}.")
    known = dict.fromkeys(name for workload in arguments.workloads for name in WORKLOADS[workload].contenders)
    if unknown := [name for name in arguments.contenders or () if name not in known]:
        raise UsageError(f"Unknown contender {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise UsageError(f"Cannot write {arguments.json}. Give --json a file in a folder that exists.")
    return arguments


def _device_memory(device: str) -> int:
    import torch

    return 0 if device == "cpu" else torch.get_device_module(device).get_device_properties(0).total_memory


def _reason_to_skip(name: str, device: str, ranks: int, small: bool) -> str | None:
    if device != "cpu":
        from gradslab import pick_device

        try:
            pick_device(f"{device}:{ranks - 1}")
        except UsageError as error:
            return str(error)
    if WORKLOADS[name].link and (device != "cpu" or ranks % 2):
        return "it needs an even number of CPU ranks."
    if name == "trainer-1.3b" and not small and _device_memory(device) < 44 * 2**30:
        return "it needs an accelerator with 48 GB of memory."
    if name == "memory" and device == "cpu" and sys.platform != "linux":
        return "it reads Linux's /proc."
    return None


def _measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    workload = WORKLOADS[name]
    contenders = [
        each for each in workload.contenders if each in (arguments.contenders or workload.contenders)
    ]
    if find_spec("deepspeed") is None:
        contenders = [each for each in contenders if not each.startswith("deepspeed")]
    ranks = 1 if workload.one_rank else arguments.ranks
    result = {"workload": name, "ranks": ranks, "device": arguments.device, "gbit": arguments.gbit}
    result["small"] = arguments.small
    if reason := _reason_to_skip(name, arguments.device, ranks, arguments.small) or (
        None if contenders else "none of its contenders is chosen and installed."
    ):
        return result | {"skipped": reason}
    job = Job(
        name,
        contenders,
        arguments.device,
        arguments.rounds,
        arguments.steps,
        output="",
        small=arguments.small,
    )
    try:
        with ExitStack() as stack:
            hosts = stack.enter_context(two_hosts(arguments.gbit)) if workload.link else []
            if not workload.apart:
                return result | run_job(job, ranks, hosts)
            parts = [run_job(replace(job, contenders=[each]), ranks, hosts) for each in contenders]
            return (
                result
                | parts[0]
                | {"contenders": {k: v for part in parts for k, v in part["contenders"].items()}}
            )
    except HostsUnavailable as reason:
        return result | {"skipped": str(reason)}


def main(argv: list[str]) -> int:
    arguments, results = _parse(argv), []
    for name in arguments.workloads:
        results.append(result := _measure(name, arguments))
        print(
            f"{name}: skipped: {result['skipped']}" if "skipped" in result else summarize(result),
            end="\n\n",
            flush=True,
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    else:
        print(json.dumps(results))
    rows = [row for result in results for row in result.get("contenders", {}).values()]
    return int(any(row.get("losses_agree") is False for row in rows))
