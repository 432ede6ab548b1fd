"""`torch.cuda`, with typed constructors that make braidflow tensors."""

import torch

from braidflow._base.namespaces import facade, reexport
from braidflow._eager.creation import CUDA_TENSOR_TYPES

reexport(__name__, CUDA_TENSOR_TYPES)
__getattr__ = facade(__name__, forward=[torch.cuda])
