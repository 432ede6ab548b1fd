"""Kernels for cross entropy over many classes, where memory is what costs."""

from __future__ import annotations

import torch
from torch import Tensor

from braidflow._compiler.runtime.matmul import Library
from braidflow._tensor.layout.rules.layers import NO_REDUCTION

_nll_loss = torch.ops.aten.nll_loss_forward.default


def logits_gradient(log_chances: Tensor, target: Tensor, ignored: int, scale: Tensor) -> Tensor:
    """Return the gradient of `scale` times the summed loss, in the memory of `log_chances`."""
    counted = (target != ignored).unsqueeze(1)
    return _errors(log_chances.exp_(), target, counted).mul_(torch.where(counted, scale, 0))


def projected_loss(
    library: Library,
    rows: int,
    wanted: tuple[str, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignored: int,
) -> list[Tensor]:
    """Take the cross entropy of `x @ weight + bias`, holding the logits of so many rows at a time.

    Returns its sum, the count of labels, and the sum's gradient by each of the `wanted`: "x",
    "weight", "weight.T" or "bias".
    """
    width, classes = weight.shape
    shapes = {"x": x.shape, "weight": (width, classes), "weight.T": (classes, width)}
    grads = {name: x.new_empty(shapes.get(name, (classes,))) for name in wanted}
    memory, sums = x.new_empty((rows, classes)), []
    for start in range(0, len(x), rows):
        part, labels = x[start : start + rows], target[start : start + rows]
        logits = memory[: len(part)] if bias is None else memory[: len(part)].copy_(bias)
        library.into(logits, part, weight, beta=int(bias is not None))
        counted, beta = (labels != ignored).unsqueeze(1), int(start > 0)
        sums.append(torch.where(counted[:, 0], _to_chances(logits, labels, ignored), 0).sum())
        if not grads:
            continue
        # Rows without a label are masked in the small operands, which spares a pass.
        errors = _errors(logits, labels, counted)
        if "x" in grads:
            library.into(grads["x"][start : start + rows], errors, weight.t()).mul_(counted)
        if "weight" in grads:
            library.into(grads["weight"], (part * counted).t(), errors, beta=beta)
        if "weight.T" in grads:
            library.into(grads["weight.T"], errors.t(), part * counted, beta=beta)
        if "bias" in grads:
            grads["bias"].addmv_(errors.t(), counted[:, 0].to(x.dtype), beta=beta)
    return [torch.stack(sums).sum(), (target != ignored).sum().to(x.dtype), *grads.values()]


def per_label(grad: Tensor, labels: Tensor) -> Tensor:
    """Without any label the loss is NaN, but PyTorch's gradients are zero."""
    return grad / labels.clamp(min=1)


def _to_chances(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """Turn logits into their softmax, and return each row's loss, with one pass of `exp`.

    The label's chance may underflow, but the largest cannot, so the loss is taken from that.
    """
    below_largest = logits.amax(1) + _nll_loss(logits, labels, None, NO_REDUCTION, ignored)[0]
    return below_largest - torch.softmax(logits, 1, out=logits).amax(1).log()


def _errors(chances: Tensor, target: Tensor, counted: Tensor) -> Tensor:
    """Each class's chance, less 1 at the label. The forward pass has checked the labels."""
    columns = torch.where(counted, target.unsqueeze(1), 0).long()
    return chances.scatter_add_(1, columns, -counted.to(chances.dtype))
