"""An ordered map over worker processes, with a bounded number of items under way.

Each worker has a pipe of its own. The standard pools share one, and hang when a worker is killed while it
writes a large result.
"""

import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from gradslab.errors import GradslabError

Item = TypeVar("Item")
Result = TypeVar("Result")
ITEMS_PER_WORKER = 3


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result. Closing the generator ends the workers."""
    with ExitStack() as stack:
        pipes = [_start_worker(stack) for _ in range(workers)]
        pickled = pickle.dumps(function)  # once: it may hold a large tokenizer
        for pipe in pipes:
            _talk(pipe.send_bytes, pickled)
        waiting: deque[tuple[Item, Connection]] = deque()
        for item, pipe in zip(items, cycle(pipes)):
            _talk(pipe.send, item)
            waiting.append((item, pipe))
            if len(waiting) >= ITEMS_PER_WORKER * workers:
                yield _collect(*waiting.popleft())
        while waiting:
            yield _collect(*waiting.popleft())


def _start_worker(stack: ExitStack) -> Connection:
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of a tokenizer's threads
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    with theirs:
        process.start()
    for step in (ours.close, process.join, process.kill):  # run in reverse
        stack.callback(step)
    return ours


def _collect(item: Item, pipe: Connection) -> tuple[Item, Any]:
    result = _talk(pipe.recv)
    if isinstance(result, BaseException):
        raise result
    return item, result


def _talk(method: Callable[..., Any], *arguments: object) -> Any:
    try:
        return method(*arguments)
    except (EOFError, OSError):
        raise GradslabError("A worker died, perhaps for lack of memory. Try fewer --workers.") from None


def _serve(pipe: Connection) -> None:
    """Receiving, working and sending each have a thread, so that neither end of the pipe blocks the other."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent cleans up
    working, sending = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    with suppress(EOFError, OSError):
        function = pipe.recv()
        while True:
            sending.submit(_reply, pipe, working.submit(function, pipe.recv()))
    os._exit(0)  # the parent is gone


def _reply(pipe: Connection, future: Future) -> None:
    try:
        pipe.send(future.exception() or future.result())
    except Exception:
        os._exit(1)  # the parent would wait for this reply for ever
