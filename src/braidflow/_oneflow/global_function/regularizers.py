"""`flow.regularizers`. The gradient gains `l1 * sign(w) + l2 * w`; the loss does not change."""

from __future__ import annotations

from google.protobuf.message import Message

from braidflow._base.errors import ArgumentError
from braidflow._oneflow.proto import messages

__all__ = ["l1", "l1_l2", "l2"]


def l1_l2(l1: float = 0.01, l2: float = 0.01) -> Message:
    """Add `l1 * sign(w) + l2 * w` to a variable's gradient."""
    if not (l1 >= 0 and l2 >= 0):
        raise ArgumentError(f"l1 and l2 are numbers from 0, not {l1!r} and {l2!r}")
    return messages.RegularizerConf(l1_l2_conf={"l1": l1, "l2": l2})


def l1(l: float = 0.01) -> Message:  # noqa: E741
    """Add `l * sign(w)` to a variable's gradient."""
    return l1_l2(l, 0)


def l2(l: float = 0.01) -> Message:  # noqa: E741
    """Add `l * w` to a variable's gradient."""
    return l1_l2(0, l)
