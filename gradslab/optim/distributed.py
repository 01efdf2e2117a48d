"""DistributedOptimizer: the face of the optimizer, as torch.optim expects it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradslab import _torch
from gradslab.agreement import run_on_all_ranks
from gradslab.ddp.drop_in import DDP
from gradslab.ddp.handle import Reducer, reducer_holding, reducer_of
from gradslab.ddp.protocol import Gradients
from gradslab.ddp.settings import without_notes
from gradslab.ddp.status import Operation
from gradslab.ddp.structure import named_parameters
from gradslab.ddp.wrappers import unwrap_model
from gradslab.errors import UsageError
from gradslab.optim.arguments import check_model, check_same_everywhere
from gradslab.optim.binding import Binding
from gradslab.optim.built import factory_of, take_over
from gradslab.optim.classes import Classes
from gradslab.optim.grad_scaler import step_factor
from gradslab.optim.groups import class_of
from gradslab.optim.inner import InnerOptimizer, OptimizerFactory
from gradslab.optim.loss_scale import LossScale, Scaler, check_rule
from gradslab.optim.membership import Membership
from gradslab.optim.outcome import StepOutcome
from gradslab.optim.proof import Proofs
from gradslab.shards import MASTER, Extent, NamedState, Shard
from gradslab.weak import weakly


class DistributedOptimizer(torch.optim.Optimizer, Joinable):
    """`optimizer_class`, with each rank keeping and updating one shard. All ranks make the same calls.

    Build it after casting and wrapping the model. With `shard=False` it may also come before the wrapping.

    Classes: an elementwise one gets flat slices. Otherwise each parameter has an owner, which keeps its
    state and updates it whole. Owners are chosen here, so a group that is added later may be less well
    balanced. A class keeps its first way of being shared out, and a step that no longer suits that is
    refused. `gradslab.optim.proof` describes the trial that decides. A call of one of the class's own
    methods costs a gather of the weights. torch's Muon iterates in bf16, which is slow on most CPUs.

    Groups: a parameter keeps its state through any edit of `param_groups`, but under another class only
    its master. A group's own class gets the group's settings, then what a partial or a function sets, then
    the keywords. If some classes have `betas` and others `momentum`, cyclic schedulers need
    `cycle_momentum=False`.

    Weights: sharding applies to the whole model, so a second optimizer with `shard=False` gathers the
    gradients. A step writes to whatever `parameter.data` is. A tensor that is swapped out keeps its values
    (from torch 2.13). One that is assigned and kept, or a view from before sharding, follows the training,
    at the cost of two copies a step and of the overlap, until it is dropped. cuDNN warns about a sharded
    RNN's weights, and copies them in each call.

    Under a GradScaler a sharded step waits for the device only if `skip_nonfinite` is False, or if the
    optimizer was taken over from an unfused one.

    Args:
        model: a LocalDDP or attached module. With `shard=False`, any model.
        optimizer_class: or an optimizer that is already built, whose groups and state are taken over.
        params: parameters or groups of them, as for any optimizer; None for all. A group may name a class
            of its own, under "optimizer".
        shard: False keeps whole state on each rank, and allows any optimizer.
        loss_scale: a number, or a `LossScale` for a dynamic one. Then use `scale_loss`.
        reuse_fp32_param: keep only what each fp32 master has beyond its bf16 weight, in 20 bits.
        share_weights: store the weights once for the host. None does so wherever the collective is shm.
        overlap_param_gather: gather updated weights during the next forward. Code that bypasses
            `__torch_function__`, such as TorchScript and vmap, must then call `synchronize()` first.
        skip_nonfinite: all ranks skip a step whose gradients hold a NaN or infinity.
        defaults: for `optimizer_class`. Its fused kernel is used unless `fused` or `foreach` is given.
            Of these, a group's own class gets only `lr` and `weight_decay`.
    """

    reduces_gradients_itself = True

    def __init__(
        self,
        model: nn.Module | Reducer,
        optimizer_class: OptimizerFactory | torch.optim.Optimizer,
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
        built = optimizer_class if isinstance(optimizer_class, torch.optim.Optimizer) else None
        self.model = model
        self.optimizer_class: Any = optimizer_class if built is None else type(built)
        module = model.module if isinstance(model, Reducer) else unwrap_model(model)
        attaches = shard and isinstance(model, DDP)  # a copy has no reducer until it is asked for one
        self._reducer = reducer = cast(DDP, model).reducer if attaches else reducer_of(module)
        whole = reducer.module if reducer else module
        named = named_parameters(whole)
        self._choices = reuse_fp32_param, skip_nonfinite
        checked: list[Any] = []

        def check() -> None:
            check_rule(loss_scale)
            check_model(reducer, named, params, shard)
            if built is None:
                chosen = _trainable(module) if params is None else params
                checked.extend(self._build(whole, self.optimizer_class, defaults, chosen, shard))
            elif params is None and not defaults:
                checked.extend(self._build(whole, *factory_of(built), built.param_groups, shard, fresh=False))
            else:
                raise UsageError(
                    f"This {type(built).__name__} is already built, and brings its own parameters and "
                    f"settings. Leave out {', '.join(defaults) or 'params'}, or pass the class."
                )

        if reducer is None:
            check()
            gradients = Gradients(named, next(iter(named.values())).device, checked[0].averaged)
        else:
            reducer.control.meet("DistributedOptimizer")
            run_on_all_ranks(reducer.control.gather_json, check)
            options = self._classes.default.name, shard, loss_scale, share_weights, skip_nonfinite
            pairs = zip(checked[0].inners, self.param_groups, strict=True)
            groups = [without_notes(inner, [group])[0] for inner, group in pairs]
            check_same_everywhere(reducer, groups, checked[0], options)
            gradients = reducer.gradients_for_optimizer(shard, share_weights, overlap_param_gather)
        self._scaler = Scaler(loss_scale, gradients.one)
        self._binding = self._bind(gradients, *checked)
        if built is not None:
            self.param_groups = built.param_groups
            self._binding.segments.load(take_over(built, self, checked[0].index_of))
        # Frameworks treat the two kinds differently, so one that was built keeps its kind.
        takes_scale = built is None or _torch.takes_loss_scale(built)
        _torch.set_takes_loss_scale(self, takes_scale and gradients.sharded and skip_nonfinite)
        self._ids = set(map(id, module.parameters()))
        Joinable.__init__(self)

    def _groups(self) -> list[dict[str, Any]]:
        """Users may assign a new list of groups, or anything iterable to a group."""
        for group in self.param_groups:
            if not isinstance(params := group["params"], list):
                group["params"] = [params] if torch.is_tensor(params) else list(params)
        return self.param_groups

    def _build(
        self,
        module: nn.Module,
        factory: OptimizerFactory,
        keywords: dict[str, Any],
        params: Any,
        shard: bool,
        fresh: bool = True,
    ) -> tuple[Membership, Proofs]:
        named = named_parameters(module)
        device, real = next(iter(named.values())).device, not any(p.is_complex() for p in named.values())
        self._classes = Classes(factory, keywords, device, fuse=real)
        super().__init__(params, self._classes.default.defaults)
        self._classes.begin(self.param_groups, self.defaults, fresh)
        membership, proofs = self._follow(module, shard)
        for inner in membership.in_use():
            proofs[inner].check_settings(self.param_groups)
        return membership, proofs

    def _follow(self, module: nn.Module, shard: bool) -> tuple[Membership, Proofs]:
        membership = Membership(module, self._classes, self.defaults)
        membership.follow(self.param_groups)
        return membership, Proofs(membership, shard, weakly(self._groups))

    def _bind(self, gradients: Gradients, membership: Membership, proofs: Proofs) -> Binding:
        return Binding(gradients, membership, proofs, self._scaler, weakly(self._groups), *self._choices)

    @property
    def _current(self) -> Binding:
        """For a collective call. Like a stock optimizer, this one may be older than the model's wrapper."""
        if self._reducer is None and (reducer := reducer_holding(self._ids)) is not None:
            parts = self._follow(reducer.module, shard=False)
            binding = self._bind(reducer.gradients_for_optimizer(False, None, False), *parts)
            binding.take_over(self._binding)
            self._reducer, self._binding = reducer, binding
        return self._binding

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        if class_of(param_group) not in (None, self.optimizer_class):
            for key in self.defaults.keys() - given:  # they are another class's
                del param_group[key]
        try:
            if "_binding" in vars(self):
                self._binding.segments.follow_groups()
        except UsageError:
            self.param_groups.pop()
            raise

    def __getattr__(self, name: str) -> Any:
        """What the class has beyond torch's Optimizer, such as a schedule-free one's `train` and `eval`."""
        if not (inners := self._offering(name)):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return partial(self._call_method, name) if inners[0].has_method(name) else inners[0].get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in vars(self) or hasattr(type(self), name) or "_binding" not in vars(self)
        inners = [] if ours else [inner for inner in self._offering(name) if not inner.has_method(name)]
        for inner in inners:
            inner.set(name, value)
        if not inners:
            super().__setattr__(name, value)

    def _offering(self, name: str) -> list[InnerOptimizer]:
        return [inner for inner in vars(self).get("_classes", ()) if inner.offers(name)]

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        result = self._binding.updater.call_method(name, args, kwargs)
        return self if isinstance(result, torch.optim.Optimizer) else result

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, or skip the step on every rank: see `last_step`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scale, found_inf = map(vars(self).get, ("grad_scale", "found_inf"))  # a GradScaler's
        factors = () if found_inf is None else (step_factor(scale, found_inf),)
        self._current.updater.call(Operation.step, *factors)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            for group in self._groups():
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            super().zero_grad(set_to_none=False)
        self._binding.gradients.cleared()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip as `torch.nn.utils.clip_grad_norm_` does. Returns the global norm, without the loss scale.

        The clip belongs to the gradients: it holds for any optimizer of the model, under a further backward
        and after the step, but not for a gradient that is assigned later. On an accelerator the norm is a
        tensor on the device, and overflows above 1.8e19 as torch's does.
        """
        if not isinstance(max_norm, Real) and not (torch.is_tensor(max_norm) and max_norm.numel() == 1):
            raise UsageError("Give the limit alone, as in optimizer.clip_grad_norm_(1.0), and no parameters.")
        limit = _number(max_norm)
        if not ((torch.is_tensor(limit) or limit >= 0) and float(norm_type) > 0):
            raise UsageError(f"Cannot clip the {norm_type}-norm to {max_norm}. Give positive numbers.")
        norm = self._current.updater.call(Operation.clip_grad_norm_, limit, float(norm_type))
        return norm.to(
            torch.promote_types(self._binding.gradients.parameters[0].dtype.to_real(), torch.float32),
            copy=True,
        )

    def scale_gradients(self, factor: float | torch.Tensor) -> None:
        """Multiply the gradients, as by ranks / tokens for a mean over tokens. Sharded, it costs nothing."""
        if not (torch.is_tensor(factor := _number(factor)) or math.isfinite(factor)):
            raise UsageError(f"Cannot scale the gradients by {factor}. Give a finite number.")
        self._current.updater.call(Operation.scale_gradients, factor)

    def count_zero_gradients(self) -> int:
        """Over the whole model. It waits for the device."""
        return self._current.updater.call(Operation.count_zero_gradients)

    def gather_gradients(self) -> None:
        """Give every rank the whole mean in `.grad`, to read, or to edit in the same way on all."""
        self._current.updater.call(Operation.gather_gradients)

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        self._binding.gradients.rescale()
        return self._scaler.scaled(loss)

    @property
    def loss_scale(self) -> float:
        """Reading a dynamic scale waits for the device. `last_step.loss_scale` can be read later."""
        return self._scaler.read()

    @property
    def last_step(self) -> StepOutcome:
        return self._binding.updater.outcome

    def synchronize(self) -> None:
        """Wait for the weights' gather. Any use of a parameter does that by itself."""
        self._binding.gradients.synchronize()

    @property
    def is_sharded(self) -> bool:
        """False with `shard=False`, and in a world of one."""
        return self._binding.gradients.sharded

    @property
    def inner_class(self) -> type:
        """`optimizer_class`, or what it builds if that is a function."""
        return self._classes.default.kind

    def describe(self) -> str:
        binding, names = self._binding, []
        binding.segments.follow_groups()
        for inner, members in zip(binding.membership.inners, binding.membership.members, strict=True):
            whole = any(index in binding.segments.wholes for index in members)
            names.append(
                f"{'fused ' * bool(inner.defaults.get('fused'))}{inner.name}{' (whole parameters)' * whole}"
            )
        return f"{' and '.join(dict.fromkeys(names))}, {binding.gradients.describe()}"

    def extents(self, masters: bool = False) -> dict[str, Extent]:
        """The elements of each parameter whose state this rank holds, or else whose `masters`."""
        binding, key = self._binding, MASTER if masters else None
        binding.segments.follow_groups()
        return {
            binding.membership.names[i]: binding.segments.extent(i, key) for i in binding.membership.group_of
        }

    def visit_weights(
        self,
        parameters: Iterable[nn.Parameter],
        visit: Callable[[nn.Parameter, Shard, bool], None],
        writes: bool = False,
    ) -> list[nn.Parameter]:
        """Calls `visit(parameter, shard, is_sharded)` on the elements that this rank updates, between steps.

        16-bit weights show their masters. All ranks call it. Returns the parameters that it does not hold.
        """
        binding = self._current
        index_of, rest = binding.membership.index_of, list(parameters)
        wanted = {index_of[id(each)]: each for each in rest if id(each) in index_of}
        held = binding.updater.visit_weights(
            set(wanted), lambda i, shard: visit(wanted[i], shard, binding.gradients.is_sharded(i)), writes
        )
        return [each for each in rest if index_of.get(id(each)) not in held]

    def named_state(self, *, hooks: bool = True) -> NamedState:
        """This rank's state by parameter name, for checkpoints. Its tensors may alias the live state."""
        return self._binding.saving.named_state(self, hooks)

    def check_named_state(self, state: NamedState) -> None:
        """Raise what `load_named_state` would. Reads no tensor's values, and changes nothing."""
        self._binding.saving.check_named_state(state)

    def load_named_state(self, state: NamedState, *, hooks: bool = True, consume: bool = False) -> None:
        """Takes shards that cover this rank's `extents()`. `consume` drops each from `state` as it goes."""
        self._binding.saving.load_named_state(self, state, hooks, consume)

    @property
    def state(self) -> Any:
        """As a stock optimizer's. Sharded, a tensor holds this rank's elements: see `StatePart`.

        It has the parameter's shape if that is all of them, and is otherwise flat, perhaps empty. Every rank
        has every entry and step count. Of a whole parameter's state, only the owner has the rest.

        What is assigned is copied at the optimizer's next call, so moving state to the CPU frees no memory.
        Entries and tensors taken from here stay up to date. "master" is a copy, and clearing keeps masters.
        """
        return self._binding.view.table()

    @state.setter
    def state(self, state: Any) -> None:
        if "_binding" in vars(self):  # the base class assigns an empty one first
            self._binding.view.assign(state)

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, in torch's form; or all, after `consolidate_state_dict`. Needs no other rank."""
        return self._binding.saving.state_dict(self, whole=False)

    def full_state_dict(self, to: int | None = None) -> dict[str, Any]:
        """The whole state, as the unsharded optimizer would have it. All ranks must call it.

        With `to`, shards go to that rank alone, and the others get an empty dict.
        """
        saving = self._binding.saving
        return saving.state_dict(self, whole=True) if to is None else saving.whole_on(self, to)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Until the state changes, `state_dict()` on rank `to` gives all of it. All ranks must call this."""
        self._binding.saving.consolidate(to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own `state_dict()`, or a whole one, such as a stock optimizer's.

        If it refuses one, nothing has changed. Tensor subclasses and other objects in a whole parameter's
        state must be allowed with `torch.serialization.add_safe_globals()`; checkpoints take only subclasses.
        """
        self._binding.saving.load_state_dict(self, state_dict)

    def __getstate__(self) -> Any:
        raise UsageError("A DistributedOptimizer cannot be copied or pickled. Use its state_dict().")

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The model's hook steps this optimizer on joined ranks, whether or not Join is given it."""
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._binding.gradients.parameters[0].device

    @property
    def join_process_group(self) -> Any:
        return self._reducer.process_group if self._reducer else None


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.is_floating_point() or p.is_complex()]


def _number(value: Any) -> Any:
    """A tensor on an accelerator stays there, unread."""
    return value.detach().reshape(()) if torch.is_tensor(value) and not value.is_cpu else float(value)
