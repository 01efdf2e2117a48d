"""Keeps a run from writing over, or pruning, checkpoints in --save that it does not continue."""

import itertools
import os
import re
from pathlib import Path

from gradslab import World
from gradslab.errors import UsageError
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.config.resolve.common import Notify
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.megatron import layout
from gradslab.trainer.record import read_checkpoint
from gradslab.trainer.resume import Origin
from gradslab.trainer.stored import from_first_rank, own_folder

_SAVED = re.compile(r"iter_([0-9]+)(\.replaced-\w+)?")


def _same(one: str | Path, other: str | Path) -> bool:
    return os.path.realpath(os.path.expanduser(one)) == os.path.realpath(os.path.expanduser(other))


def choose_folder(flags: Flags, world: World | None) -> str:
    """Collective. Where the run's checkpoints go: --save, or a folder inside it if it is Megatron's."""

    def choose() -> str:
        folder = own_folder(flags.save)
        sources = [Path(each) for each in (flags.load, flags.pretrained_checkpoint) if each]
        inside = any(_same(flags.save, each) or _same(flags.save, each.parent) for each in sources)
        if not inside and layout.holds_megatron(Path(flags.save).expanduser()):
            raise UsageError(
                f"--save {flags.save} holds a run of Megatron's own, which this one does not continue. Use"
                f" --load {flags.save} to continue it, or save into another folder."
            )
        return folder

    return from_first_rank(world, choose)


def _held(folder: Path) -> dict[str, int]:
    """Each checkpoint's iteration. A damaged one counts: it may yet be repaired."""
    matches = (_SAVED.fullmatch(path.name) for path in folder.glob("iter_*") if any(path.glob("*")))
    release = {layout.RELEASE: 0} if (folder / layout.RELEASE / "gradslab.json").exists() else {}
    return {match[0]: int(match[1]) for match in matches if match} | release


def check_room(config: TrainConfig, origin: Origin | None, world: World | None, notify: Notify) -> list[str]:
    """Collective. Refuses a run that would destroy another. Returns the checkpoints to `set_aside`."""
    options = config.checkpoint
    if not options.save or config.batch.skip_train:
        return []
    folder = Path(options.save).expanduser()
    held: dict[str, int] = from_first_rank(world, lambda: _held(folder))
    if not held:
        return []
    holds = f"--save {options.save} holds a run at iteration {max(held.values())}"
    if origin is None:
        load = f"--load {options.load} has no checkpoint, and " if options.load else ""
        raise UsageError(
            f"{load}{holds}, which this one would write over. {'Use' if load else 'Add'} --load"
            f" {options.save} to continue it, or choose another folder."
        )
    start, end = origin.progress(config).iteration, config.batch.train_iters
    numbered = {name: number for name, number in held.items() if name != layout.RELEASE}
    if start >= end or not numbered:
        return []
    ahead = sorted(name for name, number in numbered.items() if start < number <= end)
    if from_first_rank(world, lambda: _lies_in(origin, folder, start, numbered)):
        return ahead
    pruned = options.keep_last and min(numbered.values()) <= end
    if ahead or (pruned and not _is_copy(origin, folder, max(numbered.values()))):
        raise UsageError(
            f"{holds}, which this one does not continue, and would {'write over' if ahead else 'prune'}. To"
            f" continue it, use --load {options.save} without --finetune; --pretrained-checkpoint gives"
            " weights to the first launch only. Otherwise choose another folder."
        )
    notify(f"{holds}. This one starts from {origin.checkpoint.path}, and adds its checkpoints to those.")
    return []


def _lies_in(origin: Origin, folder: Path, start: int, held: dict[str, int]) -> bool:
    """Whether the run in `folder` went through the checkpoint that is resumed."""
    path = origin.checkpoint.path
    if origin.weights_only:
        return False
    if origin.megatron:
        return _same(own_folder(str(path.parent)), folder) and start < min(held.values())
    return any(_same(folder / name, path) for name in held)


def _is_copy(origin: Origin, folder: Path, newest: int) -> bool:
    """Whether the resumed checkpoint is the folder's newest, as when it was staged on a faster disk."""
    if origin.weights_only or origin.checkpoint.iteration != newest:
        return False
    there = read_checkpoint(str(folder), iteration=newest)
    return there is not None and there.extra == origin.record


def set_aside(directory: str, names: list[str], origin: Origin, world: World, notify: Notify) -> None:
    """Collective. Renames checkpoints, so that no save, pruning or fallback takes them for this run's."""
    folder = Path(directory).expanduser()

    def rename() -> list[str]:
        # The tracker goes first, so that it never names a checkpoint that is gone.
        if origin.megatron:
            (folder / layout.TRACKER).unlink(missing_ok=True)
        else:
            draft = folder / f".{layout.TRACKER}"
            draft.write_text(str(origin.checkpoint.iteration))
            draft.replace(folder / layout.TRACKER)
        renamed = []
        for name in names:
            targets = (folder / f"{name.partition('.')[0]}.set-aside-{n}" for n in itertools.count(1))
            renamed.append((folder / name).rename(next(t for t in targets if not os.path.lexists(t))).name)
        return renamed

    notify(
        f"The run goes on from iteration {origin.checkpoint.iteration}. The later checkpoints in {directory}"
        f" are kept as {', '.join(from_first_rank(world, rename))}; delete them when you no longer need them."
    )
