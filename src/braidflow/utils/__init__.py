"""Data loading, activation checkpointing and exchange with PyTorch."""

from braidflow.utils import checkpoint, data, tensor

__all__ = ["checkpoint", "data", "tensor"]
