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
_linear, _product = _torch.onednn_linear(), _torch.onednn_product()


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
    """Its `mm` and `into` also take batches."""

    def mm(self, a: Tensor, b: Tensor) -> Tensor:
        return self.into(a.new_empty((*a.shape[:-1], b.shape[-1])), a, b)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return onednn_linear(a, _dense(b).t(), bias)

    def into(self, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: int = 0) -> Tensor:
        # A fault inside the library would end the process.
        assert out.shape == (*a.shape[:-1], b.shape[-1]) and a.shape[-1] == b.shape[-2]
        assert _product is not None and out.is_contiguous()
        _product(_dense(a), _dense(b), out, beta, alpha)
        return out


def _dense(matrix: Tensor) -> Tensor:
    return (matrix if matrix.mT.is_contiguous() else matrix.contiguous()).resolve_neg()


ATEN, ONEDNN = Library(), _OneDnn()
_LIBRARIES = {"aten": ATEN, "onednn": ONEDNN, "openblas": _OpenBlas()}


def library() -> Library:
    """The choice is by CPU model and thread count, never by timing, so that bits repeat."""
    name = os.environ.get("BRAIDFLOW_MATMUL", "auto")
    if name != "auto" and name not in _LIBRARIES:
        raise ArgumentError(f"BRAIDFLOW_MATMUL is auto, aten, onednn or openblas, not {name!r}")
    if name == "onednn" and _product is None:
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
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and _product is not None:
        return "onednn"
    # OpenBLAS has a pool of threads of its own, which would fight with PyTorch's for the cores.
    return "openblas" if openblas.threads() == torch.get_num_threads() == 1 else "aten"


@functools.cache
def _is_amd() -> bool:
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()
