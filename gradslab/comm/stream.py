"""Runs a collective's algorithm on an accelerator, beside the caller's computing.

NCCL and HCCL need every launch to come from one thread, in one order on all ranks. Waiting for their work
holds up a stream and not the host, so the calling thread can queue a whole algorithm at once.
"""

from collections.abc import Callable, Iterable

import torch

from gradslab.comm.protocol import Work
from gradslab.device import is_capturing


class StreamWork(Work):
    """All that the current stream has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._captured = device, is_capturing(device)
        self._event = torch.accelerator.current_stream(device).record_event()

    def wait(self) -> None:
        # A capture may not wait for an event from outside it, and need not: it begins on an idle device.
        if self._captured or not is_capturing(self._device):
            torch.accelerator.current_stream(self._device).wait_event(self._event)


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)

    def run(self, action: Callable[[], object], uses: Iterable[torch.Tensor | None] = ()) -> Work:
        """Queue `action` after the current stream's work. `uses` are the caller's tensors that it touches."""
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        for tensor in uses:
            if tensor is not None:
                tensor.record_stream(self._stream)  # or its memory could be reused as soon as it is dropped
        with self._stream, torch.no_grad():
            action()
            return StreamWork(self._device)
