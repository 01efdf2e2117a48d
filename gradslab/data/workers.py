"""An ordered map over the standard library's process pool, with a bounded number of items under way."""

import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gradslab.errors import GradslabError

Item = TypeVar("Item")
Result = TypeVar("Result")
ITEMS_PER_WORKER = 3


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result. Closing the generator ends the workers."""
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of a tokenizer's threads
    waiting: deque[tuple[Item, Future[Path]]] = deque()
    # Values travel as files: the pool hangs if a worker is killed halfway through a long message.
    with (
        tempfile.TemporaryDirectory(prefix="gradslab-") as folder,
        ProcessPoolExecutor(workers, context, _start_worker, (folder,)) as pool,
    ):
        shared = _put(Path(folder, "function"), function)
        try:
            for number, item in enumerate(items):
                waiting.append((item, pool.submit(_work, shared, _put(Path(folder, str(number)), item))))
                if len(waiting) >= ITEMS_PER_WORKER * workers:
                    item, future = waiting.popleft()
                    yield item, _take(future.result())
            yield from ((item, _take(future.result())) for item, future in waiting)
        except BrokenExecutor:
            raise GradslabError("A worker died, perhaps for lack of memory. Try fewer --workers.") from None


def _put(path: Path, value: object) -> Path:
    try:
        path.write_bytes(pickle.dumps(value))
    except OSError as error:
        raise GradslabError(f"Cannot write {path}: {error.strerror}. Set TMPDIR to another folder.") from None
    return path


def _take(path: Path) -> Any:
    value = pickle.loads(path.read_bytes())  # written by this run, in a folder that only its user can open
    path.unlink()
    return value


@cache
def _function(path: Path) -> Callable:
    return pickle.loads(path.read_bytes())


def _work(function: Path, item: Path) -> Path:
    return _put(item, _function(function)(_take(item)))


def _start_worker(folder: str) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent cleans up
    threading.Thread(target=end_with_parent, daemon=True).start()
