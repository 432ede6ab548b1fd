"""Send large matmuls to the fastest CPU library that PyTorch or NumPy brings."""

from __future__ import annotations

import functools
import os
import pathlib
import re

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError
from braidflow._base.sizes import estimate, symbols_in
from braidflow._compiler.ir.plan import Instruction, spec_of
from braidflow._compiler.runtime import openblas
from braidflow._tensor.layout.rules.arithmetic import HALF_PRECISION

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.addmm.default)
# Below this many multiplications, calling another library costs more than its kernels save.
SMALLEST_MATMUL = 1 << 22
SMALLEST_WIDENED = 1 << 15
"""Below this many multiplications, half-precision operands are not worth copying to float32."""
_FEWEST_WIDENED_ROWS, _FEWEST_WIDENED_COLUMNS, _WIDENED_ELEMENTS = 4, 256, 1 << 20
_SMALLEST_STEP, _SIZES_TO_A_DOUBLING = 16, 8
_ZEN_5 = 26  # The number of its CPU family.
_linear = torch_internals.onednn_linear()


class Library:
    """ATen, which takes any matmul. Its subclasses take large ones on the CPU."""

    has_free_sizes = False
    """Whether it is for a matmul whose sizes vary between steps."""

    def __repr__(self) -> str:
        return type(self).__name__

    def usual_size(self, size: int) -> int:
        """Return the size to which a varying one should be padded."""
        return size

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.addmm(bias, a, b)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        """Write `alpha * a @ b` to a contiguous `out`, or with a `beta` of 1 add it."""
        return out.addmm_(a, b, beta=beta, alpha=alpha)


class _OpenBlas(Library):
    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((len(a), b.shape[1])), a, b)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((len(a), b.shape[1])).copy_(bias), a, b, beta=1)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        if out.ndim != 2 or not _is_safe(out, a, b):
            return super().into(out, a, b, alpha, beta)
        return openblas.matmul_into(out, a, b, alpha, beta)


class _OneDnn(Library):
    """Its `mm` and `into` also take batches."""

    def usual_size(self, size: int) -> int:
        """oneDNN generates and keeps 0.5 MB of kernels for each shape, so few sizes may occur."""
        step = max(_SMALLEST_STEP, (1 << size.bit_length()) // (2 * _SIZES_TO_A_DOUBLING))
        return -(-size // step) * step

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((*a.shape[:-1], b.shape[-1])), a, b)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return onednn_linear(a, _dense(b).t(), bias)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        if not _is_safe(out, a, b):
            add_matmul = out.baddbmm_ if out.ndim == 3 else out.addmm_
            return add_matmul(a, b, beta=beta, alpha=alpha)
        if (direct := torch_internals.onednn_product()) is not None:
            direct(_dense(a), _dense(b), out, beta, alpha)
        elif out.ndim == 3:
            for matrices in zip(out, a, b, strict=True):
                self.into(*matrices, alpha, beta)
        else:  # PyTorch's op runs on any CPU, but cannot write to a given tensor.
            result = onednn_linear(a, _dense(b).t(), None)
            out.add_(result, alpha=alpha) if beta else torch.mul(result, alpha, out=out)
        return out


class _PaddedOneDnn(_OneDnn):
    """Pads the sizes that vary: any of the rows, the summed axis and the columns."""

    has_free_sizes = True

    def __init__(self, free: tuple[bool, ...]) -> None:
        self._free = free

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return _cut(ONEDNN.mm(*self._padded(a, b)), len(a), b.shape[1])

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        left, right = self._padded(a, b)
        (bias,) = _with_zeros(bias[None], 1, right.shape[1])
        return _cut(ONEDNN.addmm(bias, left, right), len(a), b.shape[1])

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        left, right = self._padded(a, b)
        if out.shape == (len(left), right.shape[1]):
            return ONEDNN.into(out, left, right, alpha, beta)
        result = ONEDNN.mm(left, right)[: len(a), : b.shape[1]]
        return out.add_(result, alpha=alpha) if beta else torch.mul(result, alpha, out=out)

    def _padded(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        sizes = zip((*a.shape, b.shape[1]), self._free, strict=True)
        rows, inner, columns = (self.usual_size(n) if is_free else n for n, is_free in sizes)
        return _with_zeros(a, rows, inner), _with_zeros(b, inner, columns)


class _Widened(Library):
    """Multiplies half precision in float32, and rounds once, as ATen's far slower loops do."""

    def __init__(self, wide: Library) -> None:
        self._wide = wide

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((len(a), b.shape[1])), a, b)

    def bmm(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a.float(), b.float()).to(a.dtype)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((len(a), b.shape[1])).copy_(bias), a, b, beta=1)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        # For a row or two, ATen's dot products take less time than copying the weight.
        if not (a.numel() and b.numel()) or (len(a) < _FEWEST_WIDENED_ROWS and b.stride(0) == 1):
            return super().into(out, a, b, alpha, beta)
        left, width = a.float(), max(_FEWEST_WIDENED_COLUMNS, _WIDENED_ELEMENTS // len(b))
        for part, right in zip(out.split(width, 1), b.split(width, 1), strict=True):
            total = left.new_empty(part.shape)
            self._wide.into(total.copy_(part) if beta else total, left, right.float(), alpha, beta)
            part.copy_(total)
        return out


def _with_zeros(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Enlarge a matrix, and keep it transposed if it is."""
    height, width = matrix.shape
    if (height, width) == (rows, columns):
        return matrix
    if matrix.stride(0) == 1 and not matrix.is_contiguous():
        return _with_zeros(matrix.t(), columns, rows).t()
    return torch.constant_pad_nd(matrix, (0, columns - width, 0, rows - height))


def _cut(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix[:rows] if matrix.shape[1] == columns else matrix[:rows, :columns].contiguous()


def _is_safe(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Tell whether a matmul may go through ctypes, where a bad operand would end the process."""
    return (
        a.dtype == b.dtype == out.dtype == torch.float32
        and all(tensor.is_cpu and tensor.numel() for tensor in (a, b, out))
        and out.ndim in (2, 3)
        and a.ndim == out.ndim
        and a.shape[:-1] == out.shape[:-1]
        and b.shape == (*a.shape[:-2], a.shape[-1], out.shape[-1])
        and out.is_contiguous()
    )


def _dense(matrix: Tensor) -> Tensor:
    return (matrix if matrix.mT.is_contiguous() else matrix.contiguous()).resolve_neg()


ATEN, ONEDNN = Library(), _OneDnn()
_padded_onednn, _widened = functools.cache(_PaddedOneDnn), functools.cache(_Widened)
_LIBRARIES = {"aten": ATEN, "onednn": ONEDNN, "openblas": _OpenBlas()}


def library() -> Library:
    """Choose by CPU model and thread count, never by timing, so that results repeat exactly."""
    name = os.environ.get("BRAIDFLOW_MATMUL", "auto")
    if name != "auto" and name not in _LIBRARIES:
        raise ArgumentError(f"BRAIDFLOW_MATMUL is auto, aten, onednn or openblas, not {name!r}")
    if name == "onednn" and _linear is None:
        raise ArgumentError("BRAIDFLOW_MATMUL=onednn, but this build of PyTorch has no oneDNN")
    if name == "openblas" and not openblas.threads():
        raise ArgumentError("BRAIDFLOW_MATMUL=openblas, but this build of NumPy has no OpenBLAS")
    return _LIBRARIES[_for_this_cpu() if name == "auto" else name]


def library_for(instruction: Instruction) -> Library:
    if not (is_widened(instruction) or is_large_on_cpu(instruction)):
        return ATEN
    a, b = map(spec_of, instruction.inputs[-2:])
    free = tuple(bool(symbols_in(size)) for size in (*a.shape[-2:], b.shape[-1]))
    return library_with(free, a.dtype)


def library_with(free: tuple[bool, ...], dtype: torch.dtype = torch.float32) -> Library:
    """Return the library for a CPU's matmul whose rows, summed axis or columns may vary."""
    if dtype != torch.float32:
        return _widened(library_with(free)) if _lacks_kernels(dtype) else ATEN
    if library() is not ONEDNN or not any(free):
        return library()
    return _padded_onednn(free) if onednn_is_far_ahead() else _LIBRARIES[_without_onednn()]


def onednn_is_far_ahead() -> bool:
    """Tell whether oneDNN is worth padding and copying for: when asked for, and from Zen 5 on."""
    is_asked_for = os.environ.get("BRAIDFLOW_MATMUL") == "onednn"
    return library() is ONEDNN and (is_asked_for or int(_cpu("cpu family") or 0) >= _ZEN_5)


def has_matrix_units() -> bool:
    return "amx_bf16" in _cpu("flags").split()


def is_large_on_cpu(instruction: Instruction) -> bool:
    """Tell whether an `mm` or `addmm` can go to another library than ATen, and is worth it."""
    *bias, a, b = specs = [register.spec for register in instruction.inputs]
    if a is None or b is None or instruction.kwargs:
        return False
    if estimate(a.numel * b.shape[1]) < SMALLEST_MATMUL:
        return False
    plain = all(s and s.dtype == torch.float32 and s.device.type == "cpu" for s in specs)
    return plain and all(s and s.shape == b.shape[1:] for s in bias)


def is_widened(instruction: Instruction) -> bool:
    """Tell whether an `mm`, `addmm` or `bmm` is of a precision that the CPU has no kernels for."""
    *_, a, b = (register.spec for register in instruction.inputs)
    if a is None or b is None or instruction.kwargs or a.device.type != "cpu":
        return False
    return _lacks_kernels(a.dtype) and estimate(a.numel * b.shape[-1]) >= SMALLEST_WIDENED


def _lacks_kernels(dtype: torch.dtype) -> bool:
    is_free = os.environ.get("BRAIDFLOW_MATMUL") != "aten"
    return dtype in HALF_PRECISION and is_free and not torch_internals.has_half_matmul(dtype)


def may_use_onednn() -> bool:
    return _linear is not None and os.environ.get("BRAIDFLOW_MATMUL", "auto") in ("auto", "onednn")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    assert _linear is not None
    return _linear(x, weight, bias if bias is None else bias.contiguous(), "none", [], "")


def _for_this_cpu() -> str:
    # ATen calls MKL, which keeps its best kernels for Intel's CPUs.
    if not _is_amd():
        return "aten"
    if (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch_internals.onednn_product() is not None
    ):
        return "onednn"
    return _without_onednn()


def _without_onednn() -> str:
    # OpenBLAS has a pool of threads of its own, which would fight with PyTorch's for the cores.
    return "openblas" if openblas.threads() == torch.get_num_threads() == 1 else "aten"


def _is_amd() -> bool:
    return _cpu("vendor_id") == "AuthenticAMD"


@functools.cache
def _cpu(field: str) -> str:
    """Return what Linux says of the CPU, or elsewhere nothing."""
    info = pathlib.Path("/proc/cpuinfo")
    found = re.search(
        rf"^{field}\s*: (.*)", info.read_text() if info.exists() else "", re.MULTILINE
    )
    return found[1] if found else ""
