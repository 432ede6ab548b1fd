"""Ops that PyTorch calls only on CUDA, in terms of those that every device has.

These forms have SBP rules and fake kernels, and a model that is saved with them runs on a CPU too.
Each takes its op's arguments. A cell hands its backward op a workspace, laid out as CUDA's is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from braidflow._base.torch_internals import OpOverload

aten = torch.ops.aten
_Results = tuple[Tensor | None, ...]


def _wide(x: Tensor) -> Tensor:
    """The cells compute in float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return _wide(gates) if bias is None else _wide(gates) + bias


def _as(like: Tensor, *results: Tensor | None) -> _Results:
    return tuple(x if x is None else x.to(like.dtype) for x in results)


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> _Results:
    sums = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    gates = [x.tanh() if index == 2 else x.sigmoid() for index, x in enumerate(sums)]
    admit, keep, candidate, emit = gates
    new_cell = keep * cell + admit * candidate
    return _as(cell, emit * new_cell.tanh(), new_cell, torch.cat(gates, 1))


def _lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> _Results:
    admit, keep, candidate, emit = _wide(workspace).chunk(4, 1)
    squashed = _wide(new_cell).tanh()
    grad_hidden = torch.zeros_like(squashed) if grad_hidden is None else grad_hidden
    total = aten.tanh_backward(grad_hidden * emit, squashed)
    total = total if grad_cell is None else total + grad_cell
    parts = [
        aten.sigmoid_backward(total * candidate, admit),
        aten.sigmoid_backward(total * cell, keep),
        aten.tanh_backward(total * admit, candidate),
        aten.sigmoid_backward(grad_hidden * squashed, emit),
    ]
    grad_gates = torch.cat(parts, 1)
    return _as(cell, grad_gates, total * keep, grad_gates.sum(0) if has_bias else None)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> _Results:
    seen = _biased(from_input, input_bias).chunk(3, 1)
    recalled = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = ((seen[gate] + recalled[gate]).sigmoid() for gate in (0, 1))
    candidate = (seen[2] + reset * recalled[2]).tanh()
    workspace = torch.cat([reset, keep, candidate, _wide(hidden), recalled[2]], 1)
    return _as(hidden, candidate + keep * (hidden - candidate), workspace)


def _gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> _Results:
    reset, keep, candidate, hidden, recalled = _wide(workspace).chunk(5, 1)
    grad_candidate = aten.tanh_backward(grad * (1 - keep), candidate)
    gates = [
        aten.sigmoid_backward(grad_candidate * recalled, reset),
        aten.sigmoid_backward(grad * (hidden - candidate), keep),
    ]
    sides = [torch.cat([*gates, last], 1) for last in (grad_candidate, grad_candidate * reset)]
    return _as(workspace, *sides, grad * keep, *(x.sum(0) if has_bias else None for x in sides))


def _batch_norm(x: Tensor, *args: Any) -> _Results:
    return *aten.native_batch_norm.default(x, *args), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> _Results:
    """Autograd calls this only in training."""
    *tensors, eps, _ = args
    return aten.native_batch_norm_backward.default(grad, x, *tensors, True, eps, [True] * 3)


PORTABLE_FORMS: dict[OpOverload, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
}
# `ctc_loss` asks these whether to call a library in place of PyTorch's own kernel.
for _name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
    if (_question := getattr(aten, _name, None)) is not None:  # Not every PyTorch has MIOpen's.
        PORTABLE_FORMS |= dict.fromkeys((_question.default, _question.Tensor), lambda *_: False)
