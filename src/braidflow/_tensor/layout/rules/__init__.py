"""SBP rules by op family. An op with no rule runs on broadcast inputs: slow, never wrong."""

from braidflow._tensor.layout.rules import (
    cutting,
    indexing,
    layers,
    lookups,
    losses,
    pointwise,
    products,
    reductions,
    reshape,
    views,
)

__all__ = [
    "cutting",
    "indexing",
    "layers",
    "lookups",
    "losses",
    "pointwise",
    "products",
    "reductions",
    "reshape",
    "views",
]
