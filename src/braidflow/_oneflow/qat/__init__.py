"""Quantization-aware training. This package is also `nn.qat`, which holds `conv`."""

from braidflow._oneflow.qat import conv

__all__ = ["conv"]
