"""`torch.nn.functional`, with OneFlow's arguments and additions."""

import torch

from braidflow._base.namespaces import facade, reexport
from braidflow._eager import functional as _functional
from braidflow._eager.ops import log_softmax, softmax

__all__ = ["log_softmax", "softmax"]

reexport(__name__, _functional)
__getattr__ = facade(__name__, forward=[torch.nn.functional])
