"""Give a call's results the form that the function's return annotation asks for."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from braidflow._base.errors import AnnotationError, FunctionError
from braidflow._oneflow.global_function.typing import Bundle, Callback, ListNumpy, Numpy

Pieces = Sequence[list[np.ndarray]]
"""For each output, its array on each device. A consistent output has just one."""
Former = Callable[[Pieces], object]
"""Builds a call's result from its arrays."""


class Fetched(NDArrayOperatorsMixin):
    """One blob of a future's result. It also has the attributes and operators of its array."""

    def __init__(self, pieces: list[np.ndarray]) -> None:
        self._pieces = pieces

    def numpy(self) -> np.ndarray:
        """The whole value. The arrays of mirrored devices are joined along axis 0."""
        return self._pieces[0] if len(self._pieces) == 1 else np.concatenate(self._pieces)

    def numpy_list(self) -> list[np.ndarray]:
        return list(self._pieces)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and NumPy both probe for special names.
            raise AttributeError(f"a fetched blob has no attribute {name!r}")
        return getattr(self.numpy(), name)

    def __array__(
        self, dtype: np.typing.DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_unwrapped, kwargs["out"]))
        return getattr(ufunc, method)(*map(_unwrapped, inputs), **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.numpy()[index]

    def __len__(self) -> int:
        return len(self.numpy())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy().item())


def _unwrapped(operand: object) -> object:
    return operand.numpy() if isinstance(operand, Fetched) else operand


class Future:
    """What a function without a return annotation gives. Its result is there already."""

    def __init__(self, result: object) -> None:
        self._result = result

    def get(self) -> Any:
        return self._result

    def async_get(self, callback: Callable[..., object]) -> None:
        callback(self._result)


_LEAVES: dict[object, Callable[[Fetched], object]] = {
    Numpy: Fetched.numpy,
    ListNumpy: Fetched.numpy_list,
    Fetched: lambda fetched: fetched,
}


def require_known(annotation: object, outermost: bool = True) -> None:
    """Refuse a return annotation that a global function cannot have."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (Numpy, ListNumpy, None, type(None), inspect.Signature.empty):
        return
    if origin is Bundle and arguments[0] in (Numpy, ListNumpy):
        return
    if not arguments or origin not in (tuple, list, dict, *[Callback] * outermost):
        raise AnnotationError(f"a global function cannot return {annotation!r}")
    for argument in arguments[origin is dict :]:
        if argument is not Ellipsis:
            require_known(argument, outermost=False)


def former(annotation: object, returned: object, outputs: list[torch.Tensor]) -> Former:
    """Append the blobs in `returned` to `outputs`, and return what builds a result from them."""
    if annotation is inspect.Signature.empty:
        if returned is None:
            return lambda pieces: None
        form = _former(Bundle[Fetched], returned, outputs)
        return lambda pieces: Future(form(pieces))
    if typing.get_origin(annotation) is Callback:
        form = _former(typing.get_args(annotation)[0], returned, outputs)
        return lambda pieces: Future(form(pieces)).async_get
    return _former(annotation, returned, outputs)


def _former(annotation: object, returned: object, outputs: list[torch.Tensor]) -> Former:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if returned is None and (origin is Bundle or annotation in (None, type(None))):
        return lambda pieces: None
    if isinstance(returned, torch.Tensor):
        if leaf := _LEAVES.get(arguments[0] if origin is Bundle else annotation):
            index = len(outputs)
            outputs.append(returned)
            return lambda pieces: leaf(Fetched(pieces[index]))
    elif isinstance(returned, dict) and origin in (dict, Bundle):
        each = annotation if origin is Bundle else arguments[1]
        entries = {key: _former(each, item, outputs) for key, item in returned.items()}
        return lambda pieces: {key: form(pieces) for key, form in entries.items()}
    elif isinstance(returned, (tuple, list)):
        kind = tuple if isinstance(returned, tuple) else list
        if origin is Bundle:
            arguments = (annotation,) * len(returned)
        elif origin is list or Ellipsis in arguments:
            arguments = arguments[:1] * len(returned)
        if origin in (kind, Bundle) and len(arguments) == len(returned):
            forms = [_former(*pair, outputs) for pair in zip(arguments, returned, strict=True)]
            return lambda pieces: kind([form(pieces) for form in forms])
    raise FunctionError(f"the body returns {_summary(returned)} where {annotation!r} is expected")


def _summary(returned: object) -> str:
    if isinstance(returned, (tuple, list)):
        return f"a {type(returned).__name__} of {len(returned)}"
    return "a blob" if isinstance(returned, torch.Tensor) else f"a {type(returned).__name__}"
