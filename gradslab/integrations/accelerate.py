"""Accelerate: `use_gradslab(accelerator)` before `prepare`."""

from typing import Any, TypeVar

from torch import nn

from gradslab import UsageError, attach, unwrap_model
from gradslab.ddp.handle import reducer_of
from gradslab.optional import require

AcceleratorT = TypeVar("AcceleratorT")


def _options_of(handler: Any) -> dict[str, Any]:
    """What a DistributedDataParallelKwargs asks for. Its other settings make no difference here."""
    if handler is None:
        return {}
    hook = handler.comm_hook.value
    if hook not in ("no", "fp16", "bf16"):
        raise UsageError(
            f"The {hook} communication hook is torch DDP's. Remove it, and pass compression='int8'."
        )
    changed = {k: v for k, v in handler.to_kwargs().items() if k in ("bucket_cap_mb", "broadcast_buffers")}
    return {k: v for k, v in changed.items() if v is not None} | (
        {} if hook == "no" else {"compression": hook}
    )


def use_gradslab(accelerator: AcceleratorT, **options: Any) -> AcceleratorT:
    """Have `accelerator.prepare` attach gradslab to models instead of wrapping them in torch's DDP.

    `options` are LocalDDP's. Returns the accelerator.
    """
    target: Any = accelerator
    if not isinstance(accelerator, require("accelerate", "use_gradslab").Accelerator):
        raise UsageError(f"use_gradslab takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
    kind = target.distributed_type.value
    if kind == "NO":
        return accelerator
    if not kind.startswith("MULTI_"):
        raise UsageError(f"gradslab replaces plain DDP, and this run uses {kind}. Launch it without {kind}.")
    prepared = target._models  # noqa: SLF001 - Accelerate has no public list
    if any(unwrap_model(model) is not model for model in prepared if hasattr(model, "no_sync")):
        raise UsageError("A model is already wrapped in torch's DDP. Call use_gradslab before prepare().")

    def prepare_model(
        model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        # For evaluation, Accelerate does all that it would for training except to wrap the model.
        model = type(target).prepare_model(target, model, device_placement, evaluation_mode=True)
        trains = not evaluation_mode and any(parameter.requires_grad for parameter in model.parameters())
        if trains and reducer_of(model) is None:
            attach(model, **_options_of(target.ddp_handler) | options)
        return model

    target.prepare_model = prepare_model
    return accelerator
