"""The CTC loss as ops of fixed shapes.

PyTorch's forward op hands backward a table as wide as the longest target. These ops hand it an
empty one, and backward computes the table again. So one plan serves all lengths.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
FUNCTIONS = (torch.ctc_loss, torch.nn.functional.ctc_loss)
_OPERANDS = ("log_probs", "targets", "input_lengths", "target_lengths")


def with_lengths_beside_scores(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Turn the lengths in a call of `FUNCTIONS` into tensors on the device of the scores.

    Only those can be recorded. Eagerly, PyTorch also takes numbers, and tensors on the CPU.
    """
    given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
    scores, targets, *lengths = (given.pop(name) for name in _OPERANDS)
    lengths = [x if isinstance(x, Tensor) else torch.tensor(x, device="cpu") for x in lengths]
    lengths = [x if x.device == scores.device else x.to(scores.device) for x in lengths]
    return (scores, targets, *lengths, *args[len(_OPERANDS) :]), given


def forward(x: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, *options: Any) -> Any:
    _define_ops()
    blank = options[0] if options else 0
    return torch.ops.braidflow.ctc_loss(x, targets, frames, labels, blank), x.new_empty(0)


def backward(grad: Tensor, *args: Any) -> Tensor:
    x, targets, frames, labels, _, _, blank, *zero_infinity = args
    arguments = grad, x, targets, frames, labels, blank, any(zero_infinity)
    return torch.ops.braidflow.ctc_loss_backward(*arguments)


def _losses(x: Tensor, *args: Any) -> Tensor:
    return aten._ctc_loss(x, *args)[0]


def _gradient(grad: Tensor, *args: Any) -> Tensor:
    *operands, blank, zero_infinity = args
    losses, table = aten._ctc_loss(*operands, blank)
    return aten._ctc_loss_backward(
        grad, *operands, losses, table, blank, zero_infinity
    ).contiguous()


@functools.cache
def _define_ops() -> torch.library.Library:
    library = torch.library.Library("braidflow", "FRAGMENT")
    operands = "Tensor x, Tensor targets, Tensor frames, Tensor labels, int blank"
    library.define(f"ctc_loss({operands}) -> Tensor")
    library.impl("ctc_loss", _losses, "CompositeExplicitAutograd")
    library.impl("ctc_loss", lambda x, *_: x.new_empty(x.shape[1]), "Meta")
    library.define(f"ctc_loss_backward(Tensor grad, {operands}, bool zero_infinity) -> Tensor")
    library.impl("ctc_loss_backward", _gradient, "CompositeExplicitAutograd")
    library.impl("ctc_loss_backward", lambda grad, x, *_: x.new_empty(x.shape), "Meta")
    return library
