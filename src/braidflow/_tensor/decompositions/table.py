"""The table of decompositions, and what they share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from braidflow._base import torch_internals
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION, reduced_axes
from braidflow._tensor.wrapper import layout_of

DECOMPOSITIONS: dict[torch_internals.OpOverload, Callable[..., Any]] = {}


def decomposes(
    *ops: torch_internals.OpOverload,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def split_dims(*tensors: Tensor) -> set[int]:
    return {dim for t in tensors if (layout := layout_of(t)) for dim in layout.split_dims}


def is_split_along(x: Tensor, dim: Any) -> bool:
    dims = split_dims(x)
    return bool(dims and x.numel()) and not dims.isdisjoint(reduced_axes(x.ndim, dim))


def widened(x: Any) -> Any:
    """Half precision overflows in sums that the whole op would survive."""
    return x.float() if isinstance(x, Tensor) and x.dtype in HALF_PRECISION else x


def count_along(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))
