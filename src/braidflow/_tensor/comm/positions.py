"""Say where a thread is, from its stack: the user's line, and the operation or the graph."""

from __future__ import annotations

import linecache
import os
import sysconfig
from collections.abc import Callable
from types import FrameType

import torch

from braidflow._base.source_lines import PACKAGE

_FRAMEWORKS = (
    os.path.dirname(torch.__file__) + os.sep,
    PACKAGE,
)
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_EXPLAINER = "__explain_line__"


def explain_lines(generated: Callable[..., object], explain: Callable[[int], str]) -> None:
    """Have `explain` say what each line of a generated function does."""
    generated.__globals__[_EXPLAINER] = explain


def describe(frame: FrameType | None) -> str:
    """Describe the stack that ends in `frame`."""
    in_graph = op = entry = ""
    while frame is not None:
        code = frame.f_code
        if explain := frame.f_globals.get(_EXPLAINER):
            in_graph = in_graph or explain(frame.f_lineno)
        elif code.co_filename.startswith(_FRAMEWORKS):
            if not code.co_name.startswith("<"):
                entry = code.co_qualname.rpartition("<locals>.")[2]
            if code.co_name in ("__torch_dispatch__", "__torch_function__"):
                op = getattr(frame.f_locals.get("func"), "__name__", op)
        elif "site-packages" in code.co_filename or not code.co_filename.startswith(_PYTHON):
            break
        frame = frame.f_back
    parts = [f"in {operation}"] if (operation := in_graph or op or entry) else []
    if frame is not None:
        file, line = frame.f_code.co_filename, frame.f_lineno
        parts.append(f"at {file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": "))
    return ", ".join(parts) or "outside the program"
