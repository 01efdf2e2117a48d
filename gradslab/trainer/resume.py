"""Which checkpoint a run starts from, and what it takes from it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gradslab import LoadedCheckpoint, World
from gradslab.errors import CheckpointError, UsageError
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.schedule import Schedule
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.loop.replica import Replica
from gradslab.trainer.record import Progress, read_checkpoint, read_record

_FREE_TO_CHANGE = ("hidden_dropout", "attention_dropout", "norm_epsilon", "rotary_base", "rope_scaling")


@dataclass(frozen=True)
class Origin:
    """A whole checkpoint, and how much of it the run wants."""

    directory: str
    checkpoint: LoadedCheckpoint
    record: dict[str, Any]
    weights_only: bool

    def progress(self, config: TrainConfig) -> Progress:
        if config.checkpoint.finetune:
            return Progress()
        progress = Progress(**self.record["progress"])
        if self.weights_only or not config.checkpoint.load_optim:
            progress.schedule_samples = progress.lagged_samples = 0
        if self.checkpoint.release:
            progress.iteration = 0
        if config.batch.skip_train and config.dialect.head:
            progress.consumed_valid_samples = 0
        return progress

    def loads_optimizer(self, config: TrainConfig) -> bool:
        return config.checkpoint.load_optim and not self.weights_only and not config.batch.skip_train

    def load(self, replica: Replica, config: TrainConfig, notify: Notify) -> None:
        asked = _update_rule(replica)
        loaded = read_checkpoint(
            self.directory,
            replica.model,
            replica.optimizer if self.loads_optimizer(config) else None,
            iteration=None if self.checkpoint.release else self.checkpoint.iteration,
            load_rng=config.checkpoint.load_rng and not self.weights_only,
        )
        if loaded is None:
            raise CheckpointError(
                f"{self.checkpoint.path} vanished while it was loaded. Start the run again."
            )
        for notice in loaded.notices:
            if notice not in self.checkpoint.notices:
                notify(notice)
        if changes := _changes(_update_rule(replica), asked):
            notify(
                f"As in Megatron, the checkpoint's optimizer settings win: {'; '.join(changes.values())}"
                " on the command line. Add --no-load-optim to change them."
            )


def _update_rule(replica: Replica) -> dict[str, Any]:
    group = replica.optimizer.param_groups[0]
    return {key: group[key] for key in ("betas", "eps", "momentum") if key in group}


def command_digest(argv: Sequence[str]) -> str:
    """Tells the restart of a job from another job that saves to the same folder."""
    return hashlib.sha256(repr(list(argv)).encode()).hexdigest()[:16]


def find_origin(
    flags: Flags, world: World | None, command: str, notify: Notify
) -> tuple[Flags, Origin | None]:
    """Collective. After torchrun has restarted the job, its own last checkpoint wins over the flags."""
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    restarted = world is not None and any(world.all_gather_json(restarts))
    same_folder = flags.save and flags.load and os.path.realpath(flags.save) == os.path.realpath(flags.load)
    if world and flags.save and not flags.skip_train and (restarted or flags.finetune or not same_folder):
        earlier = read_checkpoint(flags.save)
        if earlier and restarted and read_record(earlier)["command"] == command:
            flags = flags.without("finetune", "ckpt_step", "load_optim", "load_rng")
            given = {**flags.given, "load": flags.save, "load_optim": earlier.has_optimizer}
            return replace(flags, given=given), _origin(flags.save, earlier, False, notify)
        if earlier and not flags.load:
            raise UsageError(
                f"--save {flags.save} holds a run at iteration {earlier.iteration}, which this one would"
                f" write over. Add --load {flags.save} to continue it, or choose another folder."
            )
        if earlier and (flags.finetune or not same_folder):
            notify(
                f"--save {flags.save} holds a run at iteration {earlier.iteration}, which this one does not"
                f" continue and may write over. To continue it, use --load {flags.save} without --finetune."
            )
    checkpoint = read_checkpoint(flags.load, iteration=flags.ckpt_step) if flags.load else None
    if checkpoint is None:
        if flags.load and not flags.exit_on_missing_checkpoint:
            _check_fresh_start(flags, bool(same_folder))
            weights = flags.init_from_hf or "random weights"
            notify(f"--load {flags.load} has no checkpoint, so the run starts from {weights}.")
        return flags, None
    return flags, _origin(flags.load, checkpoint, flags.finetune, notify)


def _check_fresh_start(flags: Flags, saves_there: bool) -> None:
    """Scripts name their --save in --load from the first launch. Elsewhere, no checkpoint can be a typo."""
    if flags.init_from_hf or (saves_there and not flags.skip_train):
        return
    if os.path.exists(os.path.join(flags.load, "config.json")):
        raise UsageError(f"--load {flags.load} is a Hugging Face model. Give it to --init-from-hf instead.")
    if flags.finetune or flags.skip_train:
        flag = "--skip-train" if flags.skip_train else "--finetune"
        raise UsageError(
            f"--load {flags.load} has no checkpoint, so {flag} would get random weights. Give the folder"
            " that the run had as --save."
        )


def _origin(directory: str, checkpoint: LoadedCheckpoint, finetune: bool, notify: Notify) -> Origin:
    for notice in checkpoint.notices:
        notify(notice)
    return Origin(directory, checkpoint, read_record(checkpoint), finetune or checkpoint.release)


def reconcile(config: TrainConfig, origin: Origin, notify: Notify) -> TrainConfig:
    """The config to continue with. Refuses flags that do not fit the checkpoint."""
    record, path = origin.record, origin.checkpoint.path
    _check_model(config.model, ModelConfig.from_json(record["model"]), path, notify)
    corpora = record.get("corpora")
    if corpora and not config.data.sources and not origin.weights_only:
        raise UsageError(f"{path} was trained on {corpora}, and this run names no data. Add --data-path.")
    if not origin.loads_optimizer(config):
        return config
    if not origin.checkpoint.has_optimizer:
        raise UsageError(f"{path} was saved without the optimizer. Add --no-load-optim or --finetune.")
    if record["optimizer"] != config.optimizer.optimizer:
        raise UsageError(f"{path} has --optimizer {record['optimizer']}. Use that, or add --no-load-optim.")
    if config.parallel.bucket_cap_mb is None and record["ranks"] == config.batch.ranks:
        # The buckets decide the order of the sums, and so the last bit.
        config = replace(config, parallel=replace(config.parallel, bucket_cap_mb=record["bucket_cap_mb"]))
    if config.checkpoint.use_checkpoint_schedule:
        return replace(config, schedule=Schedule(**record["schedule"]))
    changes = _changes(record["schedule"], asdict(config.schedule))
    if changes and not config.checkpoint.override_schedule:
        hint = " (by default the decay follows the run's length)" if "decay_samples" in changes else ""
        raise UsageError(
            f"The schedule differs from that of {path}: {'; '.join(changes.values())}{hint}. Add"
            " --override-opt_param-scheduler to take the command line's, or"
            " --use-checkpoint-opt_param-scheduler to keep the checkpoint's."
        )
    return config


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} was {saved[key]} and is {value}" for key, value in now.items() if saved[key] != value
    }


def _check_model(model: ModelConfig, saved: ModelConfig, path: object, notify: Notify) -> None:
    changes = _changes(asdict(saved), asdict(model))
    changes.pop("init_std", None)
    free = _FREE_TO_CHANGE + (() if model.position_table else ("max_positions",))
    if fixed := [change for key, change in changes.items() if key not in free]:
        raise UsageError(
            f"The flags describe another model than that of {path}: {'; '.join(fixed)}. Correct them, or"
            " replace them with --use-checkpoint-args."
        )
    if changes:
        notify(f"The model differs from that of {path}: {'; '.join(changes.values())}.")


def reshuffle_notice(origin: Origin, fingerprint: str, start: Progress) -> str | None:
    if start.consumed_samples == 0 or origin.record["sample_order"] == fingerprint:
        return None
    corpora = origin.record.get("corpora")
    return (
        "The training data is reshuffled: its order is not the one that the checkpoint's run saw, so some"
        " samples will repeat and some will be missed. The order depends on the data, --seed, --split,"
        " --seq-length, --dataloader-type and the length of the run."
        + (f" That run's data was {corpora}." if corpora else "")
    )
