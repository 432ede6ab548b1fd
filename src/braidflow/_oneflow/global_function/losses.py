"""`flow.losses`: terms that are added to what a train function minimizes."""

from __future__ import annotations

from torch import Tensor

from braidflow._base.errors import ArgumentError, FunctionError
from braidflow._oneflow.global_function.body import body

__all__ = ["add_loss"]


def add_loss(loss: Tensor) -> None:
    """Have `minimize` add this blob's mean to its loss. A blob that is given twice counts once."""
    current = body("add_loss()")
    if not isinstance(loss, Tensor):
        raise ArgumentError(f"add_loss() takes a blob, not {loss!r}")
    if current.minimized:
        raise FunctionError("call add_loss() before minimize(), which takes the gradients")
    if not any(loss is each for each in current.added_losses):
        current.added_losses.append(loss)
