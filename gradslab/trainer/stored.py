"""Finds the checkpoint in a folder, whether gradslab or Megatron wrote it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradslab import LoadedCheckpoint, World
from gradslab.agreement import run_on_all_ranks
from gradslab.errors import CheckpointError, UsageError
from gradslab.trainer.config.flags import Flags
from gradslab.trainer.megatron import layout
from gradslab.trainer.megatron.checkpoint import MegatronCheckpoint
from gradslab.trainer.record import read_checkpoint, read_record

Stored = LoadedCheckpoint | MegatronCheckpoint

BESIDE_MEGATRON = "gradslab-run"
"""In a folder of Megatron's, ours are in this one. So its tracker stays, and pruning never sees its files."""


def from_first_rank(world: World | None, look: Callable[[], Any]) -> Any:
    """What rank 0 sees in the file system, so that all ranks go the same way."""
    gather = world.all_gather_json if world else lambda value: [value]
    step = look if world is None or world.rank == 0 else lambda: None
    return run_on_all_ranks(gather, step, catch=(OSError,), raise_as=CheckpointError)[0]


def own_folder(directory: str) -> str:
    """Where gradslab's checkpoints are, for a --save or --load."""
    path = Path(directory).expanduser()
    # Megatron's may have been deleted since.
    left_alone = not layout.numbered(path) and (path / BESIDE_MEGATRON / layout.TRACKER).exists()
    return str(path / BESIDE_MEGATRON) if left_alone or layout.holds_megatron(path) else directory


def has_checkpoints(directory: str) -> bool:
    """Whether `directory` is or holds any, whole or not."""
    path = Path(directory).expanduser()
    marks = (layout.TRACKER, layout.RELEASE, "gradslab.json", f"{BESIDE_MEGATRON}/{layout.TRACKER}")
    return bool(layout.numbered(path)) or layout.is_megatron(path) or any((path / m).exists() for m in marks)


def _locate(directory: str, iteration: int | None) -> tuple[str, bool, list[str]]:
    """The folder to read, whether it is one checkpoint of Megatron's, and notices."""
    path, own = Path(directory).expanduser(), own_folder(directory)
    if layout.is_megatron(path):
        return str(path), True, []
    if (path / "model_optim_rng.pt").exists():
        raise CheckpointError(f"{directory} is one rank's part of a checkpoint. Give the folder above it.")
    if not layout.holds_megatron(path):
        deepspeed = next(filter(layout.is_megatron, path.glob("global_step*")), None)  # its reader refuses it
        return str(deepspeed or own), deepspeed is not None, []
    ours, notices = layout.numbered(Path(own)), []
    if iteration in ours or (ours and iteration is None):
        if iteration is None and (newest := max(layout.numbered(path), default=0)) > max(ours):
            notices.append(
                f"The run in {own} is loaded, although Megatron has saved iteration {newest} in {directory}."
                f" --ckpt-step {newest} loads that."
            )
        return own, False, notices
    chosen = layout.choose(path, iteration)
    return str(chosen), layout.is_megatron(chosen), []


def open_stored(
    directory: str,
    iteration: int | None,
    world: World | None,
    notify: Callable[[str], None],
    optimizer: bool = False,
) -> Stored | None:
    """Collective. The verified checkpoint, without its tensors; None if the folder has none."""
    folder, megatron, notices = from_first_rank(world, lambda: _locate(directory, iteration))
    for notice in notices:
        notify(notice)
    if not megatron:
        checkpoint = read_checkpoint(folder, iteration=iteration)
        for notice in checkpoint.notices if checkpoint else ():
            notify(notice)
        return checkpoint
    theirs = MegatronCheckpoint(Path(folder).absolute())
    if iteration not in (None, theirs.iteration) and Path(folder) == Path(directory).expanduser():
        raise UsageError(f"{directory} is iteration {theirs.iteration}, not {iteration}. Remove --ckpt-step.")
    theirs.verify(world.rank if world else 0, world.size if world else 1, optimizer)
    return theirs


def record_of(checkpoint: Stored, flags: Flags) -> dict[str, Any]:
    return checkpoint.record(flags) if isinstance(checkpoint, MegatronCheckpoint) else read_record(checkpoint)
