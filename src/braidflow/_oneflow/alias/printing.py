"""OneFlow's spelling of dtypes, sizes, devices and errors, for the code that imported `oneflow`.

The first three are PyTorch's objects, so that PyTorch modules keep working. But OneFlow programs
compare `str(x.dtype)` with "oneflow.float32", while torch, transformers and safetensors parse
"torch.float32". Both can hold only if the text depends on who asks, so the methods installed
here look at the calling frame. They are installed by `import oneflow`, never by
`import braidflow`.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType

import torch

from braidflow._base import errors
from braidflow._tensor.comm import world
from braidflow._tensor.local import Tensor

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# In a PyTypeObject, tp_flags follows the object header, ob_size and 18 pointer-sized fields.
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)


@functools.cache
def install() -> None:
    """Replace the printing methods of the three types and `Tensor.type`, and rename the errors."""
    _use_builtin_error_names()
    _respell_tensor_types()
    if any(_flags(cls).value != cls.__flags__ for cls in (torch.dtype, torch.Size, torch.device)):
        warnings.warn("on this Python, dtypes, sizes and devices print as PyTorch's", stacklevel=2)
        return
    # str() of a dtype or a size falls back on its repr().
    _respell(torch.dtype, "__repr__", _renamed)
    _respell(torch.Size, "__repr__", _renamed)
    _respell(torch.device, "__repr__", _indexed)
    _respell(torch.device, "__str__", _indexed)


def _use_builtin_error_names() -> None:
    """Rename each error class after the first built-in error that it derives from.

    OneFlow raises built-in errors, and its programs compare `type(error).__name__`. Tracebacks
    show the qualified name, which stays.
    """
    for kind in vars(errors).values():
        is_error = isinstance(kind, type) and issubclass(kind, errors.BraidflowError)
        if is_error and kind not in (errors.BraidflowError, errors.BackwardError):
            kind.__name__ = next(
                base.__name__
                for base in kind.__mro__
                if base.__module__ == "builtins" and base is not Exception
            )


def _respell_tensor_types() -> None:
    """Have `x.type()` give "oneflow.FloatTensor" and the like."""
    original = Tensor.type

    @functools.wraps(original)
    def respelled(self: Tensor, dtype: object = None, non_blocking: bool = False) -> object:
        result = original(self, dtype, non_blocking)
        is_renamed = dtype is None and imported_oneflow(sys._getframe(1).f_globals)
        return _renamed(str, result) if is_renamed else result

    Tensor.type = respelled  # type: ignore[method-assign]


def _renamed(spell: Callable[[object], str], value: object) -> str:
    return "oneflow" + spell(value).removeprefix("torch")


def _indexed(spell: Callable[[object], str], device: torch.device) -> str:
    if device.index is None and device.type in ("cpu", "cuda"):
        device = torch.device(device.type, world.device_index(device.type))
    return spell(device)


def _respell(cls: type, method: str, for_oneflow: Callable[..., str]) -> None:
    original = getattr(cls, method)

    def spell(self: object) -> str:
        caller = sys._getframe().f_back
        if caller is not None and imported_oneflow(caller.f_globals):
            return for_oneflow(original, self)
        return original(self)

    # Python refuses to set attributes of a C type. Lifting the flag for a moment, unlike
    # writing to the type's dict, lets it update the C slot that repr() and str() call.
    flags = _flags(cls)
    immutable = flags.value & _IMMUTABLE_TYPE
    flags.value &= ~_IMMUTABLE_TYPE
    try:
        setattr(cls, method, spell)
    finally:
        flags.value |= immutable


def _flags(cls: type) -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)


def imported_oneflow(namespace: dict[str, object]) -> bool:
    """Whether a module's globals hold something that came through the alias."""
    if _package(namespace.get("__name__")) in ("braidflow", "torch"):
        return False
    values = list(namespace.values())
    if any(map(_is_alias_module, values)):
        return True
    # `from oneflow import optim` gives the same object as `from braidflow import optim`. Take it
    # for the first unless the module also imported braidflow by name.
    braidflow = sys.modules["braidflow"]
    return all(value is not braidflow for value in values) and any(map(_is_ours, values))


def _is_alias_module(value: object) -> bool:
    """Whether this is `oneflow`, or another module that exists only under that name."""
    kind = type(value)
    return issubclass(kind, ModuleType) and kind.__module__.rpartition(".")[0] == __package__


def _is_ours(value: object) -> bool:
    # Going by type() leaves lazy modules and proxies untouched, which isinstance() would not.
    if type(value) is ModuleType:
        return _package(vars(value).get("__name__")) == "braidflow"
    is_definition = issubclass(type(value), (type, FunctionType))
    return is_definition and _package(getattr(value, "__module__", None)) == "braidflow"


def _package(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""
