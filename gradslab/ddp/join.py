"""torch's Join protocol. Active ranks announce each collective call, and joined ranks repeat it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.ddp.optimizer_json import describe_optimizer, rebuild_state
from gradslab.ddp.protocol import Replayable
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.stand_in import GradientStandIn
from gradslab.ddp.status import RankStatus, Summary, SyncPoint
from gradslab.errors import ReplicaError, UsageError

_running: "weakref.WeakKeyDictionary[Control, weakref.WeakValueDictionary[int, ModelJoinHook]]"
_running = weakref.WeakKeyDictionary()
"""Each group's hooks in the running Join context, by model."""


class ModelJoinHook(JoinHook):
    """A model's part in one Join context. No bucket leaves early there, so all ranks launch in one order."""

    def __init__(
        self,
        joinable: Joinable,
        module: nn.Module,
        reducer: BucketReducer,
        channel: Channel,
        optimizers: Mapping[int, Replayable],
        stock_optimizers: Mapping[torch.optim.Optimizer, int],
        divide_by_all: bool,
    ) -> None:
        if reducer.store.sharded and not divide_by_all:
            raise UsageError("divide_by_initial_world_size=False needs whole gradients. Pass shard=False.")
        self.joinable, self._module, self._reducer, self._channel = joinable, module, reducer, channel
        self._optimizers, self._stock_optimizers = optimizers, stock_optimizers
        self._control, self._divide_by_all = reducer.control, divide_by_all
        self._earlier: dict[int, torch.Tensor] | None = None
        self._hooks = _running.setdefault(self._control, weakref.WeakValueDictionary())
        self._hooks[reducer.serial] = self
        reducer.set_join(self)

    @property
    def enabled(self) -> bool:
        return _torch.join_settings(self.joinable)[0]

    def announce(self, call: dict[str, Any]) -> list[int]:
        """Tell the joined ranks of a collective call. Returns the ranks that are still active."""
        first = [hook.joinable for hook in self._hooks.values() if _torch.join_settings(hook.joinable)[1]]
        if not first:
            raise UsageError("Put the gradslab model first in the list given to Join.")
        if (work := Join.notify_join_context(first[-1])) is not None:
            self._control.wait(work.wait)
        calls = self._control.gather_json(call | {"model": self._reducer.serial})
        return [rank for rank, each in enumerate(calls) if each is not None]

    def main_hook(self) -> None:
        if _torch.join_settings(self.joinable)[1]:
            calls = self._control.gather_json(None)
            active = [rank for rank, call in enumerate(calls) if call is not None]
            self._hooks[calls[active[0]]["model"]].repeat(calls[active[0]], active)

    def repeat(self, call: dict[str, Any], active: list[int]) -> None:
        reducer = self._reducer
        if "optimizer" not in call:
            earlier = self._receive_earlier(call, active[0])
            reducer.finalize(RankStatus(point=SyncPoint.JOINED))
            self._rescale(earlier, len(active))
            return
        if reducer.params is not None:
            reducer.params.synchronize()
            reducer.params.edited()
            reducer.params.extend(reducer.store.buckets)
        self._optimizers[call["optimizer"]].replay(call)

    def before_backward(self) -> None:
        """A mean that the loop has not cleared must come from every rank, the joined ones too."""
        if self._earlier is None:
            store = self._reducer.store
            pairs = enumerate(zip(store.parameters, store.averaged(store.present()), strict=True))
            held: dict[int, Any] = {index: p.grad for index, (p, averaged) in pairs if averaged}
            self._earlier = {i: g if isinstance(g, GradientStandIn) else g.clone() for i, g in held.items()}

    def _describe_earlier(self) -> tuple[dict[str, Any], dict[int, torch.Tensor]]:
        self.before_backward()
        averaged = self._reducer.store.averaged(self._reducer.store.present())
        held, self._earlier = {i: g for i, g in (self._earlier or {}).items() if averaged[i]}, None
        whole = {index: mean for index, mean in held.items() if not isinstance(mean, GradientStandIn)}
        return {"whole": list(whole), "sharded": list(held.keys() - whole.keys())}, whole

    def _receive_earlier(self, call: dict[str, Any], source: int) -> dict[int, torch.Tensor]:
        store = self._reducer.store
        earlier = {i: torch.empty_like(store.parameters[i], dtype=store.dtype_of(i)) for i in call["whole"]}
        self._channel.broadcast(list(earlier.values()), source)
        for index in set(range(len(store.parameters))).difference(call["sharded"]):
            store.set_mean(index, earlier[index].clone() if index in earlier else None)
        return earlier

    def around(self, finalize: Callable[[], Summary]) -> Summary:
        call, earlier = self._describe_earlier()
        active = self.announce(call)
        if len(active) == self._control.size:
            return finalize()
        self._channel.broadcast(list(earlier.values()), active[0])
        summary = finalize()
        self._rescale(earlier, len(active))
        return summary

    def _rescale(self, earlier: dict[int, torch.Tensor], active: int) -> None:
        for index, parameter in enumerate(() if self._divide_by_all else self._reducer.store.parameters):
            if parameter.grad is not None:
                base = earlier.get(index, 0)
                parameter.grad.sub_(base).mul_(self._control.size / active).add_(base)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._reducer.set_join(None)
        self._hooks.pop(self._reducer.serial, None)
        call, earlier = self._describe_earlier()
        call |= {"stepped": self._reducer.stepped}
        calls = self._control.gather_json(call if is_last_joiner else None)
        if all(calls):
            return
        source = next(rank for rank, other in enumerate(calls) if other)
        with torch.no_grad():
            if is_last_joiner:
                self._channel.broadcast(list(earlier.values()), source)
            else:
                self._receive_earlier(calls[source], source)
            self._reducer.note_step(calls[source]["stepped"])
            self._copy_stock_training(source)

    def _copy_stock_training(self, source: int) -> None:
        """Stock optimizers did not step on the joined ranks, whose momentum would make them drift apart."""
        optimizers = list(self._stock_optimizers)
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
