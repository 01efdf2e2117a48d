"""metrics.jsonl, which `gradslab report` reads."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradslab.errors import UsageError

FILE_NAME = "metrics.jsonl"
FORMAT_VERSION = 1


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    """Appends one JSON object a line, unbuffered, so that a live or killed run can be read."""

    def __init__(self, run_dir: str, notify: Callable[[str], None]) -> None:
        self._path, self._notify = Path(run_dir, FILE_NAME), notify
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab+", buffering=0)
            # A killed run can leave half a line.
            if size := self._file.tell():
                self._file.seek(size - 1)
                self._file.write(b"" if self._file.read(1) == b"\n" else b"\n")
        except OSError as error:
            raise UsageError(
                f"Cannot write {self._path}: {error.strerror}. Choose another folder: it is --run-dir, else"
                " --tensorboard-dir, else --save."
            ) from None

    def write(self, kind: str, **values: Any) -> None:
        if self._file.closed:
            return
        line = json.dumps({"kind": kind, **{key: _finite(value) for key, value in values.items()}})
        try:
            self._file.write(line.encode() + b"\n")
        except OSError as error:
            self._notify(f"Cannot write {self._path}: {error.strerror}. Training goes on without it.")
            self._file.close()

    def close(self) -> None:
        self._file.close()
