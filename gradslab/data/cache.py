"""A folder of results named by a hash of everything they depend on, so that none can be stale.

Each host may have its own. It never lies beside the data, which may be read-only.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]
VERSION = 1
WORTH_CACHING = 1_000_000  # entries; a smaller index builds in a few hundredths of a second


def key_of(*inputs: object) -> str:
    digest = hashlib.sha256(str(VERSION).encode())
    for value in inputs:
        data = np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode()
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:32]


class Cache:
    def __init__(self, folder: str | None, notify: Callable[[str], None]) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(folder) if folder else Path(home, "gradslab")
        self._notify = notify
        self._warned = False

    def arrays(self, key: str, names: tuple[str, ...], entries: int, build: Callable[[], Arrays]) -> Arrays:
        """The arrays that `build` returns, memory-mapped so that the ranks of a host share one copy."""
        if entries < WORTH_CACHING:
            return build()
        entry = self.folder / f"index-{key}"
        built = None
        if found := _load(entry, names):
            return found
        try:
            with self.lock(entry.name):
                if not _load(entry, names):
                    built = build()
                    _store(entry, built)
        except OSError as error:
            self.report_unwritable(error)
        return _load(entry, names) or built or build()

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Saves the other ranks from doing the same work. Where locks do not work, each does it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / f"{name}.lock", "a") as file:
            with suppress(ImportError, OSError):
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def report_unwritable(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            self._notify(
                f"Cannot write the data cache {self.folder} ({error.strerror or error}), so each rank keeps "
                "its own copy in memory. Choose another folder with --data-cache-path."
            )


def _load(entry: Path, names: tuple[str, ...]) -> Arrays | None:
    try:
        return {name: np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r")) for name in names}
    except (OSError, ValueError, EOFError):
        return None


def _store(entry: Path, arrays: Arrays) -> None:
    partial = entry.with_name(f".{entry.name}.{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir()
    try:
        entry.mkdir(exist_ok=True)
        for name, values in arrays.items():
            with open(partial / f"{name}.npy", "wb") as file:
                np.save(file, values)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, entry / f"{name}.npy")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
