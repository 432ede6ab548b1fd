"""Ops that need more than one step when their input is split, written in terms of simpler ops.

Each function returns NotImplemented when the op's own rule will do. They use only ATen ops on
their operands, so they run alike in eager mode and in the recorder.
"""

from braidflow._tensor.decompositions import (
    batch_norm,
    foreach,
    half_sums,
    indexing,
    losses,
    reductions,
    softmax,
)
from braidflow._tensor.decompositions.table import DECOMPOSITIONS

__all__ = [
    "DECOMPOSITIONS",
    "batch_norm",
    "foreach",
    "half_sums",
    "indexing",
    "losses",
    "reductions",
    "softmax",
]
