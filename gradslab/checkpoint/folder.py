"""A folder of checkpoints under Megatron's names, and the renames that keep it whole through a crash."""

import errno
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gradslab.checkpoint import paths
from gradslab.checkpoint.manifest import MANIFEST
from gradslab.errors import CheckpointError, UsageError

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"

_PUBLISHED = re.compile(r"iter_([0-9]+)(\.replaced-[0-9a-f]{8})?")
_LEFTOVER = re.compile(r"\.(iter_[0-9]+)\.(unfinished|discarded|tracker)-[0-9a-f]{8}")
_MEGATRON_FILE = re.compile(r"mp_rank_[0-9].*|.*\.distcp|metadata\.json|\.metadata|common\.pt")


class CheckpointWarning(UserWarning):
    """A save or load went on, but not quite as asked. A load's are also in its result's notices."""


def iteration_name(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def iteration_of(path: Path) -> int | None:
    """The iteration that a checkpoint's folder is named after."""
    return int(match[1]) if (match := _PUBLISHED.fullmatch(path.name)) else None


def published(directory: Path) -> list[tuple[int, Path]]:
    """Newest first. One that a crash caught while it was being replaced comes after its replacement."""
    named = ((iteration_of(path), path) for path in directory.iterdir())
    found = [(number, path) for number, path in named if number is not None and not path.is_file()]
    return sorted(found, key=lambda each: (-each[0], each[1].name))


def unfinished(directory: Path) -> list[str]:
    matches = (_LEFTOVER.fullmatch(name) for name in sorted(os.listdir(directory)))
    return [match[1] for match in matches if match and match[2] == "unfinished"]


def is_checkpoint(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST) or any(path.glob("rank_[0-9]*.bin"))


def refuse_megatron(directory: Path, remedy: str) -> None:
    inner = [
        path for path in directory.iterdir() if re.fullmatch(r"(iter_|global_step)[0-9]+|release", path.name)
    ]
    for path in sorted(inner):
        _refuse_if(path, _MEGATRON_FILE, remedy)
    _refuse_if(directory, re.compile(r"mp_rank_[0-9].*|.*\.distcp"), remedy)


def _refuse_if(path: Path, pattern: re.Pattern[str], remedy: str) -> None:
    names = sorted(filter(pattern.fullmatch, os.listdir(path))) if path.is_dir() else []
    if names and not is_checkpoint(path):
        raise UsageError(
            f"{path} is a checkpoint of Megatron's own (it holds {names[0]}). gradslab uses the same folder "
            "names but another format: the library neither reads those nor writes over them. " + remedy
        )


def check_save_directory(directory: str | os.PathLike[str]) -> None:
    """Raise now, before any training, if checkpoints could not be saved there. Creates the folder."""
    path = paths.as_path(directory)
    if os.path.exists(path) and not os.path.isdir(path):
        raise UsageError(f"Cannot save checkpoints in {path}: a file is in the way. Name a folder.")
    try:
        if not paths.folder_exists(path):
            _make_durably(path)
        if (path / TRACKER).is_dir():
            raise UsageError(f"{path / TRACKER} is a folder, where a save writes a file. Move it away.")
        refuse_megatron(path, "Save into another folder.")
        if is_checkpoint(path):
            raise UsageError(f"{path} is itself one checkpoint. Save into the folder above it, or another.")
        with tempfile.TemporaryFile(dir=path):
            pass
    except OSError as error:
        raise CheckpointError(
            f"Cannot save checkpoints in {path}: {error.strerror}. Choose a writable folder with free space."
        ) from error


def read_tracker(directory: Path) -> int | str | None:
    """An iteration, "release", "" for a file that says neither, or None for no file."""
    if (file := paths.open_regular(directory / TRACKER)) is None:
        return "" if os.path.lexists(directory / TRACKER) else None
    with file:
        data = file.read(256)
    # People edit it to go back, with editors that add a byte-order mark or write UTF-16.
    text = data.decode(json.detect_encoding(data), errors="replace").strip()
    if re.fullmatch("[0-9]{1,30}", text):
        return int(text)
    return RELEASE if text == RELEASE else ""


def begin(directory: Path, iteration: int, in_use: Collection[str] = ()) -> Path:
    """A hidden folder for the ranks to write into. Clears away what killed saves have left."""
    for name in filter(_LEFTOVER.fullmatch, set(os.listdir(directory)).difference(in_use)):
        with suppress(OSError):
            discard(directory / name)
    staging = _hidden(directory / iteration_name(iteration), "unfinished")
    staging.mkdir()
    return staging


def publish(staging: Path, iteration: int) -> None:
    """Everything that needs space is written before the first rename, so a full disk changes nothing."""
    directory = staging.parent
    final = directory / iteration_name(iteration)
    tracker = _hidden(final, "tracker")
    try:
        write_durably(tracker, str(iteration).encode())
        _sync_folder(staging)
        if os.path.lexists(final):
            final.rename(f"{final}.replaced-{secrets.token_hex(4)}")
        staging.rename(final)
        _sync_folder(directory)
        tracker.replace(directory / TRACKER)
        _sync_folder(directory)
    finally:
        remove(tracker)


def discard(path: Path) -> None:
    """Renames it first: half of it must not be read, or be published by a killed job's surviving rank."""
    remove(path.rename(_hidden(path, "discarded")))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _hidden(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name.lstrip('.').partition('.')[0]}.{purpose}-{secrets.token_hex(4)}")


def _make_durably(path: Path) -> None:
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync_folder(each.parent)


def _sync_folder(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
