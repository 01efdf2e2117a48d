"""Loads a run's model and tokenizer in one process, for generation and export."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from gradslab.data import Tokenizer, build_tokenizer
from gradslab.errors import UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags, parse
from gradslab.trainer.config.resolve import resolve_tokenizer
from gradslab.trainer.config.schema import ComputeConfig
from gradslab.trainer.megatron.checkpoint import MegatronCheckpoint
from gradslab.trainer.model.gpt import GPT, build_model
from gradslab.trainer.record import read_checkpoint
from gradslab.trainer.stored import open_stored, record_of


@dataclass(frozen=True)
class Trained:
    model: GPT
    tokenizer: Tokenizer
    iteration: int
    dtype: str
    """The precision that it was trained in."""


def _notify(notice: str) -> None:
    print(f"notice: {notice}", file=sys.stderr)


def load_trained(
    flags: Flags,
    device: torch.device,
    dtype: Literal["fp32"] | None,
    accept: Callable[[ModelConfig], object] = id,
) -> Trained:
    """`dtype` None keeps the run's. `accept` may refuse the model before its weights are read."""
    if not flags.load:
        raise UsageError("Give the run's checkpoint folder with --load.")
    checkpoint = open_stored(flags.load, flags.ckpt_step, None, _notify)
    if checkpoint is None:
        raise UsageError(
            f"--load {flags.load} has no checkpoint. Give the folder that the run had as --save."
        )
    # These commands have no model flags. What Megatron did not save had its default.
    stated = replace(parse([]), given=flags.given)
    if isinstance(checkpoint, MegatronCheckpoint):
        checkpoint.check_describes_model(stated, _notify)
    record = record_of(checkpoint, stated)
    config = ModelConfig.from_json(record["model"])
    accept(config)
    tokenizer = build_tokenizer(resolve_tokenizer(flags, record["tokenizer"]))
    if tokenizer.vocab_size > config.padded_vocab_size:
        raise UsageError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model has {config.padded_vocab_size}"
            " embedding rows. Give the tokenizer that it was trained with."
        )
    if isinstance(checkpoint, MegatronCheckpoint):
        config = replace(config, vocab_size=tokenizer.vocab_size)
    model = build_model(config, ComputeConfig(dtype or record["dtype"]), device)
    if isinstance(checkpoint, MegatronCheckpoint):
        checkpoint.load_weights(model)
    else:
        read_checkpoint(str(checkpoint.path), model, load_rng=False)
    return Trained(model.eval(), tokenizer, checkpoint.iteration, record["dtype"])
