"""Reads the arguments of torch's DistributedDataParallel, by the signature of the torch that is installed."""

import inspect
import warnings
from dataclasses import fields
from typing import Any

from torch import nn

from gradslab.ddp.options import Options, TorchOptions
from gradslab.errors import UsageError

_TORCH = inspect.signature(nn.parallel.DistributedDataParallel.__init__).parameters
_OWN = {field.name: field.default for field in fields(Options) if field.name not in _TORCH}
_LATER = {"forward_sync_buffers": None, "bucket_cap_mb_list": None, "batched_grad_copy": False}
"""Keywords that not every supported torch has."""
_UNDERSTOOD = {
    *("self", "module", "device_ids", "output_device", "dim", "process_group", "device_mesh", "init_sync"),
    *("broadcast_buffers", "bucket_cap_mb", "static_graph", "gradient_as_bucket_view", *_LATER),
    # These change only how torch's own reducer gets its result.
    *("find_unused_parameters", "check_reduction", "skip_all_reduce_unused_params"),
    *("delay_all_reduce_named_params", "param_to_hook_all_reduce"),
}
_REMEDIES = {
    "mixed_precision": "Use torch.autocast, or 16-bit weights with a gradslab.DistributedOptimizer.",
}

SIGNATURE = inspect.Signature(
    [
        *_TORCH.values(),
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (_LATER | _OWN | {"initial_weights": None}).items()
            if name not in _TORCH
        ),
    ]
)


def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every argument by its name. Raises for one that would change the result and is not honoured."""
    bound = SIGNATURE.bind(None, *args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    for name in sorted(_TORCH.keys() - _UNDERSTOOD):
        if given[name] != _TORCH[name].default:
            remedy = _REMEDIES.get(name, "Leave it out, or use torch's class.")
            raise UsageError(f"gradslab.DDP does not support {name}. {remedy}")
    ids = given["device_ids"]
    if ids is not None and (not isinstance(ids, list | tuple) or len(ids) > 1):
        raise UsageError(f"device_ids is {ids!r}. Give a list with this rank's one device, or None.")
    if given["broadcast_buffers"] is not None and "forward_sync_buffers" in _TORCH:
        warnings.warn(
            "torch has deprecated broadcast_buffers for forward_sync_buffers.", FutureWarning, stacklevel=3
        )
    return given


def forward_syncs_buffers(given: dict[str, Any]) -> bool:
    choices = given["forward_sync_buffers"], given["broadcast_buffers"], True
    return bool(next(choice for choice in choices if choice is not None))


def options_of(given: dict[str, Any]) -> TorchOptions:
    return TorchOptions(
        **{name: given[name] for name in _OWN},
        bucket_cap_mb=max(given["bucket_cap_mb_list"] or (), default=given["bucket_cap_mb"]) or None,
        static_graph=bool(given["static_graph"]),
        broadcast_buffers=False,  # the wrapper does that in forward
        init_sync=bool(given["init_sync"]),
        init_sync_buffers=given["forward_sync_buffers"] is not None or forward_syncs_buffers(given),
        frees_kept_gradients=not given["gradient_as_bucket_view"],
    )
