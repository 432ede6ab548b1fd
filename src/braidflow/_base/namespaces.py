"""Build the public modules, which define nothing and only gather names from elsewhere."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from braidflow._base.missing_names import explain_absences


def facade(
    module_name: str, *, forward: Iterable[ModuleType] = (), late: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """Finish a public module: `dir` lists its public names, and a missing name gets advice.

    The public names of the modules in `forward` join `__all__`; the module's own come first, then
    those of each in order. `late` maps names to what `load` imports at their first use.

    Returns the module's `__getattr__`. Assigning that tells type checkers that the module has
    names which they cannot see.
    """
    module, places = sys.modules[module_name], late or {}
    namespace = vars(module)
    sources = {name: each for each in reversed([*forward]) for name in _public_names(each)}
    namespace["__all__"] = sorted({*namespace.get("__all__", ()), *sources})

    def look_up(name: str) -> object:
        if name in places:
            namespace[name] = load(places[name])
        elif name in sources:
            namespace[name] = getattr(sources[name], name)
        else:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return namespace[name]

    def listed() -> list[str]:
        version = namespace.keys() & {"__version__"}
        submodules = (n for n in namespace if n[0] != "_" and f"{module_name}.{n}" in sys.modules)
        return [*{*namespace["__all__"], *sources, *places, *version, *submodules}]

    namespace.update(__getattr__=look_up, __dir__=listed)
    explain_absences(module)
    return namespace["__getattr__"]


def reexport(module_name: str, *sources: ModuleType | Mapping[str, object]) -> None:
    """Add each module's `__all__`, or each table of names. The first to define a name wins."""
    namespace = vars(sys.modules[module_name])
    exported = set(namespace.get("__all__", ()))
    for source in sources:
        if isinstance(source, ModuleType):
            source = {name: getattr(source, name) for name in source.__all__}
        namespace.update({name: value for name, value in source.items() if name not in exported})
        exported.update(source)
    namespace["__all__"] = sorted(exported)


def add_submodule(package: str, name: str, members: Mapping[str, object]) -> ModuleType:
    """Make `package.name` importable, with no file of its own."""
    submodule = ModuleType(f"{package}.{name}")
    vars(submodule).update(members, __spec__=ModuleSpec(submodule.__name__, loader=None))
    explain_absences(submodule)
    return register_submodule(package, name, submodule)


def mirror_submodule(
    package: str, source: ModuleType, replacements: Mapping[str, object]
) -> ModuleType:
    """Make a copy of PyTorch's `source` importable under `package`, with some names replaced."""
    members = {n: replacements.get(n, v) for n, v in vars(source).items() if n[:2] != "__"}
    members["__doc__"] = f"`{source.__name__}` with braidflow's classes."
    return add_submodule(package, source.__name__.rpartition(".")[2], members)


def register_submodule(package: str, name: str, module: ModuleType) -> ModuleType:
    """Make an existing module importable as `package.name`, even if `package` is a single file."""
    vars(sys.modules[package]).setdefault("__path__", [])
    vars(sys.modules[package])[name] = sys.modules[f"{package}.{name}"] = module
    return module


def load(place: str) -> Any:
    """Import `"package.module"` or `"package.module:name"`, and return the module or the object."""
    path, _, name = place.partition(":")
    module = importlib.import_module(path)
    if name:
        return getattr(module, name)
    explain_absences(module)
    return module


def _public_names(source: ModuleType) -> Iterable[str]:
    if hasattr(source, "__all__"):
        return source.__all__
    return [
        name
        for name, value in vars(source).items()
        if not name.startswith("_")
        and not isinstance(value, ModuleType)
        and (getattr(value, "__module__", None) or "torch").startswith("torch")
    ]
