"""`torch.nn.functional`, with OneFlow's arguments and additions."""

from __future__ import annotations

import torch

from braidflow._base.namespaces import forward, reexport
from braidflow._eager.functions import losses, neural
from braidflow._eager.functions.ops import log_softmax, softmax
from braidflow._eager.functions.vision import deform_conv2d

__all__ = ["deform_conv2d", "log_softmax", "softmax"]

reexport(globals(), losses, neural)
__getattr__ = forward(globals(), torch.nn.functional)
