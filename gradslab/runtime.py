"""The device and the process group."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradslab import _torch
from gradslab.errors import CommunicationError, GradslabError, UsageError
from gradslab.groups import backend_name, group_device, set_rank_device
from gradslab.health import fresh_store, monitor_for, start_monitor

T = TypeVar("T")

_VISIBLE_DEVICES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
)

NETWORK_ADVICE = (
    "Check that every rank was started and is alive, that MASTER_ADDR and MASTER_PORT can be reached from "
    "every host, that no firewall blocks connections between the hosts, and that GLOO_SOCKET_IFNAME "
    "(and NCCL_SOCKET_IFNAME or HCCL_SOCKET_IFNAME) names the interface that joins them."
)


def as_timeout(timeout: float | timedelta) -> timedelta:
    if isinstance(timeout, int | float) and 0 < timeout < 1e9:
        return timedelta(seconds=timeout)
    if isinstance(timeout, timedelta) and timeout > timedelta(0):
        return timeout
    raise UsageError(f"timeout is {timeout!r}. Give a positive number of seconds, or a timedelta.")


def resolve_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """`group`, else the default group, else None: a world of one."""
    if group is None:
        return _torch.default_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError("This rank is not in process_group. Pass a group only on the ranks that it holds.")
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"process_group is a {type(group).__name__}. Give a group from torch.distributed.new_group(), or "
            "None for all ranks."
        )
    return group


def group_for_wrapping(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """As `resolve_group`, but one of several launched ranks must not train as a world of one."""
    resolved, launched = resolve_group(group), os.environ.get("WORLD_SIZE", "1")
    if resolved is None and launched.isdigit() and int(launched) > 1:
        raise UsageError(
            f"WORLD_SIZE is {launched} but there is no process group, so each rank would train alone. "
            "Call gradslab.init() before wrapping the model."
        )
    return resolved


def backend_timeout(timeout: timedelta) -> timedelta:
    """The back end's timeout names no rank, so it must follow the monitor's verdict, on a busy host too."""
    return timeout + timedelta(seconds=3)


def note_device_progress(
    group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None = None
) -> None:
    """Lets the monitor tell a stuck device from those that wait for it. It only records an event.

    Every rank calls it once for each reduction: after the work that the reduction needs has been queued, and
    before the current stream waits for the result. `timeout` is the reduction's, if it has its own.
    """
    if device.type == "cpu" or group is None:
        return
    # Only counts that cover the same ranks can be compared.
    monitor = monitor_for(group) or (monitor_for(None) if group.size() == dist.get_world_size() else None)
    if monitor is not None:
        monitor.note_reduction(device, timeout.total_seconds() if timeout else None)


def wait_for_peers(group: dist.ProcessGroup | None, call: Callable[[], T]) -> T:
    """Run a call that blocks on other ranks. A failure names the rank at fault, if that can be known."""
    monitor = monitor_for(group) or monitor_for(None)
    try:
        with monitor.waiting() if monitor else nullcontext():
            return call()
    except (GradslabError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, OSError) as error:
        verdict = monitor.explain(error) if monitor else None
        raise verdict or CommunicationError(f"Communication failed: {error}\n{NETWORK_ADVICE}") from error


def gather_json_through(gather: Callable[[torch.Tensor], torch.Tensor], value: Any) -> list[Any]:
    """Each rank's JSON value, given a `gather` that stacks the ranks' int32 vectors."""
    text = json.dumps(value).encode()
    words = int(gather(torch.tensor([len(text) // 4 + 1], dtype=torch.int32, device="cpu")).max())
    rows = gather(torch.frombuffer(bytearray(text.ljust(4 * words)), dtype=torch.int32))
    return [json.loads(row.numpy().tobytes()) for row in rows]


def all_gather_json(
    value: Any, group: dist.ProcessGroup | None = None, device: torch.device | None = None
) -> list[Any]:
    """Each rank's JSON value. Nothing is pickled, and only int32 travels, on `device` if it needs one."""
    members = resolve_group(group)
    if members is None or members.size() == 1:
        return [json.loads(json.dumps(value))]
    device = group_device(members, device)
    note_device_progress(members, device)

    def gather(row: torch.Tensor) -> torch.Tensor:
        rows = torch.empty(members.size() * row.numel(), dtype=row.dtype, device=device)
        _torch.all_gather(rows, row.to(device), members).wait()
        return rows.cpu().view(members.size(), -1)

    return wait_for_peers(members, lambda: gather_json_through(gather, value))


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    backend: str | None
    notices: tuple[str, ...] = ()
    owns_group: bool = False

    def all_gather_json(self, value: Any) -> list[Any]:
        return all_gather_json(value)

    def all_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum an fp32 or int32 tensor over the ranks, in place. The host never waits for one on a device."""
        group = resolve_group(None)
        if group is not None and self.size > 1:
            device = tensor.device if backend_name(group, tensor.device) else group_device(group, self.device)
            note_device_progress(group, device)
            summed = tensor.to(device).contiguous()
            wait_for_peers(group, lambda: dist.all_reduce(summed))
            if summed is not tensor:
                tensor.copy_(summed)
        return tensor

    def barrier(self) -> None:
        self.all_sum(torch.zeros(1, dtype=torch.int32))

    def mark(self, step: int | None = None, phase: str | None = None) -> None:
        """Record what this rank is doing, for the message that names it should it die or freeze."""
        if self.size > 1 and (monitor := monitor_for(None)):
            monitor.mark(step, phase)

    def close(self) -> None:
        """Leave the job: in good order, or without waiting for any rank if an error is being handled or a
        peer has failed."""
        if resolve_group(None) is None:
            return
        error, monitor = sys.exc_info()[1], monitor_for(None)
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if monitor is not None:
            monitor.close()
            failed = failed or monitor.saw_failure
        # Destroying a communicator finishes its work and needs the host's other ranks, which may never come.
        if self.owns_group and failed:
            _torch.abort_process_groups()
        elif self.owns_group:
            dist.destroy_process_group()


def _local_index(count: int) -> int:
    """A scheduler or a wrapper script may show each task only its own device."""
    shown = {os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ}
    # Under torchrun, a later rank that is shown the first device has the same setting as all the others.
    shared = shown == {"0"} and "TORCHELASTIC_RUN_ID" in os.environ
    return 0 if count == 1 and shown and not shared else int(os.environ.get("LOCAL_RANK", 0))


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, else this local rank's accelerator, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no collectives, and is one device for all ranks.
    default = accelerator if accelerator and accelerator.type != "mps" else torch.device("cpu")
    try:
        wanted = default if name is None else torch.device(name)
    except (RuntimeError, TypeError):
        if str(name).startswith("npu"):  # torch learns the name from torch_npu
            raise UsageError("This torch sees no npu device. Install torch_npu, or use cpu.") from None
        raise UsageError(f"Unknown device {name!r}. Use cpu, cuda or npu.") from None
    if wanted.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or accelerator.type != wanted.type:
        raise UsageError(f"This torch sees no {wanted.type} device. Install a build for it, or use cpu.")
    count = torch.accelerator.device_count()
    index = _local_index(count) if wanted.index is None else wanted.index
    if index >= count:
        raise UsageError(
            f"This rank needs {wanted.type}:{index}, but the host has {count} such devices. "
            f"Start at most {count} ranks a host."
        )
    return torch.device(wanted.type, index)


def _pick_backend(asked: str | None, device: torch.device) -> tuple[str, tuple[str, ...]]:
    native = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if asked in ("nccl", "hccl") and asked != native:
        return native, (f"The {asked} back end does not serve {device.type}: using {native}.",)
    if asked is not None and asked not in dist.Backend.backend_list:
        raise UsageError(f"Unknown distributed back end {asked!r}. Use {native}.")
    return asked or native, ()


def _start_group(backend: str, timeout: timedelta) -> None:
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise UsageError(f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the ranks with torchrun.")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        store = fresh_store(_torch.store_from_environment(rank, size, timeout), rank, size, timeout)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=backend_timeout(timeout)
        )
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise CommunicationError(
            f"Rank {os.environ['RANK']} could not reach its peers through {address}: "
            f"{str(error).splitlines()[0]}\n{NETWORK_ADVICE}"
        ) from error


def init(
    device: str | torch.device | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    exit_on_failure: bool = False,
) -> World:
    """Pick the device, start the process group from torchrun's environment, and watch the ranks' health.

    A group that is already running is kept. Without torchrun the world is this one process.
    With `exit_on_failure`, a rank exits as soon as a peer is known to be dead or frozen.
    """
    chosen = pick_device(device)
    if chosen.type != "cpu":
        torch.accelerator.set_device_index(chosen)
    backend, notices = _pick_backend(backend, chosen)
    limit = None if timeout is None else as_timeout(timeout)
    starts_group = resolve_group(None) is None and "WORLD_SIZE" in os.environ
    if starts_group:
        _start_group(backend, limit or timedelta(minutes=10))
    group = resolve_group(None)
    if group is None:
        return World(0, 1, 0, 1, chosen, None, notices)
    set_rank_device(group, chosen)
    if group.size() > 1:
        seconds = (limit or _torch.group_timeout(group)).total_seconds()
        wait_for_peers(group, lambda: start_monitor(None, seconds, exit_on_failure))
    return World(
        group.rank(),
        group.size(),
        int(os.environ.get("LOCAL_RANK", group.rank())),
        int(os.environ.get("LOCAL_WORLD_SIZE", group.size())),
        chosen,
        backend_name(group, chosen),
        notices,
        starts_group,
    )
