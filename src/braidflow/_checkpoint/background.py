"""The one save that may be running in the background."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable


class BackgroundSave:
    """What `flow.save(..., background=True)` returns."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        # Not a daemon: a program that ends waits for its checkpoint.
        self._thread = threading.Thread(target=self._run, args=(work,), name="braidflow save")
        self._thread.start()
        _pending.append(self)

    def done(self) -> bool:
        """Tell whether `wait` would return or raise at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is whole and durable, or raise what went wrong."""
        self._thread.join()
        if self in _pending:
            _pending.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error


_pending: list[BackgroundSave] = []
os.register_at_fork(after_in_child=_pending.clear)


def finish_pending() -> None:
    while _pending:
        _pending[0].wait()


@atexit.register
def _report_unseen_failure() -> None:
    try:
        finish_pending()
    except Exception as error:
        print(f"braidflow: a background save failed: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An exception here would leave the exit status at 0.
