"""Ops that rank scores and are both functions and tensor methods."""

from __future__ import annotations

import torch

from braidflow._base.errors import ShapeError

__all__ = ["in_top_k", "nms"]


def in_top_k(targets: torch.Tensor, predictions: torch.Tensor, k: int) -> torch.Tensor:
    """Whether each row's target class is among its `k` best. Ties count in its favour."""
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1]:
        raise ShapeError(
            "in_top_k takes targets of shape (rows,) and predictions of shape (rows, classes), "
            f"not {tuple(targets.shape)} and {tuple(predictions.shape)}"
        )
    classes = targets.clamp(0, predictions.shape[1] - 1)
    score = predictions.gather(1, classes.long().unsqueeze(1))
    better = (predictions > score).sum(1)
    return (better < k) & (classes == targets) & score.squeeze(1).isfinite()


def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Indices, best first, of the `(x1, y1, x2, y2)` boxes that no better kept box overlaps."""
    if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise ShapeError(
            "nms takes boxes of shape (n, 4) and scores of shape (n,), "
            f"not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    low, high = boxes.detach()[:, :2], boxes.detach()[:, 2:]
    areas = (high - low).prod(1)
    waiting = scores.argsort(descending=True, stable=True)
    kept = [waiting[:0]]
    while len(waiting):
        best, rest = waiting[:1], waiting[1:]
        kept.append(best.clone())  # A view would keep all of `waiting` alive.
        sides = torch.minimum(high[best], high[rest]) - torch.maximum(low[best], low[rest])
        shared = sides.clamp(min=0).prod(1)
        overlaps = shared / (areas[best] + areas[rest] - shared) > iou_threshold
        waiting = rest[~overlaps]
    return torch.cat(kept)
