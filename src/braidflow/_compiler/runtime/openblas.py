"""The OpenBLAS in NumPy's wheel, called directly: NumPy itself cannot add to a result."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy  # noqa: F401  # Loads the library.
from torch import Tensor

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


@functools.cache
def _function(name: str) -> Callable[[], int] | None:
    """Find a function in a build with 64-bit sizes, which the signature of `_sgemm` assumes."""
    for package in ("numpy._core", "numpy.core"):
        path = getattr(sys.modules.get(f"{package}._multiarray_umath"), "__file__", None)
        for symbol in (f"scipy_{name}64_", f"{name}64_") if path else ():
            if (found := getattr(ctypes.CDLL(path), symbol, None)) is not None:
                return found
    return None


@functools.cache
def _sgemm() -> Callable[..., None]:
    sgemm: Any = _function("cblas_sgemm")
    size, number, matrix = ctypes.c_int64, ctypes.c_float, (ctypes.c_void_p, ctypes.c_int64)
    sgemm.argtypes = [*[ctypes.c_int] * 3, *[size] * 3, number, *matrix, *matrix, number, *matrix]
    sgemm.restype = None
    return sgemm


def threads() -> int:
    """Return how many threads the library uses, or 0 if NumPy was built on another."""
    count = _function("openblas_get_num_threads")
    return 0 if count is None or _function("cblas_sgemm") is None else count()


def matmul_into(out: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    """Leave `alpha * a @ b + beta * out` in a contiguous `out`. All are float32, none is empty."""
    (rows, inner), columns = a.shape, b.shape[1]
    (a, a_form, a_step), (b, b_form, b_step) = _operand(a), _operand(b)
    _sgemm()(
        *(_ROW_MAJOR, a_form, b_form, rows, columns, inner, alpha),
        *(a.data_ptr(), a_step, b.data_ptr(), b_step, beta, out.data_ptr(), columns),
    )
    return out


def _operand(matrix: Tensor) -> tuple[Tensor, int, int]:
    """Return a matrix as BLAS can read it, whether it is transposed, and its leading stride."""
    matrix = matrix.resolve_neg()
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if across == 1 and down >= columns:
        return matrix, _AS_IT_IS, down
    if down == 1 and across >= rows:
        return matrix, _TRANSPOSED, across
    return matrix.contiguous(), _AS_IT_IS, columns
