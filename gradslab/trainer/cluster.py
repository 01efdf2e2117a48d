"""Turns the variables of mpirun and srun into torchrun's, which the library reads."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from gradslab.errors import UsageError

_TORCHRUN_PORT = 29500


class _Place(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    first_host: str | None = None
    port: int = _TORCHRUN_PORT


_MPI = {
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPICH or Intel MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


def _place(environment: Mapping[str, str]) -> _Place | None:
    # MPI comes first: inside a Slurm job, mpirun starts its daemons as a step of one task a host.
    for launcher, names in _MPI.items():
        if names[2] in environment:
            rank, size, local_rank, local_size = (int(environment[name]) for name in names)
            return _Place(launcher, rank, size, local_rank, local_size)
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs only once.
    if "SLURM_STEP_NUM_TASKS" not in environment:
        return None
    # Under srun --pty only task 0 has a shell. An srun from that shell inherits the variable, and no tty.
    if "SLURM_PTY_PORT" in environment and environment["SLURM_PROCID"] == "0" and os.isatty(0):
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # 8(x3),4
    by_host = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"])  # gpu[07-09,12],spare
    # Jobs and steps that share a host must not meet at one port.
    port = 20000 + (101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])) % 9000
    rank, size, local_rank, host = (
        int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
    )
    return _Place("Slurm", rank, size, local_rank, by_host[host], hosts.partition(",")[0], port)


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What `environment` lacks, if this process is one of several that mpirun or srun has started."""
    if "TORCHELASTIC_RUN_ID" in environment:
        return {}
    try:
        place = _place(environment)
    except (LookupError, ValueError) as error:
        if "RANK" in environment:
            return {}
        raise UsageError(
            f"The variables of mpirun or srun are incomplete or malformed ({error}). Set RANK, WORLD_SIZE,"
            " LOCAL_RANK and LOCAL_WORLD_SIZE, or use torchrun."
        ) from None
    if place is None or place.size == 1:
        return {}
    given = environment.get("RANK", str(place.rank)), environment.get("WORLD_SIZE", str(place.size))
    if given != (str(place.rank), str(place.size)):
        if "RANK" in environment:  # the script numbers the ranks itself
            return {}
        raise UsageError(
            f"WORLD_SIZE is {given[1]}, but {place.launcher} has started {place.size} processes. Start one"
            " for each rank, or unset WORLD_SIZE."
        )
    address = environment.get("MASTER_ADDR") or (
        "127.0.0.1" if place.local_size == place.size else place.first_host
    )
    if not address:
        raise UsageError(f"{place.launcher} does not say where rank 0 is. Set MASTER_ADDR to its host.")
    values = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
        "MASTER_ADDR": address,
        "MASTER_PORT": place.port,
    }
    return {name: str(value) for name, value in values.items() if not environment.get(name)}
