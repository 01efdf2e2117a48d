"""Values and times that an accelerator produces, read by the host later and without stalling it."""

import time
from contextlib import suppress
from typing import Any

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a CUDA or NPU graph, where nothing can be read or timed."""
    if device.type == "cpu":
        return False
    query = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return query is not None and bool(query())


class Readback:
    """A small tensor on its way to the host. One made in a captured graph shows the latest replay."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values, self._event = tensor.detach(), None
        if not (tensor.is_cpu or is_capturing(tensor.device)):
            self._values = self._values.to("cpu", non_blocking=True)
            self._event = torch.accelerator.current_stream(tensor.device).record_event()

    def ready(self) -> bool:
        """Whether `get` would return without waiting for the device."""
        return self._values.is_cpu and (self._event is None or self._event.query())

    def get(self) -> Any:
        """The tensor's `tolist()`."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._values.tolist()


class Timestamp:
    """The moment at which `device` gets to the work queued so far on the current stream."""

    __slots__ = ("event", "host")

    def __init__(self, device: torch.device, host_time: float | None = None) -> None:
        """`host_time`, by `time.perf_counter()`, dates back a moment on the CPU."""
        self.host, self.event = host_time or time.perf_counter(), None
        if device.type != "cpu" and not is_capturing(device):
            self.event = torch.Event(device, enable_timing=True)
            self.event.record(torch.accelerator.current_stream(device))

    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def ms_since(self, earlier: "Timestamp") -> float:
        """Waits for the device unless both moments are `ready`."""
        if self.event is not None and earlier.event is not None:
            for event in (earlier.event, self.event):
                if not event.query():
                    event.synchronize()
            with suppress(RuntimeError):  # some back ends' events carry no time
                return earlier.event.elapsed_time(self.event)
        return 1e3 * (self.host - earlier.host)
