"""`torch.nn.init`, with `data_format` on the Xavier and Kaiming initializers."""

from __future__ import annotations

import torch

from braidflow._forward import forward, reexport
from braidflow.tensor.methods import initializers

reexport(globals(), initializers)
__getattr__ = forward(globals(), torch.nn.init)
