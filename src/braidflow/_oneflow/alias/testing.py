"""`oneflow.test_utils.test_util`: grids of arguments, dtypes by name, and flat positions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch

from braidflow._base.errors import ArgumentError

_TYPE_NAMES = ("float16", "float32", "double", "int8", "int32", "int64", "uint8")
type_name_to_flow_type: dict[str, torch.dtype] = {n: getattr(torch, n) for n in _TYPE_NAMES}
type_name_to_np_type: dict[str, type[np.generic]] = {n: getattr(np, n) for n in _TYPE_NAMES}


def GenCartesianProduct(sets: Iterable[Iterable[object]]) -> Iterator[tuple[object, ...]]:
    """Yield each way to take one item from every set. The last set varies fastest."""
    return itertools.product(*sets)


def GenArgList(arg_dict: Mapping[str, Iterable[object]]) -> Iterator[tuple[object, ...]]:
    """Yield each combination of the arguments' values, as a tuple."""
    for name, values in arg_dict.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ArgumentError(f"{name} needs a list of values to try, not {values!r}")
    return GenCartesianProduct(arg_dict.values())


def GenArgDict(arg_dict: Mapping[str, Iterable[object]]) -> list[dict[str, object]]:
    """Return each combination of the arguments' values, by name."""
    return [dict(zip(arg_dict, values, strict=True)) for values in GenArgList(arg_dict)]


def FlattenArray(input_array: npt.ArrayLike) -> list[object]:
    return np.ravel(input_array).tolist()


def Array2Numpy(input_array: npt.ArrayLike, target_shape: Sequence[int]) -> npt.NDArray[np.generic]:
    return np.array(input_array).reshape(target_shape)


def Index2Coordinate(idx: int, tensor_shape: Sequence[int]) -> list[int]:
    return [int(position) for position in np.unravel_index(idx, tensor_shape)]


def Coordinate2Index(coordinate: Sequence[int], tensor_shape: Sequence[int]) -> int:
    return int(np.ravel_multi_index(tuple(coordinate), tuple(tensor_shape)))
