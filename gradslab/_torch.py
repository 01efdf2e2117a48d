"""Every private or version-dependent torch call of the library. None may fail at import."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])
DEFAULT_TIMEOUT = timedelta(minutes=30)
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward ends. If that raises, it is dropped uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """The running backward's id, or -1 outside any."""
    return torch._C._current_graph_task_id()


def enclosing_node() -> Any:
    """In an end-of-backward callback: the node of an outer backward that started this one, if any."""
    return torch._C._current_autograd_node()


def backward_fills_every_grad() -> bool:
    """While a node runs: False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def backward_will_reach(parameter: torch.Tensor) -> bool:
    with torch.enable_grad(), without_subclass_hooks():
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)


def backward_accumulates() -> bool:
    """In a parameter's hook: False under `autograd.grad`, which leaves `.grad` alone."""
    try:
        return torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # torch's answer for the inputs of autograd.grad
        return False


def has_other_accumulate_hooks(parameter: torch.Tensor) -> bool:
    return len(parameter._post_accumulate_grad_hooks) > 1  # type: ignore[arg-type]


def gradient_hook_counts(parameter: torch.Tensor) -> tuple[int, int]:
    """How many hooks run before, and after, a gradient is accumulated."""
    return len(parameter._backward_hooks or ()), len(parameter._post_accumulate_grad_hooks or ())


def plain_autograd() -> bool:
    """Whether operations run as written: no tracing, function transform or forward mode."""
    return not (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


def never_compiled(function: F, callees_too: bool = True) -> F:
    """Keep Dynamo from compiling a function that eager code calls, such as a hook."""
    try:
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    except (AttributeError, TypeError):
        # The public way imports Dynamo, costs time in each call, and breaks a graph that calls it.
        return torch.compiler.disable(function, recursive=callees_too)
    return function


def compiler_is_tracing() -> bool:
    """For code that the compiler runs, rather than traces."""
    return torch._guards.CompileContext.try_get() is not None


def cut_compiled_graphs(bucket_bytes: int) -> Callable[[], None]:
    """Have Dynamo end a graph after that many bytes of parameters, as under torch's DDP. Returns the undo."""
    ddp: Any = nn.parallel.DistributedDataParallel
    if "torch._dynamo" not in sys.modules or (found := _careful_splitter()) is None:
        return lambda: None
    home, splitter = found
    before = ddp._active_ddp_module, home.DDPOptimizer
    cap = max(bucket_bytes, 1 << 20)  # Dynamo takes no less
    active = SimpleNamespace(bucket_bytes_cap=cap, outer=before[0])
    ddp._active_ddp_module, home.DDPOptimizer = active, splitter

    def undo() -> None:
        ddp._active_ddp_module, home.DDPOptimizer = before

    return undo


@cache
def _careful_splitter() -> tuple[Any, type] | None:
    try:
        home = import_module("torch._dynamo.backends.distributed")
        stock, _ = home.DDPOptimizer, nn.parallel.DistributedDataParallel._active_ddp_module
    except (ImportError, AttributeError):
        return None

    def compile_fn(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compile_graph = (
            partial(stock.compile_fn, self) if _can_be_cut(graph.graph) else self.backend_compile_fn
        )
        return compile_graph(graph, *args, **kwargs)

    return home, type(stock.__name__, (stock,), {"compile_fn": compile_fn})


def _can_be_cut(graph: torch.fx.Graph) -> bool:
    """Dynamo's splitter fails when a dynamic shape crosses a cut, or a view and a write to its memory do."""
    values = {node: node.meta.get("example_value") for node in graph.nodes}
    if any(isinstance(value, torch.SymInt | torch.SymFloat) for value in values.values()):
        return False
    tensors = list(tensors_in(list(values.values())))
    dynamic = any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape)
    bases = (t._base for t in tensors if t._base is not None and not isinstance(t._base, nn.Parameter))
    return not (dynamic or any(base._version for base in bases))


def call_before_compiling(callback: Callable[..., Any]) -> bool:
    """Whether that could be arranged. It lasts until `torch.compiler.reset()`, and may be asked again."""
    try:
        callbacks = import_module("torch._dynamo").callback_handler.start_callbacks
    except AttributeError:
        return False
    if callback not in callbacks:
        callbacks.append(callback)
    return True


def is_compiled(module: nn.Module) -> bool:
    """By any of torch.compile(module), module.compile() and a compiled `forward`."""
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or hasattr(module.forward, "_torchdynamo_orig_callable") or is_compiled_wrapper(module)


def is_compiled_wrapper(module: nn.Module) -> bool:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)


def plain_name(name: str) -> str:
    """A parameter's name without the parts that compiling or wrapping a block adds."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def wrapped_by(wrapper: nn.Module) -> nn.Module:
    return getattr(wrapper, "_orig_mod" if is_compiled_wrapper(wrapper) else "module")


def member_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of a module's own parameters and children."""
    return module._parameters, module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dictionaries of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange data and device. Each object keeps its class and attributes, and the first its hooks."""
    torch._C._swap_tensor_impl(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)


def intercept_operators(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which this thread's operators are handed to `run`, below autograd."""

    class Interceptor(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which spares importing it

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(operator, args, kwargs or {})

    return Interceptor()


def state_loaders(module: nn.Module) -> list[Callable[..., Any]]:
    """The functions that see a state dict before its tensors are copied into this module."""
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    return [module.load_state_dict, module._load_from_state_dict, *hooks]


def persistent_buffer_names(module: nn.Module) -> list[str]:
    names = module._buffers.keys()  # TorchScript's table cannot be iterated
    return [name for name in names if name not in module._non_persistent_buffers_set]


def enclosing_ddp() -> nn.Module | None:
    """The instance of torch's own DDP whose forward is running."""
    active = getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    while isinstance(active, SimpleNamespace):  # see `cut_compiled_graphs`
        active = active.outer
    return active


def names_that_ddp_ignores(module: nn.Module) -> Iterable[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The very object, where `to_local()` would give a view."""
    return dtensor._local_tensor


def dtensor_over(local: torch.Tensor, like: Any) -> torch.Tensor:
    """With `like`'s mesh, shape and placements, and `local` itself as its local tensor."""
    spec = like._spec
    if local.dtype != like.dtype:
        spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    return type(like)(local, spec, requires_grad=False)


def steps_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def tensors_in(value: Any) -> Iterable[torch.Tensor]:
    leaves = (value,) if isinstance(value, torch.Tensor) else torch.utils._pytree.tree_leaves(value)
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def move_tensors(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def to_device_as_ddp_does(ddp: Any, inputs: Any, keywords: Any) -> tuple[Any, Any]:
    """It also looks into dataclasses and packed sequences, and copies on a side stream."""
    moved_inputs, moved_keywords = ddp.to_kwargs(inputs, keywords, ddp.device_ids[0])
    return (moved_inputs[0], moved_keywords[0]) if moved_inputs else (inputs, keywords)


def profiler_running() -> bool:
    return torch.autograd._profiler_enabled()


def write_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place operation on the tensor or any of its views."""
    return tensor._version


def unseen_by_autograd(tensors: Sequence[torch.Tensor]) -> Any:
    """A context in which writes to them do not count."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def total_write_count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(attrgetter("_version"), tensors))


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Give a slice of another storage a copy of its bytes, which all its tensors follow, if torch can."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(former := storage.clone())
    vars(storage)["former"] = former  # a NumPy array may still point there
    return True


def without_subclass_hooks() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def outside_modes() -> Iterator[None]:
    """Operations that no graph, autocast or dispatch mode sees, on tensors that any code may use."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C._DisableTorchDispatch(),
    ):
        yield


@contextmanager
def raw_tensors() -> Iterator[None]:
    """As `outside_modes`, and no subclass sees them either."""
    with outside_modes(), torch._C.DisableTorchFunction():
        yield


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage, offset, shape, strides and type say all about its values."""
    special = tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and torch._C._has_storage(tensor)


def cast_from(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The tensor that it is a view of, and the leaf of which that is an unedited cast, if it is one."""
    base = tensor if tensor._base is None else tensor._base
    if base._version:
        return base, None
    if type(node := base.grad_fn).__name__ == "ToCopyBackward0":
        return base, getattr(node.next_functions[0][0], "variable", None)  # type: ignore[union-attr]
    return base, vars(base).get("cast_from")


def end_compiled_graph() -> None:
    """In code that Dynamo is tracing: have the call that led here run as written."""
    torch._dynamo.graph_break(msg="gradslab gathers sharded weights here. Compile each block by itself.")


def modules_being_called() -> list[nn.Module]:
    """On this thread, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is nn.Module._call_impl.__code__]


_CHECKPOINT = "torch.distributed.checkpoint"
_GO_BETWEENS = ("gradslab.", "torch.nn.", "torch._tensor", "torch._dynamo.")


def _caller() -> str:
    """The module whose code has called gradslab's, directly or through a tensor's or a module's methods."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith(_GO_BETWEENS)), "")


def _checkpoint_frame(module: str, function: str) -> Any:
    """torch.distributed.checkpoint hands a model or an optimizer none of its options, and has no hooks."""
    if _CHECKPOINT not in sys.modules:
        return None
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == function)
    return next((frame for frame in frames if frame.f_globals["__name__"] == f"{_CHECKPOINT}.{module}"), None)


def checkpoint_options(function: str) -> Any:
    """The StateDictOptions of a running "get_optim", "load_model" or the like; else None."""
    frame = _checkpoint_frame("state_dict", f"_{function}_state_dict")
    return frame and frame.f_locals["info"]


def checkpoint_optimizers() -> tuple[torch.optim.Optimizer, ...]:
    """Those given to a `get_state_dict` or the like, while it looks through the model's names."""
    frame = _checkpoint_frame("state_dict", "_verify_options")
    return frame.f_locals["optims"] if frame else ()


def on_checkpoint_naming(module: nn.Module, hook: Callable[[], dict[str, str]]) -> Callable[[], None]:
    """Has torch call `hook` as it does that, unless the module has a hook of its own. Returns the undoing."""
    if not hasattr(type(module), "_fqn_modifiers"):
        vars(module)["_fqn_modifiers"] = hook

    def remove() -> None:
        if vars(module).get("_fqn_modifiers") is hook:
            del vars(module)["_fqn_modifiers"]

    return remove


def optimizer_steps_running() -> int:
    """How many calls of an optimizer's `step` enclose this one."""
    frame, count = sys._getframe(), 0
    while frame := frame.f_back:  # type: ignore[assignment]
        count += frame.f_code.co_name == "wrapper" and frame.f_globals["__name__"] == "torch.optim.optimizer"
    return count


def checkpoint_is_priming() -> bool:
    """Whether this step, on zeros and at a rate of zero, is only to give the optimizer its state."""
    return _checkpoint_frame("state_dict", "_init_optim_state") is not None


def prime_for_checkpoint(optimizer: torch.optim.Optimizer) -> None:
    """If `load` was given the optimizer itself, do as `get_state_dict` does: it fills only what exists."""
    frame = _checkpoint_frame("state_dict_loader", "load")
    if frame is not None and frame.f_locals.get("elem") is optimizer:
        import_module(f"{_CHECKPOINT}.state_dict")._init_optim_state(optimizer)


def checkpoint_is_planning() -> bool:
    return _caller() == f"{_CHECKPOINT}.default_planner"


def checkpoint_is_staging() -> bool:
    return _caller() in (f"{_CHECKPOINT}._state_dict_stager", "torch.distributed._state_dict_utils")


def checkpoint_is_sending() -> bool:
    """To the process that writes an asynchronous save."""
    return _checkpoint_frame("_async_process_executor", "save") is not None


class NamedAsItsModule(nn.Module):
    """Gives a wrapper's parameters their plain names in `get_state_dict`, which knows only torch's DDP."""

    module: nn.Module

    def module_to_name(self) -> nn.Module | None:
        if torch.compiler.is_compiling() or _caller() != f"{_CHECKPOINT}.state_dict":
            return None
        return wrapped_by(self.module) if is_compiled_wrapper(self.module) else self.module

    def _fqn_modifiers(self) -> dict[str, str]:
        """The child that has each name."""
        inner = self.module_to_name()
        tables = () if inner is None else (inner._modules, inner._parameters, inner._buffers)
        return dict.fromkeys(["_extra_state", *(name for table in tables for name in table)], "module")

    def named_children(self) -> Any:
        inner = self.module_to_name()
        return super().named_children() if inner is None else iter([("module", inner)])

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if (inner := self.module_to_name()) is None:
            return super().named_modules(*args, **kwargs)
        return inner.named_modules(*args, **kwargs)


def default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def process_groups() -> list[dist.ProcessGroup]:
    """All that this rank belongs to."""
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []


def store_from_environment(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """As `init_process_group` finds it. torch_npu_run patches this name, not `dist.rendezvous`."""
    return next(dist.distributed_c10d.rendezvous("env://", rank, size, timeout=timeout))[0]


def abort_process_groups() -> None:
    """Like `destroy_process_group`, without finishing their work or waiting for other ranks."""
    getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)()


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return DEFAULT_TIMEOUT


def collectives_started(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def collectives_started_anywhere() -> int | None:
    """Over all process groups; None if a back end does not count them."""
    try:
        return sum(map(collectives_started, dist.distributed_c10d._world.pg_map))
    except (AttributeError, RuntimeError):
        return None


def new_gloo(group: dist.ProcessGroup, name: str, timeout: timedelta) -> Any:
    """gloo connections among `group`'s ranks. Unlike `new_group`, other ranks need not take part."""
    store = dist.PrefixStore(f"gradslab/{name}", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def reduce_scatter(output: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, whole, group=group, async_op=True)


def all_gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup | None) -> Any:
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(whole, part, group=group, async_op=True)


def join_settings(joinable: Any) -> tuple[bool, bool]:
    """Whether a Join context is enabled for `joinable`, and whether it is the first in the context."""
    return joinable._join_config.enable, joinable._join_config.is_first_joinable


def runs_on_the_cpu_instead(operator: str, device: torch.device) -> bool:
    """Whether a back end has kernels, but not this one. torch_npu then copies to the CPU and back."""
    key = torch._C._dispatch_key_for_device(device.type)

    def has_kernel(name: str) -> bool:
        try:
            return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
        except RuntimeError:  # no such operator
            return False

    return hasattr(torch, operator) and has_kernel("mm") and not has_kernel(operator)


def state_dict_hooks(optimizer: torch.optim.Optimizer, loading: bool) -> tuple[list[Any], list[Any]]:
    """Those that run before, and after, `load_state_dict` or else `state_dict`."""
    name = "_optimizer_load_state_dict" if loading else "_optimizer_state_dict"
    before, after = (list(getattr(optimizer, f"{name}_{when}_hooks").values()) for when in ("pre", "post"))
    return before, after


GRAD_SCALER_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""The operation that a GradScaler applies to gradients, a flag and the inverse of its scale."""


def takes_loss_scale(optimizer: object) -> bool:
    """Whether a GradScaler hands it `grad_scale` and `found_inf`, and so does not wait for the device."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def set_takes_loss_scale(optimizer: Any, takes: bool) -> None:
    optimizer._step_supports_amp_scaling = takes


SET_BY_SCHEDULERS = {"step", "_opt_called"}
"""Among an optimizer's attributes."""


def hand_over_hooks(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Their handles go on working. A scheduler of `old` does not warn that `old` has not stepped."""
    for name in [name for name in vars(old) if name.startswith("_optimizer_") and name.endswith("_hooks")]:
        hooks = getattr(old, name)
        setattr(old, name, getattr(new, name))
        setattr(new, name, hooks)
    old._opt_called = True  # type: ignore[attr-defined]


def is_pointwise(name: str) -> bool:
    """Whether the operator of that name computes each element from the same element of its operands."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = () if packet is None else packet.overloads()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def on_loader_failure(react: Callable[[], None]) -> Callable[[], None]:
    """Call `react` when a DataLoader cannot get a batch from its workers. Returns the undo."""
    iterator: Any = getattr(torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter", None)
    if (fetch := getattr(iterator, "_try_get_data", None)) is None:
        return lambda: None

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return fetch(*args, **kwargs)
        except Exception:
            react()
            raise

    iterator._try_get_data = watched
    return lambda: setattr(iterator, "_try_get_data", fetch)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_each(tensors: Sequence[torch.Tensor]) -> None:
    if filled := [tensor for tensor in tensors if tensor.numel()]:
        torch._foreach_zero_(filled)


def _by_dtype(tensors: Sequence[torch.Tensor]) -> dict[torch.dtype, list[torch.Tensor]]:
    groups: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.dtype, []).append(tensor)
    return groups


def multiply_each(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """By a 0-dim tensor on their device, in one launch for each type of 32 bits or more."""
    if factor.is_cpu:
        for tensor in tensors if (number := factor.item()) != 1 else ():
            tensor.mul_(number)
        return
    for dtype, alike in _by_dtype(tensors).items():
        if dtype.itemsize >= 4:
            torch._foreach_mul_(alike, factor.to(dtype))
            continue
        for tensor in alike:  # a factor with no dimension would be rounded to 16 bits, perhaps to zero
            torch.atleast_1d(tensor).mul_(factor.view(1))


def norm_of_each(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """In fp32 or wider, in one launch for each type, and so in no particular order."""
    norms: list[torch.Tensor] = []
    for dtype, alike in _by_dtype(tensors).items():
        norms += torch._foreach_norm(alike, order, dtype=torch.float32 if dtype.itemsize < 4 else None)
    return norms


def unset_grad_dtype(parameter: nn.Parameter) -> None:
    """Make `grad_dtype` follow the parameter's type again.

    Assigning the type would pin it, so that gradients stayed 16-bit after `module.float()`. Only a new
    tensor has it unset. Where one cannot be swapped in, None stays, which gives the same gradients.
    """
    if type(parameter) is nn.Parameter and gradient_hook_counts(parameter) == (0, 0):
        fresh = nn.Parameter(parameter.data, parameter.requires_grad)
        fresh.__dict__.update(parameter.__dict__)
        fresh.grad = parameter.grad
        if parameter._use_count() == 1:  # type: ignore[attr-defined]
            with suppress(RuntimeError):
                torch.utils.swap_tensors(parameter, fresh)
