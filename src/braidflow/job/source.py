"""Find the line of the user's program that is running."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)


def user_lines(depth: int = 1, only_user: bool = True) -> tuple[str, ...]:
    """Return up to `depth` places as `file:line`, innermost first."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < depth:
        if not (only_user and frame.f_code.co_filename.startswith(_LIBRARIES)):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return tuple(lines)


def located(message: str) -> str:
    """Put the user's line before an error message."""
    return ": ".join([*user_lines(), message])
