"""Follows each backward pass: which gradients are in, which buckets are full, and when it has ended."""

import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.consistency import sparse_message
from gradslab.ddp.hooks import GradReadyHook, ModuleHook
from gradslab.ddp.queue import BucketQueue
from gradslab.ddp.reducer import BucketReducer, LocalStatus
from gradslab.ddp.status import SyncPoint
from gradslab.ddp.store import GradStore, indices_of
from gradslab.ddp.structure import Structure
from gradslab.errors import GradslabError, ReplicaError

_COUNTED, _WRITTEN_OFF = 1, 2
_requires_grad = attrgetter("requires_grad")
_following: "weakref.WeakSet[Backward]" = weakref.WeakSet()


class _Pass(LocalStatus):
    """One backward pass, with those nested in it."""

    def __init__(self, syncs: bool, parameters: int) -> None:
        super().__init__()
        self.syncs = syncs
        self.task = _torch.backward_id()
        self.reduces = False
        """Stays False under `autograd.grad`, which changes no gradient of ours and may run on one rank."""
        self.awaited = bytearray(parameters)
        """_COUNTED or _WRITTEN_OFF for each trainable parameter whose gradient has not come."""
        self.missing: list[int] | None = None
        """How many gradients each bucket still waits for; None if none may leave early."""


class _Ending:
    """The end-of-backward callback. Being dropped uncalled tells it that backward has raised."""

    def __init__(self, backward: "Backward", current: _Pass) -> None:
        self._backward, self._pass, self._called = backward, current, False

    def __call__(self) -> None:
        self._called = True
        self._backward.end(self._pass)

    def __del__(self) -> None:
        if not self._called:
            self._backward.end_after_exception(self._pass)


class _Hook:
    """Holds the engine weakly: the collector cannot see cycles through a tensor's hooks."""

    __slots__ = ("_backward", "_index", "_method")
    __torch_unserializable__ = True

    def __init__(self, backward: "Backward", method: Callable[..., None], index: int) -> None:
        self._backward, self._method, self._index = weakref.ref(backward), method, index

    def __call__(self, tensor: torch.Tensor | None) -> None:
        if (backward := self._backward()) is not None:
            self._method(backward, self._index, tensor)


class Backward:
    def __init__(
        self,
        order: int,
        gradients: GradStore,
        traffic: BucketQueue,
        rounds: BucketReducer,
        structure: Structure,
        overlap: bool,
    ) -> None:
        self._order, self._gradients, self._traffic = order, gradients, traffic
        self._rounds, self._structure, self._overlap = rounds, structure, overlap
        self.syncs = True
        self.ready_hooks: OrderedDict[int, GradReadyHook] = OrderedDict()
        self.before_pass: list[Callable[[], None]] = []
        self._pass: _Pass | None = None
        self._absent_last_time: list[int] = []
        self._handles: list[Any] = []
        self._owner: object = None

    def install(self, module: nn.Module, owner: object) -> None:
        """The module's hook keeps `owner` alive, so that the result of `attach` need not be kept."""
        for index, parameter in enumerate(self._gradients.parameters):
            # Frozen parameters get hooks too, for the day that they are unfrozen.
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            self._handles += [
                parameter.register_hook(_Hook(self, Backward._before_gradient, index)),
                parameter.register_post_accumulate_grad_hook(_Hook(self, Backward._after_gradient, index)),
            ]
            parameter.requires_grad_(trainable)
        if not isinstance(module, torch.jit.ScriptModule):
            self._handles.append(module.register_forward_hook(ModuleHook(self._after_forward)))
        self._owner = owner
        _following.add(self)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._pass = self._owner = None
        _following.discard(self)

    def _after_forward(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A hook on the outputs lets a rank take part even if it used none of the parameters."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self._pass is not None and _torch.backward_id() == -1:
            self.end_after_exception(self._pass)
        for output in _torch.tensors_in(outputs):
            if output.grad_fn is not None:
                output.register_hook(_Hook(self, Backward._at_output, 0))

    def _at_output(self, index: int, gradient: torch.Tensor | None) -> None:
        if self._pass is None and self._handles and _torch.backward_fills_every_grad():
            self._commit(self._begin())

    def _begin(self) -> _Pass:
        gradients = self._gradients
        self._rounds.check_usable()
        for callback in list(self.before_pass):
            callback()
        current = _Pass(self.syncs, len(gradients.parameters))
        current.problem = self._structure.problem()
        if current.problem is None:
            gradients.repair_views()
        self._pass = current
        _torch.after_backward(_Ending(self, current))
        return current

    def _commit(self, current: _Pass) -> None:
        """This is a real backward: count what each bucket must wait for."""
        gradients, current.reduces = self._gradients, current.syncs
        if not (current.syncs and self._overlap):
            return
        current.awaited = bytearray(map(_requires_grad, gradients.parameters))
        current.missing = [sum(map(current.awaited.__getitem__, b.members)) for b in gradients.buckets]
        # One unused parameter would hold back its bucket and all after it. Autograd cannot see into a
        # re-entrant checkpoint, so it is asked only about parameters that were unused last time.
        for index in self._absent_last_time:
            bucket = gradients.bucket_of[index]
            if (
                bucket
                and current.awaited[index]
                and not _torch.backward_will_reach(gradients.parameters[index])
            ):
                current.awaited[index] = _WRITTEN_OFF
                current.missing[bucket.index] -= 1

    def _before_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        current = self._pass or self._begin()
        if current.problem is not None:
            return
        bucket = self._gradients.bucket_of[index]
        if bucket is None or bucket.index >= len(self._traffic.flights):
            self._gradients.before_write(index)
            if gradient is None:
                self._gradients.note_direct_write(index)
        elif gradient is not None and index not in current.late:
            # Waiting for the bucket here could deadlock, so the newcomer is collected beside it.
            parameter = self._gradients.parameters[index]
            self._gradients.note_if_cleared(index)
            current.late[index], parameter.grad = parameter.grad, None

    def _after_gradient(self, index: int, parameter: nn.Parameter) -> None:
        current, gradients = self._pass or self._begin(), self._gradients
        if current.reduces != current.syncs:
            self._commit(current)
        gradient, bucket = parameter.grad, gradients.bucket_of[index]
        if current.problem is None and (
            torch.is_grad_enabled() or (gradient is not None and gradient.is_sparse)
        ):
            current.problem = _refusal(gradients.names[index])
        if current.problem is not None:
            return
        unsent = bucket is None or bucket.index >= len(self._traffic.flights)
        if gradient is not None:
            self._rounds.unreduced = True
            self._traffic.note_stream()
            if unsent:
                gradients.after_write(index)
                if bucket is not None:
                    bucket.dirty = True
            if self.ready_hooks and (unsent or index in current.late):
                for hook in list(self.ready_hooks.values()):
                    hook(gradients.names[index], parameter)
        awaited, current.awaited[index] = current.awaited[index], 0
        # A user's own post-accumulate hook may run after this one, and must not find the gradient in flight.
        counts = awaited == _COUNTED and _torch.gradient_hook_counts(parameter)[1] == 1
        if counts and bucket and current.missing:
            current.missing[bucket.index] -= 1
            if not current.missing[bucket.index]:
                self._traffic.ready_at[bucket.index] = time.perf_counter()
                self._send_full_buckets(current.missing)

    def _send_full_buckets(self, missing: list[int]) -> None:
        for index in range(len(self._traffic.flights), len(missing)):
            if missing[index]:
                return
            if self._gradients.buckets[index].dirty:
                self._traffic.send_until(index + 1)

    def claim(self, index: int) -> tuple[torch.Tensor, bool] | None:
        """For a fused kernel: where to write a gradient, and whether to add. None: hand it to autograd."""
        gradients = self._gradients
        if not self._handles or torch.is_grad_enabled() or not _torch.backward_fills_every_grad():
            return None
        current, bucket = self._pass or self._begin(), gradients.bucket_of[index]
        if current.problem or bucket is None or bucket.index < len(self._traffic.flights):
            return None
        parameter = gradients.parameters[index]
        if not parameter.requires_grad or _torch.gradient_hook_counts(parameter) != (1, 1):
            return None  # frozen since forward, or the user's hooks expect to see the gradient
        self._traffic.note_stream()
        bucket.dirty = self._rounds.unreduced = True
        return gradients.claim(index)

    def end(self, current: _Pass) -> None:
        if current is not self._pass:
            return
        if self._carry_on_outside(current):
            return
        # Models that share a backward may have joined it in different orders on different ranks.
        together = [b for b in _following if b._pass is not None and b._pass.task == current.task]
        for backward in sorted(together, key=lambda b: b._order):
            backward._finish()

    def _carry_on_outside(self, current: _Pass) -> bool:
        """If a re-entrant checkpoint's inner backward began the pass, move its end to the outer one."""
        node = _torch.enclosing_node()
        following = [edge for edge, _ in node.next_functions if edge is not None] if node is not None else []
        handles: list[Any] = []

        def resume(gradients: Any) -> None:
            for handle in handles:
                handle.remove()
            if current is self._pass:
                current.task = _torch.backward_id()
                _torch.after_backward(_Ending(self, current))

        handles += [edge.register_prehook(resume) for edge in following]
        return bool(handles)

    def _finish(self) -> None:
        current, self._pass = self._pass, None
        if current is None:
            return
        if current.reduces:
            self._absent_last_time = indices_of(current.awaited) if any(current.awaited) else []
        frozen = not any(map(_requires_grad, self._gradients.parameters))
        if current.problem or self._traffic.flights or (current.reduces and not frozen):
            self._rounds.run(SyncPoint.BACKWARD, current)

    def end_after_exception(self, current: _Pass) -> None:
        """Nothing may stay in flight while the user's handler clears the gradients."""
        if current is self._pass:
            current.threw = True
            try:
                with suppress(ReplicaError):  # the next use raises it
                    self._finish()
            except GradslabError as error:
                warnings.warn(
                    f"The other ranks could not be told that backward failed: {error}", stacklevel=1
                )


def _refusal(name: str) -> str:
    if not torch.is_grad_enabled():
        return sparse_message(name)
    return (
        f"backward(create_graph=True) reached parameter {name}, but a mean over ranks cannot carry a graph. "
        "Use torch.autograd.grad(..., create_graph=True) for the inner gradient, then a plain backward()."
    )


_torch.hide_from_compiler(_Hook.__call__, _Ending.__call__)
