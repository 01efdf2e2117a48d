"""What a module cannot be wrapped with, since no reduction could get it right."""

import torch
import torch.distributed as dist
from torch import nn

from gradslab import _torch
from gradslab.ddp.dtensors import LocalPart
from gradslab.ddp.mesh import TensorParallel
from gradslab.ddp.options import Options, TorchOptions
from gradslab.ddp.structure import ignored_names, rank_local_parameters, replicated_parameters, sparse_tables
from gradslab.errors import UsageError


def check_module(
    module: nn.Module, options: Options, group: dist.ProcessGroup | None, deferred: bool
) -> None:
    """A `deferred` model is about to leave the meta device."""
    wrappers = (child for child in module.modules() if isinstance(child, nn.parallel.DistributedDataParallel))
    if not all(isinstance(options, TorchOptions) and hasattr(each, "check_replicas") for each in wrappers):
        raise UsageError("The model is already wrapped in torch's DDP. Wrap unwrap_model(model) instead.")
    named = replicated_parameters(module)
    _check_tensors(named, deferred)
    _check_ignored(module, deferred)
    TensorParallel(named.values()).check(named, group)
    names, parameters = list(named), list(named.values())
    parts = [index for index, parameter in enumerate(parameters) if type(parameter) is LocalPart]
    tables = sparse_tables(module, parameters)
    if both := set(parts).intersection(tables):
        raise UsageError(
            f"Parameter {names[min(both)]} is a DTensor with sparse gradients. Use sparse=False."
        )
    if deferred and parts:
        raise UsageError(
            f"Parameter {names[parts[0]]} is a DTensor, in a model on the meta device. Call to_empty() and "
            "initialise the model before wrapping."
        )
    trained = [index for index in tables if parameters[index].requires_grad]
    if options.shards_weights and (whole := parts + trained):
        raise UsageError(
            f"Parameter {names[whole[0]]} {'is a DTensor' if parts else 'gets sparse gradients'}, so the "
            'weights cannot be sharded. Use sharding_strategy="optim_grads".'
        )


def _check_tensors(named: dict[str, nn.Parameter], deferred: bool) -> None:
    first: tuple[str, torch.device] | None = None
    for name, parameter in named.items():
        if nn.parameter.is_lazy(parameter) or (parameter.is_meta and not deferred):
            raise UsageError(
                f"Parameter {name} has no data yet. Run one forward (lazy modules) or load the weights "
                "(meta device) before wrapping. On the meta device, you may instead pass a sharding_strategy "
                "or initial_weights."
            )
        if parameter.layout != torch.strided or type(parameter.data) is not torch.Tensor:
            raise UsageError(
                f"Parameter {name} is not an ordinary dense tensor. Wrap an unsharded, dense model."
            )
        if getattr(parameter, "allreduce", True) is False:
            raise UsageError(
                f"Megatron has marked {name} as an expert's, and averaging would mix the experts. Put it on "
                "DDP's ignore list."
            )
        first = first or (name, parameter.device)
        if parameter.device != first[1] and not deferred:
            raise UsageError(
                f"Parameter {name} is on {parameter.device} and {first[0]} on {first[1]}. Put the whole "
                "model on this rank's device before wrapping."
            )


def _check_ignored(module: nn.Module, deferred: bool) -> None:
    ignored, first_names = ignored_names(module), dict[int, str]()
    for name, parameter in module.named_parameters(remove_duplicate=False) if ignored else ():
        first = first_names.setdefault(id(parameter), name := _torch.plain_name(name))
        if (first in ignored) != (name in ignored):
            raise UsageError(
                f"{name} is tied to {first}, and only one of them is on DDP's ignore list. List both, or "
                "neither."
            )
    if deferred and (name := next((n for n, p in rank_local_parameters(module).items() if p.is_meta), "")):
        raise UsageError(
            f"Parameter {name} is each rank's own, and is on the meta device, where all ranks would get the "
            "same values. Build it on a real device."
        )
