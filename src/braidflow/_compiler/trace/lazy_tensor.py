"""The lazy tensor: a value of the job that is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch

from braidflow._base import torch_internals
from braidflow._base.context import OpenRecorder
from braidflow._base.errors import JobError, LazyValueError
from braidflow._base.sizes import surely_equal
from braidflow._base.torch_internals import OpOverload
from braidflow._compiler.ir.job import Action, FromLocal, Op, Origin, ToLayout, ToLocal, Value
from braidflow._tensor.layout.calls import TensorSpec, dtype_name
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.wrapper import WrapperTensor

# Ops whose result has its operand's elements in the same order, if it has as many.
_KEEP_ORDER = ("alias", "detach", "expand", "slice", "unsqueeze", "view", "_to_copy")
WAYS_OUT = (
    "Return the tensor from `build` and read it after the call, use tensor ops of fixed shape "
    "(such as `where`), or in an nn.Graph mark the function with @flow.nn.graph.eager_call"
)


class JobRecorder(OpenRecorder, Protocol):
    """What a lazy tensor needs of the `Recorder` that made it."""

    ops: list[Op]

    def lazy(self, tensor: torch.Tensor) -> LazyTensor: ...

    def tensor(self, value: Value) -> LazyTensor: ...

    def record(
        self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]
    ) -> object: ...

    def append(
        self, action: Action, inputs: Sequence[torch.Tensor], outputs: Sequence[Value]
    ) -> None: ...

    def next_origin(self) -> Origin: ...

    def read(self, tensor: torch.Tensor, what: str, as_condition: bool = False) -> Any: ...


class LazyTensor(WrapperTensor):
    """Has a shape, a dtype and a layout, but no values. Its ops go to its recorder."""

    _value: Value
    _recorder: JobRecorder
    _data_assigned = False

    __torch_function__ = torch_internals.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def _of(cls, value: Value, recorder: JobRecorder) -> LazyTensor:
        tensor = cls._described(value.spec, value.layout)
        tensor._value, tensor._recorder = value, recorder
        return tensor

    def _become(self, value: Value) -> None:
        """Stand for another value from now on, after an op in place."""
        self._value, self._layout = value, value.layout
        if not surely_equal(value.spec, self._spec):
            self._reshape_in_place(value.spec)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        leaves = torch_internals.tree_flatten((args, kwargs))[0]
        recorder = next(leaf._recorder for leaf in leaves if isinstance(leaf, LazyTensor))
        return recorder.record(op, args, kwargs or {})

    # The members of `RecordedTensor`, through which conversions and decompositions reach the job.

    def _record_to_layout(self, spec: TensorSpec, layout: Layout) -> LazyTensor:
        return self._record(ToLayout(), Value(spec, layout))

    def _record_from_local(self, spec: TensorSpec, layout: Layout) -> LazyTensor:
        return self._record(FromLocal(), Value(spec, layout))

    def _record_to_local(self, spec: TensorSpec, layout: Layout) -> LazyTensor:
        return self._record(ToLocal(layout), Value(spec))

    def _record(self, action: Action, result: Value) -> LazyTensor:
        self._recorder.append(action, [self], [result])
        return self._recorder.tensor(result)

    def _is_in_backward(self) -> bool:
        return self._recorder.next_origin().phase == "backward"

    def _is_arange(self) -> bool:
        counting: set[Value] = set()  # Values that are such a sequence.
        sharing: set[Value] = set()  # Values through which a write would change one.
        for op in self._recorder.ops:
            if (call := op.call) and any(op.inputs[written] in sharing for written in call.written):
                return False
            if call is None or not op.outputs:
                continue
            name, result = base_name(call.op), op.outputs[0]
            if name == "arange":
                counts = call.get("start", 0) == 0 and call.get("step", 1) == 1
            else:
                counts = name in _KEEP_ORDER and op.inputs[0] in counting
            is_as_long = counts and surely_equal(result.spec.numel, self._spec.numel)
            if is_as_long and result.spec.dtype == torch.int64:
                counting.add(result)
            if result in counting or (call.op.is_view and op.inputs[0] in sharing):
                sharing.update(op.outputs)
        return self._value in counting

    @property
    def is_lazy(self) -> bool:
        return True

    @property
    def data(self) -> torch.Tensor:
        return torch_internals.get_data(self)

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

    def __bool__(self) -> bool:
        return self._recorder.read(self, "bool(), or a tensor used as a condition,", True)

    def tolist(self) -> Any:
        return self._recorder.read(self, "tolist()")

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        raise values_needed("numpy()")

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        if spec:
            raise values_needed(f"format({spec!r})")
        return repr(self)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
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
    """Return the error for code that reads a tensor's values while a job is recorded."""
    return kind(
        f"{what} needs the values of a tensor, and a graph's `build` runs before there are "
        f"any. {WAYS_OUT}"
    )
