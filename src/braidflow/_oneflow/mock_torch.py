"""`oneflow.mock_torch`: make `import torch` give OneFlow, in programs and their libraries.

braidflow runs on the real PyTorch, which imports much of itself late, and which pickle finds by
name. So `sys.modules` is left alone, and an import is redirected according to who asks for it.

This file imports only the standard library, since `mock_torch_site` loads it as Python starts.
"""

from __future__ import annotations

import argparse
import builtins
import functools
import importlib
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Self

__all__ = ["disable", "enable"]

_SITE = os.path.join(os.path.dirname(__file__), "mock_torch_site")
_VARIABLES = {"lazy": "ONEFLOW_MOCK_TORCH_LAZY", "verbose": "ONEFLOW_MOCK_TORCH_VERBOSE"}
# These are what braidflow and PyTorch are made of, or call with plain tensors.
_NEVER_MOCKED = sys.stdlib_module_names | {
    "braidflow", "cloudpickle", "functorch", "oneflow", "onnx", "onnx_ir", "onnxruntime",
    "onnxscript", "opt_einsum", "safetensors", "scipy", "sympy", "torch", "torchgen", "triton",
    "_remote_module_non_scriptable",  # PyTorch generates it.
}  # fmt: skip


class _Mode(NamedTuple):
    packages: Mapping[str, str]
    """The package that stands for each mocked one. It is empty while the mock is off."""
    lazy: bool = False
    verbose: bool = False


_mode = _Mode({})


def enable(
    lazy: bool | None = None,
    verbose: bool | None = None,
    extra_dict: Mapping[str, str] | None = None,
) -> _Switch:
    """Make later imports of `torch` give OneFlow, from now on or for a `with` block.

    With `lazy`, an unknown name gives a dummy, whose uses `verbose` prints. `extra_dict` names
    other packages to replace, as in `{"torchvision": "flowvision"}`.
    """
    return _Switch(_enabled(lazy, verbose, extra_dict), sys._getframe(1).f_globals)


def disable() -> _Switch:
    """Make later imports of `torch` give PyTorch again, from now on or for a `with` block."""
    return _Switch(_Mode({}), sys._getframe(1).f_globals)


def _enabled(
    lazy: bool | None = None, verbose: bool | None = None, extra: Mapping[str, str] | None = None
) -> _Mode:
    for name in extra or ():
        if not name.isidentifier():
            raise ValueError(f"the keys of extra_dict are top-level packages, not {name!r}")
    preset = {option: os.environ.get(name) == "1" for option, name in _VARIABLES.items()}
    return _Mode(
        {**(extra or {}), "torch": "oneflow"},
        preset["lazy"] if lazy is None else lazy,
        preset["verbose"] if verbose is None else verbose,
    )


class _Switch:
    """Sets a mode when it is made, and as a context manager brings the earlier one back."""

    def __init__(self, mode: _Mode, caller: dict[str, object]) -> None:
        self._earlier, self._caller = _mode, caller
        self._set(mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._set(self._earlier)

    def _set(self, mode: _Mode) -> None:
        _set_mode(mode)
        real, mock = importlib.import_module("torch"), _mocked("torch")
        if (bound := self._caller.get("torch", real)) is real or bound is mock:
            self._caller["torch"] = mock if mode.packages else real


def _set_mode(mode: _Mode) -> None:
    global _mode
    _mode = mode
    if mode.packages:
        _hook_imports()


@functools.cache
def _hook_imports() -> None:
    """Wrap both ways to import. The wrappers stay, since others may wrap them in turn."""
    plain_import, plain_import_module = builtins.__import__, importlib.import_module

    def __import__(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        # C code passes an empty list, and then takes the module from `sys.modules`.
        if level or fromlist == [] or not _is_mocked(name, sys._getframe().f_back):
            return plain_import(name, globals, locals, fromlist, level)
        module = _import(name)
        if not fromlist:
            return _import(name.partition(".")[0])
        if not isinstance(module, (_Proxy, _Dummy)):
            return plain_import(module.__name__, globals, locals, fromlist)
        for member in fromlist:
            if member != "*" and not hasattr(module, member):
                raise _MissingModule(_absence(f"{name}.{member}"), name=f"{name}.{member}")
        return module

    def import_module(name: str, package: str | None = None) -> object:
        if _is_mocked(name, sys._getframe().f_back):
            return _import(name)
        return plain_import_module(name, package)

    vars(builtins).update(__import__=__import__)
    vars(importlib).update(import_module=functools.wraps(plain_import_module)(import_module))


def _is_mocked(name: str, asker: FrameType | None) -> bool:
    if name.partition(".")[0] not in _mode.packages:
        return False
    while asker is not None and "__name__" not in asker.f_globals:  # Code that `exec` runs.
        asker = asker.f_back
    if asker is None:
        return False
    module = getattr(asker.f_globals.get("__spec__"), "name", asker.f_globals["__name__"])
    return str(module).partition(".")[0] not in _NEVER_MOCKED


def _import(name: str) -> ModuleType | _Dummy:
    package, dot, path = name.partition(".")
    if package != "torch":
        return importlib.import_module(_mode.packages[package] + dot + path)
    if (module := _mocked(name)) is not None:
        return module
    if _mode.lazy:
        return _Dummy(name)
    raise _MissingModule(_absence(name), name=name)


@functools.cache
def _mocked(name: str) -> ModuleType | None:
    """Return what stands for the module `torch` or `torch.<path>`, if anything does."""
    importlib.import_module("braidflow.as_oneflow")
    ours, real = map(_imported_if_any, (name.replace("torch", "oneflow", 1), name))
    if ours is None or ours is real:
        return real
    return _Proxy(name, [ours] if real is None else [ours, real])


def _imported_if_any(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It exists, and lacks another.
            raise
        return None


class _Proxy(ModuleType):
    """A module of OneFlow's under PyTorch's name. What it lacks comes from PyTorch's module."""

    _mock_sources: list[ModuleType]
    _mock_owners: dict[str, ModuleType]
    _mock_replaced: dict[str, Any]

    def __init__(self, path: str, sources: list[ModuleType]) -> None:
        super().__init__(name := path.replace("torch", "oneflow", 1), sources[0].__doc__)
        vars(self).update(__package__=name, __file__=__file__, __spec__=sources[0].__spec__)
        # The owners are remembered, since asking OneFlow for a name that it lacks is slow.
        vars(self).update(
            _mock_path=path, _mock_sources=sources, _mock_owners={}, _mock_replaced={}
        )

    def _owner(self, name: str) -> ModuleType | None:
        if name not in self._mock_owners:
            if (owner := next((m for m in self._mock_sources if hasattr(m, name)), None)) is None:
                return None
            self._mock_owners[name] = owner
        return self._mock_owners[name]

    def __getattr__(self, name: str) -> object:
        path = f"{self._mock_path}.{name}"
        if (owner := self._owner(name)) is not None:
            found = getattr(owner, name)
            is_ours = owner is self._mock_sources[0]
            if isinstance(found, ModuleType) and (is_ours or path in sys.modules):
                return _mocked(path) or found
            return found
        if not name.startswith("__"):
            if (module := _mocked(path)) is not None:
                return module
            if _mode.lazy:
                return _Dummy(path)
        raise _MissingAttribute(_absence(path))

    def __setattr__(self, name: str, value: object) -> None:
        if (owner := self._owner(name)) is not None:
            self._mock_replaced.setdefault(name, getattr(owner, name))
        setattr(owner or self._mock_sources[0], name, value)

    def __delattr__(self, name: str) -> None:
        """Undo an assignment. Patching tools do that by deleting, as `vars` lacks the name."""
        owner = self._owner(name) or self._mock_sources[0]
        if name in self._mock_replaced:
            setattr(owner, name, self._mock_replaced.pop(name))
        else:
            delattr(owner, name)
        self._mock_owners.pop(name, None)

    def __dir__(self) -> list[str]:
        return sorted({name for source in self._mock_sources for name in dir(source)})

    def __reduce__(self) -> tuple[object, ...]:
        return _mocked, (self._mock_path,)  # For functions that flow.launch sends.


class _Dummy:
    """Stands for an unknown name, so that code which only mentions it can be imported."""

    def __init__(self, path: str) -> None:
        self._mock_path = path
        if _mode.verbose:
            print(f"mock_torch: {path} is a dummy, which does nothing")

    def __getattr__(self, name: str) -> _Dummy:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Dummy(f"{self._mock_path}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> _Dummy:
        return _Dummy(f"{self._mock_path}()")

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __repr__(self) -> str:
        return f"<dummy for {self._mock_path}>"


class _MissingAttribute(AttributeError, NotImplementedError):
    """OneFlow's error, which `hasattr` understands too."""


class _MissingModule(ModuleNotFoundError, NotImplementedError):
    """OneFlow's error, which `except ImportError` catches too."""


def _absence(path: str) -> str:
    return (
        f"{path.replace('torch', 'oneflow', 1)} is not implemented, and PyTorch has no {path}. "
        "If it is never used, mock_torch.enable(lazy=True) gives a dummy"
    )


def main() -> None:
    """Print the shell command that turns the mock on or off for new Python processes."""
    parser = argparse.ArgumentParser("oneflow-mock-torch", description=main.__doc__)
    parser.add_argument("action", nargs="?", choices=["enable", "disable"], default="enable")
    parser.add_argument("--lazy", action="store_true", help="give dummies for unknown names")
    parser.add_argument("--verbose", action="store_true", help="print each use of a dummy")
    options = parser.parse_args()
    is_on = options.action == "enable"
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p not in ("", _SITE)]
    values = {"PYTHONPATH": os.pathsep.join([_SITE] * is_on + others)}
    for option, variable in _VARIABLES.items():
        if getattr(options, option) or variable in os.environ:
            values[variable] = str(int(is_on and getattr(options, option)))
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in values.items()))


if __name__ == "__main__":
    main()
