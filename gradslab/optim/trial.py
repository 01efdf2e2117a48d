"""Runs an optimizer's class on made-up tensors twice: as a plain program would, and as gradslab does."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradslab import _torch
from gradslab.optim.batches import is_dense
from gradslab.optim.groups import Groups, settings_of
from gradslab.optim.inner import InnerOptimizer
from gradslab.tensors import operation_name

Sample = tuple[tuple[int, ...], tuple[tuple[str, Any], ...]]
"""A parameter's shape and attributes."""

_RATE = 0.1
"""Large, so that a small term of the update is not lost in rounding."""
_REDUCTIONS = {
    "norm",
    "sum",
    "mean",
    "median",
    "std",
    "var",
    "max",
    "min",
    "amax",
    "amin",
    "dot",
    "similarity",
}


class Split(Enum):
    """How the ranks share a class's work, from the finest way on."""

    SLICES = "Each rank updates runs of elements, wherever they cut the parameters."
    PARAMETERS = "Each rank updates whole parameters, a few in each call."
    SHARES = "Each rank updates whole parameters, all in one call, since the class counts its calls."
    NONE = "Every rank updates everything."


def shrunk(shape: tuple[int, ...], limit: int) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > limit:
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return tuple(sizes)


def _close(got: Any, want: Any, slack: float = 0.0) -> bool:
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        return type(got) is type(want) and repr(got) == repr(want)
    if not (is_dense(got) and is_dense(want)):
        got, want = got.float(), want.float()
    if got.shape != want.shape or torch.equal(got, want):
        return got.shape == want.shape
    got, want = got.float(), want.float()
    slack += 1e-5 * float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=0, atol=slack, equal_nan=True)


class _Reductions(TorchFunctionMode):
    """A class that takes a norm may act on it only for other values than a trial's, as AdamP does."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and not _REDUCTIONS.isdisjoint(
            operation_name(function).split("_")
        ):
            given, made = (next(iter(_torch.tensors_in(each)), None) for each in (args, result))
            self.seen |= given is not None and made is not None and made.numel() < given.numel()
        return result


class Trial:
    """In slices, gradslab's side has each group's parameters as one flat tensor, cut in two.

    The two parts are then updated in separate calls, as on two ranks. Whole parameters are dealt to two of
    three optimizers, which stand for three ranks.
    """

    def __init__(
        self,
        inner: InnerOptimizer,
        groups: Groups,
        samples: list[list[Sample]],
        device: torch.device,
        split: Split,
    ) -> None:
        self._split, sliced = split, split is Split.SLICES
        self._device, self._sliced, self._generator = device, sliced, torch.Generator().manual_seed(0)
        self._starts = [[10 * self._draw(shape) for shape, _ in group] for group in samples]
        self._wholes = [[start.clone().requires_grad_() for start in group] for group in self._starts]
        self._parts = [[part.clone().requires_grad_() for part in self._cut(g)] for g in self._starts]
        for tensors in (self._wholes, *(() if sliced else (self._parts,))):
            for group, kinds in zip(tensors, samples, strict=True):
                for tensor, (_, attributes) in zip(group, kinds, strict=True):
                    vars(tensor).update(attributes)
        self._groups = self._copy(groups)
        pairs = zip(self._copy(groups), self._wholes, strict=True)
        self._plain = inner.build([settings | {"params": list(tensors)} for settings, tensors in pairs])
        self._ours = inner.like_for(self._groups, device)
        self._others = [
            inner.like_for(self._groups, device) for _ in range(2) if not sliced and split is not Split.NONE
        ]
        self._settings: list[Groups] = []
        """As each call has left them."""
        self._watch = _Reductions()
        self.on_device = True
        """Whether every step so far has changed nothing but weights, and tensors with dimensions."""
        self.moved = [not any(map(torch.numel, group)) for group in self._starts]
        """For each group, whether the plain side has changed its weights."""
        self.ours_moved = list(self.moved)

    def _draw(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Uneven, so that no part has the statistics of the whole."""
        values = torch.randn(math.prod(shape), generator=self._generator, dtype=torch.float32, device="cpu")
        return values.mul_(torch.logspace(-1, 0, len(values), device="cpu")).view(shape).to(self._device)

    def _cut(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not (self._sliced and tensors):
            return tensors
        flat = _joined(tensors)
        return [part for part in flat.tensor_split([len(flat) // 3]) if len(part)]

    def _copy(self, groups: Groups) -> Groups:
        settings = [settings_of(group) | _with_rate(group.get("lr")) for group in groups]
        return list(_torch.map_tensors(lambda tensor: tensor.to(self._device, copy=True), settings))

    def follow(self, groups: Groups, counters: list[dict[str, Any] | None]) -> None:
        """Go on with these settings, and with each group's step counts; None if it has no state yet."""
        self._groups = self._copy(groups)
        for group, settings in zip(self._plain.param_groups, self._copy(groups), strict=True):
            for key in group.keys() - settings.keys() - {"params"}:  # a counter that a first step adds
                del group[key]
            group.update(settings)
        for states, tensors in ((self._plain.state, self._wholes), (self._ours.state, self._parts)):
            for members, values in zip(tensors, counters, strict=True):
                for tensor in filter(states.get, members):
                    if values is None:
                        del states[tensor]
                    else:
                        states[tensor].update(_torch.map_tensors(torch.clone, values))
        for group, starts, values in zip(self._plain.param_groups, self._starts, counters, strict=True):
            if values is None:
                _torch.copy_each(group["params"], starts)
                self._plain.state.update(self._ours.first_state(group, group["params"]))

    def step(self, scale: float) -> bool:
        """Whether both sides did the same."""
        self._prepare(scale, ours_too=True)
        with self._watch if self._sliced else nullcontext():
            self._plain.step()
        before = repr(self._groups), self._ours.attributes()
        self._on_parts(lambda inner, tensors: inner.step(self._groups, tensors))
        # A scalar's state has no dimensions wherever it lies. The owner looks at the real one.
        shaped = (t for group in self._wholes for t in group if t.dim() or self._sliced)
        values = [value for t in shaped for value in self._plain.state.get(t, {}).values()]
        self.on_device &= before == (repr(self._groups), self._ours.attributes())
        self.on_device &= all(is_dense(value) and value.dim() > 0 for value in values)
        return self._agree() and not self._watch.seen

    def call(self, name: str, args: Any, kwargs: Any) -> bool:
        """As `step`, for another method. On gradslab's side it sees no gradients."""
        self._prepare(1.0, ours_too=False)
        with torch.random.fork_rng(devices=[]):
            want = getattr(self._plain, name)(*args, **kwargs)
        results = self._on_parts(lambda inner, tensors: inner.call(name, args, kwargs, self._groups, tensors))
        alike = want is self._plain or all(_close(got, want) for got in results) or self._split is Split.NONE
        return self._agree() and alike

    def _prepare(self, scale: float, ours_too: bool) -> None:
        for starts, wholes, parts in zip(self._starts, self._wholes, self._parts, strict=True):
            gradients = [scale * self._draw(tuple(start.shape)) for start in starts]
            for part, start, gradient in zip(parts, self._cut(starts), self._cut(gradients), strict=True):
                part.copy_(start)
                part.grad = gradient.clone() if ours_too else None
            for whole, start, gradient in zip(wholes, starts, gradients, strict=True):
                whole.copy_(start)
                whole.grad = gradient

    def _calls(self) -> list[tuple[InnerOptimizer, list[slice]]]:
        """Each with its tensors of every group."""
        if self._split is Split.NONE:
            return [(self._ours, [slice(None)])]
        if self._sliced:
            return [(self._ours, [slice(k, k + 1)]) for k in (0, 1)]
        first, second, third = (slice(k, None, 3) for k in range(3))
        own = [[first, second]] if self._split is Split.SHARES else [[first], [second]]
        return [*((self._ours, each) for each in own), (self._others[0], [third]), (self._others[1], [])]

    def _on_parts(self, action: Callable[[InnerOptimizer, list[list[torch.Tensor]]], Any]) -> list[Any]:
        if self._sliced:
            self._move_state()
        results, self._settings, states = [], [], self._ours.state
        for inner, places in self._calls():
            tensors = [[tensor for place in places for tensor in group[place]] for group in self._parts]
            lent = [tensor for group in tensors for tensor in group if inner is not self._ours]
            inner.state.update({tensor: states.pop(tensor) for tensor in lent if tensor in states})
            results.append(action(inner, tensors))
            states.update({tensor: inner.state.pop(tensor) for tensor in lent if tensor in inner.state})
            self._settings.append(inner.last_settings)
        self._groups = self._ours.last_settings
        return results

    def _move_state(self) -> None:
        """To new tensors, as when a segment is cut anew: what a class has filed elsewhere stays behind."""
        for group in self._parts:
            for number, old in enumerate(group):
                group[number] = new = old.detach().requires_grad_()
                new.grad = old.grad
                if old in self._ours.state:
                    self._ours.state[new] = self._ours.state.pop(old)

    def _agree(self) -> bool:
        agree = True
        for number, (starts, wholes, parts) in enumerate(
            zip(self._starts, self._wholes, self._parts, strict=True)
        ):
            if starts and len(start := _joined(starts)):
                want, got = _joined(wholes) - start, _joined(parts) - start
                self.moved[number] |= bool(want.nan_to_num(0).any())
                self.ours_moved[number] |= bool(got.any())
                agree &= _close(got, want, slack=4e-7 * float(start.abs().max()))
                if self._split is not Split.NONE:
                    agree &= self._same_slices(number) if self._sliced else self._same_wholes(number)
                    agree &= self._same_settings(number)
        return agree

    def _same_settings(self, number: int) -> bool:
        plain = settings_of(self._plain.param_groups[number])
        calls = self._settings[-1:] if self._sliced else self._settings
        complete = self._sliced or all(groups[number].keys() == plain.keys() for groups in calls)
        return complete and all(
            _close(v, plain.get(key)) for groups in calls for key, v in groups[number].items()
        )

    def _same_wholes(self, number: int) -> bool:
        pairs = zip(self._parts[number], self._wholes[number], strict=True)
        states = (
            [dict(self._ours.state.get(part, {})), dict(self._plain.state.get(whole, {}))]
            for part, whole in pairs
        )
        tensors = [[list(_torch.tensors_in(state)) for state in pair] for pair in states]
        return all(len(got) == len(want) and all(map(_close, got, want)) for got, want in tensors)

    def _same_slices(self, number: int) -> bool:
        """Each value must have one element for each of its parameter's, or be the same for all."""
        wholes, parts = self._wholes[number], self._parts[number]
        states = [self._plain.state.get(w, {}) for w in wholes] + [self._ours.state.get(p, {}) for p in parts]
        if any(state.keys() != states[0].keys() for state in states):
            return False
        for key, last in states[-1].items():
            values = [state[key] for state in states]
            if torch.is_tensor(last) and last.dim():
                shapes = [getattr(value, "shape", None) for value in values]
                same = (
                    is_dense(last)
                    and shapes == [tensor.shape for tensor in wholes + parts]
                    and _close(_joined(values[len(wholes) :]), _joined(values[: len(wholes)]))
                )
            else:
                nested = not torch.is_tensor(last) and any(True for _ in _torch.tensors_in(last))
                same = not nested and all(_close(value, last) for value in values)
            if not same:
                return False
        return True


def _with_rate(rate: Any) -> dict[str, Any]:
    """Some classes insist on a tensor."""
    if torch.is_tensor(rate) and rate.is_cpu:
        return {"lr": torch.full_like(rate, _RATE)}
    return {"lr": _RATE} if isinstance(rate, int | float | torch.Tensor) else {}


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
