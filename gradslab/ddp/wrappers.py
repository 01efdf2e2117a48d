"""The wrappers: LocalDDP, torchDDP, and unwrap_model to take them off."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable

from gradslab import _torch
from gradslab.comm.protocol import Collective
from gradslab.ddp.handle import Reducer, reducer_of
from gradslab.ddp.megatron import MegatronCalls
from gradslab.ddp.mesh import group_of
from gradslab.ddp.meta.start import InitialWeights
from gradslab.ddp.options import Options
from gradslab.ddp.prefixes import check_not_lost, renamed_keys
from gradslab.errors import UsageError
from gradslab.runtime import group_for_wrapping


class DistributedDataParallelBase(_torch.NamedAsItsModule):
    """A wrapper that calls `module`, and whose state has no `module.` prefix."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = getattr(module, "training", True)
        self.register_load_state_dict_pre_hook(_insert_module_prefix)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def allreduce_gradients(self) -> None:
        raise NotImplementedError

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        inner = self.module_to_name()
        return (self.module if inner is None else inner).state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Also takes a state whose keys have, or lack, the prefixes of torch's DDP and torch.compile."""
        if isinstance(state_dict, Mapping):
            names = renamed_keys(state_dict, self.module.state_dict(keep_vars=True))
            state_dict = {names.get(k, k): value for k, value in state_dict.items()} if names else state_dict
        return self.module.load_state_dict(state_dict, strict, assign)


def _insert_module_prefix(wrapper: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A parent module loads its children by attribute path, not through their load_state_dict."""
    moved = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    own, (*_, unexpected, _) = wrapper.module.state_dict(keep_vars=True), rest
    if not moved:
        check_not_lost(prefix, own, unexpected)
    names = renamed_keys(moved, own)
    state.update({f"{prefix}module.{names.get(key, key)}": value for key, value in moved.items()})


class LocalDDP(MegatronCalls, DistributedDataParallelBase, Joinable):
    """After backward, every rank holds the mean of the ranks' gradients; or every rank raises.

    All ranks of `process_group` construct it together, and get its first rank's weights and buffers.
    Keep the wrapper: dropping it detaches the module, unless the weights are sharded.

    With sharded gradients, clearing them before forward frees their memory for the activations. A
    communication hook runs for every launch, and int8's error feedback is not sharded.

    With sharded weights, a step in which a rank needs a layer that no recent step used is slower, as the
    first is. A forward or a read on one rank alone is served while the others are in a forward, a backward,
    an optimizer's call or `join()`. `data_ptr()` keeps a weight whole until the next forward or step, and
    `create_graph=True` keeps the units that it used. A cast of your own to another type than autocast's
    stays in the graph until backward. torch refuses `nn.Parameter(p)`; use `nn.Parameter(p.detach())`. If
    backward raises at different points, some ranks get a ReplicaError in place of their own exception.

    Args:
        accumulate_allreduce_grads_in_fp32: keep and reduce the gradients of 16-bit parameters in fp32.
            float64 is never narrowed.
        use_contiguous_buffers: keep gradients in one flat buffer for each dtype, as `.grad` and `main_grad`.
        process_group: the default group if None; with none initialised, a world of one.
        device_mesh: in its place, the data-parallel axis of a DeviceMesh.
        bucket_cap_mb: MiB sent at a time. None picks a size for the model and the link. With sharded
            weights, it is the largest unit.
        overlap_grad_reduce: start each bucket while backward goes on.
        sync: "backward", or "manual" to send nothing before `allreduce_gradients()`.
        collective: "auto", "backend", "ring", "shm", "hierarchical" or a Collective.
        compression: "bf16", "fp16" or "int8" on the wire. Sums stay in fp32.
        timeout: seconds to wait for another rank. None takes the group's.
        broadcast_buffers: copy the first rank's persistent buffers to all after each reduction.
        fuse_grad_accumulation: large Linear and Embedding layers write straight into the buffer. This
            sets their `forward` until the model is detached.
        replica_check_interval: the most steps between two comparisons of the ranks' weights. 0 switches
            them off, and that of a stock optimizer's settings too.
        sharding_strategy: "optim_grads" leaves each rank only its shard of the gradients, and
            "optim_grads_params" of the weights too. Both are stepped by a DistributedOptimizer. With None,
            "no_shard" or "optim", it is the optimizer's `shard` that decides.
        shard_group_size: shard within groups of this many consecutive ranks, or within each "host", and
            keep a replica in each group. None shards over all ranks.
        initial_weights: for a model on the meta device: a state dict, `open_weights(path)`, or a function
            that initialises the model. None runs the modules' own initialisation.
        device_ids, output_device: as in torch, a device that inputs are moved to.
        static_graph: a promise that all ranks run the same layers, so that on an accelerator buckets may
            leave between collectives of your own in backward, such as SyncBatchNorm's.
        find_unused_parameters, gradient_as_bucket_view, dim, init_sync: accepted and unused.
    """

    def __init__(
        self,
        module: nn.Module,
        accumulate_allreduce_grads_in_fp32: bool = False,
        use_contiguous_buffers: bool = True,
        *,
        process_group: dist.ProcessGroup | None = None,
        device_mesh: Any = None,
        bucket_cap_mb: float | None = None,
        overlap_grad_reduce: bool = True,
        sync: str = "backward",
        collective: str | Collective = "auto",
        compression: str | None = None,
        timeout: float | timedelta | None = None,
        broadcast_buffers: bool = True,
        fuse_grad_accumulation: bool = True,
        replica_check_interval: int | None = 256,
        sharding_strategy: str | None = None,
        shard_group_size: int | str | None = None,
        initial_weights: InitialWeights = None,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        find_unused_parameters: bool = False,
        static_graph: bool = False,
        gradient_as_bucket_view: bool = False,
        dim: int = 0,
        init_sync: bool = True,
    ) -> None:
        super().__init__(module)
        Joinable.__init__(self)
        options = Options(
            accumulate_allreduce_grads_in_fp32 or False,
            use_contiguous_buffers,
            bucket_cap_mb,
            overlap_grad_reduce,
            sync,
            collective,
            compression,
            timeout,
            broadcast_buffers,
            fuse_grad_accumulation,
            bool(static_graph),
            replica_check_interval,
            sharding_strategy,
            shard_group_size,
        )
        named = device_ids[0] if device_ids else None
        group = group_of(device_mesh, process_group)
        self._reducer: Reducer | None = Reducer(module, options, group, initial_weights, named)
        self.device, self.device_ids, self.output_device = self._reducer.device, device_ids, output_device
        self.accumulate_allreduce_grads_in_fp32 = options.accumulate_allreduce_grads_in_fp32
        self.use_contiguous_buffers = self._reducer.options.use_contiguous_buffers
        weakref.finalize(self, self._reducer.drop).atexit = False  # type: ignore[misc]

    @property
    def reducer(self) -> Reducer:
        if self._reducer is None:
            _refuse_training()
        return self._reducer  # type: ignore[return-value]

    @property
    def process_group(self) -> dist.ProcessGroup | None:  # type: ignore[override]
        return self.reducer.process_group

    # Under torch.compile(wrapper), the module's hooks then run outside the graph.
    @partial(_torch.never_compiled, callees_too=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and self.device.type != "cpu":
            args, kwargs = _torch.move_tensors((args, kwargs), self.device)
        outputs = self.module(*args, **kwargs)
        if self._reducer is None:
            for output in _torch.tensors_in(outputs):
                if output.grad_fn is not None:
                    output.register_hook(_refuse_training)
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a moving average, can be evaluated but has no ranks to train with."""
        return super().__getstate__() | {"_reducer": None}

    def detach(self) -> nn.Module:
        """Return the module as it was before wrapping. With sharded weights, every rank must call it."""
        if self._reducer is not None:
            self._reducer.detach()
        self._reducer = None
        return self.module


DistributedDataParallel = LocalDDP


def _refuse_training(*ignored: Any) -> None:
    raise UsageError(
        "This LocalDDP is a copy, or has been detached, so it would not average gradients. "
        "To train it, wrap its module again: LocalDDP(model.module)."
    )


class _Alone(DistributedDataParallelBase):
    """torchDDP with no process group."""

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allreduce_gradients(self) -> None:
        pass


class torchDDP(nn.parallel.DistributedDataParallel):
    """PyTorch's own DDP, on the module's device and with gradients as views of its buckets.

    Takes torch's keywords. `static_graph` stays off, since it fails under `no_sync`. With no process group
    the result is a wrapper that only calls the module.
    """

    def __new__(cls, module: nn.Module | None = None, *args: Any, **kwargs: Any) -> Any:
        if module is not None and group_for_wrapping(kwargs.get("process_group")) is None:
            return _Alone(module)
        return super().__new__(cls)

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if reducer_of(module) is not None:
            raise UsageError("The model is already wrapped in LocalDDP. Call its detach() first.")
        device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
        if device.type != "cpu" and not args:
            kwargs.setdefault("device_ids", [device])
        kwargs.setdefault("gradient_as_bucket_view", True)
        super().__init__(module, *args, **kwargs)


_Classes = type | Sequence[type] | None


@overload
def unwrap_model(model: nn.Module, module_instances: _Classes = None) -> nn.Module: ...
@overload
def unwrap_model(model: Sequence[nn.Module], module_instances: _Classes = None) -> list[nn.Module]: ...
def unwrap_model(model: Any, module_instances: _Classes = None) -> Any:
    """Strip nested wrappers of the given classes: by default both DDPs and torch.compile's.

    A model gives a model, and a list gives a list.
    """
    if isinstance(model, list | tuple):
        return [unwrap_model(each, module_instances) for each in model]
    classes = tuple(module_instances) if isinstance(module_instances, Sequence) else module_instances
    while isinstance(model, classes) if classes is not None else _is_wrapper(model):
        model = _torch.wrapped_by(model)
    return model


def _is_wrapper(model: nn.Module) -> bool:
    ddp_classes = DistributedDataParallelBase, nn.parallel.DistributedDataParallel
    return isinstance(model, ddp_classes) or _torch.is_compiled_wrapper(model)
