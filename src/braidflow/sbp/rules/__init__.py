"""SBP rules by op family. An op with no rule runs on broadcast inputs: slow, never wrong."""

from braidflow.sbp.rules import indexing, layers, pointwise, products, reductions, reshape, views

__all__ = ["indexing", "layers", "pointwise", "products", "reductions", "reshape", "views"]
