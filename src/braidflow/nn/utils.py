"""`torch.nn.utils`, with gradient clipping that also works on global tensors."""

import torch

from braidflow._base.namespaces import add_submodule, facade, mirror_submodule
from braidflow._eager.optim.gradients import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad", "clip_grad_norm_", "clip_grad_value_", "rnn"]

clip_grad = add_submodule(
    __name__,
    "clip_grad",
    {"clip_grad_norm_": clip_grad_norm_, "clip_grad_value_": clip_grad_value_},
)
rnn = mirror_submodule(__name__, torch.nn.utils.rnn, {})
__getattr__ = facade(__name__, forward=[torch.nn.utils])
