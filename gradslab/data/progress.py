"""Progress through the input: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from contextlib import suppress
from typing import Any

LOG_SECONDS = 30


class ProgressBar:
    def __init__(self, total_bytes: int) -> None:
        self._total, self._done = total_bytes, 0
        self._started = self._logged = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> "ProgressBar":
        if sys.stderr.isatty():
            with suppress(ImportError):
                from tqdm import tqdm

                self._bar = tqdm(total=self._total, unit="B", unit_scale=True, desc="Tokenizing", leave=False)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif (now := time.monotonic()) - self._logged >= LOG_SECONDS:
            self._logged = now
            rate = self._done / 1e6 / (now - self._started)
            print(
                f"Read {self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB, {rate:.1f} MB/s",
                file=sys.stderr,
            )
