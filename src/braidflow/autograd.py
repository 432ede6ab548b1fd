"""`torch.autograd`, handing braidflow tensors to the code that it calls back."""

import torch
from torch import is_grad_enabled
from torch.autograd import functional, graph, profiler

from braidflow._base.namespaces import facade, mirror_submodule
from braidflow._eager.autograd import Function, grad
from braidflow._tensor.local import backward

__all__ = ["Function", "backward", "functional", "grad", "graph", "is_grad_enabled", "profiler"]

mirror_submodule(__name__, torch.autograd.function, {"Function": Function})
__getattr__ = facade(__name__, forward=[torch.autograd])
