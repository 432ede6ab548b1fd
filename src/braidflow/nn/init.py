"""`torch.nn.init`, with `data_format` on the Xavier and Kaiming initializers."""

from __future__ import annotations

import torch

from braidflow._base.namespaces import forward, reexport
from braidflow._tensor.methods import initializers


# These two are private in OneFlow, but its model zoo imports them.
def _calculate_fan_in_and_fan_out(tensor: torch.Tensor) -> tuple[int, int]:
    return _calculate_correct_fan(tensor, "fan_in"), _calculate_correct_fan(tensor, "fan_out")


def _calculate_correct_fan(tensor: torch.Tensor, mode: str) -> int:
    return initializers.fan(tensor.shape, mode, "NCHW")


reexport(globals(), initializers)
__getattr__ = forward(globals(), torch.nn.init)
