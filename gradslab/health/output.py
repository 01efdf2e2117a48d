"""Messages from threads and signal handlers."""

import os
from contextlib import suppress


def say(line: str) -> None:
    """One raw write: lines do not mix, and a stuck thread's lock on stderr is no obstacle."""
    with suppress(OSError):
        os.write(2, (("\n" if os.isatty(2) else "") + line + "\n").encode())
