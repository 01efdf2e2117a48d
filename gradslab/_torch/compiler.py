"""torch.compile and Dynamo."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

from gradslab._torch.tensors import tensors_in

F = TypeVar("F", bound=Callable[..., Any])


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


def end_compiled_graph() -> None:
    """In code that Dynamo is tracing: have the call that led here run as written."""
    torch._dynamo.graph_break(msg="gradslab gathers sharded weights here. Compile each block by itself.")
