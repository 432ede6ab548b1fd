"""`torch.linalg`."""

import torch

from braidflow._base.namespaces import facade

__getattr__ = facade(__name__, forward=[torch.linalg])
