"""What `accelerator.prepare` does in place of wrapping: attach the models, then shard their optimizers."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from gradslab import Reducer, UsageError, _torch
from gradslab.ddp.handle import reducer_of
from gradslab.integrations import attachments
from gradslab.integrations import prepared_optimizers as optimizers
from gradslab.integrations.common import watch_ranks
from gradslab.weak import weakly

PREPARED = "_is_accelerate_prepared"
"""Accelerate's mark. Left on a module, it would make a later stock run skip DDP without a word."""


def members(accelerator: Any, kind: str) -> list[Any]:
    """Accelerate has no public lists of its "models" and "optimizers"."""
    return vars(accelerator)[f"_{kind}"]


def _uncompiled(model: nn.Module) -> nn.Module:
    return _torch.wrapped_by(model) if _torch.is_compiled_wrapper(model) else model


def _is_on(device: torch.device, module: nn.Module) -> bool:
    device = torch.empty(0, device=device).device
    return all(tensor.device == device for tensor in chain(module.parameters(), module.buffers()))


class Preparation:
    """One accelerator's. The work is done when the outermost call ends, so the arguments' order is free."""

    def __init__(
        self, accelerator: Any, shards: bool, options: dict[str, Any], in_use: Callable[[], bool]
    ) -> None:
        self._accelerator, self._shards, self._options, self._in_use = accelerator, shards, options, in_use
        self._cast: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """The modules whose forward this accelerator has put under autocast."""
        self._arrived: list[Any] | None = None
        """In the running call, the models to train and the optimizers."""
        self.forget()

    def forget(self) -> None:
        """What is prepared from now on starts a new stage, as it would in a new DDP."""
        self._models: list[nn.Module] = []
        self._reducers: list[Reducer] = []
        self._frozen: list[nn.Module] = []
        """Left alone, as a teacher is, unless an optimizer comes to hold their parameters."""

    def _models_in_use(self) -> list[nn.Module]:
        return self._models if self._in_use() else []

    @contextmanager
    def call(self) -> Iterator[list[Any]]:
        if self._arrived is not None:
            yield self._arrived
            return
        arrived = self._arrived = []
        try:
            yield arrived
        finally:
            self._arrived = None
        if arrived:
            self._settle(arrived)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        accelerator, module = self._accelerator, _uncompiled(model)
        listed = members(accelerator, "models")
        with self.call() as arrived:
            if module in self._cast and not getattr(model, PREPARED, False):  # or each time would add a layer
                accelerator.unwrap_model(module, keep_fp32_wrapper=False)
            if reducer_of(module) is not None and _is_on(accelerator.device, module):
                device_placement = False  # a move to "cpu:0" copies, which sharded gradients refuse
            count = len(listed)
            # For evaluation, Accelerate does all that it would for training except to wrap the model.
            model = type(accelerator).prepare_model(
                accelerator, model, device_placement, evaluation_mode=True
            )
            if module in map(_uncompiled, listed[:count]):
                del listed[count:]
            if accelerator.native_amp:
                self._cast.add(module)
            if not evaluation_mode:
                arrived.append(model)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        accelerator = self._accelerator
        with self.call() as arrived:
            wrapper = type(accelerator).prepare_optimizer(accelerator, optimizer, device_placement)
            optimizers.check_usable(wrapper)
            arrived.append(wrapper)
        return wrapper

    def _to_attach(self, arrived: list[Any]) -> list[nn.Module]:
        wrappers = members(self._accelerator, "optimizers")
        held = {id(parameter) for each in wrappers for parameter in optimizers.parameters_of(each)}
        models = dict.fromkeys([*self._frozen, *(each for each in arrived if isinstance(each, nn.Module))])
        self._frozen = [
            m for m in models if not any(p.requires_grad or id(p) in held for p in m.parameters())
        ]
        return [model for model in models if model not in self._frozen]

    def _settle(self, arrived: list[Any]) -> None:
        models = self._to_attach(arrived)
        for model in models:
            vars(_uncompiled(model)).pop(PREPARED, None)
        if models:
            watch_ranks()
        if any(map(reducer_of, models)):
            gc.collect()  # an earlier model or Accelerator that is garbage must be gone on every rank
        lists = [list(model.parameters()) for model in models]
        for parameters in attachments.joined([*lists, *map(optimizers.parameters_of, self._to_shard())]):
            ids = set(map(id, parameters))
            own = [model for model in models if not ids.isdisjoint(map(id, model.parameters()))]
            self._serve(own, attachments.reducers_of(parameters))
        for wrapper in self._to_shard():
            # One whose model is still to come waits for it.
            for reducer in attachments.reducers_of(optimizers.parameters_of(wrapper))[:1]:
                optimizers.shard(wrapper, reducer)

    def _to_shard(self) -> list[Any]:
        wrappers = members(self._accelerator, "optimizers") if self._shards else []
        return [wrapper for wrapper in wrappers if not optimizers.is_distributed(wrapper)]

    def _serve(self, models: list[nn.Module], old: list[Reducer]) -> None:
        if not models and len(old) < 2:
            return
        if len(old) == 1 and self._keeps(old[0]) and attachments.covers(old[0], models):
            reducer, asked = old[0], self._options.get("sharding_strategy")
            if asked in ("optim_grads", "optim_grads_params") and asked != reducer.options.sharding_strategy:
                raise UsageError(
                    f"The model is attached or wrapped already, without sharding_strategy={asked!r}. Give "
                    "that option there, or call gradslab.detach(model) first."
                )
        else:
            models = attachments.with_companions(models, old)
            reducer = self._replace(models, old)
        for model in models:
            reducer.lend_no_sync(model)
            if reducer.control.size > 1:
                attachments.watch_copies(_uncompiled(model))
        self._models = list(dict.fromkeys([*self._models, *models]))
        self._reducers = [each for each in (*self._reducers, reducer) if each.attached]

    def _keeps(self, reducer: Reducer) -> bool:
        own = filter(optimizers.is_users, members(self._accelerator, "optimizers"))
        needed = any(reducer in attachments.reducers_of(optimizers.parameters_of(each)) for each in own)
        return needed or reducer in self._reducers or attachments.is_users(reducer)

    def _replace(self, models: list[nn.Module], old: list[Reducer]) -> Reducer:
        handler, ids = self._accelerator.ddp_handler, attachments.ids_of(*models)
        options, has_hook = _with_handler(self._options, handler)
        for reducer in old:
            reducer.zero_grad_buffer()  # a backward may have run out of memory halfway
        wrappers = members(self._accelerator, "optimizers")
        states = {each: optimizers.unshard(each) for each in wrappers if optimizers.can_move(each, old, ids)}
        reducer = attachments.attach_together(models, old, options, weakly(self._models_in_use))
        if has_hook:
            handler.register_comm_hook(
                _OneBucketAtATime(reducer) if reducer.device.type == "cpu" else reducer
            )
        for wrapper, state in states.items():
            if self._shards:
                optimizers.shard(wrapper, reducer)
            wrapper.load_state_dict(state)
        return reducer


class _OneBucketAtATime:
    """PowerSGD starts collectives from callbacks, whose order gloo does not keep between buckets."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        self._reducer.register_comm_hook(lambda bucket: hook(state, bucket).wait())


def _with_handler(options: dict[str, Any], handler: Any) -> tuple[dict[str, Any], bool]:
    """Adds what a DistributedDataParallelKwargs asks for, and says whether its hook must be registered."""
    if handler is None:
        return options, False
    asked, hook = handler.to_kwargs(), handler.comm_hook.value
    names = "bucket_cap_mb", "broadcast_buffers", "static_graph"  # its others make no difference here
    taken = {name: asked[name] for name in names if asked.get(name) is not None}
    if hook in ("no", "fp16", "bf16"):
        return taken | ({} if hook == "no" else {"compression": hook}) | options, False
    if options.get("compression"):
        raise UsageError(f"The {hook} communication hook would replace `compression`. Remove one of them.")
    return taken | options, True
