"""The metric by which recommenders are judged."""

from __future__ import annotations

import torch
from torch import Tensor

from braidflow._base.errors import ShapeError
from braidflow._tensor.local import tag


def roc_auc_score(label: Tensor, pred: Tensor) -> Tensor:
    """The area under the ROC curve, as one float32. Labels above 0 are positive; ties count half.

    It is NaN if all labels are of one class, or if a prediction is NaN.
    """
    if label.numel() != pred.numel():
        raise ShapeError(f"there are {label.numel()} labels for {pred.numel()} predictions")
    scores, order = pred.detach().flatten().sort()
    is_positive = (label.flatten() > 0).index_select(0, order).double()
    # Equal scores share the mean of their ranks, which count from 1.
    ranks = torch.searchsorted(scores, scores) + torch.searchsorted(scores, scores, right=True) + 1
    positives = is_positive.sum()
    wins = ((ranks * is_positive).sum() - positives * (positives + 1)) / 2
    area = wins / (positives * (len(scores) - positives))
    return tag(area.masked_fill(scores.isnan().any(), torch.nan).float().reshape(1))
