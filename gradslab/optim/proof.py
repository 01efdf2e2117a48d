"""Decides, before any weight changes, whether an optimizer's call will give what it gives on whole tensors.

Every rank has the same groups, shapes and step counts, so all decide alike without a word between them.

torch's elementwise classes are known. Any other is tried when the optimizer is built, and when the groups, a
flag, or whether a setting is zero have changed. Unless it is torch's, it is also tried on a few small tensors
before every step, at the real step count, since it may change its ways later. The trial has a learning rate
of its own, and one that moves no weight proves nothing.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any

import torch

from gradslab import _torch
from gradslab.ddp.dtensors import is_split
from gradslab.errors import UsageError
from gradslab.optim.batches import Active, plain_attributes
from gradslab.optim.groups import Groups, settings_of
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.membership import Membership
from gradslab.optim.segments import Segments
from gradslab.optim.trial import Sample, Split, Trial, shrunk

_SCALES = 1.0, 1e-6, 1.0, 0.03, 1.0, 1e3, 1e6
"""Of the gradients in a trial's steps, so that a threshold on a norm is met from both sides."""
_ALL_ELEMENTS, _FEW_ELEMENTS = 1 << 20, 256
_CPU = torch.device("cpu")
_WHOLE = Split.PARAMETERS, Split.SHARES
_RAISED = "it raised"


def _signature(group: dict[str, Any]) -> str:
    """What may choose another path through a step. A schedule does not change it."""

    def kind(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(kind, value))
        if value is None or isinstance(value, bool | str):
            return value
        return bool(value) if isinstance(value, int | float) else type(value)

    return repr([(key, kind(v)) for key, v in settings_of(group).items() if key != "lr"])


def _without_zeros(groups: Groups) -> Groups:
    """For a class whose rate has another name, and starts at zero."""
    return [g | {key: 0.1 for key, v in g.items() if type(v) in (int, float) and not v} for g in groups]


@contextmanager
def _unnoticed() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
        yield


class Proof:
    """For one class. Its methods take all the optimizer's groups."""

    def __init__(self, inner: InnerOptimizer, membership: Membership, shard: bool) -> None:
        self._inner, self._membership, self._shard = inner, membership, shard
        self.split: Split | None = (Split.SLICES if inner.is_elementwise else None) if shard else Split.NONE
        """Chosen once, when the class first has a parameter, since it says where the state lies."""
        self.settled = False
        """Whether the running step has the settings and parameters of the last."""
        self._on_device = False
        self._device = membership.parameters[0].device
        self._proved: set[Any] = set()
        self._current: tuple[list[str], object] | None = None
        self._alongside: Trial | None = None
        """Steps whenever the real one does, since a class may change its ways at a later step."""
        self._rehearsed: Active | None = None
        self._last_method: tuple[str, Any, Any] | None = None

    @property
    def can_undo(self) -> bool:
        """Whether a step may be taken one parameter at a time, and undone by restoring tensors."""
        return self._on_device and self.settled

    def _own(self, per_group: list[Any]) -> list[Any]:
        return [per_group[number] for number in self._membership.groups_of(self._inner)]

    def _samples(self, split: Split, thorough: bool) -> list[list[Sample]]:
        """Each group's shapes: all that differ, or a small one for each number of dimensions."""
        members = self._own(self._membership.members)
        kinds: list[dict[Any, Sample]] = [{} for _ in members]
        for found, indices in zip(kinds, members, strict=True):
            for parameter in filter(torch.numel, map(self._membership.parameters.__getitem__, indices)):
                shape, attributes = tuple(parameter.shape), tuple(plain_attributes(parameter).items())
                found.setdefault(repr((shape, attributes)) if thorough else len(shape), (shape, attributes))
        limit = max(_FEW_ELEMENTS, thorough * _ALL_ELEMENTS // max(sum(map(len, kinds)), 1))
        samples = [[(shrunk(shape, limit), more) for shape, more in found.values()] for found in kinds]
        if split in _WHOLE:  # one of each kind for each of the trial's calls
            return [[sample for sample in each for _ in range(3)] for each in samples]
        # Neighbours are updated as one, so there must be two even of a kind that has a single element.
        return [each * 2 if sum(math.prod(shape) for shape, _ in each) < 8 else each for each in samples]

    def _stepped(
        self, groups: Groups, device: torch.device, split: Split, thorough: bool
    ) -> tuple[Trial, bool]:
        trial = Trial(self._inner, groups, self._samples(split, thorough), device, split)
        if self._inner.has_method("train"):
            trial.call("train", (), {})
        steps = map(trial.step, _SCALES)
        return trial, all(list(steps) if split is Split.NONE else steps)

    def _tried(self, groups: Groups, split: Split, thorough: bool) -> tuple[Trial, bool]:
        """On the CPU if the class can run there, which spares the device a wait."""
        if not self._shard and split is not Split.NONE:  # an optional trial leaves the device alone
            return self._stepped(groups, _CPU, split, thorough)
        if self._device != _CPU:
            with suppress(Exception):
                return self._stepped(groups, _CPU, split, thorough)
        return self._stepped(groups, self._device, split, thorough)

    def _refusal(self, split: Split, why: str | None = None) -> str:
        shows = "as far as a trial of its groups' settings shows"
        if split is Split.SLICES:
            why = why or "its update of one element depends on others, or on the shape"
            return (
                f"{self._inner.name} has been given flat shards, but is not elementwise now, {shows}: {why}. "
                "Build the optimizer with such settings from the start, or pass shard=False."
            )
        why = why or "its update of one parameter needs the others, as for a sum over all, or is random"
        remedy = "Check its settings. If they are right, pass" if why.startswith(_RAISED) else "Pass"
        return (
            f"{self._inner.name} cannot be sharded, {shows}: {why}. {remedy} shard=False, on a model with no "
            "sharding_strategy."
        )

    def check_settings(self, groups: Groups) -> bool:
        """Does nothing unless they have changed in a way that could matter. Returns whether they have."""
        groups, members = self._own(groups), self._membership.members
        watched = self._shard or (self._device != _CPU and not self._inner.is_elementwise)
        current = list(map(_signature, groups)) if watched else [], members
        if self._current is not None and current[0] == self._current[0] and current[1] is self._current[1]:
            return False
        with _unnoticed():
            if not self._shard:
                self._check_unsharded(groups)
            elif not self._inner.is_elementwise and any(self._own(members)):
                self.split = self._choose(groups, [self.split] if self.split else [Split.SLICES, *_WHOLE])
            self._check_spread(groups)
        self._current, self._rehearsed = current, None
        return True

    def _check_spread(self, groups: Groups) -> None:
        """For parameters that are not replicas, of which the class would see one rank's part."""
        membership, name = self._membership, self._inner.name
        held = [index for indices in self._own(membership.members) for index in indices]
        if self.split is Split.SHARES and (own := [index for index in held if index >= membership.averaged]):
            raise UsageError(
                f"{name} counts its calls, and {membership.names[own[0]]}, which is each rank's own, would "
                "take another. Give it to a second optimizer, or pass shard=False."
            )
        split = [index for index in held if is_split(membership.parameters[index])]
        if not split or self._inner.is_elementwise or self.split is Split.SLICES:
            return
        with suppress(UsageError):
            if not self._shard and self._choose(groups, [Split.SLICES]):
                return
        raise UsageError(
            f"{name} needs all of {membership.names[split[0]]}, and this rank holds a part of that DTensor. "
            f"Use an elementwise class for it, such as AdamW, or give it to a stock {name}."
        )

    def _choose(self, groups: Groups, splits: list[Split]) -> Split:
        """The first that gives the plain result."""
        for split in splits:
            try:
                why = self._prove(groups, split)
            except Exception as error:
                why = f"{_RAISED} {type(error).__name__}: {error}"
                self._check_accepted(groups)
            if why is None:
                return split
        raise UsageError(self._refusal(splits[-1], why))

    def _prove(self, groups: Groups, split: Split) -> str | None:
        """None if it holds. Otherwise the reason, which is empty if the results differ."""
        thorough = split is Split.SLICES  # whole parameters keep their shapes, so only slices can show more
        small: Trial | None
        try:
            small, agree = self._tried(groups, split, thorough=False)
        except Exception:
            if thorough:
                raise
            small, agree, thorough = None, True, True  # it may need the real shapes, as to split by heads
        key = repr((split, list(map(_signature, groups)), self._samples(split, thorough)))
        if agree and key not in self._proved:
            trial, agree = self._tried(groups, split, thorough) if thorough or not small else (small, agree)
            if agree and not all(trial.moved):
                trial, agree = self._tried(_without_zeros(groups), split, thorough)
            if agree and not any(trial.moved):
                return "it moved no weight, which proves nothing"
        if not agree:
            return ""
        self._proved.add(key)
        self._alongside = small if self._shard and not self._inner.has_stock_step else None
        self._on_device = split is Split.PARAMETERS and small is not None and small.on_device
        return None

    def _check_accepted(self, groups: Groups) -> None:
        """Whether the class itself refuses a parameter, as Muon does a bias."""
        for group, indices in zip(groups, self._own(self._membership.members), strict=True):
            shapes = {
                shrunk(tuple(self._membership.parameters[i].shape), _FEW_ELEMENTS): i
                for i in reversed(indices)
            }
            for shape, index in sorted(shapes.items(), key=itemgetter(1)):
                tensor = torch.zeros(shape, dtype=torch.float32, device=self._device)
                try:
                    self._inner.build([settings_of(group) | {"params": [tensor]}])
                except ValueError as error:
                    raise UsageError(
                        f"{self._inner.name} rejects {self._membership.names[index]}: {error}. Put such "
                        'parameters in a group with another class, as in "optimizer": torch.optim.AdamW.'
                    ) from error
                except Exception:
                    return  # the trial's own error says more

    def _check_unsharded(self, groups: Groups) -> None:
        """Whole tensors may go to any class that takes them from its groups."""
        if (
            self._device != _CPU
            and not self._inner.is_elementwise
            and (self._current is None or self._on_device)
        ):
            self._on_device = False
            with suppress(UsageError):  # only to learn whether it can skip a step on the device
                self._choose(groups, [Split.SLICES, Split.PARAMETERS])
        if self._inner.is_stock or self._current is not None:
            return
        try:
            trial, _ = self._stepped(groups, _CPU, Split.NONE, thorough=False)
        except Exception:
            return  # so will the real step, if it is at fault
        if any(plain and not ours for plain, ours in zip(trial.moved, trial.ours_moved, strict=True)):
            raise UsageError(
                f"{self._inner.name} keeps its own list of the parameters, so DistributedOptimizer cannot "
                "hand it tensors. Use it directly on model.parameters()."
            )

    def check_step(self, groups: Groups, segments: Segments, active: Active, present: bytes) -> None:
        self.settled = not self.check_settings(groups)
        if self.split is Split.SLICES and active is not self._rehearsed:
            self._rehearse(groups, segments, active)
        if self._alongside is not None and self.split is not None:
            firsts = (next(filter(present.__getitem__, m), None) for m in self._own(self._membership.members))
            counters = [{} if index is None else segments.counters(index) for index in firsts]
            if self.split in _WHOLE:  # any other number may be one parameter's own
                counters = [each and {key: each[key] for key in each.keys() & {"step"}} for each in counters]
            with _unnoticed():
                self._alongside.follow(self._own(groups), counters)
                if not self._alongside.step(1.0):
                    raise UsageError(self._refusal(self.split))

    def _rehearse(self, groups: Groups, segments: Segments, active: Active) -> None:
        """Settings and state that do not fit would raise in mid-update, at another point on each rank."""
        kinds: dict[Any, tuple[int, dict[str, Any]]] = {}
        for segment in (
            segment for each in active.values() for segment in each if segment.inner is self._inner
        ):
            state = segments.state_with_dimensions(segment)
            kind = segment.group, tuple(sorted((key, value is None) for key, value in state.items()))
            index = min(segment.run.members)
            kinds[kind] = min(kinds.get(kind, (index, state)), (index, state), key=lambda pair: pair[0])
        for (number, keys), (index, state) in sorted(kinds.items(), key=lambda item: item[1][0]):
            if state and (key := (_signature(groups[number]), keys)) not in self._proved:
                try:
                    with _unnoticed():
                        self._step_once(
                            self._own(groups), self._membership.groups_of(self._inner).index(number), state
                        )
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
        groups, split = self._own(groups), self.split or Split.NONE
        calls = [each for each in (self._last_method, call) if each is not None]
        if (key := repr((calls, list(map(_signature, groups))))) not in self._proved:
            try:
                with _unnoticed():
                    trial, steps_agree = self._tried(groups, split, thorough=False)
                    agree = not steps_agree or all(trial.call(*each) for each in calls)
            except Exception:
                agree = not self._shard
            if not agree:
                other = "is not elementwise" if split is Split.SLICES else "needs all parameters together"
                raise UsageError(
                    f"{title} uses the gradients{f', or {other}' * self._shard}, so "
                    "DistributedOptimizer cannot run it. Use that optimizer directly on model.parameters()."
                )
            self._proved.add(key)
        self._last_method = call


class Proofs(dict[InnerOptimizer, Proof]):
    """Each class's."""

    def __init__(self, membership: Membership, shard: bool, groups: Callable[[], Groups]) -> None:
        self._membership, self._shard, self._groups = membership, shard, groups

    def __missing__(self, inner: InnerOptimizer) -> Proof:
        return self.setdefault(inner, Proof(inner, self._membership, self._shard))

    def needs_wholes(self, inner: InnerOptimizer) -> bool:
        if self[inner].split is None:
            self[inner].check_settings(self._groups())
        return self[inner].split in _WHOLE


def _is_elements(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0
