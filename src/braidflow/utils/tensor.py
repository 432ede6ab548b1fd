"""Exchange tensors with PyTorch. Both directions share memory and leave autograd behind."""

from braidflow._base.namespaces import facade
from braidflow._eager.conversions import from_torch, to_torch

__all__ = ["from_torch", "to_torch"]

facade(__name__)
