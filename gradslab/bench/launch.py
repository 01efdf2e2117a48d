"""Starts a benchmark's ranks, on this host or on pretended ones."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gradslab.bench.hosts import INTERFACE, Host
from gradslab.bench.workloads import Job
from gradslab.errors import GradslabError


def rank_environment(rank: int, ranks: int, port: int, hosts: Sequence[Host] = ()) -> dict[str, str]:
    local_ranks = ranks // len(hosts) if hosts else ranks
    variables = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": rank % local_ranks,
        "LOCAL_WORLD_SIZE": local_ranks,
        "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": 1,
    }
    if hosts or sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = INTERFACE if hosts else "lo"
    return os.environ | {name: str(value) for name, value in variables.items()}


def run_job(job: Job, ranks: int, hosts: list[Host]) -> dict[str, Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        job = replace(job, output=str(result), interface=INTERFACE if hosts else None)
        command = [sys.executable, "-m", "gradslab.bench.worker", json.dumps(asdict(job))]
        output, processes = stack.enter_context(log.open("w")), []
        for rank in range(ranks):
            words = hosts[rank * len(hosts) // ranks].command(*command) if hosts else command
            environment = rank_environment(rank, ranks, port, hosts)
            if job.sizes.kind == "memory":
                environment["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back to the system
            processes.append(
                stack.enter_context(subprocess.Popen(words, env=environment, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.5)
        if any(codes):
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
            raise GradslabError(f"The {job.workload} benchmark failed (exit codes {codes}):\n{tail}")
        return json.loads(result.read_text())
