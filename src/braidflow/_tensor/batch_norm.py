"""Keep batch norm's CPU kernel from the strides that it misreads.

An axis of size 1 may have any stride. With some, PyTorch's backward kernel takes a channels-last
tensor for a contiguous one, and gives wrong gradients. One image whose pixels become a sequence of
tokens is enough. So a tensor that has such an axis goes to the kernel contiguous.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# These run batch norm on a view with one row.
_INSTANCE_NORMS = (functional.instance_norm, torch.instance_norm)
FUNCTIONS = frozenset({functional.batch_norm, torch.batch_norm, *_INSTANCE_NORMS})
BACKWARD = torch.ops.aten.native_batch_norm_backward.default


def _may_be_misread(x: Tensor) -> bool:
    return x.ndim > 3 and 1 in x.shape and x.is_cpu


def forward(function: Callable[..., Any], input: Any, *args: object, **kwargs: object) -> Tensor:
    """Call one of `FUNCTIONS`, for PyTorch's autograd to differentiate."""
    if not (torch.is_grad_enabled() and (function in _INSTANCE_NORMS or _may_be_misread(input))):
        return function(input, *args, **kwargs)
    output = function(input.contiguous(), *args, **kwargs)
    if (node := output.grad_fn) is not None:
        node.register_prehook(
            lambda grads: tuple(g if g is None else g.contiguous() for g in grads)
        )
    return output


def backward(grad: Tensor, x: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """`BACKWARD` on a rank's own tensors."""
    if _may_be_misread(x):
        grad, x = grad.contiguous(), x.contiguous()
    *rest, wanted = args
    # Shape inference promises the input's gradient, whether it is wanted or not.
    return BACKWARD(grad, x, *rest, [True, *wanted[1:]])
