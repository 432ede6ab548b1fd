"""`oneflow.typing`: the annotations of a global function's parameters and result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch

from braidflow._base.errors import ArgumentError
from braidflow._oneflow.proto.data_types import DATA_TYPES

__all__ = ["Bundle", "Callback", "ListNumpy", "Numpy"]

_T = TypeVar("_T")


class _Placeholder:
    """Each placeholder is a class, so that `Tuple[...]` accepts it."""

    shape: ClassVar[tuple[int, ...]]
    dtype: ClassVar[torch.dtype]
    batch_axis: ClassVar[int | None]
    is_list: ClassVar[bool]


class _Arrays:
    @classmethod
    def Placeholder(
        cls, shape: Sequence[int], dtype: torch.dtype = torch.float32, batch_axis: int | None = 0
    ) -> Any:
        """A parameter. Devices share out `batch_axis`; with None, each gets the whole."""
        if not (isinstance(shape, tuple) and shape and all(_is_size(size) for size in shape)):
            raise ArgumentError(f"a placeholder's shape is a tuple of sizes from 1, not {shape!r}")
        if dtype not in DATA_TYPES or dtype == torch.bfloat16:
            raise ArgumentError(f"a placeholder needs a flow dtype that NumPy has, not {dtype!r}")
        if batch_axis is not None:
            if not -len(shape) <= batch_axis < len(shape):
                raise ArgumentError(f"batch_axis {batch_axis} is outside the shape {shape}")
            batch_axis %= len(shape)
        members = {"shape": tuple(map(int, shape)), "dtype": dtype, "batch_axis": batch_axis}
        return type("Placeholder", (_Placeholder,), {**members, "is_list": cls is ListNumpy})


class Numpy(_Arrays):
    """One ndarray: the whole batch."""


class ListNumpy(_Arrays):
    """A list of ndarrays, one for each device."""


class Callback(Generic[_T]):
    """The call returns a function, which hands the result to the callback that it is given."""


class Bundle(Generic[_T]):
    """Any nesting of tuples, lists and dicts."""


def _is_size(size: Any) -> bool:
    return hasattr(size, "__index__") and size > 0
