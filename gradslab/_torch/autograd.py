"""The running backward, hooks on parameters, and modes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn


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


def intercept_operators(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which this thread's operators are handed to `run`, below autograd."""

    class Interceptor(torch.utils._python_dispatch.TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which spares importing it

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(operator, args, kwargs or {})

    return Interceptor()


def steps_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def profiler_running() -> bool:
    return torch.autograd._profiler_enabled()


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


def cast_from(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The tensor that it is a view of, and the leaf of which that is an unedited cast, if it is one."""
    base = tensor if tensor._base is None else tensor._base
    if base._version:
        return base, None
    if type(node := base.grad_fn).__name__ == "ToCopyBackward0":
        return base, getattr(node.next_functions[0][0], "variable", None)  # type: ignore[union-attr]
    return base, vars(base).get("cast_from")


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
