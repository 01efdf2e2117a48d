"""The methods that LocalDDP and DDP share. Each is a call of the wrapper's reducer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook
from torch.utils.hooks import RemovableHandle

from gradslab.buffer import MemoryBuffer
from gradslab.comm.protocol import Collective
from gradslab.ddp.handle import Reducer
from gradslab.ddp.hooks import GradReadyHook
from gradslab.ddp.stats import StepStats


class ReducerMethods:
    device: torch.device
    process_group: Any

    @property
    def reducer(self) -> Reducer:
        raise NotImplementedError

    def no_sync(self) -> AbstractContextManager[None]:
        """A backward in this context adds to the gradients and sends nothing.

        It holds for all threads while any is in it. With sharded gradients every backward still reduces.
        """
        return self.reducer.no_sync()

    @property
    def require_backward_grad_sync(self) -> bool:
        return self.reducer.require_backward_grad_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self.reducer.require_backward_grad_sync = required

    def zero_grad_buffer(self) -> None:
        """Clear the gradients: every `.grad` becomes None and every `main_grad` zero."""
        self.reducer.zero_grad_buffer()

    def allreduce_gradients(self) -> None:
        """Average the gradients, unless that has been done and they have not changed since."""
        self.reducer.allreduce_gradients()

    def register_grad_ready_hook(self, hook: GradReadyHook) -> RemovableHandle:
        """Call `hook(name, parameter)` when this rank's gradient is in `.grad`, before its bucket leaves."""
        return self.reducer.register_grad_ready_hook(hook)

    def register_comm_hook(
        self, state: Any = None, hook: Callable[..., Any] | None = None
    ) -> RemovableHandle:
        """Replace each bucket's communication by `hook(state, bucket)`, as in torch, or by `hook(bucket)`.

        It returns the ranks' mean of `bucket.buffer()`, or a future of it, or None if it worked in place.
        """
        return self.reducer.register_comm_hook(state, hook)

    def check_replicas(self) -> None:
        """Raise on every rank, naming the first parameter and the ranks, if the weights differ.

        The automatic checks run before the first step, after steps 1, 2, 4 and 8, and then at the interval.
        With no optimizer, each reduction counts as a step. On an accelerator their error may come a few
        steps late. Settings that are edited after backward may be found only in the next one. Local steps
        suspend the checks: a step inside `no_sync()`, a hand-written update from gradients that were never
        sent, or a communication hook that does not average.
        """
        self.reducer.check_replicas()

    def stats(self) -> StepStats:
        """When each bucket of the last reduction was ready, sent and done, and who was waited for."""
        return self.reducer.stats()

    def describe(self) -> str:
        """The collective in use, with the reason for any fallback, and the buckets or the units."""
        return self.reducer.describe()

    def rank_state(self) -> dict[str, torch.Tensor]:
        """What this rank needs, beside weights and optimizer, to resume bit for bit."""
        return self.reducer.rank_state()

    def load_rank_state(self, state: dict[str, torch.Tensor]) -> None:
        self.reducer.load_rank_state(state)

    @property
    def collective(self) -> Collective:
        return self.reducer.collective

    @property
    def bucket_cap_mb(self) -> float:
        return self.reducer.bucket_cap_mb

    @property
    def grad_buffers(self) -> dict[torch.dtype, MemoryBuffer]:
        return self.reducer.grad_buffers

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> AbstractContextManager[Any]:
        """A context in which ranks may run out of data at different times.

        Buckets do not overlap backward in it. Joined ranks go on stepping their part of a
        DistributedOptimizer. A ZeroRedundancyOptimizer needs `Join([model, optimizer])` instead.
        """
        if self.process_group is None:
            return nullcontext()
        return Join(
            [self],  # type: ignore[list-item]
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return self.reducer.join_hook(self, **kwargs)  # type: ignore[arg-type]

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group
