"""Autograd's side of the reducer: the hooks that say when backward begins, makes a gradient, and ends."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.hooks import GradReadyHook, ModuleHook
from gradslab.ddp.reducer import BucketReducer
from gradslab.ddp.status import Interleaving
from gradslab.ddp.step import BackwardPass
from gradslab.ddp.store import NONE
from gradslab.ddp.structure import ignored_tensors
from gradslab.errors import UsageError
from gradslab.health.interrupts import interrupts

_installed: "weakref.WeakSet[BackwardHooks]" = weakref.WeakSet()


@_torch.never_compiled
def _call(owner: "weakref.ref[BackwardHooks]", method: Callable[..., None], index: int, value: Any) -> None:
    if (hooks := owner()) is not None:
        method(hooks, index, value)


def _tensor_hook(hooks: "BackwardHooks", method: Callable[..., None], index: int = 0) -> Callable[..., None]:
    """It holds `hooks` weakly: the collector cannot see cycles through a tensor's hooks."""
    hook = partial(_call, weakref.ref(hooks), method, index)
    vars(hook)["__torch_unserializable__"] = True
    return hook


class BackwardHooks:
    def __init__(self, module: nn.Module, reducer: BucketReducer, syncs: Callable[[], bool]) -> None:
        """The module's hook keeps `syncs` alive, so that the result of `attach` need not be kept."""
        self.reducer, self._syncs = reducer, syncs
        self.ready_hooks: OrderedDict[int, GradReadyHook] = OrderedDict()
        self._lock = reducer.lock
        self._tasks: set[int] = set()
        """The backward calls that have reached the running pass and not ended: nested, or other threads'."""
        self._thread = 0
        self._handles: list[Any] = []
        for index, parameter in enumerate(reducer.store.parameters):
            # Frozen parameters get hooks too, for the day that they are unfrozen.
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            self._handles += [
                parameter.register_hook(_tensor_hook(self, BackwardHooks._before_gradient, index)),
                parameter.register_post_accumulate_grad_hook(
                    _tensor_hook(self, BackwardHooks._after_gradient, index)
                ),
            ]
            parameter.requires_grad_(trainable)
        if not isinstance(module, torch.jit.ScriptModule):
            self._handles.append(module.register_forward_hook(ModuleHook(self._after_forward)))
            if reducer.store.pooled:
                self._handles.append(module.register_forward_pre_hook(ModuleHook(self._before_forward)))
        _installed.add(self)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._syncs = bool
        _installed.discard(self)

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.reducer.free_cleared()

    def _after_forward(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A hook on the outputs lets a rank take part even if it used none of the parameters."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self.reducer.control.size > 1 and (outer := _torch.enclosing_ddp()) is not None:
            _check_not_in_torch_ddp(outer, self.reducer.store.parameters)
        self.reducer.notice_interruption()
        interrupts.expect_backward(self.reducer.control.size)
        for output in _torch.tensors_in(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(_tensor_hook(self, BackwardHooks._at_output))

    def _at_output(self, index: int, gradients: Any) -> None:
        if self._handles and _torch.backward_fills_every_grad():
            self._current()

    def _current(self) -> BackwardPass:
        with self._lock:
            current = self.reducer.backward
            if current is None or current.raised:
                current = self.reducer.begin_backward(self._syncs())
                self._tasks, self._thread = set(), threading.get_ident()
            if _torch.backward_id() not in self._tasks:
                self._queue_end(current)
                # A device's backward calls all run on its one autograd thread, a node at a time.
                if self._thread != threading.get_ident() and self.reducer.device.type == "cpu":
                    self.reducer.note_second_thread(current)
            return current

    def _before_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        store, current = self.reducer.store, self.reducer.backward
        known = current and not current.raised and _torch.backward_id() in self._tasks
        if known and gradient is not None and store.states[index] == NONE:
            return  # the usual case: there is nothing to add to
        with self._lock:
            if _torch.backward_accumulates():
                self.reducer.before_gradient(self._current(), index, gradient)

    def _after_gradient(self, index: int, parameter: nn.Parameter) -> None:
        reducer = self.reducer
        with self._lock:
            current = reducer.backward or self._current()
            gradient = reducer.store.parameters[index].grad
            if reducer.gradient_arrived(current, index, gradient) and self.ready_hooks:
                for hook in list(self.ready_hooks.values()):
                    hook(reducer.store.names[index], parameter)
            # A user's own post-accumulate hook may run next, and must not find the gradient in flight.
            if current.overlaps and not _torch.has_other_accumulate_hooks(parameter):
                reducer.gradient_ready(current, index)

    def write_directly(self, index: int, write: Callable[[torch.Tensor, bool], None]) -> bool:
        """For a fused kernel: call `write(target, adds)`. False: hand the gradient to autograd instead."""
        if not self._handles or torch.is_grad_enabled() or not _torch.backward_fills_every_grad():
            return False
        parameter = self.reducer.store.parameters[index]
        if not parameter.requires_grad or _torch.gradient_hook_counts(parameter) != (1, 1):
            return False  # frozen since forward, or the user's hooks expect to see the gradient
        if self.ready_hooks and self.reducer.store.pooled:
            return False
        with self._lock:
            self.reducer.queue.note_stream()  # autograd orders no streams for a gradient that it does not see
            current = self._current()
            if current.problem or current.two_threads or not (claimed := self.reducer.store.claim(index)):
                return False
            target, adds = claimed
            try:
                write(target, adds)
            except BaseException:
                if not adds:  # a handler may keep the gradient, and the memory holds an older one
                    target.zero_()
                raise
        return True

    def _queue_end(self, current: BackwardPass) -> None:
        task = _torch.backward_id()

        @_torch.never_compiled
        def at_end() -> None:
            dropped.detach()
            self._end(current, task)

        # If backward raises, autograd drops the callback uncalled. That is the only sign that it gives.
        dropped = weakref.finalize(at_end, _raised, self.reducer, current, self._tasks, task)
        self._tasks.add(task)
        _torch.after_backward(at_end)

    def _end(self, current: BackwardPass, task: int) -> None:
        with self._lock:
            if current is not self.reducer.backward or task not in self._tasks:
                return
            if len(self._tasks) > 1:
                self._tasks.discard(task)
                if _torch.enclosing_node() is None:  # so the others are not around this one, but beside it
                    self.reducer.end_beside_another(current, self._syncs())
                return
            if self._moves_outside(current):
                self._tasks.discard(task)
                return
        # Models that share a backward may have joined it in different orders on different ranks.
        passes = {h: p for h in list(_installed) if (p := h.reducer.backward) and h.ends_with(task)}
        in_order = sorted(passes, key=lambda hooks: (not passes[hooks].overlaps, hooks.reducer.serial))
        for hooks in in_order:
            hooks.before_end(passes[hooks], task)
        interleaving = _interleaving([each for each in passes.values() if each.reports])
        for hooks in in_order:
            hooks.end(passes[hooks], task, interleaving)
        if current is self.reducer.backward:  # another thread's backward has just come
            self._end(current, task)
        interrupts.deliver()

    def ends_with(self, task: int) -> bool:
        return self._tasks == {task}

    def before_end(self, current: BackwardPass, task: int) -> None:
        with self._lock:
            if self.ends_with(task):
                self.reducer.before_end(current)

    def end(self, current: BackwardPass, task: int, interleaving: Interleaving) -> None:
        with self._lock:
            if self.ends_with(task):
                self.reducer.end_backward(current, interleaving)

    def _moves_outside(self, current: BackwardPass) -> bool:
        """If a re-entrant checkpoint's inner backward began the pass, move its end to the outer one."""
        node = _torch.enclosing_node()
        following = [edge for edge, _ in node.next_functions if edge is not None] if node is not None else []
        handles: list[Any] = []

        def resume(gradients: Any) -> None:
            for handle in handles:
                handle.remove()
            if current is self.reducer.backward and not current.raised:
                self._current()

        handles += [edge.register_prehook(resume) for edge in following]
        return bool(handles)


def _check_not_in_torch_ddp(ddp: nn.Module, parameters: list[nn.Parameter]) -> None:
    """torch's reducer would read gradients that are in flight, and overwrite the mean with the result."""
    held = {id(leaf(parameter)) for parameter in parameters if parameter.requires_grad}
    held -= set(map(id, ignored_tensors(_torch.wrapped_by(ddp))))
    if name := next((name for name, p in ddp.named_parameters() if id(p) in held), None):
        raise UsageError(
            f"Parameter {name} is averaged by gradslab and by torch's DDP, which corrupts its gradient. Use "
            "only one: leave out torch's, or call gradslab.detach(module) and give torch the bare module."
        )


def _raised(reducer: BucketReducer, current: BackwardPass, tasks: set[int], task: int) -> None:
    tasks.discard(task)
    if not tasks:
        reducer.backward_raised(current)


def _interleaving(passes: list[BackwardPass]) -> Interleaving:
    starts = [each.collectives_before for each in passes if each.collectives_before is not None]
    if not starts or (now := _torch.collectives_started_anywhere()) is None:
        return Interleaving.UNKNOWN
    others = now - min(starts) - sum(each.own_collectives for each in passes)
    several = sum(each.own_collectives > 0 for each in passes) > 1
    return Interleaving.YES if others > 0 or several else Interleaving.NO
