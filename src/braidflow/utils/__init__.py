"""Data loading, activation checkpointing, nests of global tensors and exchange with PyTorch."""

from braidflow.utils import checkpoint, data, global_view, tensor

__all__ = ["checkpoint", "data", "global_view", "tensor"]
