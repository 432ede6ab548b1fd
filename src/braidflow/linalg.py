"""`torch.linalg`."""

import torch

from braidflow._forward import forward

__getattr__ = forward(globals(), torch.linalg)
