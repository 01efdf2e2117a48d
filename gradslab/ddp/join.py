"""torch's Join protocol. Active ranks announce each collective call, and joined ranks repeat it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.ddp.backward import Backward
from gradslab.ddp.optimizer_json import describe_optimizer, rebuild_state
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.stand_in import ShardedGradient
from gradslab.ddp.status import RankStatus, StatusExchange, SyncPoint
from gradslab.ddp.step_guard import StepWatch
from gradslab.ddp.store import GradStore
from gradslab.errors import ReplicaError, UsageError
from gradslab.weak import weakly


class Joining(JoinHook):
    """A model's part in one Join context. `channel` is not the one on which its buckets may be in flight."""

    def __init__(
        self,
        joinable: Joinable,
        module: nn.Module,
        gradients: GradStore,
        rounds: BucketReducer,
        backward: Backward,
        watch: StepWatch,
        meetings: StatusExchange,
        channel: Channel,
        replays: "weakref.WeakValueDictionary[int, Any]",
        divide_by_all: bool,
    ) -> None:
        if gradients.sharded and not divide_by_all:
            raise UsageError("divide_by_initial_world_size=False needs whole gradients. Pass shard=False.")
        self._joinable, self._module, self._gradients, self._rounds = joinable, module, gradients, rounds
        self._backward, self._watch, self._channel, self._replays = backward, watch, channel, replays
        self._control, self._model, self._divide_by_all = meetings.control, meetings.model, divide_by_all
        self._earlier: dict[int, torch.Tensor] | None = None
        self._guarded: set[int] = set()
        self.active = True
        self._control.joining[self._model] = self
        # The context owns this hook, and an exception skips its end: hold it weakly.
        weak_self = weakref.ref(self)
        rounds.around = lambda run: joining._around_round(run) if (joining := weak_self()) else run()
        self._on_pass = weakly(self._keep_earlier)
        backward.before_pass.append(self._on_pass)

    def announce(self, call: dict[str, Any]) -> list[int]:
        """Tell the joined ranks of a collective call. Returns the ranks that are still active."""
        control = self._control
        everyone = list(range(control.size))
        if not self.active or not _torch.join_settings(self._joinable)[0]:
            return everyone
        first = [j for j in control.joining.values() if _torch.join_settings(j._joinable)[1]]
        if not first:
            raise UsageError("Put the gradslab model first in the list given to Join.")
        work = Join.notify_join_context(first[-1]._joinable)
        if work is not None:
            control.wait(work.wait)
        calls = control.gather_json(call | {"model": self._model})
        return [rank for rank in everyone if calls[rank] is not None]

    def main_hook(self) -> None:
        if not _torch.join_settings(self._joinable)[1]:
            return
        for joining in self._control.joining.values():
            joining.active = False
        calls = self._control.gather_json(None)
        active = [rank for rank, call in enumerate(calls) if call is not None]
        call = calls[active[0]]
        joining = self._control.joining[call["model"]]
        if "optimizer" in call:
            joining._replays[call["optimizer"]].replay(call)
        else:
            joining._shadow_round(call, active)

    def _keep_earlier(self) -> None:
        """A mean that the loop has not cleared must come from every rank, the joined ones too."""
        if self._earlier is None:
            held = [
                (i, p.grad) for i, p in enumerate(self._gradients.parameters) if self._gradients.carried[i]
            ]
            self._guarded = {i for i, gradient in held if isinstance(gradient, ShardedGradient)}
            self._earlier = {i: g.clone() for i, g in held if g is not None and i not in self._guarded}

    def _describe_earlier(self) -> tuple[dict[str, Any], dict[int, torch.Tensor]]:
        self._keep_earlier()
        gradients, present = self._gradients, self._gradients.present()
        earlier = {i: g for i, g in (self._earlier or {}).items() if gradients.carried[i] and present[i]}
        guarded = [i for i in self._guarded if gradients.carried[i] and present[i]]
        self._earlier = None
        return {"earlier": list(earlier), "guarded": guarded}, earlier

    def _receive_earlier(self, call: dict[str, Any], source: int) -> dict[int, torch.Tensor]:
        gradients, guarded = self._gradients, set(call["guarded"])
        earlier = {
            i: torch.empty_like(gradients.parameters[i], dtype=gradients.dtype_of(i)) for i in call["earlier"]
        }
        self._channel.broadcast(list(earlier.values()), source)
        for index, parameter in enumerate(gradients.parameters):
            if index not in guarded:
                parameter.grad = earlier[index].clone() if index in earlier else None
                gradients.after_write(index)
        return earlier

    def _around_round(self, run: Callable[[], list[RankStatus]]) -> list[RankStatus]:
        call, earlier = self._describe_earlier()
        active = self.announce(call)
        if len(active) == self._control.size:
            return run()
        self._channel.broadcast(list(earlier.values()), active[0])
        reports = run()
        self._rescale(earlier, len(active))
        return reports

    def _shadow_round(self, call: dict[str, Any], active: list[int]) -> None:
        earlier = self._receive_earlier(call, active[0])
        self._rounds.run(SyncPoint.JOINED)
        self._rescale(earlier, len(active))

    def _rescale(self, earlier: dict[int, torch.Tensor], active: int) -> None:
        for index, parameter in enumerate(() if self._divide_by_all else self._gradients.parameters):
            if parameter.grad is not None:
                base = earlier.get(index, 0)
                parameter.grad.sub_(base).mul_(self._control.size / active).add_(base)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._rounds.around = None
        self._backward.before_pass.remove(self._on_pass)
        self._control.joining.pop(self._model, None)
        call, earlier = self._describe_earlier()
        call |= {"stepped": self._rounds.stepped}
        calls = self._control.gather_json(call if is_last_joiner else None)
        if all(calls):
            return
        source = next(rank for rank, other in enumerate(calls) if other)
        with torch.no_grad():
            if is_last_joiner:
                self._channel.broadcast(list(earlier.values()), source)
            else:
                self._receive_earlier(calls[source], source)
            self._rounds.stepped = calls[source]["stepped"]
            self._copy_stock_training(source)

    def _copy_stock_training(self, source: int) -> None:
        """Stock optimizers did not step on the joined ranks, whose momentum would make them drift apart."""
        optimizers = list(self._watch.optimizers)
        described = self._control.gather_json([describe_optimizer(optimizer) for optimizer in optimizers])
        if not described[source]:
            return
        self._channel.broadcast([*self._module.parameters(), *self._module.buffers()], source)
        stateful = any(entry["state"] for entry in described[source])
        if missing := [rank for rank, row in enumerate(described) if len(row) != len(described[source])]:
            if stateful:
                raise ReplicaError(
                    f"Rank {missing[0]} joined before its first optimizer step, so it cannot be given the "
                    "optimizer's state. Give every rank a batch, or use gradslab.DistributedOptimizer."
                )
            return
        for optimizer, wanted in zip(optimizers, described[source], strict=True):
            if self._control.rank != source:
                rebuild_state(optimizer, wanted)
            held = [optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"]]
            self._channel.broadcast(
                [v for state in held for v in state.values() if torch.is_tensor(v)], source
            )
