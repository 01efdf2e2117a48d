"""Background threads that run a collective's algorithm while the caller computes."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable

import torch

from gradslab.comm.protocol import Work


class Job(Work):
    def __init__(self, action: Callable[[], float | None], device: torch.device) -> None:
        self._action: Callable[[], float | None] | None = action
        self._device = device
        self.ended = threading.Event()
        self._error: BaseException | None = None
        self._event = (
            None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
        )

    def run(self, stream: torch.Stream | None) -> None:
        action, self._action = self._action, None
        try:
            if stream is not None and self._event is not None:
                stream.wait_event(self._event)
            self.sum_of_squares = action() if action else None
            if stream is not None:
                self._event = stream.record_event()
        except BaseException as error:
            self._error = error
        self.finished_at = time.perf_counter()
        self.ended.set()

    def wait(self) -> None:
        self.ended.wait()  # the action's own deadlines bound this
        if self._error is not None:
            raise self._error
        if self._event is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._event)


def _serve(jobs: "queue.SimpleQueue[Job | None]", device: torch.device) -> None:
    stream = None
    if device.type != "cpu":
        stream = torch.Stream(device)
        torch.accelerator.set_stream(stream)
    with torch.no_grad():
        while job := jobs.get():
            job.run(stream)
            del job


class Worker:
    """Starts jobs in the order given; with one thread they also end in that order."""

    def __init__(self, device: torch.device, threads: int = 1) -> None:
        self._device = device
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._owed: deque[Job] = deque()
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=_serve, args=(self._jobs, device), name="gradslab-comm", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, action: Callable[[], float | None], before_exit: bool = False) -> Work:
        """With `before_exit` the process stays until the job ends, even if nothing here waits for it."""
        job = Job(action, self._device)
        self._jobs.put(job)
        if before_exit:
            with self._lock:
                self._owed.append(job)
                if len(self._owed) == 1:
                    threading.Thread(target=self._stay, name="gradslab-stay", daemon=False).start()
        return job

    def _stay(self) -> None:
        while True:
            self._owed[0].ended.wait()
            with self._lock:
                self._owed.popleft()
                if not self._owed:
                    return

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(timeout=1)
