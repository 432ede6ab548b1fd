"""The import hook that resolves `oneflow` and its submodules.

Most `oneflow.x` are the very module `braidflow.x`. The few modules that differ are views of
braidflow's, and OneFlow's inner modules are made from the tables in `names.py`. Public modules are
always found by name, so this layer imports none of them.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import InspectLoader, Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

import torch

from braidflow._base import missing_names, namespaces, torch_internals
from braidflow._base.rank_variables import get_local_rank
from braidflow._compiler.graph.graph import Graph as NativeGraph
from braidflow._oneflow import late_names
from braidflow._oneflow.alias import (
    arguments,
    channels_last,
    environment,
    names,
    printing,
    sorting,
    tensor_members,
)
from braidflow._oneflow.alias.graph_conventions import Graph
from braidflow._tensor import methods

_VIEWED = ("braidflow._C", "braidflow.nn", "braidflow.nn.graph")


def install() -> None:
    """Make `import oneflow` give braidflow. Nothing else changes until that import happens."""
    if not isinstance(loaded := sys.modules.get("oneflow"), (_View, type(None))):
        raise ImportError(
            f"another oneflow is already imported, from {getattr(loaded, '__file__', None)}: "
            "restart Python, and import braidflow.as_oneflow before it"
        )
    if not any(isinstance(finder, _AliasFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AliasFinder())


class _AliasFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == "oneflow":
            origin = importlib.import_module("braidflow").__file__
            return ModuleSpec(fullname, _RootLoader(), origin=origin, is_package=True)
        if fullname.partition(".")[0] not in ("oneflow", "oneflow_api"):
            return None
        module = _module_for(fullname)
        if module is None:
            if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
                return None  # A program only asks whether it exists.
            # Declining would let the next finder load a second copy from braidflow's folders.
            siblings = dir(sys.modules.get(fullname.rpartition(".")[0]))
            reason = missing_names.absence(fullname, siblings)
            raise ModuleNotFoundError(f"No module named {fullname!r}: {reason}", name=fullname)
        origin = vars(module).get("__file__")
        # `__path__` alone does not tell, since the line below gives one to single files too.
        is_file = origin is not None and module.__package__ != module.__name__
        is_package = "__path__" in vars(module) and not is_file
        if module.__name__.startswith("braidflow."):
            vars(module).setdefault("__path__", [])  # In OneFlow it may be a package.
            missing_names.explain_absences(module)
        return ModuleSpec(fullname, _SubmoduleLoader(module), origin=origin, is_package=is_package)


def _module_for(fullname: str) -> ModuleType | None:
    """Return the module that stands for a submodule of `oneflow`, if there is one."""
    if fullname == "oneflow_api":
        return importlib.import_module("oneflow._oneflow_internal")
    parent_name, _, child = fullname.rpartition(".")
    parent = importlib.import_module(parent_name)
    if (listed := _listed_module(fullname.removeprefix("oneflow."))) is not None:
        return listed
    if hasattr(parent, child):
        found = getattr(parent, child)
        # What a public module has imported for its own use is neither listed nor a submodule.
        is_public = child in dir(parent) or f"{parent.__name__}.{child}" in sys.modules
        return found if isinstance(found, ModuleType) and is_public else None
    real = parent._original if isinstance(parent, _View) else parent
    if isinstance(parent, _InnerModule) or _is_private(child) or "__path__" not in vars(real):
        return None
    real_name = f"{real.__name__}.{child}"
    return importlib.import_module(real_name) if importlib.util.find_spec(real_name) else None


def _listed_module(path: str) -> ModuleType | None:
    """Return the module `oneflow.<path>` if the tables have it, or have a module inside it."""
    if path in names.MOVED:
        return _view_if_any(importlib.import_module(names.MOVED[path]))
    return _inner_module(path) if path in names.INNER_PATHS else None


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__") and name != "_C"


class _RootLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _View(spec.name, importlib.import_module("braidflow"))

    def exec_module(self, module: ModuleType) -> None:
        environment.refuse_unsupported_variables()
        vars(module).update(__version__=names.ONEFLOW_VERSION)
        printing.install()
        methods.NEVER_MIXES[:] = [printing.imported_oneflow]
        sorting.install()
        arguments.install()
        tensor_members.install()
        channels_last.install()
        functional = importlib.import_module("braidflow.nn.functional")  # Shared, and not a view.
        vars(functional).update(
            batch_norm=channels_last.batch_norm, gumbel_softmax=arguments.gumbel_softmax
        )
        torch_internals.when_cuda_starts(environment.obey_tf32_variable)
        torch_internals.when_cuda_starts(_select_own_gpu)


def _select_own_gpu() -> None:
    """In OneFlow, plain "cuda" means the GPU numbered by the local rank."""
    if 0 < get_local_rank() < torch.cuda.device_count():
        torch.cuda.set_device(get_local_rank())


class _SubmoduleLoader(Loader):
    def __init__(self, target: ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        # Import returns whatever is in sys.modules afterwards. Returning the target from
        # create_module would instead overwrite its __spec__.
        sys.modules[module.__name__] = self._target

    def get_code(self, name: str) -> CodeType | None:
        """Return the code that `python -m` runs."""
        loader = self._target.__loader__
        return loader.get_code(self._target.__name__) if isinstance(loader, InspectLoader) else None


class _AliasModule(ModuleType):
    """A module that exists only under the name `oneflow`."""

    def __init__(self, name: str, doc: str | None = None) -> None:
        super().__init__(name, doc)
        spec = ModuleSpec(name, None, is_package=True)
        vars(self).update(__path__=[], __spec__=spec, __package__=name)

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self.__name__,)  # For functions that flow.launch sends.

    def _path_of(self, name: str) -> str:
        return f"{self.__name__}.{name}".removeprefix("oneflow.")


class _View(_AliasModule):
    """One of braidflow's modules as OneFlow's, in which a few names, such as `Graph`, differ."""

    def __init__(self, name: str, original: ModuleType) -> None:
        super().__init__(name, original.__doc__)
        self._original = original
        vars(self).update(names.MODULES.get(name.removeprefix("oneflow."), {}))
        if name in ("oneflow", "oneflow._C"):
            vars(self).update(arguments.FUNCTIONS | sorting.FUNCTIONS)
        if name == "oneflow":
            vars(self).update(late_names.ops_of_both_apis(vars(self)))

    def __getattr__(self, name: str) -> object:
        try:
            if not _is_private(name):
                found = getattr(self._original, name)
                _check_variables_at_first_use(name)
                return _for_oneflow(found)
        except AttributeError:
            pass
        if (module := _listed_module(self._path_of(name))) is None:
            missing_names.refuse(self, name, sys._getframe(1))
        vars(self)[name] = module
        return module

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(self._original)} - {"_original"})


class _InnerModule(_AliasModule):
    """One of OneFlow's inner modules. Its submodules and late names load at first use."""

    def __getattr__(self, name: str) -> object:
        path = self._path_of(name)
        if path in names.LATE:
            found = namespaces.load(names.LATE[path])
        elif (found := _listed_module(path)) is None:
            missing_names.refuse(self, name, sys._getframe(1))
        vars(self)[name] = found
        return found

    def __dir__(self) -> list[str]:
        late = (path.rpartition(".")[2] for path in names.LATE)
        return sorted({*vars(self), *(name for name in late if self._path_of(name) in names.LATE)})


@functools.cache
def _check_variables_at_first_use(name: str) -> None:
    """Programs also set variables after their imports. Checking at every use would be slow."""
    if not name.startswith("__"):
        environment.refuse_unsupported_variables()


def _for_oneflow(found: object) -> object:
    """Return what OneFlow programs get in place of one of braidflow's objects; mostly itself."""
    if found is NativeGraph:
        return Graph
    return _view_if_any(found) if isinstance(found, ModuleType) else found


@functools.cache
def _view_if_any(module: ModuleType) -> ModuleType:
    if module.__name__ not in _VIEWED:
        return module
    return _View(module.__name__.replace("braidflow", "oneflow"), module)


@functools.cache
def _inner_module(path: str) -> ModuleType:
    module = _InnerModule(f"oneflow.{path}")
    vars(module).update(names.MODULES.get(path, {}))
    return module
