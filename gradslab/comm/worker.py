"""Background threads that run a collective's algorithm on the CPU while the caller computes."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

import torch

from gradslab.comm.protocol import Work
from gradslab.health.forks import refuse_in_child


class Job(Work):
    def __init__(self, action: Callable[[], float | None]) -> None:
        self._action: Callable[[], float | None] | None = action
        self.ended = threading.Event()
        self._error: BaseException | None = None
        self._pid = os.getpid()

    def run(self) -> None:
        action, self._action = self._action, None
        try:
            self.sum_of_squares = action() if action else None
        except BaseException as error:
            self._error = error
        self.finished_at = time.perf_counter()
        self.ended.set()

    def wait(self) -> None:
        if not self.ended.is_set():
            refuse_in_child(self._pid)
            self.ended.wait()  # the action's own deadlines bound this
        if self._error is not None:
            raise self._error


def _serve(jobs: "queue.SimpleQueue[Job | None]") -> None:
    with torch.no_grad():
        while job := jobs.get():
            job.run()
            del job


class Worker:
    """Starts jobs in the order given; with one thread they also end in that order."""

    def __init__(self, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._before_exit: deque[Job] = deque()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._threads = [
            threading.Thread(target=_serve, args=(self._jobs,), name="gradslab-comm", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, action: Callable[[], float | None], before_exit: bool = False) -> Work:
        """With `before_exit` the process stays until the job ends, even if nothing here waits for it."""
        refuse_in_child(self._pid)
        job = Job(action)
        self._jobs.put(job)
        if before_exit:
            with self._lock:
                self._before_exit.append(job)
                if len(self._before_exit) == 1:
                    threading.Thread(target=self._delay_exit, name="gradslab-exit", daemon=False).start()
        return job

    def _delay_exit(self) -> None:
        while True:
            self._before_exit[0].ended.wait()
            with self._lock:
                self._before_exit.popleft()
                if not self._before_exit:
                    return

    def close(self) -> None:
        threads, self._threads = self._threads if os.getpid() == self._pid else [], []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(timeout=1)
