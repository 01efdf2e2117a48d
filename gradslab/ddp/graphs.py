"""`backward(create_graph=True)`, as torch's DDP treats it: the values are the mean, the graph this rank's."""

import warnings
from typing import Any

import torch

from gradslab.ddp.dtensors import leaf
from gradslab.ddp.store import GradStore


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return mean.clone()  # a later graph may save it, and the next backward overwrites the buffer

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], None


def refusal(store: GradStore, index: int) -> str | None:
    parameter = store.parameters[index]
    if not (store.sharded or leaf(parameter) is not parameter or index in store.sparse):
        return None
    return (
        f"backward(create_graph=True) reached parameter {store.names[index]}, whose gradient is sharded or "
        "sparse and cannot carry a graph. Use torch.autograd.grad(..., create_graph=True) for the inner "
        "gradient, then a plain backward()."
    )


def attach(store: GradStore, graphs: dict[int, torch.Tensor], ranks: int) -> None:
    """At the end of backward. `graphs` holds the gradients as autograd made them."""
    if ranks > 1:
        warnings.warn(
            "After backward(create_graph=True), .grad holds the ranks' mean but this rank's graph. A further "
            "backward() is averaged; what torch.autograd.grad() takes from it is not.",
            stacklevel=1,
        )
    with torch.enable_grad():
        for index, own in graphs.items():
            if (mean := store.parameters[index].grad) is not None:
                store.show_copy(index, _WithValues.apply(own, mean.detach()))
