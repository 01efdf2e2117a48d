"""Removes old checkpoints, and never the last whole ones or anything of the user's."""

import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradslab.checkpoint import folder
from gradslab.checkpoint.arguments import whole_number
from gradslab.checkpoint.manifest import MANIFEST, DamageError, Manifest, data_file
from gradslab.errors import CheckpointError

_DATA_FILE = re.compile(r"rank_[0-9]{5,}\.bin")
_SYSTEM_FILE = re.compile(r"\.nfs[0-9a-f]+|\.DS_Store")
_MOST_ENTRIES = 20_000
"""The search for links enters no further subfolder after this many names."""


class Retention(NamedTuple):
    """What stays once `iteration` is saved."""

    iteration: int
    keep_last: int | None
    keep_every: int | None

    def checked(self) -> "Retention":
        return Retention(
            whole_number("iteration", self.iteration, 0),
            None if self.keep_last is None else whole_number("keep_last", self.keep_last, 1),
            None if self.keep_every is None else whole_number("keep_every", self.keep_every, 1),
        )

    def older(self, directory: Path) -> list[tuple[int, Path]]:
        """The earlier checkpoints that compete for `keep_last`, newest first. None, if all of them fit."""
        if self.keep_last is None:
            return []
        found = [
            (number, path)
            for number, path in _candidates(directory)
            if number < self.iteration and (self.keep_every is None or number % self.keep_every)
            if folder.is_checkpoint(path)
        ]
        return found if len(found) >= self.keep_last else []


def vouch(directory: Path, retention: Retention, rank: int, size: int) -> str | None:
    """The name of the previous checkpoint, if pruning needs it and this rank's share of it is whole."""
    with suppress(OSError):
        for _, path in retention.older(directory)[:1] if retention.keep_last != 1 else ():
            return path.name if _is_whole(path, verify=slice(rank, None, size)) else None
    return None


def prune(directory: Path, retention: Retention, vouched: Iterable[str | None]) -> None:
    """Drop what the new checkpoint replaced, and what is older than the last `keep_last` whole ones.

    If all ranks have vouched for the newest of the older ones, the sizes of the others' files will do.
    """
    iteration = retention.iteration
    final, older = directory / folder.iteration_name(iteration), retention.older(directory)
    if not _is_whole(final):
        return
    for number, path in _candidates(directory):
        if number == iteration and path != final:
            _move_users_files(path, final)
            _discard(path, number)
    if not older:
        return
    verify = slice(0) if set(vouched) == {older[0][1].name} else slice(None)
    kept, linked = {iteration}, _link_targets(directory)
    for number, path in older:
        if number not in kept and len(kept) != retention.keep_last:
            if _is_whole(path, verify):
                kept.add(number)
        elif path.name not in linked:
            _discard(path, number)


def _candidates(directory: Path) -> list[tuple[int, Path]]:
    """A link, or a name that a save would have spelt otherwise, is the user's."""
    return [
        (number, path)
        for number, path in folder.published(directory)
        if path.name.partition(".")[0] == folder.iteration_name(number) and not path.is_symlink()
    ]


def _is_whole(path: Path, verify: slice = slice(0)) -> bool:
    """By the checksums of the files in `verify`; with none, by every file's size."""
    try:
        manifest = Manifest.read(path)
        files = range(manifest.world_size)
        for file in files[verify]:
            manifest.verify(file)
        for file in () if files[verify] else files:
            manifest.check_size(file)
    except (CheckpointError, OSError):
        return False
    return True


def _link_targets(directory: Path) -> set[str]:
    """The folder's entries that a link points at or into: one beside it, in it, or in its subfolders."""
    root = directory.resolve()
    links, waiting, seen = [], deque([root, root.parent]), 0
    while waiting and (seen < _MOST_ENTRIES or waiting[0] == root.parent):
        current = waiting.popleft()
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                if entry.is_symlink():
                    links.append(entry.path)
                elif current.is_relative_to(root) and entry.is_dir():
                    waiting.append(Path(entry.path))
                seen += current.is_relative_to(root) and not _DATA_FILE.fullmatch(entry.name)
    targets = (Path(os.path.realpath(link)) for link in links)
    return {target.relative_to(root).parts[0] for target in targets if root in target.parents}


def _move_users_files(replaced: Path, final: Path) -> None:
    """So that they keep their paths when their iteration is saved again."""
    with suppress(OSError):
        for path in list(replaced.iterdir()):
            ours = path.name == MANIFEST or _DATA_FILE.fullmatch(path.name)
            if not (ours or _SYSTEM_FILE.fullmatch(path.name) or os.path.lexists(final / path.name)):
                path.rename(final / path.name)
        replaced.rmdir()


def _discard(path: Path, iteration: int) -> None:
    with suppress(OSError, CheckpointError):
        if _is_all_ours(path, iteration):
            folder.discard(path)


def _is_all_ours(path: Path, iteration: int) -> bool:
    entries = [each for each in path.iterdir() if not _SYSTEM_FILE.fullmatch(each.name)]
    names = {each.name for each in entries}
    if MANIFEST not in names or any(each.is_symlink() or not each.is_file() for each in entries):
        return False
    try:
        manifest = Manifest.read(path)
    except DamageError:
        return all(map(_DATA_FILE.fullmatch, names - {MANIFEST}))
    written = {MANIFEST, *map(data_file, range(manifest.world_size))}
    return names <= written and manifest.document["iteration"] == iteration
