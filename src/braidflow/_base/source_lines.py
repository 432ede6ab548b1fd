"""Find the line of the user's program that is running."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType

import torch

from braidflow._base import rank_variables

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAMEWORKS = (os.path.dirname(torch.__file__) + os.sep, PACKAGE, contextlib.__file__)
# Whatever called these is the command line, and no part of the program.
_LAUNCHERS = tuple(os.path.join(PACKAGE, "_tools", name, "") for name in ("cli", "launcher"))
_PYTHON = (os.path.dirname(os.__file__) + os.sep, "<frozen ", "<braidflow ")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_PLACE = re.compile(r"([^:\n]*(?:\.py|>)):(\d+): ")


def user_lines(depth: int = 1, only_user: bool = True) -> tuple[str, ...]:
    """Return up to `depth` lines of the call stack as `file:line`, innermost first."""
    lines: list[str] = []
    for frame in _frames():
        if len(lines) >= depth:
            break
        if not (only_user and frame.f_code.co_filename.startswith(_FRAMEWORKS)):
            lines.append(_place(frame))
    return tuple(lines)


def user_globals() -> dict[str, object]:
    """Return the globals of the innermost running code that is not braidflow's or PyTorch's."""
    own = (f for f in _frames() if not f.f_code.co_filename.startswith(_FRAMEWORKS))
    return next((frame.f_globals for frame in own), {})


def located(message: str) -> str:
    """Put the user's line before a message, unless that starts with a place of its own."""
    if (place := _users_place()) is None:
        return message
    message = message.replace(f"{place}: ", "")  # It may quote another error from this call.
    if (own := _PLACE.match(message)) is None:
        return f"{place}: {message}"
    return f"{place.partition(': ')[0]}: in {message}" if _INSTALLED.search(own[0]) else message


def advise(message: str) -> None:
    """Warn at the user's line. Only rank 0 does, so that a run warns once."""
    if rank_variables.get_rank() != 0:
        return
    if place := _PLACE.match(message := located(message)):
        warnings.warn_explicit(message[place.end() :], UserWarning, place[1], int(place[2]))
    else:
        warnings.warn(message, stacklevel=2)


def _users_place() -> str | None:
    """The user's innermost line, followed by that of a library which it has called, if any."""
    library = None
    for frame in _frames():
        file = frame.f_code.co_filename
        if file.startswith(_LAUNCHERS):
            break
        if file.startswith(_FRAMEWORKS):
            continue
        if _INSTALLED.search(file):
            library = library or _place(frame)
        elif not file.startswith(_PYTHON):
            return f"{_place(frame)}: in {library}" if library else _place(frame)
    # The program may be an installed package itself. A server's worker thread is not.
    return library if threading.current_thread() is threading.main_thread() else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
