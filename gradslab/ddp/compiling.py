"""A compiled graph's gradients all arrive when it ends, so a model that is compiled whole is cut in parts.

`torch._dynamo.config.optimize_ddp = False` turns that off. Graphs with dynamic shapes or in-place edits of
views are not cut, nor is a compiled function that calls the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradslab import _torch
from gradslab.ddp.hooks import ModuleHook


def cut_graphs_at_buckets(module: nn.Module, bucket_bytes: int) -> Callable[[], None]:
    """For whatever is compiled during the module's forward. Returns the function that undoes it."""
    inner = _torch.wrapped_by(module) if _torch.is_compiled_wrapper(module) else module
    blocks = (block for child in inner.children() for block in child.modules())
    if isinstance(module, torch.jit.ScriptModule) or any(map(_torch.is_compiled, blocks)):
        return lambda: None  # its graphs are in parts already
    entered: list[Callable[[], None]] = []

    def enter(*ignored: Any) -> None:
        if not torch.compiler.is_compiling():
            entered.append(_torch.cut_compiled_graphs(bucket_bytes))

    def leave(*ignored: Any) -> None:
        if not torch.compiler.is_compiling() and entered:
            entered.pop()()

    handles = (
        module.register_forward_pre_hook(ModuleHook(enter)),
        module.register_forward_hook(ModuleHook(leave), always_call=True),
    )

    def undo() -> None:
        for handle in handles:
            handle.remove()

    return undo
