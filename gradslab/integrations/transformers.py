"""Transformers: `use_gradslab(trainer)` before `train`."""

from typing import Any, TypeVar

from gradslab import UsageError
from gradslab.integrations import accelerate
from gradslab.optional import require

TrainerT = TypeVar("TrainerT")


def use_gradslab(trainer: TrainerT, **options: Any) -> TrainerT:
    """Have the Trainer average gradients with gradslab. `options` are LocalDDP's. Returns the trainer."""
    target: Any = trainer
    if not isinstance(trainer, require("transformers", "use_gradslab", "transformers accelerate").Trainer):
        raise UsageError(f"use_gradslab takes a transformers.Trainer, not a {type(trainer).__name__}.")
    accelerate.use_gradslab(target.accelerator, **options)
    create = type(target).create_accelerator_and_postprocess

    def create_again() -> None:
        """A search over batch sizes or hyperparameters makes a new Accelerator for each try."""
        create(target)
        accelerate.use_gradslab(target.accelerator, **options)

    target.create_accelerator_and_postprocess = create_again
    return trainer
