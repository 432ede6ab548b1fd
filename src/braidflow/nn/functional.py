"""`torch.nn.functional`, with OneFlow's arguments and additions."""

from __future__ import annotations

import torch

from braidflow._forward import forward, reexport
from braidflow.functional import losses, neural
from braidflow.functional.ops import log_softmax, softmax
from braidflow.functional.vision import deform_conv2d

__all__ = ["deform_conv2d", "log_softmax", "softmax"]

reexport(globals(), losses, neural)
__getattr__ = forward(globals(), torch.nn.functional)
