"""`torch.nn.init`, with `data_format` on the Xavier and Kaiming initializers."""

import torch

from braidflow._base.namespaces import facade
from braidflow._eager.functional import fan_for_mode, fan_in_and_fan_out
from braidflow._tensor.initializers import (
    kaiming_normal_,
    kaiming_uniform_,
    xavier_normal_,
    xavier_uniform_,
)

__all__ = ["kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"]

# These two are private in OneFlow, but its model zoo imports them.
_calculate_correct_fan = fan_for_mode
_calculate_fan_in_and_fan_out = fan_in_and_fan_out

__getattr__ = facade(__name__, forward=[torch.nn.init])
