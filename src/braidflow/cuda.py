"""`torch.cuda`, with typed constructors that make braidflow tensors."""

from __future__ import annotations

import torch

from braidflow._base.namespaces import forward
from braidflow._eager.functions import types

__all__ = [name for name in types.__all__ if name.endswith("Tensor")]

globals().update({name: types.tensor_type(name, "cuda") for name in __all__})
__getattr__ = forward(globals(), torch.cuda)
