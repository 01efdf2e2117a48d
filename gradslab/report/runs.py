"""Reads a run's metrics.jsonl, which may still be growing, or cut short by a kill."""

import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradslab.errors import UsageError
from gradslab.trainer.logs.metrics import FILE_NAME, FORMAT_VERSION

Record = dict[str, Any]


def number(record: Any, key: str) -> float:
    """NaN where the value is missing or is not a number."""
    value = record.get(key) if isinstance(record, dict) else None
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def table(record: Record, key: str) -> Record:
    return value if isinstance(value := record.get(key), dict) else {}


@dataclass
class Run:
    folder: Path
    header: Record = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    unreadable_lines: int = 0
    starts: set[float] = field(default_factory=set)
    """The iterations that were done at each start."""

    @property
    def name(self) -> str:
        return str(self.header.get("name") or self.folder.resolve().name)

    @property
    def settings(self) -> Record:
        return table(self.header, "settings")

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record.get("kind") == kind]

    def last(self, kind: str) -> Record:
        return next(reversed(self.of_kind(kind)), {})

    def series(self, kind: str, key: str) -> tuple[list[float], list[float]]:
        records = self.of_kind(kind)
        return [number(record, "iteration") for record in records], [
            number(record, key) for record in records
        ]

    def typical(self, kind: str, key: str) -> float:
        values = [value for value in self.series(kind, key)[1] if not math.isnan(value)]
        return statistics.median(values) if values else math.nan

    def typical_buckets(self) -> Record:
        """The logged step of median length. A start's first step counts only if there is no other."""
        records = self.of_kind("buckets")
        warm = [record for record in records if number(record, "iteration") - 1 not in self.starts] or records
        timed = sorted((each for each in warm if not math.isnan(_reduction_ms(each))), key=_reduction_ms)
        return timed[(len(timed) - 1) // 2] if timed else next(reversed(warm), {})


def _reduction_ms(record: Record) -> float:
    return number(record, "backward_ms") + number(record, "exposed_ms")


def read_run(path: Path) -> Run:
    file = path if path.is_file() else path / FILE_NAME
    run = Run(file.parent)
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            for line in filter(str.strip, lines):
                _add(run, line)
    except OSError as error:
        raise UsageError(
            f"Cannot read {file}: {error.strerror}. Give the folder that was the trainer's --run-dir, "
            "--tensorboard-dir or --save."
        ) from None
    if not run.header:
        raise UsageError(f"{file} holds no run yet. Wait for training to start, or give another folder.")
    if number(run.header, "version") > FORMAT_VERSION:
        raise UsageError(f"{file} was written by a newer gradslab. Upgrade to read it.")
    return run


def _add(run: Run, line: str) -> None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        run.unreadable_lines += 1
    elif record.get("kind") == "run":
        # A resumed run does again what came after its checkpoint.
        start, run.header = number(record, "start_iteration"), record
        run.starts = {earlier for earlier in run.starts if earlier < start} | {start}
        run.records = [r for r in run.records if number(r, "iteration") <= start and r.get("kind") != "end"]
    else:
        run.records.append(record)
