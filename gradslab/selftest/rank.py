"""One rank of the self-test."""

import faulthandler
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from gradslab import World, __version__, init, pick_device
from gradslab.selftest.checks import CHECKS, Setting
from gradslab.selftest.table import FACT, FAILED, OK, Row

START = "start"
"""The row that says that the ranks can talk."""


@dataclass(frozen=True)
class Plan:
    checks: list[str]
    device: str
    backend: str | None
    folder: str | None
    patience_s: float
    """For one check."""


def device_kind(name: str | None) -> str:
    """`name`, if torch sees such a device; without one, the accelerator or else the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    name = name or (found.type if found and found.type != "mps" else "cpu")
    return pick_device(f"{name.partition(':')[0]}:0").type


def native_backend(device: str) -> str:
    return dist.Backend.default_device_backend_map.get(device, "gloo")


def must_share(device: str, local_ranks: int) -> bool:
    return device != "cpu" and local_ranks > torch.accelerator.device_count()


def _join(plan: Plan) -> Setting:
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device, shares = plan.device, must_share(plan.device, local_size)
    if shares:
        device += f":{local_rank % torch.accelerator.device_count()}"
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        if local_size == int(os.environ["WORLD_SIZE"]):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    world = init(device, plan.backend, timedelta(seconds=plan.patience_s), exit_on_failure=True)
    return Setting(world, plan.folder, shares)


def _facts(world: World) -> dict[str, str]:
    versions = {"gradslab": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    device = f"cpu, {os.cpu_count()} cores"
    if world.device.type != "cpu":
        name = getattr(torch.get_device_module(world.device), "get_device_name", str)(world.device)
        device = f"{world.device.type}, {torch.accelerator.device_count()} x {name}"
    if world.device.type == "cuda":
        versions["CUDA"] = str(torch.version.cuda or torch.version.hip)
        if world.backend == "nccl":
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    if "torch_npu" in sys.modules:
        versions["torch_npu"] = sys.modules["torch_npu"].__version__
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "system": platform.platform(),
        "device": device,
    }


def run(plan: Plan, report: Callable[[Row], None]) -> None:
    """Every rank reports the same verdicts. One that is stuck prints its threads' stacks, and exits."""
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(1.2 * plan.patience_s, exit=True)
    setting = _join(plan)
    world = setting.world
    for name, fact in _facts(world).items():
        report(Row(name, FACT, fact))
    count = int(world.all_sum(torch.ones(1, device=world.device)))
    detail = (
        f"{world.size} rank{'s' * (world.size > 1)} over {world.backend}"
        + ", sharing devices" * setting.shares_device
    )
    report(
        Row(START, OK, detail) if count == world.size else Row(START, FAILED, f"{detail} add up to {count}")
    )
    for name in plan.checks:
        faulthandler.dump_traceback_later(1.2 * plan.patience_s, exit=True)
        outcomes = world.all_gather_json(CHECKS[name](setting))
        rank = next((rank for rank, (verdict, _) in enumerate(outcomes) if verdict == FAILED), 0)
        report(Row(name, outcomes[rank][0], f"on rank {rank}: " * (rank > 0) + outcomes[rank][1]))
    world.close()
    faulthandler.cancel_dump_traceback_later()


def main() -> None:
    """As `launch` starts it: with a plan, and the file to which the first rank adds its rows."""

    def report(row: Row) -> None:
        if os.environ["RANK"] == "0":
            with open(sys.argv[2], "a") as rows:
                rows.write(json.dumps(row) + "\n")

    faulthandler.enable()
    run(Plan(**json.loads(sys.argv[1])), report)


if __name__ == "__main__":
    main()
