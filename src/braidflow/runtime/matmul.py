"""Send float32 matrix products to the faster of the two CPU libraries in PyTorch's wheel."""

from __future__ import annotations

import functools
import os
import pathlib

import torch

from braidflow import _torch
from braidflow.errors import ArgumentError

# Below this many multiplications, oneDNN's set-up costs more than its kernels save.
SMALLEST_PRODUCT = 1 << 22


def library() -> str:
    """Return "onednn" or "aten". The choice is by CPU model, never by timing, so bits repeat."""
    pinned = os.environ.get("BRAIDFLOW_MATMUL", "auto")
    if pinned not in ("auto", "aten", "onednn"):
        raise ArgumentError(f"BRAIDFLOW_MATMUL is auto, aten or onednn, not {pinned!r}")
    if pinned == "onednn" and _linear is None:
        raise ArgumentError("BRAIDFLOW_MATMUL=onednn, but this build of PyTorch has no oneDNN")
    return _for_this_cpu() if pinned == "auto" else pinned


@functools.cache
def _for_this_cpu() -> str:
    # ATen calls MKL, which uses AVX-512 only on Intel's CPUs.
    info = pathlib.Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "onednn" if amd and wide and _linear is not None else "aten"


_linear = _torch.onednn_linear()


def onednn_addmm(bias: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    assert _linear is not None
    if not (b.is_contiguous() or b.t().is_contiguous()):
        b = b.contiguous()
    return _linear(a, b.t(), bias if bias is None else bias.contiguous(), "none", [], "")


def onednn_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (rows, inner), columns = a.shape, b.shape[1]
    # oneDNN copies a transposed left operand, as in a weight's gradient. If that is the big one,
    # it is cheaper to compute the transposed product.
    if not a.is_contiguous() and rows * inner > columns * (inner + rows):
        return onednn_addmm(None, b.t(), a.t()).t().contiguous()
    return onednn_addmm(None, a, b)
