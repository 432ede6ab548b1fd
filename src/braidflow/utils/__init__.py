"""Data loading, activation checkpointing, nests of global tensors and exchange with PyTorch."""

from braidflow._base.namespaces import facade
from braidflow._oneflow.switches import load_library
from braidflow.utils import checkpoint, data, global_view, tensor

__all__ = ["checkpoint", "data", "global_view", "load_library", "tensor"]

facade(__name__)
