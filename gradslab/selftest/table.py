"""The rows that the self-test prints."""

from collections import Counter
from typing import NamedTuple

OK, FAILED, SKIPPED, FACT = "ok", "FAILED", "skipped", ""


class Row(NamedTuple):
    name: str
    verdict: str
    detail: str
    """Lines after the first go below the table."""


class Table:
    """Prints each row as it comes, so that a run that is cut short still tells something."""

    def __init__(self, speaks: bool = True) -> None:
        self._speaks, self._rows = speaks, list[Row]()

    def add(self, row: Row) -> None:
        if row in self._rows:
            return  # ranks that are started again repeat their first rows
        if self._rows and self._rows[-1].verdict == FACT != row.verdict:
            self._say("")
        self._rows.append(row)
        self._say(f"{row.name:<17}{row.verdict:<{9 if row.verdict else 0}}{row.detail.splitlines()[0]}")

    def finish(self) -> int:
        """The exit status."""
        for row in self._rows:
            if "\n" in row.detail:
                self._say(f"\n{row.name}: {row.detail}")
        counts = Counter(row.verdict for row in self._rows)
        self._say(f"\n{counts[OK]} passed, {counts[FAILED]} failed, {counts[SKIPPED]} skipped")
        return int(counts[FAILED] > 0)

    def _say(self, line: str) -> None:
        if self._speaks:
            print(line, flush=True)
