"""Transformers: `use_gradslab(trainer)` before `train`."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import nn

from gradslab import UsageError
from gradslab.ddp.handle import reducer_of
from gradslab.integrations.accelerate import adapt
from gradslab.integrations.common import resolve_sharding
from gradslab.integrations.prepared_optimizers import whole_states
from gradslab.optional import require

TrainerT = TypeVar("TrainerT")


def use_gradslab(trainer: TrainerT, *, shard: bool | str | None = None, **options: Any) -> TrainerT:
    """Have the Trainer average gradients with gradslab. Returns the trainer.

    `shard` is True to shard the optimizer's state, or a sharding strategy. `options` are LocalDDP's.
    """
    target: Any = trainer
    if not isinstance(trainer, require("transformers", "use_gradslab", "transformers accelerate").Trainer):
        raise UsageError(f"use_gradslab takes a transformers.Trainer, not a {type(trainer).__name__}.")
    shards, options = resolve_sharding(shard, options)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise UsageError(
            "gradslab replaces plain DDP, and Transformers has distributed this model itself. Load it "
            "without a distributed_config or tp_plan."
        )

    def create_again(stock: Callable[[], None], trainer: Any) -> None:
        """A search over hyperparameters makes a new Accelerator for each try."""
        stock()
        adapt(trainer.accelerator, shards, options, trainer)

    if adapt(target.accelerator, shards, options, trainer):
        _surround(trainer, "create_accelerator_and_postprocess", create_again)
        _surround(trainer, "train", _train)
        _surround(trainer, "_save", _save_weights)
        _surround(trainer, "_save_optimizer_and_scheduler", _save_optimizer)
        _surround(trainer, "_tune_save_checkpoint", _save_optimizer)
    return trainer


def _surround(trainer: Any, name: str, method: Callable[..., Any]) -> None:
    """On this one object. `method` gets the stock one and the trainer, and then the arguments."""
    if hasattr(type(trainer), name):
        stock = getattr(type(trainer), name).__get__(trainer)
        setattr(trainer, name, update_wrapper(partial(method, stock, trainer), stock))


def _train(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.model_wrapped = trainer.model  # a compiled one would not be prepared again
    return stock(*args, **kwargs)


def _save_optimizer(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = [trainer.optimizer] if hasattr(trainer.optimizer, "optimizer") else []
    with whole_states(prepared, everywhere=trainer.args.save_on_each_node):
        return stock(*args, **kwargs)


def _save_weights(
    stock: Callable[..., Any], trainer: Any, output_dir: str | None = None, state_dict: Any = None
) -> Any:
    reducer = reducer_of(trainer.model)
    if state_dict is None and reducer is not None and reducer.options.shards_weights:
        state_dict = _gathered(trainer.model, keep=trainer.args.should_save)
    return stock(output_dir) if state_dict is None else stock(output_dir, state_dict=state_dict)


def _gathered(model: nn.Module, keep: bool) -> dict[str, Any]:
    """All ranks read each weight in turn, so that no device holds the whole model. Tied ones stay tied."""
    state = model.state_dict(keep_vars=True)
    copies: dict[int, torch.Tensor] = {}
    for tensor in {id(each): each for each in state.values() if torch.is_tensor(each)}.values():
        whole = tensor.detach()
        if keep:
            copies[id(tensor)] = whole.to("cpu", copy=True)
    return {name: copies.get(id(value), value) for name, value in state.items()} if keep else {}
