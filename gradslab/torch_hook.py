"""gradslab's collectives and codecs for torch's own DDP."""

# No `from __future__ import annotations` here: torch compares a hook's annotations by value.

import weakref
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from gradslab.comm.channel import Channel
from gradslab.comm.choose import choose_collective, describe_collective
from gradslab.comm.control import control_for
from gradslab.comm.protocol import Collective, Solo
from gradslab.comm.stream import SideStream
from gradslab.comm.worker import Worker
from gradslab.ddp.options import Options
from gradslab.errors import UsageError
from gradslab.runtime import resolve_group


class CommHookState:
    """The state for `comm_hook`. All ranks of `process_group` build it together."""

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        collective: str = "auto",
        compression: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        Options(collective=collective, compression=compression).check()
        self._control = control_for(resolve_group(process_group), torch.device(device))
        self._compression = compression
        self.collective: Collective = Solo()
        self._note, self._device = "", torch.device(device)
        if self._control.size > 1:
            channel = Channel(self._control, self._device, self._control.timeout)
            weakref.finalize(self, channel.close)
            self.collective, self._note = choose_collective(
                collective, compression, self._control, channel, self._control.timeout
            )
        self._residuals: dict[int, tuple[list[int], torch.Tensor]] = {}
        weakref.finalize(self, self.collective.close)
        self._completer = Worker() if self._device.type == "cpu" else SideStream(self._device)
        if isinstance(self._completer, Worker):
            weakref.finalize(self, self._completer.close)

    def describe(self) -> str:
        return describe_collective(self.collective, self._note, self._compression)

    def _residual(self, bucket: dist.GradBucket) -> torch.Tensor | None:
        if not self.collective.wants_residual:
            return None
        members = list(map(id, bucket.parameters()))  # torch rebuilds its buckets after the first step
        if bucket.index() not in self._residuals or self._residuals[bucket.index()][0] != members:
            self._residuals[bucket.index()] = members, torch.zeros_like(bucket.buffer(), dtype=torch.float32)
        return self._residuals[bucket.index()][1]

    def average(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        tensor, control = bucket.buffer(), self._control
        reduce = partial(self.collective.all_reduce, tensor, 1 / control.size, self._residual(bucket))
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=None if tensor.is_cpu else [tensor.device]
        )
        if isinstance(self._completer, SideStream):

            def queue() -> None:
                control.wait(lambda: reduce().wait())
                future.set_result(tensor)  # records the stream, for which torch's reducer waits later

            self._completer.run(queue, [tensor])
            return future
        work = reduce()

        def complete() -> None:
            try:
                control.wait(work.wait)
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(tensor)

        self._completer.submit(complete)
        # Only an exception raised inside a callback reaches torch's reducer as one.
        return future.then(lambda done: done.wait())


def comm_hook(state: CommHookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `DistributedDataParallel.register_comm_hook(CommHookState(...), comm_hook)`."""
    return state.average(bucket)


def register_collective(
    model: nn.Module, collective: str = "auto", compression: str | None = None
) -> CommHookState:
    """Have torch's DDP average its buckets with a gradslab collective. Call it on every rank."""
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        if resolve_group(None) is None:
            return CommHookState(None, collective, compression)  # torchDDP in a world of one
        raise UsageError("register_collective is for torch's DDP. Give LocalDDP collective= instead.")
    state = CommHookState(model.process_group, collective, compression, model.device)
    model.register_comm_hook(state, comm_hook)
    return state
