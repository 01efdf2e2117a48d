"""The run's one voice on standard output."""

import sys
from importlib.util import find_spec
from typing import Any


class Console:
    """Every rank has one, and only one of them `speaks`. On a terminal it keeps a progress bar."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self._bar: Any = None

    def say(self, text: str) -> None:
        if self._bar is not None:
            self._bar.write(text, file=sys.stdout)
        elif self.speaks:
            print(text, flush=True)

    def notice(self, text: str) -> None:
        self.say(f"notice: {text}")

    def open_bar(self, done: int, total: int) -> None:
        if self.speaks and sys.stdout.isatty() and find_spec("tqdm"):
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
            self._bar = tqdm(initial=done, total=total, file=sys.stdout, bar_format=layout, leave=False)

    def advance_bar(self, done: int, loss: float, tokens_per_s: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.3f}, {tokens_per_s:,.0f} tokens/s", refresh=False)
            self._bar.update(done - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
