"""`flow.typing`: the annotations of a global function, and the check of a call against them."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, SupportsIndex, TypeVar, get_args, get_origin

import numpy as np
import torch

from braidflow._base.errors import AnnotationError, ArgumentError
from braidflow._checkpoint.snapshots import NUMBER_OF_DTYPE

__all__ = ["Bundle", "Callback", "ListNumpy", "Numpy"]

_T = TypeVar("_T")


class BasePlaceholder:
    """Describes one input. Each placeholder is a subclass, so that `Tuple[...]` accepts it."""

    shape: ClassVar[tuple[int, ...]]
    dtype: ClassVar[torch.dtype]
    batch_axis: ClassVar[int | None]
    is_list: ClassVar[bool]


_Declaration = type[BasePlaceholder] | tuple["_Declaration", ...]
"""What a parameter is annotated with."""


class _Arrays:
    @classmethod
    def Placeholder(
        cls, shape: Sequence[int], dtype: torch.dtype = torch.float32, batch_axis: int | None = 0
    ) -> Any:
        """Declare a parameter. It is split along `batch_axis`; with None, each device gets all."""
        if not (isinstance(shape, tuple) and shape and all(_is_size(size) for size in shape)):
            raise ArgumentError(f"a placeholder's shape is a tuple of sizes from 1, not {shape!r}")
        if dtype not in NUMBER_OF_DTYPE or dtype == torch.bfloat16:
            raise ArgumentError(f"a placeholder needs a flow dtype that NumPy has, not {dtype!r}")
        if batch_axis is not None:
            if not -len(shape) <= batch_axis < len(shape):
                raise ArgumentError(f"batch_axis {batch_axis} is outside the shape {shape}")
            batch_axis %= len(shape)
        members = {"shape": tuple(map(int, shape)), "dtype": dtype, "batch_axis": batch_axis}
        return type("Placeholder", (BasePlaceholder,), {**members, "is_list": cls is ListNumpy})


class Numpy(_Arrays):
    """One ndarray: the whole batch."""


class ListNumpy(_Arrays):
    """A list of ndarrays, one for each device."""


FixedTensorDef, MirroredTensorDef = Numpy.Placeholder, ListNumpy.Placeholder
"""The oldest names of the placeholders, which programs give as the parameters' defaults."""


class Callback(Generic[_T]):
    """The call returns a function, which hands the result to the callback that it is given."""


class Bundle(Generic[_T]):
    """Any nesting of tuples, lists and dicts."""


def _is_size(size: object) -> bool:
    return isinstance(size, SupportsIndex) and operator.index(size) > 0


class Parameters:
    """A global function's parameters, as their annotations declare them."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name, self._signature = function.__name__, _signature(function)
        self.returns = self._signature.return_annotation
        self._declared = {
            name: self._declaration(parameter)
            for name, parameter in self._signature.parameters.items()
        }
        self.placeholders = [leaf for each in self._declared.values() for leaf in _leaves(each)]

    def call(self, function: Callable[..., _T], blobs: list[torch.Tensor]) -> _T:
        """Call the function with one blob for each placeholder."""
        remaining = iter(blobs)
        return function(**{name: _filled(each, remaining) for name, each in self._declared.items()})

    def checked(
        self, args: Sequence[object], kwargs: Mapping[str, object], devices: int
    ) -> list[Any]:
        """Check a call's arguments, and return the array or list of arrays for each placeholder."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{self._name} takes {list(self._declared)}: {error}") from None
        return [
            array
            for name, declared in self._declared.items()
            for array in _checked(f"{name} of {self._name}", declared, given.get(name), devices)
        ]

    def _declaration(self, parameter: inspect.Parameter) -> _Declaration:
        def parsed(annotation: object) -> _Declaration:
            if get_origin(annotation) is tuple:
                return tuple(map(parsed, get_args(annotation)))
            if isinstance(annotation, type) and issubclass(annotation, BasePlaceholder):
                return annotation
            raise AnnotationError(
                f"annotate {parameter.name} of {self._name} with Numpy.Placeholder(...), "
                "ListNumpy.Placeholder(...) or a Tuple of them"
            )

        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise AnnotationError(f"{self._name} takes only named parameters, not {parameter}")
        # The oldest programs give the placeholder as the default, and annotate nothing.
        annotated = any(p.annotation is not p.empty for p in self._signature.parameters.values())
        return parsed(parameter.annotation if annotated else parameter.default)


def _signature(function: Callable[..., object]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError as error:
        raise AnnotationError(
            f"the annotations of {function.__name__} are strings that need a local name ({error}): "
            "remove `from __future__ import annotations`"
        ) from None


def _leaves(declared: _Declaration) -> list[type[BasePlaceholder]]:
    if isinstance(declared, tuple):
        return [leaf for each in declared for leaf in _leaves(each)]
    return [declared]


def _filled(declared: _Declaration, blobs: Iterator[torch.Tensor]) -> object:
    if isinstance(declared, tuple):
        return tuple([_filled(each, blobs) for each in declared])
    return next(blobs)


def _checked(what: str, declared: _Declaration, given: object, devices: int) -> Iterator[object]:
    if isinstance(declared, tuple):
        items = _as_sequence(what, given, len(declared), "as in its annotation")
        for index, pair in enumerate(zip(declared, items, strict=True)):
            yield from _checked(f"item {index} of {what}", *pair, devices)
        return
    arrays = (
        _as_sequence(what, given, devices, "one for each device") if declared.is_list else [given]
    )
    dtype, shape = np.dtype(str(declared.dtype).partition(".")[2]), declared.shape
    for array in arrays:
        if not isinstance(array, np.ndarray):
            raise ArgumentError(f"{what} must be an ndarray, not {type(array).__name__}")
        if array.dtype != dtype:
            raise ArgumentError(f"{what} must have dtype {dtype}, not {array.dtype}")
        if not declared.is_list and array.shape != shape:
            raise ArgumentError(f"{what} must have shape {shape}, not {array.shape}")
        if array.ndim != len(shape) or array.size > math.prod(shape):
            raise ArgumentError(
                f"{what} must have {len(shape)} axes and no more elements than {shape}, "
                f"not shape {array.shape}"
            )
    yield given


def _as_sequence(what: str, given: object, count: int, why: str) -> Sequence[object]:
    if not isinstance(given, (list, tuple)) or len(given) != count:
        found = len(given) if isinstance(given, (list, tuple)) else type(given).__name__
        raise ArgumentError(f"{what} must be a list or tuple of {count}, {why}, not {found}")
    return given
