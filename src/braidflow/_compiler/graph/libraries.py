"""Tell a program's own code from that of Python, PyTorch, NumPy and braidflow."""

from __future__ import annotations

import collections
import functools
import os
import sys
import sysconfig
from types import ModuleType
from typing import Any

import numpy as np
import torch
from google import protobuf

from braidflow._base.source_lines import PACKAGE

_TORCH, _NUMPY, _PROTOBUF = (
    os.path.dirname(p.__file__ or "") + os.sep for p in (torch, np, protobuf)
)
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_STATEFUL = (
    *(os.path.join(_TORCH, "nn", part) for part in ("modules", "utils")),
    *(_TORCH + part for part in ("optim", "ao", "distributions")),
    *(PACKAGE + part for part in ("nn", "optim", "demo")),
    *(collections.__file__, "<frozen _collections_abc>"),
)


@functools.cache
def is_library(file: str) -> bool:
    is_python = file.startswith(_PYTHON) and "-packages" not in file
    return is_python or file.startswith((_TORCH, _NUMPY, _PROTOBUF, PACKAGE))


@functools.cache
def is_stateful(file: str) -> bool:
    """Tell whether the code in a file reads objects that a program may change."""
    return file.startswith(_STATEFUL) or not is_library(file)


def is_library_object(value: Any) -> bool:
    """Tell whether this is a class or a module of one of those libraries."""
    if issubclass(type(value), type):
        value = sys.modules.get(value.__module__)
    if not issubclass(type(value), ModuleType):
        return False
    names = object.__getattribute__(value, "__dict__")  # Some modules load on any other access.
    if file := names.get("__file__"):
        return is_library(file)
    package = names.get("__name__", "").partition(".")[0]
    return package == "torch" or package in sys.builtin_module_names
