"""`torch.nn.utils`, with gradient clipping that also works on global tensors."""

from __future__ import annotations

import torch

from braidflow._base.namespaces import forward, mirror_submodule
from braidflow.nn.utils import clip_grad
from braidflow.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad", "clip_grad_norm_", "clip_grad_value_", "rnn"]

mirror_submodule(__name__, torch.nn.utils.rnn, {})
__getattr__ = forward(globals(), torch.nn.utils)
