"""The functions and constants at the top level: OneFlow's where they differ, else PyTorch's."""

from __future__ import annotations

from torch.nn.functional import (
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    gelu,
    mish,
    pad,
    relu,
    selu,
    silu,
    softplus,
    softsign,
)

from braidflow._base.namespaces import reexport
from braidflow._eager.functions import creation, indexing, inherited, ops, types, vision
from braidflow._eager.functions.neural import quick_gelu, softshrink
from braidflow._oneflow import initializer_confs
from braidflow._tensor.deferred import deferring
from braidflow._tensor.methods.ranking import in_top_k, nms

__all__ = [
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "gelu", "in_top_k", "mish", "nms", "pad",
    "quick_gelu", "relu", "selu", "silu", "softplus", "softshrink", "softsign",
]  # fmt: skip

reexport(globals(), creation, indexing, ops, types, vision, deferring, initializer_confs, inherited)
