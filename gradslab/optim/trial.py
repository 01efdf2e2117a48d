"""Runs an optimizer's class on made-up tensors twice: as a plain program would, and as gradslab does."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gradslab import _torch
from gradslab.optim.inner import InnerOptimizer
from gradslab.optim.membership import Groups, settings_of

Sample = tuple[tuple[int, ...], tuple[tuple[str, Any], ...]]
"""A parameter's shape and attributes."""

_RATE = 0.1
"""Large, so that a small term of the update is not lost in rounding."""


def shrunk(shape: tuple[int, ...], limit: int) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > limit:
        sizes[sizes.index(max(sizes))] = (max(sizes) + 1) // 2
    return tuple(sizes)


def _close(got: Any, want: Any, slack: float = 0.0) -> bool:
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        return type(got) is type(want) and repr(got) == repr(want)
    if got.shape != want.shape or torch.equal(got, want):
        return got.shape == want.shape
    got, want = got.float(), want.float()
    slack += 1e-5 * float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=0, atol=slack, equal_nan=True)


class Trial:
    """With `sliced`, gradslab's side has each group's parameters as one flat tensor, cut in two.

    The two parts are then updated in separate calls, as on two ranks.
    """

    def __init__(
        self,
        inner: InnerOptimizer,
        groups: Groups,
        samples: list[list[Sample]],
        device: torch.device,
        sliced: bool,
    ) -> None:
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
        copies = _torch.map_tensors(
            lambda tensor: tensor.to(self._device, copy=True),
            [settings_of(g) | ({"lr": _RATE} if _is_rate(g.get("lr")) else {}) for g in groups],
        )
        return list(copies)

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
        self._plain.step()
        self._on_parts(self._ours.step)
        return self._agree()

    def call(self, name: str, args: Any, kwargs: Any) -> bool:
        """As `step`, for another method. On gradslab's side it sees no gradients."""
        self._prepare(1.0, ours_too=False)
        with torch.random.fork_rng(devices=[]):
            want = getattr(self._plain, name)(*args, **kwargs)
        results = self._on_parts(lambda groups, tensors: self._ours.call(name, args, kwargs, groups, tensors))
        alike = want is self._plain or all(_close(got, want) for got in results) or not self._sliced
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

    def _on_parts(self, action: Callable[[Groups, list[list[torch.Tensor]]], Any]) -> list[Any]:
        if self._sliced:
            self._move_state()
        calls = (
            [[group[k : k + 1] for group in self._parts] for k in (0, 1)] if self._sliced else [self._parts]
        )
        results = [action(self._groups, tensors) for tensors in calls]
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
                agree &= not self._sliced or self._same_state(number)
        return agree

    def _same_state(self, number: int) -> bool:
        """Each value must have one element for each of its parameter's, or be the same for all."""
        wholes, parts = self._wholes[number], self._parts[number]
        states = [self._plain.state.get(w, {}) for w in wholes] + [self._ours.state.get(p, {}) for p in parts]
        if any(state.keys() != states[0].keys() for state in states):
            return False
        for key, last in states[-1].items():
            values = [state[key] for state in states]
            if torch.is_tensor(last) and last.dim():
                shapes = [getattr(value, "shape", None) for value in values]
                same = shapes == [tensor.shape for tensor in wholes + parts] and _close(
                    _joined(values[len(wholes) :]), _joined(values[: len(wholes)])
                )
            else:
                nested = not torch.is_tensor(last) and any(True for _ in _torch.tensors_in(last))
                same = not nested and all(_close(value, last) for value in values)
            if not same:
                return False
        plain = settings_of(self._plain.param_groups[number])
        return all(_close(value, plain.get(key)) for key, value in self._groups[number].items())


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float) or torch.is_tensor(value)


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
