"""Send large float32 matrix products to the fastest CPU library that PyTorch or NumPy brings."""

from __future__ import annotations

import functools
import os
import pathlib

import torch
from torch import Tensor

from braidflow import _torch
from braidflow.compiler.plan import Instruction
from braidflow.errors import ArgumentError
from braidflow.runtime import openblas

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
# Below this many multiplications, the way to another library costs more than its kernels save.
SMALLEST_PRODUCT = 1 << 22
_linear = _torch.onednn_linear()


class Library:
    """ATen, which takes any product. The others take large float32 ones on the CPU."""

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
        return openblas.product_into(out, a, b, alpha, beta)


class _OneDnn(Library):
    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return self._in_any_order(a, b).contiguous()

    def addmm(self, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        if not (b.is_contiguous() or b.t().is_contiguous()):
            b = b.contiguous()
        return onednn_linear(a, b.t(), bias)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        product = self._in_any_order(a, b)
        return out.add_(product, alpha=alpha) if beta else torch.mul(product, alpha, out=out)

    def _in_any_order(self, a: Tensor, b: Tensor) -> Tensor:
        (rows, inner), columns = a.shape, b.shape[1]
        # oneDNN copies a transposed left operand, as in a weight's gradient. If that is the big
        # one, it is cheaper to compute the transposed product.
        if not a.is_contiguous() and rows * inner > columns * (inner + rows):
            return self.addmm(None, b.t(), a.t()).t()
        return self.addmm(None, a, b)


ATEN = Library()
_LIBRARIES = {"aten": ATEN, "onednn": _OneDnn(), "openblas": _OpenBlas()}


def library() -> Library:
    """The choice is by CPU model and thread count, never by timing, so that bits repeat."""
    name = os.environ.get("BRAIDFLOW_MATMUL", "auto")
    if name != "auto" and name not in _LIBRARIES:
        raise ArgumentError(f"BRAIDFLOW_MATMUL is auto, aten, onednn or openblas, not {name!r}")
    if name == "onednn" and _linear is None:
        raise ArgumentError("BRAIDFLOW_MATMUL=onednn, but this build of PyTorch has no oneDNN")
    if name == "openblas" and not openblas.threads():
        raise ArgumentError("BRAIDFLOW_MATMUL=openblas, but this build of NumPy has no OpenBLAS")
    return _LIBRARIES[_for_this_cpu() if name == "auto" else name]


def library_for(product: Instruction) -> Library:
    return library() if is_large_on_cpu(product) else ATEN


def is_large_on_cpu(product: Instruction) -> bool:
    """Whether an `mm` or `addmm` is one for the other libraries."""
    *bias, a, b = specs = [register.spec for register in product.inputs]
    if a is None or b is None or product.kwargs or a.numel * b.shape[1] < SMALLEST_PRODUCT:
        return False
    plain = all(s and s.dtype == torch.float32 and s.device.type == "cpu" for s in specs)
    return plain and all(s and s.shape == b.shape[1:] for s in bias)


def may_use_onednn() -> bool:
    return _linear is not None and os.environ.get("BRAIDFLOW_MATMUL", "auto") in ("auto", "onednn")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    assert _linear is not None
    return _linear(x, weight, bias if bias is None else bias.contiguous(), "none", [], "")


def _for_this_cpu() -> str:
    # ATen calls MKL, which keeps its best kernels for Intel's CPUs.
    if not _is_amd():
        return "aten"
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and _linear is not None:
        return "onednn"
    # OpenBLAS has a pool of threads of its own, which would fight with PyTorch's for the cores.
    return "openblas" if openblas.threads() == torch.get_num_threads() == 1 else "aten"


@functools.cache
def _is_amd() -> bool:
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()
