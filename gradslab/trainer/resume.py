"""Which checkpoint a run starts from, and what it takes from it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradslab import World
from gradslab.errors import CheckpointError, UsageError
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.loop.replica import Replica
from gradslab.trainer.megatron.arguments import order_changes
from gradslab.trainer.megatron.checkpoint import MegatronCheckpoint
from gradslab.trainer.model.gpt import GPT
from gradslab.trainer.plan.memory import free_per_rank
from gradslab.trainer.record import Progress, changes, read_checkpoint, read_record
from gradslab.trainer.stored import (
    Stored,
    from_first_rank,
    has_checkpoints,
    open_stored,
    own_folder,
    record_of,
)


@dataclass(frozen=True)
class Origin:
    """A whole checkpoint, and how much of it the run wants."""

    checkpoint: Stored
    record: dict[str, Any]
    weights_only: bool

    @property
    def megatron(self) -> MegatronCheckpoint | None:
        return self.checkpoint if isinstance(self.checkpoint, MegatronCheckpoint) else None

    def progress(self, config: TrainConfig) -> Progress:
        if config.checkpoint.finetune:
            return Progress()
        progress, batch = Progress(**self.record["progress"]), config.batch
        if self.weights_only or not config.checkpoint.load_optim:
            progress.schedule_samples = progress.lagged_samples = 0
        if self.checkpoint.release:
            progress.iteration = 0
        if self.megatron and not progress.consumed_samples:  # Megatron's rule for a converter's checkpoint
            progress.consumed_samples = progress.iteration * batch.sizes.at(0)
        if batch.skip_train and config.dialect.head:
            progress.consumed_valid_samples = 0
        return progress

    def loads_optimizer(self, config: TrainConfig) -> bool:
        return config.checkpoint.load_optim and not self.weights_only and not config.batch.skip_train

    def fill(self, module: GPT) -> None:
        """Sets the weights before the model is wrapped. Our own checkpoints load them with the rest."""
        if self.megatron:
            self.megatron.load_weights(module)
        else:
            for parameter in module.parameters():
                parameter.detach().zero_()

    def load(self, replica: Replica, config: TrainConfig, world: World, notify: Notify) -> None:
        asked = _update_rule(replica)
        if self.megatron:
            self._load_megatron(self.megatron, replica, config, world, notify)
        else:
            self._load_own(replica, config, notify)
        if changed := changes(_update_rule(replica), asked):
            notify(
                f"As in Megatron, the checkpoint's optimizer settings win: {'; '.join(changed.values())}"
                " on the command line. Add --no-load-optim to change them."
            )

    def _load_own(self, replica: Replica, config: TrainConfig, notify: Notify) -> None:
        loaded = read_checkpoint(
            str(self.checkpoint.path),
            replica.model,
            replica.optimizer if self.loads_optimizer(config) else None,
            load_rng=config.checkpoint.load_rng and not self.weights_only,
        )
        if loaded is None:
            raise CheckpointError(
                f"{self.checkpoint.path} vanished while it was loaded. Start the run again."
            )
        for notice in loaded.notices:
            if notice not in self.checkpoint.notices:
                notify(notice)

    def _load_megatron(
        self, saved: MegatronCheckpoint, replica: Replica, config: TrainConfig, world: World, notify: Notify
    ) -> None:
        if self.loads_optimizer(config):
            # Three fp32 tensors, and the optimizer's copy. A host's memory would have to hold all its ranks'.
            size = 24 * sum(extent.length for extent in replica.optimizer.extents().values())
            fits = world.device.type == "cpu" or size < free_per_rank(world.device, world.local_size, True)
            saved.load_optimizer(
                replica.optimizer, replica.module, world.device if fits else torch.device("cpu")
            )
        dropout = config.model.hidden_dropout or config.model.attention_dropout
        if dropout and config.checkpoint.load_rng and not (self.weights_only or config.batch.skip_train):
            notify("Megatron's random state does not carry over, so dropout will differ from its run's.")

    def describe(self, config: TrainConfig, planned: bool = False) -> str:
        done = "Loaded the weights of" if self.weights_only else "Resumed from"
        what = (
            ("Would load the weights of" if self.weights_only else "Would resume from") if planned else done
        )
        whose = "Megatron's " if self.megatron else ""
        following = self.progress(config).iteration + 1
        return f"{what} {whose}{self.checkpoint.path}; the next iteration is {following}."

    def reshuffle_notice(self, config: TrainConfig, fingerprint: str) -> str | None:
        if self.record["progress"]["consumed_samples"] == 0 or config.checkpoint.finetune:
            return None
        if self.megatron:
            changed = order_changes(self.megatron.arguments, config)
            return (
                f"The training data may be reshuffled: {'; '.join(changed)}. Some samples can then repeat,"
                " and some be missed."
                if changed
                else None
            )
        if self.record["sample_order"] == fingerprint:
            return None
        corpora = self.record.get("corpora")
        return (
            "The training data is reshuffled: its order is not the one that the checkpoint's run saw, so some"
            " samples will repeat and some will be missed. The order depends on the data, --seed, --split,"
            " --seq-length, --dataloader-type and the length of the run."
            + (f" That run's data was {corpora}." if corpora else "")
        )


def _update_rule(replica: Replica) -> dict[str, Any]:
    first, *_, last = replica.optimizer.param_groups * 2
    rule = {key: first[key] for key in ("betas", "eps", "momentum") if key in first}
    free = ("params", "optimizer", "lr", "weight_decay")
    return rule | {f"muon {key}": last[key] for key in last if "optimizer" in last and key not in free}


def command_digest(argv: Sequence[str]) -> str:
    """Tells the restart of a job from another job that saves to the same folder."""
    return hashlib.sha256(repr(list(argv)).encode()).hexdigest()[:16]


def find_origin(
    flags: Flags, world: World | None, command: str, notify: Notify
) -> tuple[Flags, Origin | None]:
    """Collective. Returns the flags as they then read: --load names what is loaded."""
    restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if world and any(world.all_gather_json(restarts)) and flags.save and not flags.skip_train:
        # After torchrun has restarted the job, its own last checkpoint wins over the flags.
        earlier = read_checkpoint(from_first_rank(world, lambda: own_folder(flags.save)))
        if earlier and read_record(earlier)["command"] == command:
            for notice in earlier.notices:
                notify(notice)
            flags = flags.without("finetune", "ckpt_step", "load_optim", "load_rng")
            flags = _with(flags, load=flags.save, load_optim=earlier.has_optimizer)
            return flags, Origin(earlier, read_record(earlier), False)
    pretrained = flags.pretrained_checkpoint
    if pretrained and not (flags.load and from_first_rank(world, lambda: has_checkpoints(flags.load))):
        _refuse_hugging_face("--pretrained-checkpoint", pretrained)
        flags = _with(flags, load=pretrained, finetune=True)
        if (checkpoint := open_stored(pretrained, flags.ckpt_step, world, notify)) is None:
            raise UsageError(
                f"--pretrained-checkpoint {pretrained} has no checkpoint. Give the folder that its run had as"
                " --save."
            )
    else:
        optimizer = flags.load_optim and not (flags.finetune or flags.skip_train)
        checkpoint = (
            open_stored(flags.load, flags.ckpt_step, world, notify, optimizer) if flags.load else None
        )
    if checkpoint is None:
        if flags.load and not flags.exit_on_missing_checkpoint:
            _check_fresh_start(flags)
        return flags, None
    if flags.use_checkpoint_args and isinstance(checkpoint, MegatronCheckpoint):
        checkpoint.check_describes_model(flags, notify)
    return flags, Origin(checkpoint, record_of(checkpoint, flags), flags.finetune or checkpoint.release)


def _with(flags: Flags, **settings: Any) -> Flags:
    return replace(flags, given={**flags.given, **settings})


def _refuse_hugging_face(flag: str, directory: str) -> None:
    if os.path.exists(os.path.join(directory, "config.json")) and not has_checkpoints(directory):
        raise UsageError(f"{flag} {directory} is a Hugging Face model. Give it to --init-from-hf instead.")


def _check_fresh_start(flags: Flags) -> None:
    """Scripts name their --save in --load from the first launch. Elsewhere, no checkpoint can be a typo."""
    saves_there = flags.save and os.path.realpath(flags.save) == os.path.realpath(flags.load)
    if flags.init_from_hf or (saves_there and not flags.skip_train):
        return
    _refuse_hugging_face("--load", flags.load)
    if flags.finetune or flags.skip_train:
        flag = "--skip-train" if flags.skip_train else "--finetune"
        raise UsageError(
            f"--load {flags.load} has no checkpoint, so {flag} would get random weights. Give the folder"
            " that the run had as --save."
        )
