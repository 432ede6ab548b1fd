"""`oneflow.compatible.single_client`, under which OneFlow 0.5 keeps the `global_function` API."""

import importlib as _importlib
from typing import Any as _Any

__path__: list[str] = []
__version__ = _importlib.import_module("oneflow").__version__


def __getattr__(name: str) -> _Any:
    return getattr(_importlib.import_module("oneflow"), name)
