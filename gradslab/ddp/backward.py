"""Autograd's side of the reducer: the hooks that say when backward begins, makes a gradient, and ends."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.hooks import GradReadyHook, ModuleHook
from gradslab.ddp.reducer import BackwardPass, BucketReducer
from gradslab.ddp.status import Interleaving
from gradslab.ddp.store import NONE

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
        self.task = -1
        """The backward at whose end the running pass ends."""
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
        _installed.add(self)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._syncs = bool
        _installed.discard(self)

    def _after_forward(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A hook on the outputs lets a rank take part even if it used none of the parameters."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        self.reducer.notice_interruption()
        for output in _torch.tensors_in(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(_tensor_hook(self, BackwardHooks._at_output))

    def _at_output(self, index: int, gradients: Any) -> None:
        if self._handles and _torch.backward_fills_every_grad():
            self._current()

    def _current(self) -> BackwardPass:
        current = self.reducer.backward
        if current is None or current.raised:
            current = self.reducer.begin_backward(self._syncs())
            self._queue_end(current)
        return current

    def _before_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        store, current = self.reducer.store, self.reducer.backward
        if current and not current.raised and gradient is not None and store.states[index] == NONE:
            return  # the usual case: there is nothing to add to
        if _torch.backward_accumulates() and self._current().problem is None:
            if gradient is None:
                store.note_direct_write(index)
            else:
                store.before_accumulate(index)

    def _after_gradient(self, index: int, parameter: nn.Parameter) -> None:
        reducer = self.reducer
        current = reducer.backward or self._current()
        if reducer.gradient_arrived(current, index, parameter.grad) and self.ready_hooks:
            for hook in list(self.ready_hooks.values()):
                hook(reducer.store.names[index], parameter)
        # A user's own post-accumulate hook may run after this one, and must not find the gradient in flight.
        if current.overlaps and not _torch.has_other_accumulate_hooks(parameter):
            reducer.gradient_ready(current, index)

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        """For a fused kernel: where to write a gradient, and whether to add. None: hand it to autograd."""
        if not self._handles or torch.is_grad_enabled() or not _torch.backward_fills_every_grad():
            return None
        parameter = self.reducer.store.parameters[index]
        if not parameter.requires_grad or _torch.gradient_hook_counts(parameter) != (1, 1):
            return None  # frozen since forward, or the user's hooks expect to see the gradient
        self.reducer.queue.note_stream()  # autograd orders no streams for a gradient that it does not see
        return None if self._current().problem else self.reducer.store.claim(index)

    def _queue_end(self, current: BackwardPass) -> None:
        @_torch.never_compiled
        def at_end() -> None:
            dropped.detach()
            self._end(current)

        # If backward raises, autograd drops the callback uncalled. That is the only sign that it gives.
        dropped = weakref.finalize(at_end, self.reducer.backward_raised, current)
        self.task = _torch.backward_id()
        _torch.after_backward(at_end)

    def _end(self, current: BackwardPass) -> None:
        if current is not self.reducer.backward or self._moves_outside(current):
            return
        # Models that share a backward may have joined it in different orders on different ranks.
        passes = {h.reducer: p for h in _installed if (p := h.reducer.backward) and h.task == self.task}
        interleaving = _interleaving([each for each in passes.values() if each.reports])
        for reducer in sorted(passes, key=lambda reducer: (not passes[reducer].overlaps, reducer.serial)):
            reducer.end_backward(passes[reducer], interleaving)

    def _moves_outside(self, current: BackwardPass) -> bool:
        """If a re-entrant checkpoint's inner backward began the pass, move its end to the outer one."""
        node = _torch.enclosing_node()
        following = [edge for edge, _ in node.next_functions if edge is not None] if node is not None else []
        handles: list[Any] = []

        def resume(gradients: Any) -> None:
            for handle in handles:
                handle.remove()
            if current is self.reducer.backward:
                self._queue_end(current)

        handles += [edge.register_prehook(resume) for edge in following]
        return bool(handles)


def _interleaving(passes: list[BackwardPass]) -> Interleaving:
    starts = [each.collectives_before for each in passes if each.collectives_before is not None]
    if not starts or (now := _torch.collectives_started_anywhere()) is None:
        return Interleaving.UNKNOWN
    others = now - min(starts) - sum(each.own_collectives for each in passes)
    return Interleaving.YES if others > 0 else Interleaving.NO
