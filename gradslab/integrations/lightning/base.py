"""What the strategies for Trainer and Fabric share: options, names, and wrapping a module."""

import inspect
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, ref

from torch import nn

from gradslab import LocalDDP, Reducer, UsageError, _torch
from gradslab.ddp.handle import reducers_holding
from gradslab.integrations.common import resolve_sharding, watch_ranks
from gradslab.integrations.lightning import hosts

_NAMES: dict[str, dict[str, Any]] = {
    "gradslab": {},
    "gradslab_shard": {"shard": True},
    "gradslab_spawn": {"start_method": "spawn"},
    "gradslab_fork": {"start_method": "fork"},
    "gradslab_notebook": {"start_method": "fork"},
}
_SCHEDULING = {
    "batched_grad_copy",
    "bucket_cap_mb_list",
    "check_reduction",
    "delay_all_reduce_named_params",
    "param_to_hook_all_reduce",
    "skip_all_reduce_unused_params",
}
"""torch DDP's keywords that say only when and how it sends."""
_ONLY_FOR_TRAINER = "precision_plugin", "ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper"

_wrappers: "WeakKeyDictionary[Reducer, ref[LocalDDP]]" = WeakKeyDictionary()
"""Those that strategies have made. Fabric never says that it is done with one."""

_DDPStrategy: Any = object
"""Each host's own follows this class among the bases."""


def _resolve(shard: bool | str | None, keywords: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether to shard the optimizers, and LocalDDP's options."""
    known = list(inspect.signature(LocalDDP).parameters)[1:]
    # LightningCLI passes every keyword of torch's, with None for its default.
    unset = {k for k, v in keywords.items() if v is None and (k not in known or k == "broadcast_buffers")}
    options = {k: v for k, v in keywords.items() if k not in _SCHEDULING | unset}
    if "forward_sync_buffers" in options:
        options["broadcast_buffers"] = options.pop("forward_sync_buffers")
    if "mixed_precision" in options:
        raise UsageError("mixed_precision is torch DDP's. Remove it, and give Lightning a `precision`.")
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"GradslabStrategy has no option {unknown[0]}. It has: shard, {', '.join(known)}.")
    return resolve_sharding(shard, options)


class BaseSide(_DDPStrategy):
    strategy_name = "gradslab"
    host: hosts.Host
    _precision = _precision_plugin = None  # each host reads its own before the class can be changed

    def _take_options(self, shard: bool | str | None) -> None:
        self.shard = shard
        _resolve(shard, self._ddp_kwargs)

    @property
    def _shards(self) -> bool:
        return _resolve(self.shard, self._ddp_kwargs)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        """A host's first sign of who it is: Fabric sets `precision`, and a Trainer `precision_plugin`."""
        if name in ("precision", "precision_plugin") and "shard" in vars(self):
            self._become(hosts.class_for(self, value, is_fabric=name == "precision"))
        super().__setattr__(name, value)

    def _become(self, kind: Any) -> None:
        if kind is type(self):
            return
        given = [name for name in _ONLY_FOR_TRAINER if vars(self).get(f"_{name}") is not None]
        if given and kind.host.is_fabric:
            raise UsageError(f"{given[0]} is an option of the Trainer's strategy. Under Fabric, remove it.")
        self.__dict__ = vars(kind()) | vars(self)
        self.__class__ = kind

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, keywords in _NAMES.items():
            strategy_registry.register(name, cls, f"gradslab with {keywords}", override=True, **keywords)

    def setup_environment(self) -> None:
        super().setup_environment()
        watch_ranks()

    def _wrap(self, module: nn.Module, **defaults: Any) -> LocalDDP:
        _end_earlier_stages(module)
        model = LocalDDP(module, **defaults | _resolve(self.shard, self._ddp_kwargs)[1])
        _wrappers[model.reducer] = ref(model)
        return model


def _end_earlier_stages(module: nn.Module) -> None:
    """A parameter is averaged by one wrapper: the latest."""
    ids = set(map(id, module.parameters()))
    for reducer, wrapper in list(_wrappers.items()):
        shares = reducer in reducers_holding(ids) or not ids.isdisjoint(map(id, reducer.module.parameters()))
        if reducer.attached and shares:
            reducer.detach()
            if (earlier := wrapper()) is not None:
                earlier.register_forward_hook(_forbid_backward)


def _forbid_backward(model: LocalDDP, inputs: Any, outputs: Any) -> None:
    for output in _torch.tensors_in(outputs):
        if output.grad_fn is not None:
            output.register_hook(partial(_refuse_earlier, type(model.module).__name__))


def _refuse_earlier(name: str, gradient: Any) -> NoReturn:
    raise UsageError(
        f"A model that was set up later shares parameters with this {name}, whose gradients are no longer "
        "averaged. Train the later one; to train both, set up one module that holds both."
    )
