"""The device and the process group."""

import inspect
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
from torch.distributed.distributed_c10d import AllgatherOptions

from gradslab import _torch
from gradslab.errors import CommunicationError, GradslabError, ReplicaError, UsageError
from gradslab.groups import backend_name, group_device, set_rank_device
from gradslab.health import advice, fresh_store, gloo, monitor_for, start_monitor
from gradslab.health.callers import describe_call
from gradslab.health.deadlines import as_timeout
from gradslab.health.forks import fork_error, is_inherited
from gradslab.health.interrupts import interrupts
from gradslab.health.order import out_of_step
from gradslab.health.stalls import GROUP, watch_for

T = TypeVar("T")

_VISIBLE_DEVICES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
)

_MOST_RANKS = 1 << 20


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


def wait_for_peers(group: dist.ProcessGroup | None, call: Callable[[], T], line: str | None = GROUP) -> T:
    """Run a call that blocks on other ranks. A failure names the rank at fault, if that can be known.

    `line` says what the call waits on: see `StallWatch.waiting`.
    """
    interrupts.postpone_handler()
    watch = None
    if group is not None and group.size() > 1:
        if is_inherited(group):
            raise fork_error()
        if (watch := watch_for(group)).mistake is not None:
            raise ReplicaError(watch.mistake)
    monitor = monitor_for(group) or monitor_for(None)
    try:
        with monitor.waiting() if monitor else nullcontext(), watch.waiting(line) if watch else nullcontext():
            return call()
    except (GradslabError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, OSError) as error:
        if watch is not None and watch.mistake is not None:
            raise ReplicaError(watch.mistake) from None
        verdict = monitor.explain(error) if monitor else None
        text = verdict or f"Communication failed: {error}\n{advice.after_failure(error)}".strip()
        here = describe_call(inspect.currentframe())
        raise CommunicationError(f"{text}\nThis rank was in {here}.") from error


def _on_gloo(group: dist.ProcessGroup, start: Callable[..., Any], options: Any, *tensors: Any) -> None:
    """A collective whose timeout leaves out the time in which the job is suspended."""
    options.timeout = gloo.FOREVER
    gloo.wait_for_collective(start(*tensors, options), group, _torch.group_timeout(group).total_seconds())


def gather_json_through(gather: Callable[[torch.Tensor], torch.Tensor], value: Any) -> list[Any]:
    """Each rank's JSON value, given a `gather` that stacks the ranks' int32 vectors."""
    text = json.dumps(value).encode()
    words = int(gather(torch.tensor([len(text) // 4 + 1], dtype=torch.int32, device="cpu")).max())
    rows = gather(torch.frombuffer(bytearray(text.ljust(4 * words)), dtype=torch.int32))
    return [json.loads(row.numpy().tobytes()) for row in rows]


def all_gather_json(
    value: Any, group: dist.ProcessGroup | None = None, device: torch.device | None = None, purpose: str = ""
) -> list[Any]:
    """Each rank's JSON value. Nothing is pickled, and only int32 travels, on `device` if it needs one.

    Ranks that give different names as `purpose` all raise.
    """
    members = resolve_group(group)
    if members is None or members.size() == 1:
        return [json.loads(json.dumps(value))]
    device = group_device(members, device)
    note_device_progress(members, device)

    def gather(row: torch.Tensor) -> torch.Tensor:
        rows = torch.empty(members.size(), row.numel(), dtype=row.dtype, device=device)
        if backend_name(members, device) == "gloo":
            _on_gloo(members, members.allgather, AllgatherOptions(), [list(rows)], [row.to(device)])
        else:
            _torch.all_gather(rows.view(-1), row.to(device), members).wait()
        return rows.cpu()

    def gather_checked() -> list[Any]:
        purposes, values = zip(*gather_json_through(gather, [purpose, value]), strict=True)
        if len(set(purposes)) > 1:
            calls = gather_json_through(gather, describe_call(inspect.currentframe()))
            raise ReplicaError(out_of_step(calls))
        return list(values)

    return wait_for_peers(members, gather_checked)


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
            if backend_name(group, device) == "gloo":
                options = dist.AllreduceOptions()
                wait_for_peers(group, lambda: _on_gloo(group, group.allreduce, options, [summed]))
            else:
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
        if (group := resolve_group(None)) is None or is_inherited(group):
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


def _number_from(variable: str, allowed: range, default: int = 0) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not (text.isdecimal() and len(text) < 10 and int(text) in allowed):
        raise UsageError(
            f"{variable} is {text[:40]!r}. It must be a whole number from {allowed[0]} to {allowed[-1]}. "
            "Start the ranks with torchrun."
        )
    return int(text)


def _local_index(count: int) -> int:
    """A scheduler or a wrapper script may show each task only its own device."""
    shown = {os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ}
    # Under torchrun, a later rank that is shown the first device has the same setting as all the others.
    shared = shown == {"0"} and "TORCHELASTIC_RUN_ID" in os.environ
    return 0 if count == 1 and shown and not shared else _number_from("LOCAL_RANK", range(_MOST_RANKS))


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
    size = _number_from("WORLD_SIZE", range(1, _MOST_RANKS + 1))
    rank, port = _number_from("RANK", range(size)), _number_from("MASTER_PORT", range(1 << 16))
    try:
        store = fresh_store(_torch.store_from_environment(rank, size, timeout), rank, size, timeout)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=backend_timeout(timeout)
        )
    except RuntimeError as error:
        host = os.environ["MASTER_ADDR"]
        one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size) or host in (
            "localhost",
            "127.0.0.1",
            "::1",
        )
        raise CommunicationError(
            f"Rank {rank} could not reach its peers through {host}:{port}: "
            f"{str(error).splitlines()[0]}\n{advice.after_failed_start(error, one_host)}"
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
        wait_for_peers(group, lambda: start_monitor(None, seconds, exit_on_failure), line=None)
    return World(
        group.rank(),
        group.size(),
        _number_from("LOCAL_RANK", range(_MOST_RANKS), group.rank()),
        _number_from("LOCAL_WORLD_SIZE", range(1, _MOST_RANKS + 1), group.size()),
        chosen,
        backend_name(group, chosen),
        notices,
        starts_group,
    )
