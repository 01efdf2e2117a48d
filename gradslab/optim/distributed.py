"""DistributedOptimizer: the face of the optimizer, as torch.optim expects it."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradslab.agreement import run_on_all_ranks
from gradslab.ddp import consistency
from gradslab.ddp.gradients import ShardedGradients
from gradslab.ddp.handle import Reducer, reducer_of
from gradslab.ddp.optimizer_json import plain_settings
from gradslab.ddp.protocol import Gradients
from gradslab.ddp.status import Operation
from gradslab.ddp.structure import named_parameters
from gradslab.ddp.wrappers import unwrap_model
from gradslab.errors import ReplicaError, UsageError
from gradslab.optim import state as conversions
from gradslab.optim.inner import InnerOptimizer, OptimizerFactory, settings_of
from gradslab.optim.loss_scale import LossScale, Scaler, check_rule
from gradslab.optim.outcome import StepOutcome
from gradslab.optim.segments import Segments, State
from gradslab.optim.updater import Updater
from gradslab.runtime import resolve_group
from gradslab.shards import Extent, NamedState
from gradslab.weak import weakly


class DistributedOptimizer(torch.optim.Optimizer, Joinable):
    """`optimizer_class`, with each rank keeping and updating one shard. All ranks make the same calls.

    Args:
        model: a LocalDDP or attached module. With `shard=False`, any model.
        params: parameters or groups of them, as for any optimizer; None for all.
        shard: False keeps whole state on each rank, and allows any optimizer.
        loss_scale: a number, or a `LossScale` for a dynamic one. Then use `scale_loss`.
        reuse_fp32_param: keep only the 16 bits of each fp32 master that its bf16 weight lacks.
        share_weights: store the weights once for the host. None does so wherever the collective is shm.
        overlap_param_gather: gather updated weights during the next forward. Code that bypasses
            `__torch_function__`, such as TorchScript and vmap, must then call `synchronize()` first.
        skip_nonfinite: all ranks skip a step whose gradients hold a NaN or infinity.
        defaults: for `optimizer_class`. Its fused kernel is used unless `fused` or `foreach` is given.
    """

    reduces_gradients_itself = True

    def __init__(
        self,
        model: nn.Module | Reducer,
        optimizer_class: OptimizerFactory,
        params: Iterable[Any] | None = None,
        shard: bool = True,
        *,
        loss_scale: float | LossScale | None = None,
        reuse_fp32_param: bool = False,
        share_weights: bool | None = None,
        overlap_param_gather: bool = False,
        skip_nonfinite: bool = True,
        **defaults: Any,
    ) -> None:
        if not isinstance(model, nn.Module | Reducer):
            raise UsageError(
                "Pass the model first, as in DistributedOptimizer(model, torch.optim.AdamW, lr=1e-3)."
            )
        self.model, self.optimizer_class = model, optimizer_class
        module = model.module if isinstance(model, Reducer) else unwrap_model(model)
        self._reducer = reducer = reducer_of(module)
        named = named_parameters(reducer.module if reducer else module)
        self._names, self._parameters = list(named), list(named.values())
        self._index_of = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._group_of: dict[int, int] = {}

        def check() -> None:
            check_rule(loss_scale)
            self._inner = self._check(module, params, shard, defaults)

        if reducer is None:
            check()
            self._gradients = Gradients(named, self._parameters[0].device)
        else:
            run_on_all_ranks(reducer.control.gather_json, check)
            self._check_same_everywhere(
                reducer, [self._inner.name, shard, loss_scale, share_weights, skip_nonfinite]
            )
            self._gradients = reducer.gradients_for_optimizer(shard, share_weights, overlap_param_gather)
        self._scaler = Scaler(loss_scale, self._gradients.one)
        self._segments = Segments(self._gradients, self._inner, self._group_of, reuse_fp32_param)
        self._updater = Updater(
            self._gradients, self._segments, self._inner, self._scaler, weakly(self._groups), skip_nonfinite
        )
        Joinable.__init__(self)

    def _groups(self) -> list[dict[str, Any]]:
        return self.param_groups  # users may assign a new list

    def _check(self, module: nn.Module, params: Any, shard: bool, defaults: dict[str, Any]) -> InnerOptimizer:
        if (reducer := self._reducer) is not None:
            reducer.check_unchanged()
        if not (params is None or isinstance(params, Iterable)) or torch.is_tensor(params):
            raise UsageError(
                f"params is a {type(params).__name__}. Give a list of parameters or groups, and the "
                "optimizer's settings by keyword, as in lr=1e-3."
            )
        if not self._parameters:
            raise UsageError("The model has no parameters to optimize.")
        if shard and reducer is None and (group := resolve_group(None)) is not None and group.size() > 1:
            raise UsageError(
                "Sharding needs LocalDDP or attach(). Wrap the model first, or pass shard=False."
            )
        if shard and reducer is not None and not reducer.options.use_contiguous_buffers:
            raise UsageError(
                "Sharding needs contiguous buffers. Turn use_contiguous_buffers on, or pass shard=False."
            )
        real = not any(parameter.is_complex() for parameter in self._parameters)
        if shard and not real:
            raise UsageError("Complex parameters cannot be sharded. Pass shard=False.")
        inner = InnerOptimizer(self.optimizer_class, defaults, self._parameters[0].device, fuse=real)
        if shard:
            inner.check_elementwise()
        super().__init__(
            list(named_parameters(module).values()) if params is None else params, inner.defaults
        )
        return inner

    def _check_same_everywhere(self, reducer: Reducer, options: list[Any]) -> None:
        lines = [f"(class, shard, loss_scale, share_weights, skip_nonfinite) = {tuple(options)}"]
        lines += [
            f"group {number} has {plain_settings(group)}" for number, group in enumerate(self.param_groups)
        ]
        lines += [
            f"{self._names[index]} is in group {self._group_of[index]}" for index in sorted(self._group_of)
        ]
        if difference := consistency.first_difference(reducer.control, lines):
            raise ReplicaError(
                f"The ranks' optimizers differ ({difference}). Build the same one on every rank."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        indices = [self._index_of.get(id(parameter)) for parameter in self.param_groups[-1]["params"]]
        if None in indices:
            stranger = self.param_groups.pop()["params"][indices.index(None)]
            raise UsageError(
                f"A parameter of shape {tuple(stranger.shape)} is not in the wrapped model, so its "
                "gradient would not be averaged. Make it part of the module before wrapping."
            )
        self._group_of.update(dict.fromkeys(indices, len(self.param_groups) - 1))  # type: ignore[arg-type]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, or skip the step on every rank: see `last_step`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._updater.call(Operation.step)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            for index in self._group_of:
                self._parameters[index].grad = None
        else:
            super().zero_grad(set_to_none=False)
        self._gradients.cleared()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip as `torch.nn.utils.clip_grad_norm_` does. Returns the global norm, without the loss scale."""
        if not isinstance(max_norm, Real) and not (torch.is_tensor(max_norm) and max_norm.numel() == 1):
            raise UsageError("Give the limit alone, as in optimizer.clip_grad_norm_(1.0), and no parameters.")
        limit = _number(max_norm)
        if not ((torch.is_tensor(limit) or limit >= 0) and float(norm_type) > 0):
            raise UsageError(f"Cannot clip the {norm_type}-norm to {max_norm}. Give positive numbers.")
        norm = self._updater.call(Operation.clip_grad_norm_, limit, float(norm_type))
        return norm.to(torch.promote_types(self._parameters[0].dtype.to_real(), torch.float32), copy=True)

    def scale_gradients(self, factor: float | torch.Tensor) -> None:
        """Multiply the gradients, as by ranks / tokens for a mean over tokens. Sharded, it costs nothing."""
        if not (torch.is_tensor(factor := _number(factor)) or math.isfinite(factor)):
            raise UsageError(f"Cannot scale the gradients by {factor}. Give a finite number.")
        self._updater.call(Operation.scale_gradients, factor)

    def count_zero_gradients(self) -> int:
        return self._updater.call(Operation.count_zero_gradients)

    def gather_gradients(self) -> None:
        """Give every rank the whole mean in `.grad`, to read, or to edit in the same way on all."""
        self._updater.call(Operation.gather_gradients)

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return self._scaler.scaled(loss)

    @property
    def loss_scale(self) -> float:
        """Reading a dynamic scale waits for the device. `last_step.loss_scale` can be read later."""
        return self._scaler.read()

    @property
    def last_step(self) -> StepOutcome:
        return self._updater.outcome

    def synchronize(self) -> None:
        """Wait for the weights' gather. Any use of a parameter does that by itself."""
        self._gradients.synchronize()

    def describe(self) -> str:
        name = getattr(self.optimizer_class, "__name__", "optimizer")
        return f"{'fused ' * bool(self.defaults.get('fused'))}{name}, {self._gradients.describe()}"

    def extents(self) -> dict[str, Extent]:
        """The elements of each parameter whose state this rank holds."""
        return {self._names[index]: self._gradients.extent(index) for index in self._group_of}

    def _states(self) -> dict[int, State]:
        with torch.no_grad():
            return self._segments.state()

    def named_state(self) -> NamedState:
        """This rank's state by parameter name, for checkpoints. Its tensors may alias the live state."""
        groups = [
            settings_of(group) | {"params": [self._names[self._index_of[id(p)]] for p in group["params"]]}
            for group in self.param_groups
        ]
        return NamedState(
            {self._names[i]: state for i, state in self._states().items()}, groups, self._scaler.state()
        )

    def load_named_state(self, state: NamedState) -> None:
        """Takes shards that cover this rank's `extents()`."""
        index_of = {self._names[index]: index for index in self._group_of}
        states = {index_of[name]: values for name, values in state.parameters.items() if name in index_of}
        self._load(states, state.groups, state.shared)

    def _load(self, states: dict[int, State], groups: list[dict[str, Any]], shared: dict[str, Any]) -> None:
        sizes = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise UsageError(
                f"The saved parameter groups have sizes {sizes[0]}, and this optimizer's {sizes[1]}. "
                "Build the optimizer with the same groups."
            )
        for index, values in states.items():
            conversions.check_fits(
                self._names[index], values, self._gradients.extent(index), self._gradients.sharded
            )
        self.synchronize()
        with torch.no_grad():
            self._segments.load(states)
        for group, saved in zip(self.param_groups, groups, strict=True):
            kernel_choice = {key: group[key] for key in ("fused", "foreach", "capturable") if key in group}
            group.update(copy.deepcopy(settings_of(saved)) | kernel_choice)
        self._scaler.load(shared)

    @property
    def state(self) -> Any:
        """A view of this rank's state. A parameter that it holds part of has flat tensors."""
        held = ((self._parameters[index], state) for index, state in self._states().items())
        return conversions.StateView(
            (p, conversions.StateView(conversions.to_tensors(s, p))) for p, s in held
        )

    @state.setter
    def state(self, state: Any) -> None:
        if state:
            raise UsageError("optimizer.state cannot be assigned. Use load_state_dict().")
        if hasattr(self, "_segments"):  # the base class assigns an empty one first
            self._load({}, self.param_groups, {})

    def _pack(self, states: dict[int, dict[str, Any]], extents: dict[int, Extent]) -> dict[str, Any]:
        return conversions.pack(self.param_groups, self._index_of, states, extents, self._scaler.state())

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, in torch's form. Needs no other rank."""
        states = {
            i: conversions.to_tensors(state, self._parameters[i]) for i, state in self._states().items()
        }
        extents = (
            {index: self._gradients.extent(index) for index in self._group_of}
            if self._gradients.sharded
            else {}
        )
        return self._pack(states, extents)

    def full_state_dict(self) -> dict[str, Any]:
        """The whole state on every rank, as the unsharded optimizer would have it. All ranks must call it."""
        if not isinstance(self._gradients, ShardedGradients):
            return self.state_dict()
        with torch.no_grad():
            return self._pack(conversions.gather_states(self._gradients, self._states()), {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own `state_dict()`, or a whole one, such as a stock optimizer's."""
        order = [self._index_of[id(p)] for group in self.param_groups for p in group["params"]]
        saved, shared = conversions.unpack(state_dict)
        states = {}
        for index, (values, extent) in zip(order, saved, strict=False):
            wanted = self._gradients.extent(index)
            offset, length = extent or (0, self._parameters[index].numel())
            held = replace(wanted, offset=offset, length=length)
            if not conversions.covers(held, wanted):
                raise conversions.other_shard_error(self._names[index])
            states[index] = conversions.from_tensors(values, self._parameters[index], held)
        self._load(states, state_dict["param_groups"], shared)

    def __getstate__(self) -> Any:
        raise UsageError("A DistributedOptimizer cannot be copied or pickled. Use its state_dict().")

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The model's hook steps this optimizer on joined ranks, whether or not Join is given it."""
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._parameters[0].device

    @property
    def join_process_group(self) -> Any:
        return self._reducer.process_group if self._reducer else None


def _number(value: Any) -> Any:
    """A tensor on an accelerator stays there, unread."""
    return value.detach().reshape(()) if torch.is_tensor(value) and not value.is_cpu else float(value)
