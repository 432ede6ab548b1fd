"""What the functions of the default session share."""

from __future__ import annotations

import collections
import threading
import warnings
from collections.abc import Callable

import torch

from braidflow._base.errors import FunctionError
from braidflow._compiler.trace.supplies import Source, Sources
from braidflow._oneflow.scopes import runtime_mode
from braidflow._oneflow.scopes.session import default_session

__all__ = ["clear_default_session", "sync_default_session", "sync_default_session_if_normal"]

lock = threading.RLock()
"""Calls take turns, since they share variables."""


class Program:
    """The variables and functions that a program has defined since the session was cleared."""

    def __init__(self) -> None:
        self.variables: dict[str, torch.Tensor] = {}
        self.unrecorded: list[Callable[[], object]] = []
        self.sources: dict[str, Sources] = collections.defaultdict(Sources)
        """What each function reads, whichever of its recordings runs."""
        self.readers: dict[str, Source] = {}
        """Those whose positions are saved with the variables, by their names in a snapshot."""
        self.has_started = False
        self._has_advised = False

    def record_functions(self) -> None:
        """Record the new functions, in order of definition. One that fails is not retried here."""
        with lock:
            while self.unrecorded:
                self.unrecorded.pop(0)()

    def advise_ranks(self, devices: int) -> None:
        if devices > 1 and not self._has_advised:
            self._has_advised = True
            warnings.warn(
                f"one process does the work of {devices} devices; to spread it, start the script "
                f"with `braidflow run --ranks {devices}`",
                stacklevel=2,
            )


_program = Program()


def program() -> Program:
    return _program


def require_normal_mode(what: str) -> None:
    if (mode := runtime_mode.current_mode()) != runtime_mode.NORMAL_MODE:
        raise FunctionError(f"{what} belongs outside a function's body, not in {mode}")


def clear_default_session() -> None:
    """Drop all functions, job names, variables and config."""
    global _program
    require_normal_mode("clear_default_session()")
    with lock:
        _program = Program()
        default_session()._reset()


def eager_execution_enabled() -> bool:
    """Return False: a global function is always compiled."""
    return False


def sync_default_session() -> None:
    """Wait for the calls that are under way."""
    require_normal_mode("sync_default_session()")
    with lock:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def sync_default_session_if_normal() -> None:
    if runtime_mode.current_mode() == runtime_mode.NORMAL_MODE:
        sync_default_session()
