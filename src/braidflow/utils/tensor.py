"""Exchange tensors with PyTorch. Both directions share memory and leave autograd behind."""

from __future__ import annotations

import torch

from braidflow._base.errors import TensorKindError
from braidflow._base.torch_internals import make_subclass
from braidflow._tensor.local import Tensor

__all__ = ["from_torch", "to_torch"]


def from_torch(torch_tensor: torch.Tensor) -> Tensor:
    """A braidflow tensor on the same memory."""
    return make_subclass(Tensor, _local(torch_tensor))


def to_torch(flow_tensor: torch.Tensor) -> torch.Tensor:
    """A plain `torch.Tensor` on the same memory."""
    return make_subclass(torch.Tensor, _local(flow_tensor))


def _local(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if isinstance(tensor, Tensor) and (tensor.is_global or tensor.is_lazy):
        raise TensorKindError("only an eager local tensor has memory to share")
    return tensor
