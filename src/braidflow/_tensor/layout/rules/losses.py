"""Losses. A mean over split operands is first rewritten as a sum over the global count."""

from __future__ import annotations

import functools
from typing import Any

from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.registry import rule
from braidflow._tensor.layout.rules.positions import ELSEWHERE, Positions
from braidflow._tensor.layout.signatures import Dims, Kernel, Labels, Shard, aligned, axes, named

NO_REDUCTION, MEAN, SUM = 0, 1, 2


def _on_held_classes(op: Any, classes: Positions, at: int, ignored: int, *args: Any) -> Any:
    """Run a class loss whose target is argument `at`, ignoring the classes of other ranks."""
    target = args[at].long()
    skipped = target == ignored
    target = classes.of(target.masked_fill(skipped, 0)).masked_fill_(skipped, ELSEWHERE)
    return op(*args[:at], target, *args[at + 1 :])


def _class_loss_kernel(call: Call, shard: Shard) -> Kernel:
    scores = call.spec("self")
    dim = min(1, scores.ndim - 1)
    classes = Positions(scores.shape[dim], shard.inputs[call["self"].index][dim])
    if classes.is_whole:
        return Kernel(call.op, call.args, call.kwargs)
    at = call.args.index(call["target"])
    function = functools.partial(_on_held_classes, call.op, classes, at, call["ignore_index"])
    return Kernel(function, *call.replacing(ignore_index=ELSEWHERE))


def _class_loss_labels(call: Call) -> tuple[Labels, Labels]:
    """Name the axes of the scores and of the targets."""
    targets = axes(call.spec("target").ndim)
    if call.spec("self").ndim == 1:
        return ["class"], [None] * len(targets)
    return [targets[0], "class", *targets[1:]], targets


@rule("nll_loss_forward nll_loss2d_forward", _class_loss_kernel)
def class_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN:
        return None
    scores, targets = _class_loss_labels(call)
    inputs = named(call, self=scores, target=targets, weight=["class"])
    if call["reduction"] == SUM or len(scores) == 1:
        return Dims(inputs, [[], []])
    return Dims(inputs, [targets, None])


@rule("nll_loss_backward nll_loss2d_backward", _class_loss_kernel)
def class_loss_backward(call: Call) -> Dims:
    scores, targets = _class_loss_labels(call)
    each = {"grad_output": targets} if call.spec("grad_output").ndim == len(targets) > 0 else {}
    if call["reduction"] != NO_REDUCTION:
        each = {}
    return Dims(named(call, self=scores, target=targets, weight=["class"], **each), [scores])


ELEMENT_LOSSES = [
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]
ELEMENT_LOSS_GRADIENTS = [f"{name}_backward" for name in ELEMENT_LOSSES if "logits" not in name]


@rule(" ".join(ELEMENT_LOSSES + ELEMENT_LOSS_GRADIENTS))
def element_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN:
        return None
    shape = call.spec("self").shape
    if shape != call.spec("target").shape:
        return None
    out = call.outputs[0]
    return Dims([aligned(spec.shape, shape) for spec in call.inputs], [axes(out.ndim)])


MARGIN_LOSSES = ["multi_margin_loss", "multilabel_margin_loss_forward"]
MARGIN_LOSS_GRADIENTS = ["multi_margin_loss_backward", "multilabel_margin_loss_backward"]


@rule(" ".join(MARGIN_LOSSES + MARGIN_LOSS_GRADIENTS))
def margin_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN or call.spec("self").ndim != 2:
        return None
    inputs, outputs = (
        [["row", None][: spec.ndim] for spec in specs] for specs in (call.inputs, call.outputs)
    )
    if (weight := call.get("weight")) is not None:
        inputs[weight.index] = [None]
    return Dims(inputs, outputs)
