"""What a test can do to the device."""

from contextlib import contextmanager

import torch

from tests.simdev import backend
from tests.simdev.native import library


@contextmanager
def lagging():
    """The device gets nothing done until the host waits for it, or the test calls `catch_up`.

    Until then events are not complete, a non-blocking copy to the host holds garbage, and the pinned
    source of a copy to the device must not change.
    """
    torch.ops.sim.set_lagging(True)
    try:
        yield
    finally:
        torch.ops.sim.set_lagging(False)


def catch_up():
    """Complete all that has been queued. It does not count as a wait."""
    torch.ops.sim.complete()


def stick():
    """From now on no event completes, and a wait blocks for ever.

    Collectives are launched and never run. A peer's device sticks at the first of them.
    """
    library().sim_set_stuck(True)


def used_devices():
    """The indices of the devices on which this process has allocated memory."""
    return [index for index in range(torch.sim.device_count()) if library().sim_used_devices() >> index & 1]


@contextmanager
def capture(stream=None):
    """The rules of `torch.cuda.graph`, on `stream` or a new one. The work runs once, and has no replay."""
    torch.accelerator.synchronize()
    stream = stream or torch.Stream("sim")
    with stream:
        library().sim_begin_capture(stream.stream_id)
        number = library().sim_capture()
        try:
            yield
        finally:
            problem = library().sim_end_capture(stream.stream_id).decode()
    if problem or backend.unjoined(number):
        raise RuntimeError(f"The capture is invalid: {problem or 'a collective was not joined'}")
