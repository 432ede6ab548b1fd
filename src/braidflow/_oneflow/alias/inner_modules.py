"""Makes OneFlow's inner modules: from `names.MODULES`, and from files such as `framework/*.py`."""

from __future__ import annotations

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from braidflow._base.missing_names import refuse
from braidflow._oneflow.alias.names import MODULES, MOVED

_ALSO_UNDER_PYTHON = ("framework", "eager", "ops", "serving")


class InnerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix("oneflow.")
        if path == "python" and name in _ALSO_UNDER_PYTHON:
            return getattr(sys.modules["oneflow"], name)
        if not name.isidentifier() or (module := find(f"{path}.{name}")) is None:
            refuse(self, name, sys._getframe(1))
        setattr(self, name, module)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


def find(path: str) -> ModuleType | None:
    """Return the module `oneflow.<path>`, if it is an inner one."""
    if path in MOVED:
        return importlib.import_module(MOVED[path])
    if "." in path and Path(__file__).parent.joinpath(f"{path.replace('.', '/')}.py").is_file():
        return None if path.endswith("__") else importlib.import_module(f"{__package__}.{path}")
    if path == "python" or any(f"{known}.".startswith(f"{path}.") for known in MODULES):
        return _module(path)
    return None


@functools.cache
def _module(path: str) -> ModuleType:
    module = InnerModule(f"oneflow.{path}")
    vars(module).update(MODULES.get(path, {}), __path__=[])
    return module
