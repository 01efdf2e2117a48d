"""torch's Join protocol. Active ranks announce each collective call, and joined ranks repeat it."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradslab import _torch
from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.ddp.buffers import share_buffers
from gradslab.ddp.checksums import checksums
from gradslab.ddp.companions import Companions
from gradslab.ddp.dtensors import LocalPart, leaf
from gradslab.ddp.late_checks import HasGroups
from gradslab.ddp.optimizer_json import (
    apply_settings,
    describe_optimizer,
    parameters_of,
    plain_settings,
    rebuild_state,
)
from gradslab.ddp.protocol import Replayable
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.sequencer import Sequencer
from gradslab.ddp.stand_in import GradientStandIn
from gradslab.ddp.status import Operation, RankStatus, Summary, SyncPoint
from gradslab.ddp.structure import rank_local_parameters, replicated_parameters
from gradslab.errors import ReplicaError, UsageError
from gradslab.weak import weakly


@dataclass
class _Context:
    """What a process group's models share in the running Join."""

    hooks: "weakref.WeakValueDictionary[int, ModelJoinHook]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    active: list[int] = field(default_factory=list)
    """The ranks that made the last announcement."""
    held_back: bool = False
    """Whether joined ranks are to stay in the model's hook, since the next hook would step an optimizer."""


_contexts: "weakref.WeakKeyDictionary[Control, weakref.ref[_Context]]" = weakref.WeakKeyDictionary()
_NO_LAST_STEP = (
    "A rank's last backward in Join was not followed by a step of its ZeroRedundancyOptimizer, which ranks "
    "that have joined cannot leave out. End with a step, or run such a backward inside no_sync()."
)


def _steps_when_joined(optimizer: object) -> bool:
    """As torch's ZeroRedundancyOptimizer does, once it is given to Join."""
    return isinstance(optimizer, Joinable) and _torch.join_settings(optimizer)[0]


def _updates(call: dict[str, Any]) -> bool:
    """Whether joined ranks are about to compute new weights from theirs."""
    return call.get("operation") == Operation.step or "method" in call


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
        sequencer: Sequencer,
        at_end: Callable[[int], None] | None,
    ) -> None:
        """`at_end` gets the highest rank that ran out last, whose weights all then take, as in torch."""
        if reducer.store.sharded and not divide_by_all:
            raise UsageError(
                "divide_by_initial_world_size=False needs whole gradients. Pass shard=False, and no "
                "sharding_strategy."
            )
        if LocalPart in map(type, reducer.store.parameters):
            raise UsageError("Join cannot follow a model with DTensors. Give all ranks equally many batches.")
        self._own = list(map(leaf, rank_local_parameters(module).values()))
        self.joinable, self._module, self._reducer, self._channel = joinable, module, reducer, channel
        self._optimizers, self.stock_optimizers = optimizers, stock_optimizers
        self._control, self._divide_by_all = reducer.control, divide_by_all
        self._earlier: dict[int, torch.Tensor] | None = None
        earlier = _contexts.get(self._control)
        self._context = (earlier and earlier()) or _Context()
        self._context.active, self._context.held_back = list(range(self._control.size)), False
        _contexts[self._control], self._hooks = weakref.ref(self._context), self._context.hooks
        self._hooks[reducer.serial] = self
        reducer.set_join(self)
        self._sequencer, self._at_end = sequencer, at_end
        sequencer.announce_with(weakly(self._announce_need))

    @property
    def enabled(self) -> bool:
        return _torch.join_settings(self.joinable)[0]

    def announce(self, call: dict[str, Any]) -> list[int]:
        """Tell the joined ranks of a collective call. Returns the ranks that are still active."""
        first = [hook.joinable for hook in self._hooks.values() if _torch.join_settings(hook.joinable)[1]]
        if not first:
            raise UsageError("Put the gradslab model first in the list given to Join.")
        reducer, context = self._reducer, self._context
        stock = (optimizer for hook in self._hooks.values() for optimizer in hook.stock_optimizers)
        holds_back = "release" not in call and any(map(_steps_when_joined, stock))
        while True:
            self._sequencer.run_out()
            if (work := Join.notify_join_context(first[-1])) is not None:
                self._control.wait(work.wait)
            heard = self._listen(call | {"model": reducer.serial, "hold_back": holds_back})
            if "serve" in call or "serve" not in heard:
                break
            self._sequencer.serve_once()
        if _updates(call) and len(context.active) < self._control.size:
            self._copy_weights(context.active)
        return context.active

    def _announce_need(self) -> None:
        """Sharded weights need the joined ranks in forward too."""
        if self._reducer.join is self and not self.joined:
            self.announce({"serve": True})

    def _listen(self, call: dict[str, Any] | None) -> dict[str, Any]:
        calls = self._control.gather_json(call)
        self._context.active = [rank for rank, each in enumerate(calls) if each is not None]
        heard = next((each for each in calls if each and "serve" in each), calls[self._context.active[0]])
        self._context.held_back = heard["hold_back"]
        if error := heard.get("error"):
            self._reducer.set_join(None)
            raise UsageError(error)
        return heard

    def main_hook(self) -> None:
        while _torch.join_settings(self.joinable)[1]:
            call = self._listen(None)
            self._hooks[call["model"]].repeat(call, self._context.active)
            if not self._context.held_back:
                return
            # Join's own count of the active ranks, which it would take before its next round of hooks.
            active = torch.zeros(1, device=self.joinable.join_device)
            self._control.wait(partial(dist.all_reduce, active, group=self.joinable.join_process_group))
            if not active.item():
                self._control.gather_json({"error": _NO_LAST_STEP})  # the others are in `post_hook`
                raise UsageError(_NO_LAST_STEP)

    def repeat(self, call: dict[str, Any], active: list[int]) -> None:
        reducer = self._reducer
        if "serve" in call:
            self._sequencer.serve_once()
        if "release" in call or "serve" in call:
            return
        if "buffers" in call:
            share_buffers(self._module, reducer, active[-1])
            return
        for parameter in self._own:  # or each repeated step would use this rank's last gradient again
            parameter.grad = None
        if "optimizer" not in call:
            earlier = self._receive_earlier(call, active[0])
            reducer.finalize(RankStatus(point=SyncPoint.JOINED))
            self._rescale(earlier, len(active))
            return
        if reducer.params is not None:
            reducer.params.synchronize()
        if _updates(call):
            self._copy_weights(active)
        if reducer.params is not None:
            reducer.params.extend(reducer.store.buckets)
        self._optimizers[call["optimizer"]].replay(call)

    @torch.no_grad()
    def _copy_weights(self, sources: list[int]) -> None:
        """Give all ranks the weights on which `sources` agree, whatever in the loop has changed them."""
        if self._sequencer.shards(self._reducer.serial):
            return  # an edit that the joined ranks have missed is refused at the next step
        parameters = list(replicated_parameters(self._module).values())
        sums = zip(parameters, *self._control.gather_json(checksums(parameters)), strict=True)
        stale = [p for p, *each in sums if len(set(each)) > 1 == len({each[rank] for rank in sources})]
        self._channel.broadcast(stale, sources[0])
        if self._control.rank not in sources:
            torch.autograd.graph.increment_version(stale)
        if self._reducer.params is not None:
            self._reducer.params.edited()

    @property
    def joined(self) -> bool:
        return self._control.rank not in self._context.active

    @torch.no_grad()
    def before_stock_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer that steps on joined ranks too needs the loop's edits, clipping and rate there."""
        context = self._context
        if not isinstance(optimizer, Joinable) or len(context.active) == self._control.size:
            return
        if not _steps_when_joined(optimizer):
            name = type(optimizer).__name__
            self.announce({"error": f"{name} needs every rank. Write Join([model, optimizer])."})
        if context.held_back:
            self.announce({"release": True})
        self._copy_weights(context.active)
        store = self._reducer.store
        held = {index: p.grad for index, p in enumerate(store.parameters) if p.grad is not None}
        whole = {index: gradient.to_dense() for index, gradient in held.items()}
        mine = {
            "whole": list(whole),
            "sparse": [index for index, gradient in held.items() if gradient.is_sparse],
            "sharded": [],
            "groups": list(map(plain_settings, optimizer.param_groups)),
        }
        call = self._control.gather_json(mine)[source := context.active[0]]
        if self.joined:
            self._receive_earlier(call, source)
            for group, settings in zip(optimizer.param_groups, call["groups"], strict=True):
                apply_settings(group, settings)
        else:
            self._channel.broadcast(list(whole.values()), source)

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
        sparse = [index for index, mean in whole.items() if mean.is_sparse]
        whole |= {index: whole[index].to_dense() for index in sparse}
        return {"whole": list(whole), "sparse": sparse, "sharded": list(held.keys() - whole.keys())}, whole

    def _receive_earlier(self, call: dict[str, Any], source: int) -> dict[int, torch.Tensor]:
        store = self._reducer.store
        earlier = {i: torch.empty_like(store.parameters[i], dtype=store.dtype_of(i)) for i in call["whole"]}
        self._channel.broadcast(list(earlier.values()), source)
        for index in set(range(len(store.parameters))).difference(call["sharded"]):
            mean = earlier[index].clone() if index in earlier else None
            store.set_mean(index, earlier[index].to_sparse(1) if index in call["sparse"] else mean)
        return earlier

    def begin_reduction(self) -> tuple[dict[int, torch.Tensor], int]:
        """Bring the joined ranks in. Returns the whole means from before, and how many ranks are active."""
        call, earlier = self._describe_earlier()
        active = self.announce(call)
        if len(active) < self._control.size:
            self._channel.broadcast(list(earlier.values()), active[0])
        return earlier, len(active)

    def around(self, finalize: Callable[[], Summary]) -> Summary:
        earlier, active = self.begin_reduction()
        summary = finalize()
        if active < self._control.size:
            self._rescale(earlier, active)
        return summary

    def _rescale(self, earlier: dict[int, torch.Tensor], active: int) -> None:
        for index, parameter in enumerate(() if self._divide_by_all else self._reducer.store.parameters):
            if (gradient := parameter.grad) is None:
                continue
            if (base := earlier.get(index)) is None:
                gradient.mul_(self._control.size / active)
            else:
                base = base.sparse_mask(gradient) if gradient.is_sparse else base
                gradient.sub_(base).mul_(self._control.size / active).add_(base)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._reducer.set_join(None)
        self._hooks.pop(self._reducer.serial, None)
        call, earlier = self._describe_earlier()
        call |= {"stepped": self._reducer.stepped}
        calls = self._control.gather_json(call if is_last_joiner else None)
        if error := next((each["error"] for each in calls if each and "error" in each), None):
            raise UsageError(error)
        last = [rank for rank, other in enumerate(calls) if other]
        source = last[0] if self._at_end is None else last[-1]
        if self._at_end is not None:
            self._at_end(source)
        if all(calls):
            if self._at_end is not None:
                self._copy_weights([source])
            return
        with torch.no_grad():
            if is_last_joiner:
                self._channel.broadcast(list(earlier.values()), source)
            else:
                self._receive_earlier(calls[source], source)
            self._reducer.note_step(calls[source]["stepped"])
            self._copy_weights([source])
            self._channel.broadcast(self._reducer.shared_buffers(), source)
            self._copy_stock_state(source)
            self._copy_schedules(source)
        self._reducer.replicas.after_join()

    def _loop_optimizers(self) -> list[torch.optim.Optimizer]:
        """The stock optimizers, without those that are part of another and hold one rank's share."""
        parts = [getattr(each, "optim", None) for each in self.stock_optimizers if isinstance(each, Joinable)]
        return [optimizer for optimizer in self.stock_optimizers if optimizer not in parts]

    def _copy_schedules(self, source: int) -> None:
        optimizers: list[HasGroups] = [self._optimizers[serial] for serial in sorted(self._optimizers)]
        optimizers += self._loop_optimizers()
        all_groups = [optimizer.param_groups for optimizer in optimizers]
        companions, settings = (
            Companions(all_groups),
            [list(map(plain_settings, each)) for each in all_groups],
        )
        settings, described = self._control.gather_json([settings, companions.describe()])[source]
        if self._control.rank != source and list(map(len, settings)) == list(map(len, all_groups)):
            companions.load(described)
            for group, values in zip(chain(*all_groups), chain(*settings), strict=True):
                apply_settings(group, values)

    def _copy_stock_state(self, source: int) -> None:
        """Stock optimizers did not step on the joined ranks, whose momentum would make them drift apart."""
        optimizers = [each for each in self._loop_optimizers() if not isinstance(each, Joinable)]
        own = set(map(id, self._own))
        described = self._control.gather_json([describe_optimizer(each, own) for each in optimizers])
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
                rebuild_state(optimizer, wanted, own)
            held = [optimizer.state.get(p, {}) for p in parameters_of(optimizer, own)]
            self._channel.broadcast(
                [v for state in held for v in state.values() if torch.is_tensor(v)], source
            )
