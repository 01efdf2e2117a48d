"""Tells Megatron's checkpoint folders from ours, which have the same names."""

import re
from pathlib import Path

from gradslab.errors import CheckpointError

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"

_THEIR_FILES = ("mp_rank_[0-9]*", "*.distcp", ".metadata", "common.pt")


def is_megatron(path: Path) -> bool:
    """Whether `path` is one checkpoint of Megatron's."""
    return not (path / "gradslab.json").exists() and any(any(path.glob(each)) for each in _THEIR_FILES)


def numbered(directory: Path) -> dict[int, Path]:
    matches = (re.fullmatch("iter_([0-9]+)", path.name) for path in directory.glob("iter_*"))
    return {int(match[1]): directory / match[0] for match in matches if match}


def holds_megatron(directory: Path) -> bool:
    return any(map(is_megatron, [directory / RELEASE, *numbered(directory).values()]))


def choose(directory: Path, iteration: int | None) -> Path:
    """The checkpoint of `iteration`, or the one that the tracker names."""
    found, tracker = numbered(directory), directory / TRACKER
    if iteration is None:
        text = tracker.read_text("utf-8-sig", "replace").strip() if tracker.is_file() else ""
        if text == RELEASE and (directory / RELEASE).is_dir():
            return directory / RELEASE
        if not re.fullmatch("[0-9]+", text):
            raise CheckpointError(
                f"{tracker} is missing or names no checkpoint, so Megatron may not have finished saving"
                " there. Name one with --ckpt-step, or give its own folder."
            )
        iteration = int(text)
    if iteration not in found:
        numbers = ", ".join(map(str, sorted(found, reverse=True)[:10])) or "none"
        raise CheckpointError(
            f"{directory} has no checkpoint of iteration {iteration}. It has: {numbers}. Name one with"
            " --ckpt-step."
        )
    return found[iteration]
