"""Starts the self-test's ranks on this host, and starts them again after a check that ends them."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from subprocess import Popen

import torch.distributed as dist

from gradslab.bench.launch import rank_environment
from gradslab.selftest.rank import START, Plan, must_share
from gradslab.selftest.table import FAILED, SKIPPED, Row, Table

_GRACE_S = 2
"""For the other ranks to say what they saw, once one has failed."""


def _run_ranks(plan: Plan, ranks: int, end: float, table: Table) -> tuple[list[str], str]:
    """The names of the rows that came, and what went wrong, if anything did."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        rows, logs = Path(folder, "rows"), [Path(folder, f"{rank}.log") for rank in range(ranks)]
        rows.touch()
        # Whatever a killed rank leaves behind is removed with the folder.
        plan = replace(plan, folder=plan.folder or folder)
        command = [sys.executable, "-m", "gradslab.selftest.rank", json.dumps(asdict(plan)), str(rows)]
        # As under torchrun, the store is this process's, so its port cannot be taken while the ranks load.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        processes, names = [], list[str]()
        for rank, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            environment = rank_environment(rank, ranks, store.port) | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
            processes.append(
                stack.enter_context(Popen(command, env=environment, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        while True:
            codes = [process.poll() for process in processes]
            for line in rows.read_text().split("\n")[len(names) : -1]:
                table.add(row := Row(*json.loads(line)))
                names.append(row.name)
            if None not in codes or time.monotonic() > end:
                break
            if any(codes):
                end = min(end, time.monotonic() + _GRACE_S)
            time.sleep(0.1)
        if codes == [0] * ranks:
            return names, ""
        reason = f"the ranks' exit codes were {codes}" if any(codes) else "--timeout ran out"
        return names, "\n".join([reason, *_last_words(logs)])


def _last_words(logs: list[Path]) -> list[str]:
    ranks_by_text: dict[str, list[int]] = {}
    for rank, log in enumerate(logs):
        lines = log.read_text(errors="replace").replace(f"[rank{rank}]:", "").splitlines()
        ranks_by_text.setdefault("\n".join(lines[-20:]), []).append(rank)
    return [f"--- ranks {ranks}\n{text}" for text, ranks in ranks_by_text.items() if text]


def _gloo_may_help(device: str, ranks: int) -> bool:
    return device == "cuda" and must_share(device, ranks)


def run(plan: Plan, ranks: int, timeout_s: float, table: Table) -> None:
    end, started = time.monotonic() + timeout_s, False
    while True:
        names, problem = _run_ranks(plan, ranks, end, table)
        if not problem:
            return
        started = started or START in names
        failed, *left = [name for name in (START, *plan.checks, "close") if name not in names]
        has_time = time.monotonic() < end
        if not started and has_time and plan.backend is None and _gloo_may_help(plan.device, ranks):
            table.add(Row(START, SKIPPED, f"ranks could not share a device, so gloo is next: {problem}"))
            plan = replace(plan, backend="gloo")
            continue
        table.add(Row(failed, FAILED, problem))
        plan = replace(plan, checks=left[:-1])
        if failed == START or not has_time or not plan.checks:
            break
    for name in plan.checks:
        table.add(Row(name, SKIPPED, "not reached"))
