"""Decides, before any weight changes, whether an optimizer's call will give what it gives on whole tensors.

Every rank has the same groups, shapes and step counts, so all decide alike without a word between them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.optim.batches import Active
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.membership import Groups, Membership, settings_of
from gradslab.optim.segments import Segments, plain_attributes
from gradslab.optim.trial import Sample, Trial, shrunk

_SCALES = 1.0, 1e-6, 1.0, 0.03, 1.0, 1e3, 1e6
"""Of the gradients in a trial's steps, so that a threshold on a norm is met from both sides."""
_ALL_ELEMENTS, _FEW_ELEMENTS = 1 << 20, 256
_CPU = torch.device("cpu")


def _signature(group: dict[str, Any]) -> str:
    """What may choose another path through a step. A schedule does not change it."""

    def kind(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(kind, value))
        if value is None or isinstance(value, bool | str):
            return value
        return bool(value) if isinstance(value, int | float) else type(value)

    return repr([(key, kind(v)) for key, v in group.items() if key not in ("params", "param_names", "lr")])


def _without_zeros(groups: Groups) -> Groups:
    """For a class whose rate has another name, and starts at zero."""
    return [g | {key: 0.1 for key, v in g.items() if type(v) in (int, float) and not v} for g in groups]


@contextmanager
def _unnoticed() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        yield


class Proof:
    def __init__(self, inner: InnerOptimizer, membership: Membership, sliced: bool) -> None:
        self._inner, self._membership, self._sliced = inner, membership, sliced
        self._device = membership.parameters[0].device
        self._proved: set[Any] = set()
        self._current: tuple[list[str], object] | None = None
        self._alongside: Trial | None = None
        """Steps whenever the real one does, since a class may change its ways at a later step."""
        self._rehearsed: Active | None = None
        self._last_method: tuple[str, Any, Any] | None = None

    def _samples(self, thorough: bool) -> list[list[Sample]]:
        """Each group's shapes: all that differ, or a small one for each number of dimensions."""
        kinds: list[dict[Any, Sample]] = [{} for _ in self._membership.members]
        for found, indices in zip(kinds, self._membership.members, strict=True):
            for parameter in filter(torch.numel, map(self._membership.parameters.__getitem__, indices)):
                shape, attributes = tuple(parameter.shape), tuple(plain_attributes(parameter).items())
                found.setdefault((shape, attributes) if thorough else len(shape), (shape, attributes))
        limit = max(_FEW_ELEMENTS, thorough * _ALL_ELEMENTS // max(sum(map(len, kinds)), 1))
        samples = [[(shrunk(shape, limit), more) for shape, more in found.values()] for found in kinds]
        # Neighbours are updated as one, so there must be two even of a kind that has a single element.
        return [each * 2 if sum(math.prod(shape) for shape, _ in each) < 8 else each for each in samples]

    def _stepped(self, groups: Groups, device: torch.device, thorough: bool) -> tuple[Trial, bool]:
        trial = Trial(self._inner, groups, self._samples(thorough), device, self._sliced)
        if self._inner.has_method("train"):
            trial.call("train", (), {})
        return trial, all([trial.step(scale) for scale in _SCALES])  # noqa: C419 - all steps are wanted

    def _tried(self, groups: Groups, thorough: bool) -> tuple[Trial, bool]:
        """On the CPU if the class can run there, which spares the device a wait."""
        if self._device != _CPU:
            with suppress(Exception):
                return self._stepped(groups, _CPU, thorough)
        return self._stepped(groups, self._device, thorough)

    def _refusal(
        self, why: str = "its update of one element depends on others, or on the shape"
    ) -> Exception:
        return UsageError(
            f"{self._inner.name} is not elementwise, as far as a trial of its groups' settings shows: {why}. "
            "It cannot work on flat shards. Pass shard=False."
        )

    def check_settings(self, groups: Groups) -> None:
        """Does nothing unless they have changed in a way that could matter."""
        current = list(map(_signature, groups)) if self._sliced else [], self._membership.members
        if self._current is not None and current[0] == self._current[0] and current[1] is self._current[1]:
            return
        if self._sliced and not self._inner.is_elementwise:
            with _unnoticed():
                self._prove_elementwise(groups, current[0])
        elif not self._inner.is_stock and self._current is None:
            with _unnoticed():
                self._check_reached(groups)
        self._current, self._rehearsed = current, None

    def _prove_elementwise(self, groups: Groups, signatures: list[str]) -> None:
        key = repr((signatures, self._samples(thorough=True)))
        try:
            alongside, agree = self._tried(groups, thorough=False)
            moved = True
            if agree and key not in self._proved:
                trial, agree = self._tried(groups, thorough=True)
                if agree and not all(trial.moved):
                    trial, agree = self._tried(_without_zeros(groups), thorough=True)
                moved = any(trial.moved)
        except Exception as error:
            raise self._refusal(f"it raised {type(error).__name__}: {error}") from error
        if not agree:
            raise self._refusal()
        if not moved:
            raise self._refusal("it moved no weight, which proves nothing")
        self._proved.add(key)
        self._alongside = None if self._inner.has_stock_step else alongside

    def _check_reached(self, groups: Groups) -> None:
        """Whole tensors may go to any class that takes them from its groups."""
        try:
            trial, _ = self._stepped(groups, _CPU, thorough=False)
        except Exception:
            return  # so will the real step, if it is at fault
        if any(plain and not ours for plain, ours in zip(trial.moved, trial.ours_moved, strict=True)):
            raise UsageError(
                f"{self._inner.name} keeps its own list of the parameters, so DistributedOptimizer cannot "
                "hand it tensors. Use it directly on model.parameters()."
            )

    def check_step(self, groups: Groups, segments: Segments, active: Active, present: bytes) -> None:
        self.check_settings(groups)
        if self._sliced and active is not self._rehearsed:
            self._rehearse(groups, segments, active)
        if self._alongside is not None:
            firsts = (next(filter(present.__getitem__, m), None) for m in self._membership.members)
            counters = [
                {} if i is None else _counters(segments.inner_state(segments.segment_of(i))) for i in firsts
            ]
            with _unnoticed():
                self._alongside.follow(groups, counters)
                if not self._alongside.step(1.0):
                    raise self._refusal("at this step its update depends on other elements, or on the shape")

    def _rehearse(self, groups: Groups, segments: Segments, active: Active) -> None:
        """Settings and state that do not fit would raise in mid-update, at another point on each rank."""
        kinds: dict[Any, tuple[int, dict[str, Any]]] = {}
        for segment in (segment for each in active.values() for segment in each):
            state = segments.inner_state(segment)
            kind = segment.group, tuple(sorted((key, value is None) for key, value in state.items()))
            index = min(segment.run.members)
            kinds[kind] = min(kinds.get(kind, (index, state)), (index, state), key=lambda pair: pair[0])
        for (number, keys), (index, state) in sorted(kinds.items(), key=lambda item: item[1][0]):
            if state and (key := (_signature(groups[number]), keys)) not in self._proved:
                try:
                    with _unnoticed():
                        self._step_once(groups, number, state)
                except Exception as error:
                    raise UsageError(
                        f"{self._inner.name} cannot step {self._membership.names[index]} with the settings "
                        f"of group {number} and its state, which has {', '.join(state)} "
                        f"({type(error).__name__}: {error}). Undo the change, or delete that parameter's "
                        "entry from optimizer.state."
                    ) from error
                self._proved.add(key)
        self._rehearsed = active

    def _step_once(self, groups: Groups, number: int, state: dict[str, Any]) -> None:
        like = next(
            (value for value in state.values() if _is_elements(value) and value.is_floating_point()), None
        )
        weight = torch.zeros(16, dtype=torch.float32 if like is None else like.dtype, device=self._device)
        weight.grad = torch.zeros_like(weight)
        copies = _torch.map_tensors(torch.clone, list(map(settings_of, groups)))
        other = self._inner.like_for(copies, self._device)
        other.state[weight] = _torch.map_tensors(lambda t: t.new_zeros(16) if t.dim() else t.clone(), state)
        other.step(copies, [[weight] * (k == number) for k in range(len(groups))])

    def check_method(self, groups: Groups, name: str, args: Any, kwargs: Any) -> None:
        """After the one before it, since `train()` does nothing unless `eval()` came first."""
        call, title = (name, args, kwargs), f"{self._inner.name}.{name}()"
        if not all(
            value is None or isinstance(value, int | float | str) for value in (*args, *kwargs.values())
        ):
            raise UsageError(
                f"DistributedOptimizer passes only numbers and strings to {title}, whose groups do not hold "
                "the model's own tensors. Use that optimizer directly on model.parameters()."
            )
        calls = [each for each in (self._last_method, call) if each is not None]
        if (key := repr((calls, list(map(_signature, groups))))) not in self._proved:
            try:
                with _unnoticed():
                    trial, steps_agree = self._tried(groups, thorough=False)
                    agree = not steps_agree or all(trial.call(*each) for each in calls)
            except Exception:
                agree = not self._sliced
            if not agree:
                raise UsageError(
                    f"{title} uses the gradients{', or is not elementwise' * self._sliced}, so "
                    "DistributedOptimizer cannot run it. Use that optimizer directly on model.parameters()."
                )
            self._proved.add(key)
        self._last_method = call


def _is_elements(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0


def _counters(state: dict[str, Any]) -> dict[str, Any] | None:
    """Those that the host can read without waiting."""
    readable = {k: v for k, v in state.items() if not torch.is_tensor(v) or (v.is_cpu and not v.dim())}
    return readable if state else None
