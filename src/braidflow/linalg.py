"""`torch.linalg`."""

import torch

from braidflow._base.namespaces import forward

__getattr__ = forward(globals(), torch.linalg)
