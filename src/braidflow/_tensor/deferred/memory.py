"""The memory behind a deferred local tensor and its views: a formula at first, values later."""

from __future__ import annotations

import math

import torch

from braidflow._base import torch_internals
from braidflow._tensor.deferred.formulas import Block, Formula, Part, Patched, evaluate, everything
from braidflow._tensor.layout.calls import TensorSpec


class DeferredMemory:
    def __init__(self, contents: Formula | torch.Tensor) -> None:
        self.contents = contents

    def values(self, view: TensorSpec) -> torch.Tensor:
        """Return a plain tensor for the view. All views share memory from now on."""
        if isinstance(formula := self.contents, Formula):
            self.contents = evaluate(formula, everything(formula.shape), view.device)
        assert isinstance(self.contents, torch.Tensor)
        with torch_internals.real_tensors(), torch.inference_mode(False), torch.no_grad():
            # Not a view to autograd, so that it can become a leaf like any other.
            empty = torch.empty(0, dtype=view.dtype, device=view.device)
            return empty.set_(self.contents.untyped_storage(), view.offset, view.shape, view.stride)

    def formula(self, view: TensorSpec) -> Formula | None:
        """Describe the view, if it is a box of a tensor that has no values yet."""
        base = self.contents
        if not isinstance(base, Formula) or base.dtype != view.dtype:
            return None
        if view == TensorSpec.dense(base.shape, view.dtype, view.device):
            return base
        block = _block(base, view)
        return None if block is None else Part(view.shape, view.dtype, base, block)

    def write(self, view: TensorSpec, new: Formula) -> None:
        """Give new values to a view that has a formula."""
        if isinstance(old := self.formula(view), Part) and old is not self.contents:
            new = Patched(old.base.shape, old.dtype, old.base, old.block, new)
        self.contents = new


def _block(base: Formula, view: TensorSpec) -> Block | None:
    if not view.numel or not math.prod(base.shape):
        return None
    wanted = [pair for pair in zip(view.shape, view.stride, strict=True) if pair[0] > 1]
    strides = TensorSpec.dense(base.shape, view.dtype, view.device).stride
    box, offset = [], view.offset
    for length, stride in zip(base.shape, strides, strict=True):
        start, offset = divmod(offset, stride)
        size = wanted.pop(0)[0] if wanted and length > 1 and wanted[0][1] == stride else 1
        if start + size > length:
            return None
        box.append(((start, start + size),))
    return None if wanted else Block(tuple(box), view.shape)
