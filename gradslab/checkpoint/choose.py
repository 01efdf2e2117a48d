"""Picks the checkpoint to load. All ranks verify it, a share each, and skip a damaged one together."""

from pathlib import Path

from gradslab.checkpoint import folder
from gradslab.checkpoint.manifest import DamageError, Json, Manifest
from gradslab.checkpoint.team import Team
from gradslab.errors import CheckpointError, UsageError


def _survey(directory: Path, iteration: int | None) -> Json:
    """The folder names to try, best first."""
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file. Name the folder that holds {folder.TRACKER}.")
    if not directory.exists():
        return _asked_for(directory, iteration, [])
    folder.refuse_megatron(directory, "Convert it to a Hugging Face model and start from that.")
    if folder.is_checkpoint(directory):
        return {"names": ["."], "notices": []}
    found = folder.published(directory)
    if iteration is not None:
        return _asked_for(directory, iteration, found)
    names, notices = _by_tracker(directory, found)
    notices += [
        f"A save of {name} was never finished, and is ignored." for name in folder.unfinished(directory)
    ]
    return {"names": names, "notices": notices}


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
    if (directory / folder.RELEASE).is_dir() and folder.is_checkpoint(directory / folder.RELEASE):
        names.append(folder.RELEASE)
    if not names and tracker is not None:
        raise CheckpointError(
            f"{directory} has no checkpoint, only an unreadable {folder.TRACKER}. Remove it."
        )
    state = "missing" if tracker is None else "unreadable"
    return names, [f"{folder.TRACKER} is {state}; taking the newest whole checkpoint."] if names else []


class Choice:
    """`manifest` is None when the folder has no checkpoint at all."""

    def __init__(self, team: Team, directory: Path, iteration: int | None) -> None:
        self.manifest: Manifest | None = None
        self.skipped: list[str] = []
        self._team = team
        survey = team.run_on_first(lambda: _survey(directory, iteration))
        self.notices: list[str] = survey["notices"]
        for name in survey["names"]:
            damage = self._find_damage(directory / name)
            if damage is None:
                return
            self.skipped.append(f"{directory / name} is damaged: {damage}.")
        if self.skipped:
            raise CheckpointError(
                " ".join([f"No whole checkpoint can be loaded from {directory}.", *self.skipped])
                + " Restore one from a copy, or move the folder away to start afresh."
            )

    def _find_damage(self, path: Path) -> str | None:
        damage = self._team.run_on_all(lambda: self._verify_share(path))
        if damage[0] is None and (blind := [rank for rank, each in enumerate(damage) if each == ""]):
            raise CheckpointError(
                f"Rank {blind[0]} does not see {path}. All hosts must share its file system."
            )
        return next((each or "its folder is missing" for each in damage if each is not None), None)

    def _verify_share(self, path: Path) -> str | None:
        if not path.is_dir():
            return ""
        try:
            self.manifest = Manifest.read(path)
            for file in range(self.manifest.world_size):
                if self.manifest.reader(file, self._team.size) == self._team.rank:
                    self.manifest.verify(file)
        except DamageError as error:
            return str(error)
        return None
