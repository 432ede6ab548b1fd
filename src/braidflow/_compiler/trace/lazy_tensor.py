"""The lazy tensor: a value of the job that is being recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import JobError, LazyValueError
from braidflow._compiler.ir.job import Value
from braidflow._tensor.layout.calls import dtype_name
from braidflow._tensor.wrapper import WrapperTensor

if TYPE_CHECKING:
    from braidflow._compiler.trace.recorder import Recorder


class LazyTensor(WrapperTensor):
    _value: Value
    _recorder: Recorder
    _data_assigned = False

    __torch_function__ = torch_internals.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def _of(cls, value: Value, recorder: Recorder) -> LazyTensor:
        tensor = cls._described(value.spec, value.layout)
        tensor._value, tensor._recorder = value, recorder
        return tensor

    def _become(self, value: Value) -> None:
        """Stand for another value from now on, after an op in place."""
        self._value, self._layout = value, value.layout
        if value.spec != self._spec:
            self._reshape_in_place(value.spec)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch_internals.tree_flatten((args, kwargs))[0]
        recorder = next(leaf._recorder for leaf in leaves if isinstance(leaf, LazyTensor))
        return recorder.record(op, args, kwargs or {})

    @property
    def is_lazy(self) -> bool:
        return True

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.TensorBase.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        # As in eager code, views taken earlier keep the old values.
        value = self._recorder.lazy(other)._value
        if (value.spec.dtype, value.spec.device) != (self._spec.dtype, self._spec.device):
            raise JobError("in a graph, assigning .data cannot change a dtype or a device")
        self._become(value)
        self._data_assigned = True

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise values_needed("numpy()")

    def __bool__(self) -> NoReturn:
        raise values_needed("bool(), or a tensor used as a condition,")

    def tolist(self) -> NoReturn:
        raise values_needed("tolist()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise values_needed("numpy()")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        if spec:
            raise values_needed(f"format({spec!r})")
        return repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return summary(self)


def summary(tensor: Any) -> str:
    """Describe any tensor without reading its values."""
    parts = ["..."]
    with torch_internals.no_torch_functions():
        if getattr(tensor, "is_global", False):
            parts += [f"placement={tensor.placement}", f"sbp={tensor.sbp}"]
        elif tensor.device.type != "cpu":
            parts.append(f"device='{tensor.device}'")
        if isinstance(tensor, LazyTensor):
            parts.append("is_lazy='True'")
        parts.append(f"size={tuple(tensor.shape)}")
        parts.append(f"dtype=oneflow.{dtype_name(tensor.dtype)}")
        if tensor.requires_grad and tensor.is_leaf:
            parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"


def values_needed(what: str, kind: type[Exception] = LazyValueError) -> Exception:
    return kind(
        f"{what} needs the values of a tensor, and a graph's `build` runs before there are "
        "any. Return the tensor from `build` and read it after the call, or use tensor ops of "
        "fixed shape (such as `where`)"
    )
