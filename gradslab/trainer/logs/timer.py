"""An iteration's times, by the device's clock."""

from collections.abc import Iterator
from typing import TypeVar

import torch

from gradslab.device import Timestamp

T = TypeVar("T")


class StepTimer:
    """Starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = self._updating = self._stopped = Timestamp(device)
        self._fetches: list[tuple[Timestamp, Timestamp]] = []

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """Counts what the device loses to each batch: only its copy, if earlier work hides the rest."""
        asked = Timestamp(self._device)
        for batch in batches:
            self._fetches.append((asked, Timestamp(self._device)))
            yield batch
            asked = Timestamp(self._device)

    def start_update(self) -> None:
        self._updating = Timestamp(self._device)

    def stop(self) -> None:
        self._stopped = Timestamp(self._device)

    def ready(self) -> bool:
        """Whether the device has done all that was queued before `stop`."""
        return self._stopped.ready()

    def read(self) -> tuple[float, float, float]:
        """Milliseconds in all, for data, and for the update."""
        return (
            self._stopped.ms_since(self._started),
            sum(arrived.ms_since(asked) for asked, arrived in self._fetches),
            self._stopped.ms_since(self._updating),
        )
