"""Every private PyTorch name that braidflow uses, so that an upgrade has one file to check."""

from __future__ import annotations

import torch

OpOverload = torch._ops.OpOverload
TensorBase = torch._C.TensorBase
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_functions = torch._C.DisableTorchFunction
make_subclass = torch.Tensor._make_subclass
