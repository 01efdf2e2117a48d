"""What the trainer keeps in a checkpoint besides tensors."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

from gradslab import CheckpointWarning, LoadedCheckpoint, load_checkpoint
from gradslab.errors import CheckpointError
from gradslab.trainer.config.schema import TrainConfig

VERSION = 1


@dataclass
class Progress:
    iteration: int = 0
    consumed_samples: int = 0
    consumed_valid_samples: int = 0
    schedule_samples: int = 0
    """In successful updates: a skipped step consumes data, but does not advance the schedule."""
    lagged_samples: int = 0
    """Consumed before the last successful update."""

    def advance(self, batch_size: int) -> None:
        self.iteration += 1
        self.consumed_samples += batch_size

    def count_update(self, batch_size: int, consumed_before: int) -> None:
        """Called once it is known that an iteration's update was not skipped, which can be later."""
        self.schedule_samples += batch_size
        self.lagged_samples = consumed_before


def describe_run(config: TrainConfig, micro_batch_flag: int, command: str) -> dict[str, Any]:
    """The part of the record that stays the same throughout a run. `command` is a digest of its flags."""
    return {
        "trainer_version": VERSION,
        "command": command,
        "model": asdict(config.model),
        "dtype": config.compute.dtype,
        "tokenizer": asdict(config.tokenizer),
        "corpora": corpora_of(config),
        "readers": config.data.readers,
        "schedule": asdict(config.schedule),
        "optimizer": config.optimizer.optimizer,
        "grouping": grouping_of(config),
        "sharding_strategy": config.parallel.sharding_strategy,
        "ranks": config.batch.ranks,
        "micro_batch_flag": micro_batch_flag,
        "micro_batch_size": config.batch.micro_batch_size,
        "global_batch_size": config.batch.global_batch_size,
    }


def grouping_of(config: TrainConfig) -> dict[str, bool]:
    """The flags that put parameters into other groups of the optimizer, and whether the run has each."""
    options = config.optimizer
    return {
        "--decoupled-lr": options.decoupled_lr is not None,
        "--muon-no-split-qkv": options.optimizer == "muon" and not options.muon_split_qkv,
        "an AscendSpeed --dialect": config.decays_gains,
    }


def corpora_of(config: TrainConfig) -> str:
    return " ".join(config.data.sources[:6]) + " ..." * (len(config.data.sources) > 6)


def changes(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A phrase for each setting that differs."""
    return {
        key: f"{key} was {saved[key]} and is {value}" for key, value in now.items() if saved[key] != value
    }


def read_checkpoint(directory: str, *targets: Any, **options: Any) -> LoadedCheckpoint | None:
    """`load_checkpoint` without its warnings, for callers that print the result's notices."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        warnings.filterwarnings(
            "ignore", "To resume bit for bit"
        )  # The trainer passes the size where it can.
        return load_checkpoint(directory, *targets, **options)


def read_record(checkpoint: LoadedCheckpoint) -> dict[str, Any]:
    version = checkpoint.extra.get("trainer_version") if isinstance(checkpoint.extra, dict) else None
    if version is None:
        raise CheckpointError(
            f"{checkpoint.path} was not written by gradslab's trainer, so its model is unknown. Load it with"
            " gradslab.load_checkpoint in the program that wrote it."
        )
    if version > VERSION:
        raise CheckpointError(f"{checkpoint.path} was written by a newer gradslab. Upgrade to read it.")
    return checkpoint.extra
