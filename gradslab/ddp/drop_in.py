"""gradslab.DDP: torch's class, with its arguments and conventions, on gradslab's reducer."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradslab import _torch
from gradslab.comm.choose import MIB
from gradslab.ddp import torch_arguments
from gradslab.ddp.dtensors import leaf
from gradslab.ddp.handle import Reducer, reducers_holding
from gradslab.ddp.mesh import group_of
from gradslab.ddp.methods import ReducerMethods
from gradslab.ddp.structure import averaged_parameters, replicated_buffers
from gradslab.errors import UsageError
from gradslab.runtime import group_for_wrapping

_COPIED = (
    *("dim", "find_unused_parameters", "gradient_as_bucket_view", "static_graph", "mixed_precision"),
    *("skip_all_reduce_unused_params", "batched_grad_copy"),
)
_users: "weakref.WeakKeyDictionary[Reducer, weakref.WeakSet[DDP]]" = weakref.WeakKeyDictionary()
"""The reducers that this class has made, and the wrappers that train through each."""


class DDP(ReducerMethods, nn.parallel.DistributedDataParallel):  # type: ignore[misc]
    """A drop-in for torch's DistributedDataParallel. LocalDDP's options are further keywords."""

    logger = None
    _buffer_hook: Any = None
    _hook_comes_first = _checked = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = torch_arguments.bind(*args, **kwargs)
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module = module = given["module"]
        self.process_group = group_for_wrapping(group_of(given["device_mesh"], given["process_group"]))
        vars(self).update({name: given[name] for name in _COPIED})
        if given["device_mesh"] is not None:
            self.device_mesh = given["device_mesh"]
        self.forward_sync_buffers = torch_arguments.forward_syncs_buffers(given)
        self.require_forward_param_sync = True
        self.parameters_to_ignore = set(_torch.names_that_ddp_ignores(module))
        self._options = torch_arguments.options_of(given)
        self._reducer: Reducer | None = None
        if isinstance(module, nn.Module):
            _make_way(module)
        named = given["device_ids"][0] if given["device_ids"] else None
        reducer = self._use(
            Reducer(module, self._options, self.process_group, given["initial_weights"], named)
        )
        self.device, self.device_type = reducer.device, reducer.device.type
        self.is_multi_device_module = False
        self.bucket_bytes_cap, self.broadcast_bucket_size = int(reducer.bucket_cap_mb * MIB), 250 * MIB
        self.bucket_bytes_cap_default = given["bucket_cap_mb"] is None and not given["bucket_cap_mb_list"]
        self.bucket_bytes_cap_list = [int(size * MIB) for size in given["bucket_cap_mb_list"] or ()]
        on_device = named is not None and self.device_type != "cpu"
        self.device_ids = [self.device.index or 0] if on_device else None
        self.output_device = (self.device.index or 0) if on_device else None
        self.use_side_stream_for_tensor_copies = True
        self._find_buffers()

    __init__.__signature__ = torch_arguments.SIGNATURE  # type: ignore[attr-defined]

    def _use(self, reducer: Reducer) -> Reducer:
        self._reducer, users = reducer, _users.setdefault(reducer, weakref.WeakSet())
        users.add(self)
        weakref.finalize(self, _drop_if_unused, reducer).atexit = False  # type: ignore[misc]
        return reducer

    @property
    def reducer(self) -> Reducer:  # type: ignore[override]
        """A copy gets its own here, with all ranks. A module that was wrapped anew shares the new one."""
        if self._reducer is not None and self._reducer.attached:
            return self._reducer
        ids = _ids(self.module)
        if not (others := reducers_holding(ids)):
            options = replace(self._options, init_sync=False)
            return self._use(Reducer(self.module, options, self.process_group))
        other = others[0]
        if other in _users and ids <= other.averages() and other.process_group is self.process_group:
            return self._use(other)
        raise UsageError(
            "Some of this model's parameters have since been wrapped in another DDP, which alone averages "
            "them. Put models that share parameters in one module, and wrap that."
        )

    # Under torch.compile(wrapper), the module's hooks then run outside the graph.
    @partial(_torch.never_compiled, callees_too=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        hook_is_due = self._before_forward()
        if self.device_ids:
            inputs, kwargs = _torch.to_device_as_ddp_does(self, inputs, kwargs)
        outputs = self.module(*inputs, **kwargs)
        if hook_is_due:
            self._run_buffer_hook()
        return outputs

    @_torch.never_compiled
    def _before_forward(self) -> bool:
        """Returns whether a buffer hook must follow the forward."""
        trains = torch.is_grad_enabled()
        attached = self._reducer is not None and self._reducer.attached
        if not (attached or (trains and any(p.requires_grad for p in self.module.parameters()))):
            return False  # a copy, such as a moving average, may be evaluated on one rank
        reducer = self.reducer
        if trains:
            reducer.decide_in_forward()
            self._check_once()
        if _torch.backward_id() != -1:  # activations are being recomputed
            return False
        syncs, hook = self.will_sync_module_buffers(), self._buffer_hook
        self.require_forward_param_sync = trains and reducer.require_backward_grad_sync
        if syncs and hook is None:
            reducer.share_buffers()
        elif syncs and self._hook_comes_first:
            self._run_buffer_hook()
        return syncs and hook is not None and not self._hook_comes_first

    def _check_once(self) -> None:
        """At the first forward, which is when torch's class would take such optimizers over."""
        if not self._checked and any(map(_torch.steps_in_backward, self.module.parameters())):
            _refuse(
                "An optimizer in backward", "Step it after backward, or it would use unaveraged gradients."
            )
        self._checked = True

    @_torch.never_compiled
    def _run_buffer_hook(self) -> None:
        self._find_buffers()
        with torch.no_grad(), _torch.unseen_by_autograd(self.modules_buffers):
            torch.futures.wait_all(self._buffer_hook(self.named_module_buffers) or [])

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if self._buffer_hook is not None:
            _refuse("A buffer hook inside Join", "Remove the hook, or give all ranks equally many batches.")
        return self.reducer.join_hook(self, self._after_join, **kwargs)

    def _after_join(self, last: int) -> None:
        self._authoritative_rank = last
        if self.forward_sync_buffers:
            self.reducer.share_buffers(last)

    def _find_buffers(self) -> None:
        self.named_module_buffers = replicated_buffers(self.module)
        self.modules_buffers = list(self.named_module_buffers.values())

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def will_sync_module_buffers(self) -> bool:
        return self.require_forward_param_sync and self.forward_sync_buffers and bool(self.modules_buffers)

    def detach(self) -> nn.Module:
        """Return the module as it was before wrapping. With sharded weights, every rank must call it."""
        if self._reducer is not None:
            self._reducer.detach()
        self._reducer = None
        return self.module

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "device_mesh"}
        return state | {"_reducer": None, "process_group": _GroupOfCopy(self.process_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        group = state["process_group"]
        nn.Module.__setstate__(
            self, state | {"process_group": group.group if group else _torch.default_group()}
        )

    # torch's private methods that programs and frameworks call

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _remove_autograd_hooks(self) -> None:
        self.detach()

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

        compresses = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        self.register_comm_hook(
            self.process_group, hooks.fp16_compress_hook if compresses else hooks.allreduce_hook
        )

    def _register_buffer_comm_hook(self, state: Any, hook: Any, comm_hook_location: Any = None) -> None:
        self._buffer_hook = partial(hook, state)
        self._hook_comes_first = getattr(comm_hook_location, "name", None) == "PRE_FORWARD"

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("_register_fused_optim", "Step an optimizer after backward.")

    def _update_process_group(self, new_process_group: Any) -> NoReturn:
        _refuse("_update_process_group", "Wrap the module again, with that process_group.")

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning asks for it. `stats()` has the timings."""
        control, joined = self.reducer.control, "_authoritative_rank" in vars(self)
        known = {"module_name": type(self.module).__name__, "world_size": control.size, "rank": control.rank}
        return known | {"bucket_cap_bytes": self.bucket_bytes_cap, "join_uneven_inputs": int(joined)}


def _refuse(what: str, remedy: str) -> NoReturn:
    raise UsageError(f"{what} needs torch's own reducer. {remedy}")


def _ids(module: nn.Module) -> set[int]:
    return {id(leaf(parameter)) for parameter in averaged_parameters(module).values()}


def _make_way(module: nn.Module) -> None:
    """An earlier DDP finds out at its next forward whether it can go on. Other wrappers would not."""
    for reducer in reducers_holding(_ids(module)):
        if reducer in _users:
            reducer.detach()


def _drop_if_unused(reducer: Reducer) -> None:
    if not list(_users.get(reducer, ())):
        reducer.drop()


class _GroupOfCopy:
    """A copy keeps the group. A pickle can only mean the default one."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "_GroupOfCopy":
        return self

    def __reduce__(self) -> Any:
        if self.group not in (None, _torch.default_group()):
            raise UsageError("A DDP can be pickled only on the default process group. Pickle its .module.")
        return bool, ()
