"""Attaches the parts to one module, and offers what users and optimizers call."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.utils.hooks import RemovableHandle

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.buffer import MemoryBuffer
from gradslab.comm.choose import (
    MIB,
    describe_collective,
)
from gradslab.ddp import consistency
from gradslab.ddp.assembly import assemble, connect
from gradslab.ddp.backward import BackwardHooks
from gradslab.ddp.buffers import share_buffers
from gradslab.ddp.compiling import cut_graphs_at_buckets
from gradslab.ddp.coordinator import coordinator_for
from gradslab.ddp.dropped import DroppedWrapper, cancel_warning
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.forking import watch_forks
from gradslab.ddp.fusion import fuse
from gradslab.ddp.gradients import ReducedGradients, ShardedGradients
from gradslab.ddp.hooks import GradReadyHook, ModuleHook, register
from gradslab.ddp.join import ModelJoinHook
from gradslab.ddp.mesh import TensorParallel, group_of
from gradslab.ddp.meta.start import InitialWeights, Start, check_initial_weights, device_for, is_on_meta
from gradslab.ddp.options import Options
from gradslab.ddp.pooled_store import PooledStore
from gradslab.ddp.protocol import Gradients, Replayable
from gradslab.ddp.refusals import check_module
from gradslab.ddp.stats import StepStats
from gradslab.ddp.status import RankStatus, SyncPoint
from gradslab.ddp.step import StepState
from gradslab.ddp.step_guard import StepGuard
from gradslab.ddp.structure import replicated_buffers, replicated_parameters
from gradslab.errors import ReplicaError, UsageError
from gradslab.health.interrupts import interrupts
from gradslab.runtime import group_for_wrapping
from gradslab.shards import Shard
from gradslab.weak import weakly

_attached: "weakref.WeakKeyDictionary[Reducer, set[int]]" = weakref.WeakKeyDictionary()
"""With the ids of their parameters."""
_NEVER_NEEDED = "find_unused_parameters", "gradient_as_bucket_view", "dim", "init_sync"
"""torch's keywords, which LocalDDP takes too."""


class _Sync(Enum):
    ON = "Backward reduces, unless `sync` is manual."
    OFF = "It does not, and a step would be a mistake."
    LOCAL = "Inside no_sync(), where a step is deliberate."


def reducer_of(module: nn.Module) -> "Reducer | None":
    """The engine that reduces the gradients of `module`'s parameters, or some of them."""
    return reducer_holding(set(map(id, module.parameters())))


def reducer_holding(wanted: set[int]) -> "Reducer | None":
    """As `reducer_of`, by the parameters' ids."""
    return next(iter(reducers_holding(wanted)), None)


def reducers_holding(wanted: set[int]) -> list["Reducer"]:
    return [reducer for reducer, ids in _attached.items() if not wanted.isdisjoint(ids)]


def _check_arguments(
    module: nn.Module,
    options: Options,
    group: dist.ProcessGroup | None,
    weights: InitialWeights,
    deferred: bool,
) -> None:
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model is a {type(module).__name__}. Pass one torch.nn.Module.")
    options.check()
    if weights is not None:
        check_initial_weights(module, weights)
    if reducer_of(module) is not None:
        gc.collect()  # a dropped wrapper may only be waiting for this
        if (other := reducer_of(module)) is not None:
            name = next(name for name, p in module.named_parameters() if id(p) in _attached[other])
            raise UsageError(
                f"Parameter {name} is already wrapped, and wrapping twice would reduce it twice. Use the "
                "first wrapper, or call its detach(). Put models that share parameters in one module."
            )
    check_module(module, options, group, deferred)


def _device_of(module: nn.Module) -> torch.device | None:
    if not isinstance(module, nn.Module):
        return None
    tensors = chain(replicated_parameters(module).values(), module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), None)


def _close(*resources: Any) -> None:
    for resource in resources:
        if resource is not None:
            resource.close()


class Reducer(Joinable):
    """Averages a module's gradients over the ranks. `attach` returns one, and LocalDDP holds one."""

    outer: Any = None
    """What joins this model to other replicas, under DiLoCo. It lives as long as the reducer."""

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        process_group: dist.ProcessGroup | None,
        initial_weights: InitialWeights = None,
        named_device: Any = None,
    ) -> None:
        super().__init__()
        self.process_group = group_for_wrapping(process_group)
        asked = options.sharding_strategy is not None or initial_weights is not None
        deferred = asked and isinstance(module, nn.Module) and is_on_meta(module)
        device = device_for(module, self.process_group, named_device) if deferred else _device_of(module)
        coordinator = coordinator_for(self.process_group, device)
        self.control, self._sequencer = coordinator.control, coordinator.sequencer
        coordinator.recover()
        self.control.meet("wrap")
        check = partial(_check_arguments, module, options, self.process_group, initial_weights, deferred)
        run_on_all_ranks(self.control.gather_json, check)
        if options.accumulate_allreduce_grads_in_fp32 and not options.use_contiguous_buffers:
            warnings.warn("fp32 accumulation needs contiguous buffers: turning them on.", stacklevel=3)
            options = replace(options, use_contiguous_buffers=True)
        consistency.check_same_model(self.control, module, options)
        cancel_warning(module)
        self.module, self.options = module, options
        self._sync, self._sync_lock = _Sync.ON, threading.Lock()
        self._syncs_outside: list[_Sync] = []
        self._synced_forward: int | None = None
        """The reducer's count at the last forward that asked for a reduction."""
        self._forward_declined = False
        self._optimizers: weakref.WeakValueDictionary[int, Replayable] = weakref.WeakValueDictionary()
        connection = connect(options, self.control, device)
        self.device, _, self._channel, self.collective, self._note = connection
        owned = None if self.collective is options.collective else self.collective
        self._disconnect = weakref.finalize(self, _close, owned, self._channel)
        with Start(module, initial_weights, self.device, self.control, self._channel) as start:
            if options.init_sync:
                self._broadcast(skipped=start.pending)
            elif options.shards_gradients:
                self._check_equal()
            parts = assemble(module, options, coordinator, connection, start, self)
            self._reducer, self._shards, self.bucket_cap_mb, cap_bytes = parts
            self._install_hooks(cap_bytes)
        interrupts.expect_backward(self.control.size)

    def _broadcast(self, skipped: Callable[[torch.Tensor], bool]) -> None:
        parameters = [p for p in replicated_parameters(self.module).values() if not skipped(p)]
        buffers = replicated_buffers(self.module).values() if self.options.buffers_at_start else ()
        if self._channel is not None:
            self._channel.broadcast([*parameters, *buffers], 0)
        TensorParallel(parameters).broadcast(parameters)

    def _check_equal(self) -> None:
        sums = consistency.weight_checksums(self.module)
        if error := consistency.weight_difference(self.control, sums):
            raise ReplicaError(f"With init_sync=False, sharding needs weights that are equal. {error}")

    def _install_hooks(self, cap_bytes: int) -> None:
        module, options, control = self.module, self.options, self.control
        reducer, store = self._reducer, self._reducer.store
        self._guard = StepGuard(module, reducer, weakly(self._inside_no_sync))
        self._hooks = BackwardHooks(module, reducer, self._backward_syncs)
        self._undo: list[Callable[[], object]] = [self._hooks.remove]
        if options.fuse_grad_accumulation and options.use_contiguous_buffers:
            self._undo.append(fuse(module, store.parameters, self._hooks))
        if self._shards is not None:
            self._undo.append(self._shards.hooks.remove)
        elif store.pooled or (
            control.size > 1 and options.overlap_grad_reduce and options.sync == "backward"
        ):
            self._undo.append(cut_graphs_at_buckets(module, cap_bytes))
        if control.size > 1:
            self._undo.append(watch_forks(reducer, self._leave_to_parent))
        _attached[self] = {id(leaf(parameter)) for parameter in store.parameters}

    def _backward_syncs(self) -> bool:
        # Once a forward's request has been met, `no_sync` holds for a backward through the bare module.
        pending = self._synced_forward == self._reducer.count
        asked = pending or (self._sync is _Sync.ON and not self._forward_declined)
        return asked and self.options.sync == "backward"

    def decide_in_forward(self) -> None:
        """As in torch, what counts for the next backward is `no_sync` now, and in earlier forwards for it."""
        if _torch.backward_id() != -1 and self._reducer.backward is not None:
            return  # activations are being recomputed, for a backward that has begun
        if self._sync is _Sync.ON:
            self._synced_forward = self._reducer.count
        self._forward_declined = self._synced_forward != self._reducer.count

    def share_buffers(self, source: int = 0) -> None:
        """Called by all ranks that have not joined. Inside Join, the source is the highest of them."""
        if self.control.size > 1:
            join = self._reducer.join
            share_buffers(
                self.module, self._reducer, join.announce({"buffers": True})[-1] if join else source
            )

    def averages(self) -> set[int]:
        """The ids of the parameters, while they are attached."""
        return _attached.get(self, set())

    def lend_no_sync(self, module: nn.Module | None = None) -> None:
        """Give the module, or another with its parameters, a `no_sync` of its own, until it is detached."""
        module = self.module if module is None else module
        target = _torch.wrapped_by(module) if _torch.is_compiled_wrapper(module) else module
        # A copy of an attached module has one that does nothing.
        if not hasattr(target, "no_sync") or getattr(target.no_sync, "func", None) is nullcontext:
            vars(target)["no_sync"] = ModuleHook(self.no_sync, in_copies=nullcontext)
            self._undo.append(lambda: vars(target).pop("no_sync", None))

    def gradients_for_optimizer(self, shard: bool, share_weights: bool | None, overlap: bool) -> Gradients:
        """Called by all ranks together."""
        if self._reducer.store.pooled and not shard:
            raise UsageError(
                f"With sharding_strategy={self.options.sharding_strategy!r} no rank has whole gradients. "
                "Build the DistributedOptimizer after wrapping the model, and leave `shard` True."
            )
        if self._shards is not None and share_weights:
            raise UsageError(
                "share_weights=True keeps whole weights, and this model's are sharded. Leave it None, or use "
                'sharding_strategy="optim_grads".'
            )
        if shard and self.control.size > 1 and self._reducer.store.parameters:
            if not self.options.init_sync and self._reducer.params is None:
                self._check_equal()
            return self._gradients(True, share_weights, overlap)
        return self._gradients(False)

    def _gradients(
        self, sharded: bool, share_weights: bool | None = None, overlap: bool = False
    ) -> Gradients:
        parts = self.module, self._reducer, self._optimizers, self.check_attached, self._inside_no_sync
        if sharded:
            return ShardedGradients(*parts, share_weights=share_weights, overlap=overlap)
        return ReducedGradients(*parts)

    @property
    def attached(self) -> bool:
        return self in _attached

    def check_attached(self) -> None:
        if not self.attached:
            raise UsageError(
                "This model has been detached, as it also is in a forked child. Use the module itself with a "
                "stock optimizer, or wrap it again and build a new optimizer."
            )

    def check_unchanged(self) -> None:
        if problem := self._reducer.find_problem():
            raise UsageError(problem)

    def drop(self) -> None:
        """Detach without copying flat weights: the module is usually about to go too.

        Sharded weights need the other ranks for that, so their module stays as `attach` leaves one.
        """
        if self._shards is None:
            self._detach(dropped=True)

    def detach(self) -> None:
        """Leave the module as it was before wrapping. Needs no other rank, unless the weights are sharded."""
        if self._shards is not None and self.attached:
            self._shards.make_whole()
            self._shards = None
        self._detach(dropped=False)

    def _detach(self, dropped: bool) -> None:
        if _attached.pop(self, None) is not None:
            if self._reducer.params is not None:
                self._reducer.params.release(copy=not dropped)
            while self._undo:
                self._undo.pop()()
            self._guard.stop()
            self._reducer.close()
            if dropped and self.control.size > 1:
                DroppedWrapper(self._reducer.store.names, list(map(leaf, self._reducer.store.parameters)))
            self._disconnect()

    def _leave_to_parent(self) -> None:
        """In a forked child: unhook the module, and touch no device and no connection."""
        del _attached[self]
        self._disconnect.detach()
        while self._undo:
            self._undo.pop()()
        self._guard.stop()

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._sync is _Sync.ON

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._sync = _Sync.ON if required else _Sync.OFF

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in this context adds to the gradients and sends nothing."""
        with self._sync_lock:
            self._syncs_outside.append(self._sync)
            self._sync = _Sync.LOCAL
        try:
            yield
        finally:
            with self._sync_lock:  # threads may leave in any order: the last restores what the first found
                self._sync = self._syncs_outside.pop()

    def _inside_no_sync(self) -> bool:
        return self._sync is _Sync.LOCAL

    def zero_grad_buffer(self) -> None:
        """Clear the gradients: every `.grad` becomes None and every `main_grad` zero."""
        self.check_attached()
        self._reducer.zero()

    def allreduce_gradients(self) -> None:
        """Average the gradients, unless that has been done and they have not changed since."""
        self.check_attached()
        reducer = self._reducer
        with reducer.lock:
            reducer.check_usable()
            edited = reducer.store.edited()
            if edited or reducer.state is StepState.ACCUMULATED or reducer.stepped:
                reducer.before_gradients_change()
                reducer.finalize(RankStatus(point=SyncPoint.ALLREDUCE), everything=edited)
        interrupts.deliver()

    def scale_gradients(self, factor: float | torch.Tensor) -> None:
        """Average the gradients if that is due, and multiply them. Called by all ranks."""
        self.allreduce_gradients()
        with self._reducer.lock, torch.no_grad():
            gradients = self._gradients(sharded=self._reducer.params is not None)
            gradients.scale(range(len(gradients.parameters)), gradients.one * factor)
            gradients.owed(())  # no optimizer has exactly these, so the factor is applied now

    def broadcast_params(self) -> None:
        """Give all ranks the first one's weights."""
        self.check_attached()
        self._reducer.exchange(SyncPoint.CHECK)
        self._reducer.before_gradients_change()
        if self._shards is None:
            self._broadcast(skipped=lambda parameter: False)
            torch.autograd.graph.increment_version(list(self.module.parameters()))

    def register_grad_ready_hook(self, hook: GradReadyHook) -> RemovableHandle:
        """Call `hook(name, parameter)` when this rank's gradient is in `.grad`, before its bucket leaves."""
        if not callable(hook):
            raise UsageError(f"The hook is a {type(hook).__name__}. Give a function of (name, parameter).")
        return register(self._hooks.ready_hooks, hook)

    def register_comm_hook(
        self, state: Any = None, hook: Callable[..., Any] | None = None
    ) -> RemovableHandle:
        """Replace each bucket's communication by `hook(state, bucket)`, as in torch, or by `hook(bucket)`.

        It returns the ranks' mean of `bucket.buffer()`, or a future of it, or None if it worked in place.
        """
        if not callable(hook or state):
            raise UsageError(
                "Call register_comm_hook(state, hook) or register_comm_hook(hook), with a function."
            )
        return self._reducer.queue.register_comm_hook(state if hook is None else partial(hook, state))

    def check_replicas(self, weights: bool = True) -> None:
        """Raise on every rank, naming the first parameter and the ranks, if the weights differ.

        Also compares the last steps' optimizer settings; with `weights=False`, only those.
        """
        self.check_attached()
        self._reducer.check_replicas(weights)

    def align_weights(self) -> bool:
        """Called by all ranks. Makes weights that differ only by rounding equal, and says whether it did."""
        self._reducer.exchange(SyncPoint.CHECK)
        return self._shards is None and self._reducer.align_weights(joined=False)

    def weight_shard(self, parameter: torch.Tensor) -> Shard | None:
        """This rank's part of a parameter, to read or write; None if it holds all. Needs no other rank."""
        return None if self._shards is None else self._shards.shard_of(parameter)

    def weights_written(self) -> None:
        """Called by all ranks, after they have written to what `weight_shard` gave them."""
        if self._shards is not None:
            self._shards.shards_written()

    @property
    def may_differ(self) -> bool:
        """Whether the automatic checks are off, or the model has ever taken a deliberate local step."""
        return self._reducer.replicas.may_differ

    def note_local_steps(self) -> None:
        """Say that the ranks' weights differ on purpose. The checks come back once they are equal."""
        self._reducer.replicas.note_local_step()

    def stats(self) -> StepStats:
        return self._reducer.timer.stats()

    def describe(self) -> str:
        way = describe_collective(self.collective, self._note, self.options.compression)
        count = len(self._reducer.store.buckets)
        if self._shards is not None:
            return f"{way}, {self._shards.describe_units()}"
        if isinstance(store := self._reducer.store, PooledStore):
            way += f", gradients sharded through a pool of {store.pool.nbytes / MIB:.3g} MiB"
        return f"{way}, {count} bucket{'s' * (count != 1)} of up to {self.bucket_cap_mb:g} MiB"

    @property
    def grad_buffers(self) -> dict[torch.dtype, MemoryBuffer]:
        """The flat buffer of each gradient type. Parameters unfrozen after wrapping have further ones."""
        if self._reducer.store.pooled:
            raise UsageError(
                f"With sharding_strategy={self.options.sharding_strategy!r} there are no grad_buffers. To "
                "read the gradients, call optimizer.gather_gradients() on every rank and use .grad."
            )
        return {b.dtype: b.buffer for b in reversed(self._reducer.store.buckets) if b.buffer is not None}

    @property
    def _sharding_level(self) -> int:
        """Each has its own way of making buckets."""
        return self._reducer.store.pooled + (self._shards is not None)

    def rank_state(self) -> dict[str, torch.Tensor]:
        """What this rank needs, beside weights and optimizer, to resume bit for bit."""
        state = {f"residual.{index}": residual for index, residual in self._reducer.queue.residuals.items()}
        if self._sharding_level:
            state["sharding"] = torch.tensor(self._sharding_level, device="cpu")
        return state | {"bucket_cap_mb": torch.tensor(self.bucket_cap_mb, dtype=torch.float64, device="cpu")}

    def load_rank_state(self, state: dict[str, torch.Tensor]) -> None:
        saved = float(state.get("bucket_cap_mb", self.bucket_cap_mb))
        alike = int(state.get("sharding", 0)) == self._sharding_level
        if alike and saved != self.bucket_cap_mb and self.options.bucket_cap_mb is None:
            warnings.warn(
                f"To resume bit for bit, wrap the model with bucket_cap_mb={saved:g}.", stacklevel=2
            )
        usable = alike and saved == self.bucket_cap_mb and self.collective.wants_residual
        found = ((b, state.get(f"residual.{b.index}")) for b in self._reducer.store.buckets if usable)
        self._reducer.queue.load_residuals(
            {b.index: r for b, r in found if r is not None and r.numel() == b.numel}
        )

    def join_hook(
        self, joinable: Joinable | None = None, at_end: Callable[[int], None] | None = None, **kwargs: Any
    ) -> JoinHook:
        if self._channel is None:
            return JoinHook()
        divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        parts = self.module, self._reducer, self._channel, self._optimizers, self._guard.optimizers
        return ModelJoinHook(joinable or self, *parts, divide_by_all, self._sequencer, at_end)

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group


def attach(
    module: nn.Module,
    accumulate_allreduce_grads_in_fp32: bool = False,
    use_contiguous_buffers: bool = True,
    *,
    process_group: dist.ProcessGroup | None = None,
    device_mesh: Any = None,
    initial_weights: InitialWeights = None,
    **options: Any,
) -> Reducer:
    """LocalDDP's engine with no wrapper: `module` is used as before, and gains `no_sync`.

    Takes LocalDDP's options. The result has LocalDDP's methods, and need not be kept.
    """
    options = {name: value for name, value in options.items() if name not in _NEVER_NEEDED}
    if unknown := [name for name in options if name not in vars(Options())]:
        raise UsageError(f"attach() has no option {unknown[0]}. It has: {', '.join(vars(Options()))}.")
    chosen = Options(accumulate_allreduce_grads_in_fp32, use_contiguous_buffers, **options)
    reducer = Reducer(module, chosen, group_of(device_mesh, process_group), initial_weights)
    reducer.lend_no_sync()
    return reducer


def detach(module: nn.Module) -> None:
    """Undo `attach` or LocalDDP, and leave the module as it was."""
    cancel_warning(module)
    while (reducer := reducer_of(module)) is not None:
        reducer.detach()
