"""Namespaces that are PyTorch's own, apart from the few names that braidflow replaces."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from braidflow._base.missing_names import explain_absences


def forward(
    namespace: dict[str, Any], source: ModuleType, names: Iterable[str] | None = None
) -> Callable[[str], Any]:
    """Add `source`'s public names to a module's `__all__`, and return its `__getattr__`."""
    forwarded = set(_public_names(source) if names is None else names)
    namespace["__all__"] = sorted({*namespace.get("__all__", ()), *forwarded})
    namespace["__dir__"] = lambda: namespace["__all__"]

    def look_up(name: str) -> Any:
        if name not in forwarded:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(source, name)
        return namespace[name]

    return look_up


def reexport(namespace: dict[str, Any], *modules: ModuleType) -> None:
    """`from module import *` for each, extending `__all__`. The first to define a name wins."""
    exported = set(namespace.get("__all__", ()))
    for module in modules:
        namespace.update({n: getattr(module, n) for n in module.__all__ if n not in exported})
        exported.update(module.__all__)
    namespace["__all__"] = sorted(exported)


def mirror_submodule(package: str, source: ModuleType, replacements: Mapping[str, Any]) -> None:
    """Make `source` importable under `package`, with `replacements` in place of its own names."""
    leaf = source.__name__.rpartition(".")[2]
    mirror = ModuleType(f"{package}.{leaf}", f"`{source.__name__}` with braidflow's classes.")
    mirror.__spec__ = ModuleSpec(mirror.__name__, loader=None)
    for name, value in vars(source).items():
        if not name.startswith("__"):
            setattr(mirror, name, replacements.get(name, value))
    explain_absences(mirror)
    sys.modules[mirror.__name__] = mirror
    setattr(sys.modules[package], leaf, mirror)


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
