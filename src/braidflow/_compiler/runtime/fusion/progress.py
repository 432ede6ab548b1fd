"""Say how far compiling has come. Kernels from the cache pass in silence."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


class Progress:
    def __init__(self, job: str) -> None:
        self._job, self._count = job, 0

    def add(self) -> int:
        """Count a stretch, and return its number."""
        self._count += 1
        return self._count

    @contextlib.contextmanager
    def compiling(self, number: int) -> Iterator[None]:
        line = f"braidflow: compiling fused kernel {number} of {self._count} for {self._job}"
        on_terminal = sys.stderr.isatty()
        print(line, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            if on_terminal:
                print(" " * len(line), end="\r", file=sys.stderr, flush=True)
