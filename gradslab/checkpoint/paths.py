"""Paths as users give them, and files that may turn out to be something else."""

import errno
import os
import reprlib
import stat
from pathlib import Path
from typing import BinaryIO

from gradslab.errors import CheckpointError, UsageError

_MOST_PARTS = 200


def as_path(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, (str, os.PathLike)) or directory == "":
        raise UsageError(f"The checkpoint folder must be a path, not {reprlib.repr(directory)}.")
    try:
        path = Path(directory).expanduser().absolute()
    except RuntimeError:
        raise UsageError(f"{directory} begins with an unknown user's home. Give the full path.") from None
    except (TypeError, OSError) as error:
        raise UsageError(f"Cannot use {directory!r} as a checkpoint folder: {error}.") from None
    if "\0" in str(path) or len(path.parts) > _MOST_PARTS:
        problem = "holds a NUL character" if "\0" in str(path) else "is nested too deeply"
        raise UsageError(f"The path {reprlib.repr(str(path))} {problem}. Name another folder.")
    return path


def folder_exists(path: Path) -> bool:
    """False only where a folder could be made. `Path.exists` says so of loops and dangling links too."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        for each in (path, *path.parents):
            if each.is_symlink() and not each.exists():
                raise CheckpointError(
                    f"{each} is a link to {os.readlink(each)}, which does not exist. Restore or mount that, "
                    "or remove the link."
                ) from None
        return False
    except NotADirectoryError:
        raise UsageError(f"{path} cannot be a folder: a file is in the way. Name a folder.") from None
    except OSError as error:
        shown = reprlib.repr(str(path)) if error.errno == errno.ENAMETOOLONG else path
        raise CheckpointError(f"Cannot open {shown}: {error.strerror}. Check the path.") from None
    if not stat.S_ISDIR(mode):
        raise UsageError(f"{path} is a file. Name a folder of checkpoints.")
    return True


def open_regular(path: Path) -> BinaryIO | None:
    """None unless it is an ordinary file. Reading a FIFO or a device might never end."""
    try:
        return open(path, "rb") if path.is_file() else None
    except FileNotFoundError:
        return None
