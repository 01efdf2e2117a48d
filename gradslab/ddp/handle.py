"""Builds the parts for one module, and offers what users and optimizers call."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.utils.hooks import RemovableHandle

from gradslab import _torch
from gradslab.buffer import MemoryBuffer
from gradslab.comm.channel import Channel
from gradslab.comm.choose import MIB, choose_bucket_mb, choose_collective, describe_collective
from gradslab.comm.control import control_for
from gradslab.comm.protocol import Collective, Solo
from gradslab.ddp import consistency as replicas
from gradslab.ddp.backward import Backward
from gradslab.ddp.flat_store import FlatStore
from gradslab.ddp.fusion import fuse
from gradslab.ddp.hooks import GradReadyHook, ModuleHook
from gradslab.ddp.join import Joining
from gradslab.ddp.options import Options
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.stats import StepStats
from gradslab.ddp.status import StatusExchange, SyncPoint
from gradslab.ddp.step_guard import StepWatch
from gradslab.ddp.store import GradStore, indices_of
from gradslab.ddp.structure import Structure, lookup_tables, named_parameters
from gradslab.errors import UsageError
from gradslab.runtime import as_timeout, group_device, group_for_wrapping

_attached: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


def reducer_of(module: nn.Module) -> "Reducer | None":
    """The engine that reduces the gradients of `module`'s parameters, or some of them."""
    wanted = set(map(id, module.parameters()))
    return next((r for r in _attached if not wanted.isdisjoint(map(id, r.gradients.parameters))), None)


def _find_mistake(module: nn.Module, options: Options) -> str | None:
    try:
        if not isinstance(module, nn.Module):
            raise UsageError(f"The model is a {type(module).__name__}. Pass one torch.nn.Module.")
        options.check()
        replicas.check_module(module, options)
    except UsageError as error:
        return str(error)
    if reducer_of(module) is not None:
        gc.collect()  # a dropped wrapper may only be waiting for this
        if (other := reducer_of(module)) is not None:
            taken = set(map(id, other.gradients.parameters))
            name = next(name for name, parameter in module.named_parameters() if id(parameter) in taken)
            return (
                f"Parameter {name} is already wrapped, and wrapping twice would reduce it twice. Use the "
                "first wrapper, or call its detach(). Put models that share parameters in one module."
            )
    return None


def _device_of(module: nn.Module) -> torch.device | None:
    tensors = chain(module.parameters(), module.buffers()) if isinstance(module, nn.Module) else ()
    return next((tensor.device for tensor in tensors), None)


def _close(*resources: Any) -> None:
    for resource in resources:
        if resource is not None:
            resource.close()


class Reducer(Joinable):
    """Averages a module's gradients over the ranks. `attach` returns one, and LocalDDP holds one."""

    def __init__(self, module: nn.Module, options: Options, process_group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.process_group = group_for_wrapping(process_group)
        self.control = control_for(self.process_group, _device_of(module))
        replicas.raise_together(self.control, _find_mistake(module, options))
        if options.accumulate_allreduce_grads_in_fp32 and not options.use_contiguous_buffers:
            warnings.warn("fp32 accumulation needs contiguous buffers: turning them on.", stacklevel=3)
            options = replace(options, use_contiguous_buffers=True)
        replicas.check_same_model(self.control, module, options)
        self.module, self.options = module, options
        self.on_detach: list[Callable[[], None]] = []
        self.replays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """This model's DistributedOptimizers, which joined ranks must step too."""
        self.dropped = False
        self.weights: Any = None
        """The flat weights, once an optimizer has sharded them."""
        self._connect()
        self._assemble()
        _attached.add(self)

    def _connect(self) -> None:
        options, control = self.options, self.control
        tensors = [*self.module.parameters(), *(self.module.buffers() if options.broadcast_buffers else ())]
        fallback = group_device(control.group) if control.size > 1 else torch.device("cpu")
        self.device = _device_of(self.module) or fallback
        self._timeout = control.timeout if options.timeout is None else as_timeout(options.timeout)
        self._channel = Channel(control, self.device, self._timeout) if control.size > 1 else None
        self._note = ""
        if isinstance(options.collective, Collective):
            self.collective, owned = options.collective, None
        else:
            self.collective = Solo()
            if self._channel is not None:
                self.collective, self._note = choose_collective(
                    options.collective, options.compression, control, self._channel, self._timeout
                )
            owned = self.collective
        self._disconnect = weakref.finalize(self, _close, owned, self._channel)
        if self._channel is not None:
            self._channel.broadcast(tensors, 0)

    def _assemble(self) -> None:
        options, control, named = self.options, self.control, named_parameters(self.module)
        store = FlatStore if options.use_contiguous_buffers else GradStore
        widen = options.accumulate_allreduce_grads_in_fp32
        self.gradients = gradients = store(named, self.collective, control.size, widen)
        masks = control.gather_json(bytes(p.requires_grad for p in named.values()).hex())
        trainable = indices_of(map(any, zip(*map(bytes.fromhex, masks), strict=True)))
        size = sum(gradients.parameters[i].numel() * gradients.dtype_of(i).itemsize for i in trainable)
        self.bucket_cap_mb = options.bucket_cap_mb or choose_bucket_mb(
            control, self.collective, self.device, size
        )
        cap_bytes = int(self.bucket_cap_mb * MIB)
        gradients.add_buckets(trainable, cap_bytes)
        self.meetings = StatusExchange(control, self._timeout)
        tables = control.gather_json(lookup_tables(self.module, gradients.parameters))[0]
        self.traffic = BucketQueue(gradients, self.collective, control, self.device, set(tables))
        self.structure = Structure(self.module, named, gradients.buffer_moved)
        buffer_channel = self._channel if options.broadcast_buffers else None
        self.rounds = BucketReducer(
            gradients, self.traffic, self.meetings, self.structure, self.collective, buffer_channel, cap_bytes
        )
        order = self.meetings.model
        self._watch = StepWatch(order, gradients, self.rounds, control.size)
        self.backward = Backward(
            order, gradients, self.traffic, self.rounds, self.structure, options.overlap_grad_reduce
        )
        self.require_backward_grad_sync = True
        self.backward.install(self.module, owner=self)
        self.on_detach += [gradients.release, self._watch.stop, self.backward.remove]
        if options.fuse_grad_accumulation and options.use_contiguous_buffers:
            self.on_detach.append(fuse(self.module, gradients.parameters, self.backward))

    @property
    def attached(self) -> bool:
        return self in _attached

    def check_attached(self) -> None:
        if not self.attached:
            raise UsageError("This model has been detached. Wrap it again, and build a new optimizer.")

    def drop(self) -> None:
        """Detach without copying flat weights: the module is usually about to go too."""
        self.dropped = True
        self.detach()

    def detach(self) -> None:
        """Leave the module as it was before wrapping. Needs no other rank."""
        _attached.discard(self)
        while self.on_detach:
            self.on_detach.pop()()
        self._disconnect()

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._require_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._require_sync = required
        self.backward.syncs = required and self.options.sync == "backward"
        self._watch.local_steps_allowed = False

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in this context adds to the gradients and sends nothing."""
        before = self._require_sync, self._watch.local_steps_allowed
        self.require_backward_grad_sync, self._watch.local_steps_allowed = False, True
        try:
            yield
        finally:
            self.require_backward_grad_sync, self._watch.local_steps_allowed = before

    def zero_grad_buffer(self) -> None:
        """Clear the gradients: every `.grad` becomes None and every `main_grad` zero."""
        self.check_attached()
        self.gradients.zero()
        self.rounds.error, self.rounds.clearing_recovers = None, True

    def allreduce_gradients(self) -> None:
        """Average the gradients, unless that has been done and they have not changed since."""
        self.check_attached()
        self.rounds.check_usable()
        edited = self.gradients.edited()
        if edited or self.rounds.unreduced or self.rounds.stepped:
            self.prepare_for_gradients()
            if edited:
                self.gradients.mark_all_dirty()
            self.rounds.run(SyncPoint.ALLREDUCE)

    def prepare_for_gradients(self) -> None:
        for callback in list(self.backward.before_pass):
            callback()

    def register_grad_ready_hook(self, hook: GradReadyHook) -> RemovableHandle:
        """Call `hook(name, parameter)` when this rank's gradient is in `.grad`, before its bucket leaves."""
        if not callable(hook):
            raise UsageError(f"The hook is a {type(hook).__name__}. Give a function of (name, parameter).")
        return _register(self.backward.ready_hooks, hook)

    def register_comm_hook(
        self, state: Any = None, hook: Callable[..., Any] | None = None
    ) -> RemovableHandle:
        """Replace each bucket's communication by `hook(state, bucket)`, as in torch, or by `hook(bucket)`.

        It returns the ranks' mean of `bucket.buffer()`, or a future of it, or None if it worked in place.
        """
        if self.traffic.comm_hooks:
            raise UsageError("There is a communication hook already. Call remove() on its handle first.")
        if not callable(hook or state):
            raise UsageError(
                "Call register_comm_hook(state, hook) or register_comm_hook(hook), with a function."
            )
        return _register(self.traffic.comm_hooks, state if hook is None else partial(hook, state))

    def check_replicas(self) -> None:
        """Raise on every rank, naming the first parameter and the ranks, if the weights differ."""
        self.check_attached()
        self.meetings.meet(SyncPoint.CHECK)
        replicas.check_same_weights(self.control, self.module)

    def stats(self) -> StepStats:
        return self.rounds.readings.stats() if self.rounds.readings else StepStats()

    def describe(self) -> str:
        way = describe_collective(self.collective, self._note, self.options.compression)
        count = len(self.gradients.buckets)
        return f"{way}, {count} bucket{'s' * (count != 1)} of up to {self.bucket_cap_mb:g} MiB"

    @property
    def grad_buffers(self) -> dict[torch.dtype, MemoryBuffer]:
        """The flat buffer of each gradient type. Parameters unfrozen after wrapping have further ones."""
        return {b.dtype: b.buffer for b in reversed(self.gradients.buckets) if b.buffer is not None}

    def rank_state(self) -> dict[str, torch.Tensor]:
        """What this rank needs, beside weights and optimizer, to resume bit for bit."""
        state = {f"residual.{index}": residual for index, residual in self.traffic.residuals.items()}
        return state | {"bucket_cap_mb": torch.tensor(self.bucket_cap_mb, dtype=torch.float64, device="cpu")}

    def load_rank_state(self, state: dict[str, torch.Tensor]) -> None:
        self.traffic.residuals.clear()
        saved = float(state.get("bucket_cap_mb", self.bucket_cap_mb))
        if saved != self.bucket_cap_mb and self.options.bucket_cap_mb is None:
            warnings.warn(
                f"To resume bit for bit, wrap the model with bucket_cap_mb={saved:g}.", stacklevel=2
            )
        if saved != self.bucket_cap_mb or not self.collective.wants_residual:
            return
        for bucket in self.gradients.buckets:
            residual = state.get(f"residual.{bucket.index}")
            if residual is not None and residual.numel() == bucket.numel:
                self.traffic.residuals[bucket.index] = residual.to(self.device, copy=True)

    def announce(self, call: dict[str, Any]) -> None:
        """Have the ranks that have joined, if any, repeat an optimizer's collective call."""
        if (joining := self.control.joining.get(self.meetings.model)) is not None:
            joining.announce(call)

    def join_hook(self, joinable: Joinable | None = None, **kwargs: Any) -> JoinHook:
        if self._channel is None:
            return JoinHook()
        side_channel = Channel(self.control, self.device, self._timeout)
        parts = self.module, self.gradients, self.rounds, self.backward, self._watch, self.meetings
        divide_by_all = kwargs.get("divide_by_initial_world_size", True)
        hook = Joining(joinable or self, *parts, side_channel, self.replays, divide_by_all)
        weakref.finalize(hook, side_channel.close)
        return hook

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group


def _register(hooks: Any, hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def attach(
    module: nn.Module,
    accumulate_allreduce_grads_in_fp32: bool = False,
    use_contiguous_buffers: bool = True,
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Reducer:
    """LocalDDP's engine with no wrapper: `module` is used as before, and gains `no_sync`.

    Takes LocalDDP's options. The result has LocalDDP's methods, and need not be kept.
    """
    if unknown := [name for name in options if name not in vars(Options())]:
        raise UsageError(f"attach() has no option {unknown[0]}. It has: {', '.join(vars(Options()))}.")
    reducer = Reducer(
        module, Options(accumulate_allreduce_grads_in_fp32, use_contiguous_buffers, **options), process_group
    )
    target = _torch.wrapped_by(module) if _torch.is_compiled_wrapper(module) else module
    if not hasattr(target, "no_sync"):
        vars(target)["no_sync"] = ModuleHook(reducer.no_sync, in_copies=nullcontext)
        reducer.on_detach.append(lambda: vars(target).pop("no_sync", None))
    return reducer


def detach(module: nn.Module) -> None:
    """Undo `attach` or LocalDDP, and leave the module as it was."""
    while (reducer := reducer_of(module)) is not None:
        reducer.detach()
