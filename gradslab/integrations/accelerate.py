"""Accelerate: `use_gradslab(accelerator)` before `prepare`."""

from typing import Any, TypeVar

from torch import nn

from gradslab import UsageError
from gradslab.ddp.handle import reducer_of
from gradslab.integrations.accelerator_methods import AcceleratorMethods
from gradslab.integrations.common import resolve_sharding
from gradslab.integrations.preparation import PREPARED, Preparation, members
from gradslab.optional import require

AcceleratorT = TypeVar("AcceleratorT")


def use_gradslab(
    accelerator: AcceleratorT, *, shard: bool | str | None = None, **options: Any
) -> AcceleratorT:
    """Have `accelerator.prepare` attach gradslab to models instead of wrapping them in torch's DDP.

    `shard` is True to shard the prepared optimizers' state, or a sharding strategy. `options` are LocalDDP's.
    Returns the accelerator.
    """
    if not isinstance(accelerator, require("accelerate", "use_gradslab").Accelerator):
        raise UsageError(f"use_gradslab takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    adapt(accelerator, *resolve_sharding(shard, options))
    return accelerator


def adapt(accelerator: Any, shards: bool, options: dict[str, Any], trainer: Any = None) -> bool:
    """Returns whether there are ranks to train with. `trainer` is the accelerator's owner, if it has one."""
    kind = accelerator.distributed_type.value
    if kind == "NO":
        return False
    if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        kind = "a parallelism_config"
    if not kind.startswith("MULTI_"):
        raise UsageError(f"gradslab replaces plain DDP, and this run uses {kind}. Launch it without {kind}.")
    if "prepare_model" not in vars(accelerator) and any(
        map(_is_in_torch_ddp, members(accelerator, "models"))
    ):
        raise UsageError("A model is already wrapped in torch's DDP. Call use_gradslab before prepare().")
    # A Trainer prepares its model again for each train().
    preparation = Preparation(accelerator, shards, options, lambda: trainer is None or trainer.is_in_train)
    step = None if trainer is None else lambda: trainer.state.global_step + 1
    AcceleratorMethods(accelerator, preparation, step).install()
    return True


def _is_in_torch_ddp(model: nn.Module) -> bool:
    """Accelerate lists the module itself, but marks the wrapper that it returns."""
    return not getattr(model, PREPARED, False) or (
        isinstance(model, nn.parallel.DistributedDataParallel) and reducer_of(model) is None
    )
