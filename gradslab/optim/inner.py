"""The stock optimizer that does the arithmetic, on whatever tensors it is handed."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch

from gradslab import _torch
from gradslab.errors import UsageError
from gradslab.optim.groups import Groups, settings_of

OptimizerFactory = Callable[..., torch.optim.Optimizer]
_ELEMENTWISE = (
    "SGD",
    "Adam",
    "AdamW",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ASGD",
)
_SET_FOR_A_STEP = "grad_scale", "found_inf"


def is_torchs(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("torch.optim.")


class InnerOptimizer:
    """Its groups are filled for each call. The optimizer's own groups, which users edit, say with what."""

    def __init__(
        self,
        factory: OptimizerFactory,
        defaults: dict[str, Any],
        device: torch.device,
        fuse: bool,
        groups: Groups | None = None,
    ) -> None:
        """Some classes take note of their `groups` when they are built."""
        if not callable(factory) or isinstance(factory, torch.optim.Optimizer):
            raise UsageError(
                f"Pass the optimizer's class, not a {type(factory).__name__}, as in "
                "DistributedOptimizer(model, torch.optim.AdamW, lr=1e-3)."
            )
        kind = factory.func if isinstance(factory, partial) else factory
        self.name = getattr(kind, "__name__", type(kind).__name__)
        self._factory, self._defaults, self._device = factory, defaults, device
        stand_ins: list[Any] = [settings_of(group) | {"params": [self._stand_in()]} for group in groups or ()]
        try:
            self._optimizer = self.build(stand_ins or [self._stand_in()])
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name} rejects its settings: {error}") from error
        except (RuntimeError, AssertionError, KeyError) as error:
            raise UsageError(
                f"{self.name} cannot be built for a list of tensors ({type(error).__name__}: {error}). "
                "Build it yourself, and pass that: DistributedOptimizer(model, optimizer)."
            ) from error
        if not hasattr(self._optimizer, "defaults"):
            raise UsageError(
                f"{self.name} makes a {type(self._optimizer).__name__}, which is no torch.optim.Optimizer. "
                "Use it directly on model.parameters()."
            )
        self.kind = type(self._optimizer)
        if not isinstance(kind, type):
            self.name = self.kind.__name__
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UsageError(
                f"{self.name} is not elementwise and runs the model itself, so it cannot be sharded or given "
                "master weights. Use it directly on model.parameters()."
            )
        if fuse and "fused" in self._optimizer.defaults and not {"fused", "foreach"} & set(defaults):
            self._try_fused()
        self._scales, self._skips = self._try_kernel() if groups is None else (False, False)
        self.first_settings = list(map(settings_of, self._optimizer.param_groups))
        made = list(filter(torch.is_tensor, self.state))
        self._starts_with_state = any(list(map(self.state.pop, made)))
        self.is_stock = is_torchs(kind)
        self.is_elementwise = self.is_stock and self.name in _ELEMENTWISE
        """Known to be, whatever its settings."""
        self.has_stock_step = is_torchs(self._optimizer.step)
        self.has_own_class = not is_torchs(type(self._optimizer))

    def like_for(self, groups: Groups, device: torch.device) -> "InnerOptimizer":
        """Another of its kind, with no state."""
        return InnerOptimizer(self._factory, self._defaults, device, fuse=False, groups=groups)

    @property
    def state(self) -> Any:
        return self._optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:
        return dict(self._optimizer.defaults)

    def _stand_in(self) -> torch.Tensor:
        return torch.zeros(2, 2, dtype=torch.float32, device=self._device)

    def build(self, params: list[Any], **more: Any) -> torch.optim.Optimizer:
        return self._factory(params, **self._defaults, **more)

    def _try_fused(self) -> None:
        kind = next(c for c in type(self._optimizer).__mro__ if c.__module__.startswith("torch.optim."))
        if _torch.runs_on_the_cpu_instead(f"_fused_{kind.__name__.lower()}_", self._device):
            return
        trial = self._stand_in()
        trial.grad = self._stand_in()
        try:
            self.build([trial], fused=True).step()
        except (RuntimeError, TypeError):
            return  # this device, or these settings, have no fused kernel
        self._defaults = self._defaults | {"fused": True}
        self._optimizer = self.build([self._stand_in()])

    def _try_kernel(self) -> tuple[bool, bool]:
        """Whether it honours `grad_scale`, and `found_inf`. Ascend's AdamW takes the first and ignores it."""

        def after(factor: float | None, **attributes: float) -> torch.Tensor:
            """Weight and state after a step, and a second one with its gradient times `factor`."""
            weight = self._stand_in() + 1
            optimizer = self.build([{"params": [weight], "lr": 0.5}])
            weight.grad = torch.full_like(weight, 0.25)
            optimizer.step()
            if factor is not None:
                weight.grad = torch.full_like(weight, -0.5 * factor)
                vars(optimizer).update({k: weight.new_full((), v) for k, v in attributes.items()})
                optimizer.step()
            state = filter(torch.is_tensor, optimizer.state[weight].values())
            return torch.cat([each.reshape(-1).cpu() for each in (weight, *state)])

        def honours(want: torch.Tensor, factor: float, **attributes: float) -> bool:
            try:
                return torch.equal(after(factor, **attributes), want) and not torch.equal(after(factor), want)
            except (RuntimeError, AssertionError):
                return False

        if not (is_torchs(type(self._optimizer)) and self.defaults.get("fused")):
            return False, False
        return honours(after(1), 4, grad_scale=4), honours(after(None), math.nan, found_inf=1)

    def offers(self, name: str) -> bool:
        """Whether this is a public attribute of its class's own."""
        common = name.startswith("_") or name in (*_SET_FOR_A_STEP, "state", "defaults", "param_groups")
        return not common and hasattr(self._optimizer, name)

    def has_method(self, name: str) -> bool:
        return inspect.ismethod(getattr(self._optimizer, name, None))

    def get(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def set(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def attributes(self) -> str:
        """What it keeps beside its groups and its parameters' state, to tell whether a call changes them."""
        held = vars(self._optimizer) | {key: v for key, v in self.state.items() if not torch.is_tensor(key)}
        ours = ("state", "param_groups", *_SET_FOR_A_STEP)
        return repr([(key, value) for key, value in held.items() if key not in ours])

    def own_state(self) -> dict[str, Any]:
        """What its `state_dict()` has beside its parameters' state and its groups."""
        if self.is_stock:
            return {}
        held = {tensor: self.state.pop(tensor) for tensor in list(filter(torch.is_tensor, self.state))}
        try:
            self._optimizer.param_groups[:] = [g | {"params": []} for g in self._optimizer.param_groups]
            packed = dict(self._optimizer.state_dict(), param_groups=None)
        finally:
            self.state.update(held)
        del packed["param_groups"]
        return packed if len(packed) > 1 or packed.get("state") else {}

    def load_own_state(self, packed: dict[str, Any]) -> None:
        held = {tensor: self.state[tensor] for tensor in filter(torch.is_tensor, self.state)}
        groups: Groups = [group | {"params": []} for group in self._optimizer.param_groups]
        self._optimizer.param_groups[:] = groups
        try:
            self._optimizer.load_state_dict({"state": {}} | copy.deepcopy(packed) | {"param_groups": groups})
        finally:
            self.state.update(held)

    def unpacked(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """A parameter's state, if the class's own `state_dict()` has nested it, as bitsandbytes' does."""
        nested = {key: value for key, value in state.items() if isinstance(value, dict)}
        if not nested or is_torchs(self._optimizer.load_state_dict):
            return None
        tensor = self._stand_in()
        with suppress(Exception):  # then the dict is the live state's own
            other = self.build([tensor])
            other.load_state_dict(other.state_dict() | {"state": {0: nested}})
            if (loaded := other.state[tensor]) and loaded.keys() != nested.keys():
                return {key: value for key, value in state.items() if key not in nested} | loaded
        return None

    def placed(self, key: str, value: Any, group: dict[str, Any], weight_type: torch.dtype) -> Any:
        """A copy of loaded or assigned state, in the form that torch's optimizers expect."""
        counts = key == "step" and self.has_stock_step
        if counts and isinstance(value, int | float):
            value = torch.tensor(value, device="cpu")
        if not torch.is_tensor(value):
            nested = any(True for _ in _torch.tensors_in(value))
            return _torch.move_tensors(value, self._device) if nested else value
        on_host = key in ("step", "mu_product") and not (group.get("fused") or group.get("capturable"))
        dtype = torch.float32 if counts and (group.get("fused") or not value.is_floating_point()) else None
        if value.dtype == weight_type and value.itemsize < 4:  # from an optimizer that had no masters
            dtype = torch.float32
        return value.to("cpu" if on_host else self._device, dtype, copy=True)

    def _has_momentum(self, tensor: torch.Tensor) -> bool:
        return self.state.get(tensor, {}).get("momentum_buffer") is not None

    def can_skip(
        self, groups: dict[int, dict[str, Any]], tensors: Iterable[tuple[int, torch.Tensor]]
    ) -> bool:
        """Whether a flag that only the device knows can skip a step of `tensors`, given with their groups."""
        if not (self._skips and all(group.get("fused") for group in groups.values())):
            return False
        # SGD's first step makes momentum buffers, and would leave them unwritten.
        return not isinstance(self._optimizer, torch.optim.SGD) or all(
            self._has_momentum(tensor) or not groups[group]["momentum"] for group, tensor in tensors
        )

    def first_state(self, group: dict[str, Any], tensors: list[torch.Tensor]) -> dict[torch.Tensor, Any]:
        """What a class such as Adagrad makes when it is built, and not in its first step."""
        if not (self._starts_with_state and tensors):
            return {}
        made = self.build([settings_of(group) | {"params": tensors}]).state
        return {tensor: made[tensor] for tensor in tensors}

    @contextmanager
    def _holding(self, groups: Groups, tensors: list[list[torch.Tensor]]) -> Iterator[None]:
        for group, members in zip(groups, tensors, strict=True) if self._starts_with_state else ():
            self.state.update(self.first_state(group, [t for t in members if not self.state.get(t)]))
        # In place, since a class that wraps another optimizer shares the list with it.
        self._optimizer.param_groups[:] = [
            settings_of(group) | {"params": members} for group, members in zip(groups, tensors, strict=True)
        ]
        homes = [] if self.is_stock else [(t, t.detach()) for t in chain.from_iterable(tensors)]
        yield
        for tensor, home in homes:
            if tensor.data_ptr() != home.data_ptr():  # as by `p.data = p.data - update`
                tensor.data = home.copy_(tensor)

    @property
    def last_settings(self) -> Groups:
        """The groups as the last call left them: some optimizers keep counters there."""
        return list(map(settings_of, self._optimizer.param_groups))

    def call(
        self, name: str, args: Any, kwargs: Any, groups: Groups, tensors: list[list[torch.Tensor]]
    ) -> Any:
        """A method may walk `state` rather than the groups, so that holds only these tensors meanwhile."""
        given = set(chain.from_iterable(tensors))
        hidden = {t: self.state.pop(t) for t in list(filter(torch.is_tensor, self.state)) if t not in given}
        try:
            with self._holding(groups, tensors):
                return getattr(self._optimizer, name)(*args, **kwargs)
        finally:
            self.state.update(hidden)

    def step(
        self,
        groups: Groups,
        tensors: list[list[torch.Tensor]],
        factor: torch.Tensor | None = None,
        skip: torch.Tensor | None = None,
    ) -> None:
        """Update each group's `tensors` from `factor` times their `.grad`, unless `skip` is 1."""
        optimizer = self._optimizer
        everything = list(chain.from_iterable(tensors))
        divides = self._scales and all(g.get("fused") for g in groups)
        divisor = None
        if factor is not None and factor.is_cpu and factor == 1:
            factor = None
        if factor is not None and divides and all(tensor.dtype == torch.float32 for tensor in everything):
            divisor = factor.reciprocal().float()
        elif factor is not None:
            _torch.multiply_each([tensor.grad for tensor in everything], factor)  # type: ignore[misc]
        if skip is not None and not self._skips:
            self._step_and_undo(groups, tensors, skip.bool())
            return
        vars(optimizer).update(grad_scale=divisor, found_inf=skip)
        batches = [tensors]
        if isinstance(optimizer, torch.optim.SGD) and len(set(map(self._has_momentum, everything))) > 1:
            # Its fused kernel needs all or none to have momentum.
            batches = [[[t for t in ts if self._has_momentum(t) == old] for ts in tensors] for old in (1, 0)]
        for batch in batches:
            with self._holding(groups, batch):
                optimizer.step()

    def _step_and_undo(self, groups: Groups, tensors: list[list[torch.Tensor]], skip: torch.Tensor) -> None:
        """For a class whose state lies wholly on the device. One tensor at a time keeps the copies small."""
        if not any(tensors):
            self.step(groups, tensors)
        for number, members in enumerate(tensors):
            for tensor in members:
                weight, state = tensor.detach().clone(), self.state[tensor]
                before = {key: value.clone() for key, value in state.items()}
                tensor.grad = tensor.grad.masked_fill(skip, 0)  # type: ignore[union-attr]
                self.step(groups, [[tensor] * (k == number) for k in range(len(groups))])
                for old, new in ((weight, tensor.detach()), *((before[key], state[key]) for key in before)):
                    torch.where(skip, old, new, out=new)
