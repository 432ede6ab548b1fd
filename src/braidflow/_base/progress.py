"""A line on standard error that says how far some slow work has come."""

from __future__ import annotations

import shutil
import sys
import time

_SECONDS_PER_UPDATE = 0.1


def on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


class ProgressLine:
    """On a terminal each update replaces the last. A file gets a line for each."""

    def __init__(self, text: str, quiet_seconds: float = 0) -> None:
        """Nothing appears until the work has taken `quiet_seconds`."""
        self._text, self._started = f"braidflow: {text}", time.monotonic()
        self._due, self._is_on_screen = quiet_seconds, False

    def update(self, doing: str = "") -> None:
        if (seconds := time.monotonic() - self._started) < self._due:
            return
        self._due = seconds + _SECONDS_PER_UPDATE
        state = doing and f": {doing}, {seconds:.0f} s"
        if on_terminal():
            self._is_on_screen = True
            width = shutil.get_terminal_size().columns - len(state) - 1
            self._overwrite(self._text[:width] + state)
        else:
            print(self._text + state, file=sys.stderr, flush=True)

    def close(self, stays: bool = False) -> None:
        """Erase the line, or if it `stays`, end it with the time that the work took."""
        seconds = time.monotonic() - self._started
        self._overwrite(f"{self._text} ({seconds:.1f} s)\n" if stays else "")

    def _overwrite(self, line: str) -> None:
        if self._is_on_screen:
            print(f"\x1b[K{line}\r", end="", file=sys.stderr, flush=True)
