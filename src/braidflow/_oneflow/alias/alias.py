"""Resolves `oneflow` and its submodules to braidflow's own module objects."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

import torch

import braidflow
from braidflow._base import missing_names, torch_internals
from braidflow._base.rank_variables import get_local_rank
from braidflow._oneflow.alias import inner_modules, printing
from braidflow._oneflow.alias.graph import Graph
from braidflow._oneflow.alias.names import MOVED, ONEFLOW_VERSION

_VIEWED = {
    "braidflow.nn": "oneflow.nn",
    "braidflow.nn.graph": "oneflow.nn.graph",
    "braidflow._compiler.graph.graph": "oneflow.nn.graph.graph",
}
"""The modules that hold `Graph`."""


def install() -> None:
    """Make `import oneflow` give braidflow. Nothing else changes until that import happens."""
    if not isinstance(loaded := sys.modules.get("oneflow"), (_View, type(None))):
        raise ImportError(
            f"another oneflow is already imported, from {getattr(loaded, '__file__', None)}: "
            "restart Python, and import braidflow.as_oneflow before it"
        )
    if not any(isinstance(finder, _AliasFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AliasFinder())


class _View(ModuleType):
    """One of braidflow's modules as OneFlow's, which has another version and another `Graph`."""

    def __init__(self, name: str, original: ModuleType) -> None:
        super().__init__(name, original.__doc__)
        self._original = original

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return _in_oneflow(getattr(self._original, name))
        if self._original is braidflow and (module := inner_modules.find(name)) is not None:
            setattr(self, name, module)
            return module
        if (path := f"{self.__name__}.{name}".removeprefix("oneflow.")) in MOVED:
            return _in_oneflow(importlib.import_module(MOVED[path]))
        missing_names.refuse(self, name, sys._getframe(1))

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(self._original)} - {"_original"})

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)  # For functions that flow.launch sends.


def _in_oneflow(found: Any) -> Any:
    if found is braidflow.nn.Graph:
        return Graph
    return _view(found) if isinstance(found, ModuleType) and found.__name__ in _VIEWED else found


@functools.cache
def _view(module: ModuleType) -> ModuleType:
    view = _View(_VIEWED[module.__name__], module)
    spec = ModuleSpec(view.__name__, None, is_package=True)
    vars(view).update(__path__=[], __spec__=spec, __package__=view.__name__)
    return view


class _RootLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _View(spec.name, braidflow)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__version__=ONEFLOW_VERSION, __path__=[])
        vars(braidflow.nn)["optimizer"] = braidflow.optim
        printing.install()
        torch_internals.when_cuda_starts(_select_own_gpu)


def _select_own_gpu() -> None:
    """In OneFlow, plain "cuda" means the GPU numbered by the local rank."""
    if 0 < get_local_rank() < torch.cuda.device_count():
        torch.cuda.set_device(get_local_rank())


class _SubmoduleLoader(Loader):
    def __init__(self, target: ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        # Import hands out whatever is in sys.modules afterwards. Returning the target from
        # create_module would instead overwrite its __spec__.
        sys.modules[module.__name__] = self._target

    def get_code(self, name: str) -> CodeType | None:
        """The code that `python -m` runs."""
        loader: Any = self._target.__loader__
        return loader.get_code(self._target.__name__)


class _AliasFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == "oneflow":
            return ModuleSpec(fullname, _RootLoader(), origin=braidflow.__file__, is_package=True)
        if fullname.partition(".")[0] not in ("oneflow", "oneflow_api"):
            return None
        module = _counterpart(fullname)
        if module is None:
            if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
                return None  # A program only asks whether it exists.
            # Declining would let the next finder load a second copy from braidflow's folders.
            siblings = dir(sys.modules.get(fullname.rpartition(".")[0]))
            reason = missing_names.absence(fullname, siblings)
            raise ModuleNotFoundError(f"No module named {fullname!r}: {reason}", name=fullname)
        # Not by `__path__`, which a plain module has too once it has been looked up.
        is_plain = getattr(module, "__file__", None) and module.__package__ != module.__name__
        is_package = hasattr(module, "__path__") and not is_plain
        if module.__name__.startswith("braidflow."):
            missing_names.explain_absences(module)
            vars(module).setdefault("__path__", [])  # In OneFlow it may be a package.
        return ModuleSpec(
            fullname,
            _SubmoduleLoader(_in_oneflow(module)),
            origin=getattr(module, "__file__", None),
            is_package=is_package,
        )


def _counterpart(name: str) -> ModuleType | None:
    """The module that stands for a submodule of `oneflow`, if there is one."""
    if (path := name.removeprefix("oneflow.")) in MOVED:
        return importlib.import_module(MOVED[path])
    if name == "oneflow_api":
        return importlib.import_module("oneflow._oneflow_internal")
    parent_name, _, child = name.rpartition(".")
    if parent_name == "oneflow" and (inner := inner_modules.find(child)) is not None:
        return inner
    parent = braidflow if parent_name == "oneflow" else importlib.import_module(parent_name)
    parent = parent._original if isinstance(parent, _View) else parent
    if hasattr(parent, child):
        # The attribute decides: importing the package `tensor` would replace `flow.tensor()`.
        attribute = getattr(parent, child)
        return attribute if isinstance(attribute, ModuleType) else None
    if isinstance(parent, inner_modules.InnerModule):
        return None
    real_name = f"{parent.__name__}.{child}"
    return importlib.import_module(real_name) if importlib.util.find_spec(real_name) else None
