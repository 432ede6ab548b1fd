"""The entry points of autograd.

Given a local tensor, PyTorch's would run inside `Tensor.__torch_function__`, and so would every
hook, custom backward and recomputed forward, where ops then give plain tensors. They are given
the tensor's edge in the autograd graph instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from braidflow._base.errors import BackwardError
from braidflow._base.torch_internals import is_wrapper, no_subclass_functions

_FIXES = {
    "does not require grad": (
        "call backward() on a loss that is computed from trainable parameters. A graph's results "
        "have no history: call it inside `build`, and give the graph add_optimizer(optimizer)"
    ),
    "only for scalar outputs": "reduce the loss first, with .mean() or .sum()",
}


def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
    """As `torch.autograd.backward`."""
    _run(torch.autograd.backward, _edges(tensors), *args, **kwargs)


def gradients(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """As `torch.autograd.grad`. The results are not tagged."""
    if not kwargs.get("materialize_grads"):  # Zeros can only be made like a tensor.
        inputs = _edges(inputs)
    return _run(torch.autograd.grad, _edges(outputs), inputs, *args, **kwargs)


def _edges(tensors: Any) -> Any:
    if type(tensors) in (tuple, list):
        return [_edges(tensor) for tensor in tensors]
    if not isinstance(tensors, torch.Tensor) or is_wrapper(tensors) or not tensors.requires_grad:
        return tensors
    with no_subclass_functions(), torch.enable_grad():
        return get_gradient_edge(tensors)


def _run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Such as running out of memory.
            raise
        text = str(error)
        text += next((f"; {fix}" for sign, fix in _FIXES.items() if sign in text), "")
        raise BackwardError(text).with_traceback(error.__traceback__) from error.__cause__
