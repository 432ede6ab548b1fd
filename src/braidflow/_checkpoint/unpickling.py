"""Read a pickle through an allow-list, with our own builders for OneFlow's and NumPy's classes."""

from __future__ import annotations

import argparse
import collections
import datetime
import io
import pathlib
import pickle
import re
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch

from braidflow._base.errors import UnsuitableCheckpointError
from braidflow._checkpoint.snapshots import DTYPE_OF_NUMBER, read_tensor_directory
from braidflow._tensor.layout.layout import B, P, Placement, Sbp, split
from braidflow._tensor.layout.regions import Shape
from braidflow._tensor.local import Parameter, tag

Allowed = Callable[..., object]
"""A class or function that the caller lets a pickle use."""

# None of these can be made to allocate much more than its arguments take.
_HARMLESS: tuple[Allowed, ...] = (
    set, frozenset, complex, slice, list, dict, int, float, collections.OrderedDict,
    collections.Counter, collections.defaultdict, collections.deque, argparse.Namespace,
    types.SimpleNamespace, datetime.date, datetime.time, datetime.datetime, datetime.timedelta,
    datetime.timezone, pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath,
)  # fmt: skip
_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcSU]\d{1,6}")
_Base: Any = pickle._Unpickler  # The one in C allocates whatever a damaged length asks for.


def unpickle(
    data: bytes,
    path: pathlib.Path,
    allow: Iterable[Allowed] = (),
    persistent: Callable[[tuple[str, object]], object] | None = None,
) -> Any:
    """Load a pickle that uses only harmless classes and those in `allow`.

    `path` is the pickle's file. The tensor folders of a OneFlow pickle are beside it.
    """
    reader = _Unpickler(data, path, allow)
    if persistent is not None:
        reader.persistent_load = persistent
    return reader.load()


def find_moved(saved_name: str, allow: Iterable[Allowed]) -> Allowed | None:
    """Return the allowed class of braidflow's that a file names, whichever module it was in then.

    A pickle names a class by its private module, which may differ in the release that reads it.
    """
    found = [
        kind
        for kind in set(allow)
        if getattr(kind, "__module__", "").startswith("braidflow.")
        and saved_name.endswith(f".{kind.__qualname__}")
    ]
    return found[0] if saved_name.startswith("braidflow.") and len(found) == 1 else None


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    return Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())


class _Pending:
    """A placeholder for an object that is built only once the pickle gives its state."""

    build: Callable[..., object]
    value: object
    arguments: tuple[object, ...]

    def __new__(cls, *arguments: object) -> Self:
        pending = super().__new__(cls)
        pending.arguments = arguments
        return pending


def _built_by(build: Callable[..., object]) -> type:
    return type("Pending", (_Pending,), {"build": staticmethod(build)})


class _ConfigList(_Pending):
    """Becomes a list. That exists from the start, since omegaconf's items refer to their parent."""

    kind: ClassVar[type] = list
    value: list[object] | dict[object, object]

    def __new__(cls) -> Self:
        pending = super().__new__(cls)
        pending.value = cls.kind()
        return pending

    def build(self, state: dict[str, Any]) -> object:
        if not isinstance(state["_content"], self.kind):
            raise ValueError("an omegaconf container has no items")
        fill: Any = self.value.extend if isinstance(self.value, list) else self.value.update
        fill(state["_content"])
        return self.value


class _ConfigDict(_ConfigList):
    kind = dict


def _config_value(state: dict[str, object]) -> object:
    if isinstance(value := state["_val"], str) and "${" in value:
        raise ValueError(f"{value[:100]!r} needs omegaconf: pass its classes in allow=[...]")
    return value


# LiBai gives omegaconf's lists to its optimizers as options, and OneFlow pickles them as they are.
_OMEGACONF = {
    "omegaconf.listconfig.ListConfig": _ConfigList,
    "omegaconf.dictconfig.DictConfig": _ConfigDict,
    "omegaconf.nodes.AnyNode": _built_by(_config_value),
    "omegaconf.base.Metadata": _built_by(dict),
    "omegaconf.base.ContainerMetadata": _built_by(dict),
}


class _Memo(dict[int, object]):
    """The unpickler's memo, which gives the built object in place of its placeholder."""

    def __getitem__(self, key: int) -> object:
        found = super().__getitem__(key)
        return found.value if isinstance(found, _Pending) else found


class _Unpickler(_Base):
    def __init__(self, data: bytes, path: pathlib.Path, allow: Iterable[Allowed]) -> None:
        super().__init__(io.BytesIO(data))
        self.memo, self._path = _Memo(), path
        self._allowed = {_qualified_name(kind): kind for kind in (*_HARMLESS, *allow)}
        tensor, internal = _built_by(self._tensor), "oneflow._oneflow_internal"
        self._builders = {
            "oneflow.Tensor": tensor,
            "oneflow.nn.Parameter": _built_by(lambda state: as_parameter(self._tensor(state))),
            "oneflow.Size": _Size,
            f"{internal}.dtype": _built_by(DTYPE_OF_NUMBER.__getitem__),
            f"{internal}.placement": _built_by(lambda s: Placement(s["type"], s["ranks"])),
            f"{internal}.sbp.sbp": _built_by(_sbp),
            "numpy.dtype": _built_by(_numpy_dtype),
            "numpy.ndarray": None,  # Only ever an argument of `_reconstruct`.
            "numpy.core.multiarray._reconstruct": _built_by(_array),
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
            "numpy.core.numeric._frombuffer": _from_buffer,
            "typing.Any": Any,
            "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
        }
        if not any(name in _OMEGACONF for name in self._allowed):
            self._builders |= _OMEGACONF

    def load(self) -> object:
        result = super().load()
        stored = (*dict.values(self.memo), result)
        if any(isinstance(each, _Pending) and not hasattr(each, "value") for each in stored):
            raise ValueError("an object has no state")
        return result

    def find_class(self, module: str, name: str) -> object:
        module = module.replace("numpy._core", "numpy.core").replace("pathlib._local", "pathlib")
        for table in (self._builders, self._allowed):
            if f"{module}.{name}" in table:
                return table[f"{module}.{name}"]
        if (moved := find_moved(f"{module}.{name}", self._allowed.values())) is not None:
            return moved
        raise UnsuitableCheckpointError(
            f"{self._path}: it needs {module[:100]}.{name[:100]}, which could run code; if you "
            "trust the file, pass that in flow.load(..., allow=[...])"
        )

    def _tensor(self, state: dict[str, Any]) -> torch.Tensor:
        if "path" in state:
            return read_tensor_directory(self._path.parent, state["path"])
        array = np.asarray(state["data"])
        return tag(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))).to(state["dtype"]))

    def _load_build(self) -> None:
        target = self.stack[-2]
        if isinstance(target, _Pending):
            target.value = target.build(self.stack.pop(), *target.arguments)
            self.stack[-1] = target.value
        elif type(target) in self._allowed.values():
            self.load_build()
        else:
            raise ValueError(f"it sets the state of a {type(target).__name__}")

    def _load_bytearray(self) -> None:
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch: ClassVar[dict[int, object]] = {
        **{k: v for k, v in _Base.dispatch.items() if not v.__name__.startswith("load_ext")},
        pickle.BUILD[0]: _load_build,
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }


class _Size:
    def __new__(cls, sizes: Iterable[int] = ()) -> Any:
        return torch.Size(sizes)


def _qualified_name(kind: Allowed) -> str:
    return f"{kind.__module__.replace('pathlib._local', 'pathlib')}.{kind.__qualname__}"


def _sbp(state: tuple[str, int]) -> Sbp:
    return split(state[1]) if state[0] == "S" else {"B": B, "P": P}[state[0]]


def _numpy_dtype(state: tuple[int, str], code: str, *flags: object) -> np.dtype:
    if not _PLAIN_DTYPE.fullmatch(state[1] + code):
        raise ValueError(f"only arrays of numbers and strings are read, not of {code!r}")
    return np.dtype(state[1] + code)


def _array(state: tuple[int, Shape, np.dtype, bool, bytes], *ignored: object) -> np.ndarray:
    _, shape, dtype, by_columns, data = state
    return _from_buffer(data, dtype, shape, "F" if by_columns else "C")


def _from_buffer(
    data: bytes, dtype: np.dtype, shape: Shape, order: Literal["C", "F"]
) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)
