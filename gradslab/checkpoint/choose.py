"""Picks the checkpoint to load. All ranks verify it, a share each, and skip a damaged one together."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from gradslab.checkpoint import folder, paths
from gradslab.checkpoint.manifest import DamageError, Json, Manifest
from gradslab.checkpoint.team import Team
from gradslab.errors import CheckpointError, UsageError

_ATTEMPTS = 20


def _survey(directory: Path, iteration: int | None) -> Json:
    """The paths to try, relative to `directory` and best first."""
    if not paths.folder_exists(directory):
        number = folder.iteration_of(directory)
        if _is_in_a_run(directory) or (
            number is not None and directory.name == folder.iteration_name(number)
        ):
            raise CheckpointError(
                f"{directory} does not exist; it may have been pruned. Name one that does, or the folder "
                "above it for the latest."
            )
        return _asked_for(directory, iteration, [])
    folder.refuse_megatron(directory, "gradslab pretrain, export and generate read it with --load.")
    if folder.is_checkpoint(directory) or _is_in_a_run(directory):
        return {"names": ["."], "notices": []}
    found = folder.published(directory)
    if iteration is not None:
        return _asked_for(directory, iteration, found)
    names, notices = _by_tracker(directory, found)
    notices += [
        f"A save of {name} was never finished, and is ignored." for name in folder.unfinished(directory)
    ]
    return {"names": names, "notices": notices}


def _is_in_a_run(directory: Path) -> bool:
    """Whether it is where one checkpoint belongs. A whole run's folder may be called iter_2 as well."""
    return folder.iteration_of(directory) is not None and os.path.lexists(directory.parent / folder.TRACKER)


def _asked_for(directory: Path, iteration: int | None, found: list[tuple[int, Path]]) -> Json:
    names = [path.name for number, path in found if number == iteration]
    if iteration is not None and not names:
        numbers = ", ".join(str(number) for number, _ in found[:10]) or "none"
        raise CheckpointError(f"{directory} has no checkpoint of iteration {iteration!r}. It has: {numbers}.")
    return {"names": names, "notices": []}


def _by_tracker(directory: Path, found: list[tuple[int, Path]]) -> tuple[list[str], list[str]]:
    tracker, names = folder.read_tracker(directory), [path.name for _, path in found]
    if tracker == folder.RELEASE:
        return [folder.RELEASE], []
    if isinstance(tracker, int):
        # Later ones come last: someone went back on purpose, or they are an earlier run's.
        later = [path.name for number, path in found if number > tracker]
        named = [path.name for number, path in found if number == tracker] or [folder.iteration_name(tracker)]
        earlier = [path.name for number, path in found if number < tracker]
        notices = (
            [f"{folder.TRACKER} names iteration {tracker}, although {later[0]} exists."] if later else []
        )
        return named + earlier + later, notices
    release = directory / folder.RELEASE
    if folder.is_checkpoint(release) or (release.is_symlink() and not release.exists()):
        names.append(folder.RELEASE)
    if not names and tracker is not None:
        raise CheckpointError(
            f"{directory} has no checkpoint, only an unreadable {folder.TRACKER}. Remove it."
        )
    state = "missing" if tracker is None else "unreadable"
    return names, [f"{folder.TRACKER} is {state}; taking the newest whole checkpoint."] if names else []


def _generation(directory: Path) -> int:
    """Changes when a save publishes, replaces or prunes a checkpoint there."""
    watched, marks = [directory], []
    with suppress(OSError):
        inner = [path for _, path in folder.published(directory)]
        watched = [*inner, directory / folder.TRACKER] if inner else watched
    if folder.iteration_of(directory) is not None:
        watched.append(directory.parent)
    for path in watched:
        with suppress(OSError):
            marks.append((path.name, (status := path.stat()).st_ino, status.st_ctime_ns))
    return zlib.crc32(ascii(marks).encode())


class Choice:
    """`manifest` is None when the folder has no checkpoint at all. Its files stay open until `close`."""

    def __init__(self, team: Team, directory: Path, iteration: int | None) -> None:
        self.manifest: Manifest | None = None
        self.skipped: list[str] = []
        self.notices: list[str] = []
        self._team, self._directory, self._iteration = team, directory, iteration
        self._generation = 0

    def make(self) -> None:
        """Beside a live job, a checkpoint can be replaced or pruned before it is open. Then look again."""
        for _ in range(_ATTEMPTS - 1):
            try:
                self._look()
            except CheckpointError:
                if not self._has_changed():
                    raise
            else:
                if (self.manifest is not None and not self.skipped) or not self._has_changed():
                    return
        self._look()

    def close(self) -> None:
        manifest, self.manifest = self.manifest, None
        if manifest is not None:
            manifest.close()

    def _has_changed(self) -> bool:
        return self._team.run_on_first(lambda: _generation(self._directory) != self._generation)

    def _survey(self) -> Json:
        self._generation = _generation(self._directory)
        return _survey(self._directory, self._iteration)

    def _look(self) -> None:
        self.close()
        directory, survey = self._directory, self._team.run_on_first(self._survey)
        self.skipped, self.notices = [], survey["notices"]
        for name in survey["names"]:
            damage = self._find_damage(directory / name)
            if damage is None:
                return
            self.close()
            self.skipped.append(f"{directory / name} is damaged: {damage}.")
        if self.skipped:
            raise CheckpointError(
                " ".join([f"No whole checkpoint can be loaded from {directory}.", *self.skipped])
                + " Restore one from a copy, or move the folder away to start afresh."
            )
        if any(sees := self._team.run_on_all(lambda: bool(self._survey()["names"]))):
            raise CheckpointError(
                f"Rank {sees.index(True)} sees a checkpoint, and rank 0 none. All must load from one folder, "
                "on a file system that all hosts share."
            )

    def _find_damage(self, path: Path) -> str | None:
        seen = self._team.run_on_all(lambda: self._verify_share(path))
        if "checksum" in seen[0] and (blind := [rank for rank, each in enumerate(seen) if not each]):
            raise CheckpointError(
                f"Rank {blind[0]} does not see {path}. All hosts must share its file system."
            )
        for each in seen:
            if "checksum" not in each:
                return each.get("damage", "its folder is missing")
        if others := [rank for rank, each in enumerate(seen) if each != seen[0]]:
            raise CheckpointError(
                f"Rank {others[0]} finds another checkpoint in {path.name} than rank 0. All must load from "
                "one folder, on a file system that all hosts share."
            )
        return None

    def _verify_share(self, path: Path) -> Json:
        if not path.is_dir():
            return (
                {"damage": f"it is a link to {os.readlink(path)}, which is gone"} if path.is_symlink() else {}
            )
        try:
            self.manifest = manifest = Manifest.read(path)
            files = range(manifest.world_size)
            mine = [file for file in files if manifest.reader(file, self._team.size) == self._team.rank]
            manifest.hold_open(mine)
            for file in mine:
                manifest.verify(file)
        except DamageError as error:
            return {"damage": str(error)}
        held = manifest.document["iteration"]
        if self._iteration not in (None, held, 0 if path.name == folder.RELEASE else held):
            raise UsageError(
                f"{path} holds iteration {held}, and iteration {self._iteration} was asked for. Name the "
                "run's folder and an iteration, or one checkpoint's folder alone."
            )
        return {"checksum": manifest.document["crc32"]}
