"""A model's inputs and outputs, as NumPy sees them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from braidflow._base.errors import SavedModelError
from braidflow._tensor.layout.calls import TensorSpec


class Port(NamedTuple):
    """A size that depends on the batch is -1."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, spec: TensorSpec, shape: Iterable[int] | None = None) -> Port:
        dtype = torch.float32 if spec.dtype is torch.bfloat16 else spec.dtype  # NumPy lacks it.
        return cls(spec.shape if shape is None else tuple(shape), dtype)

    @property
    def is_batched(self) -> bool:
        return self.shape[:1] == (-1,)

    def __str__(self) -> str:
        return f"{numpy_dtype(self.dtype)}{list(self.shape)}".replace("-1", "batch")


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise SavedModelError(f"NumPy has no {dtype}, so no input or output may have it") from None
