"""Rules for matmuls, convolution, norms, pooling, resampling and losses.

A loss with a mean has no rule: it is first decomposed into a sum and a division by the global
count.
"""

from __future__ import annotations

import functools
from typing import Any

from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.regions import ELSEWHERE, Positions, shape_of
from braidflow._tensor.layout.signatures import (
    Dims,
    Grouped,
    Kernel,
    Labels,
    Shard,
    aligned,
    axes,
    base_name,
    named,
    rule,
)

NO_REDUCTION, MEAN, SUM = 0, 1, 2
"""The values of a loss's `reduction` in ATen."""
ELEMENT_LOSSES = [
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]
ELEMENT_LOSS_GRADIENTS = [f"{name}_backward" for name in ELEMENT_LOSSES if "logits" not in name]
MARGIN_LOSSES = ["multi_margin_loss", "multilabel_margin_loss_forward"]
MARGIN_LOSS_GRADIENTS = ["multi_margin_loss_backward", "multilabel_margin_loss_backward"]
_MATMULS = {
    "dot": ("k", "k", ""),
    "mv": ("mk", "k", "m"),
    "mm": ("mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
}
_WITH_ADDEND = {
    "addmv": _MATMULS["mv"],
    "addmm": _MATMULS["mm"],
    "baddbmm": _MATMULS["bmm"],
    "addbmm": ("bmk", "bkn", "mn"),
    "addr": ("m", "n", "mn"),
}


@rule(" ".join(_MATMULS))
def matmul(call: Call) -> Dims:
    left, right, out = map(list, _MATMULS[base_name(call.op)])
    return Dims([left, right], [out], linear=[[0], [1]])


@rule(" ".join(_WITH_ADDEND))
def matmul_with_addend(call: Call) -> Dims:
    left, right, out = map(list, _WITH_ADDEND[base_name(call.op)])
    addend = aligned(call.inputs[0].shape, call.outputs[0].shape, out)
    return Dims([addend, left, right], [out], linear=[[0, 1], [0, 2]], added=[0])


@rule("_trilinear")
def trilinear(call: Call) -> Dims:
    """`nn.Bilinear` and its gradients. The arguments list the axes that each tensor lacks."""
    every = range(call.inputs[0].ndim + len(call["expand1"]))
    *inputs, out = (
        [axis for axis in every if axis not in {lacked % len(every) for lacked in call[name]}]
        for name in ("expand1", "expand2", "expand3", "sumdim")
    )
    return Dims(inputs, [out], linear=[[0], [1], [2]])


@rule("_cdist_forward _euclidean_dist _cdist_backward")
def distances(call: Call) -> Dims | None:
    batch = call.spec("x1").shape[:-2]
    if call.spec("x2").shape[:-2] != batch:
        return None
    left, right = [*axes(len(batch)), "row", None], [*axes(len(batch)), None, None]
    return Dims(named(call, x1=left, x2=right, grad=left, cdist=left), [left])


def _convolution_labels(call: Call) -> tuple[Labels, Labels, Labels, Labels]:
    """Name the axes of the input, weight, bias and output."""
    space = [None] * (call.spec("weight").ndim - 2)
    if (groups := call["groups"]) == 1:
        weight = ["in", "out"] if call["transposed"] else ["out", "in"]
        return ["batch", "in", *space], [*weight, *space], ["out"], ["batch", "out", *space]
    first, second = call.spec("weight").shape[:2]
    ins = Grouped("group", call.spec("input").shape[1] // groups)
    outs = Grouped("group", second if call["transposed"] else first // groups)
    filters = [ins if call["transposed"] else outs, None, *space]
    return ["batch", ins, *space], filters, [outs], ["batch", outs, *space]


def _convolution_kernel(call: Call, shard: Shard) -> Kernel:
    changes: dict[str, object] = {}
    if call["groups"] > 1:
        held = shape_of(shard.inputs[call["input"].index])[1]
        changes["groups"] = call["groups"] * held // call.spec("input").shape[1]
    if call.get("bias_sizes") is not None:
        changes["bias_sizes"] = [shape_of(shard.inputs[0])[1]]
    return Kernel(call.op, *call.replacing(**changes))


@rule("convolution", _convolution_kernel)
def convolution(call: Call) -> Dims:
    x, weight, bias, out = _convolution_labels(call)
    if call["bias"] is None:
        return Dims([x, weight], [out], linear=[[0], [1]])
    # A bias would enter once per rank if the input channels were split.
    x, weight = ([None if name == "in" else name for name in labels] for labels in (x, weight))
    return Dims([x, weight, bias], [out])


@rule("convolution_backward", _convolution_kernel)
def convolution_backward(call: Call) -> Dims:
    x, weight, bias, out = _convolution_labels(call)
    if call.returns[2] is not None:
        x, weight = ([None if name == "in" else name for name in labels] for labels in (x, weight))
    present = [o for o, result in zip((x, weight, bias), call.returns, strict=True) if result]
    return Dims([out, x, weight], present, linear=[[0]])


def _returned(call: Call, *labels: Labels | None) -> list[Labels | None]:
    """Keep the labels of the gradients that were asked for."""
    return [names for names, result in zip(labels, call.returns, strict=True) if result]


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def layer_norm(call: Call) -> Dims:
    count = len(call["normalized_shape"])
    rows = axes(call.spec("input").ndim, *range(-count, 0))
    inputs = named(call, input=rows, grad_out=rows, mean=rows, rstd=rows)
    if not base_name(call.op).endswith("backward"):
        return Dims(inputs, [rows] * len(call.outputs))
    weights = [[None] * count] * (len(call.returns) - 1)
    return Dims(inputs, _returned(call, rows, *weights), linear=[[0]])


def _group_norm_kernel(call: Call, shard: Shard) -> Kernel:
    batch, channels = shape_of(shard.inputs[0])[:2]
    groups = call["group"] * channels // call["C"]
    return Kernel(call.op, *call.replacing(N=batch, C=channels, group=groups))


@rule("native_group_norm native_group_norm_backward", _group_norm_kernel)
def group_norm(call: Call) -> Dims | None:
    if not call["C"]:
        return None
    channels, statistics = [Grouped("group", call["C"] // call["group"])], ["batch", "group"]
    x = ["batch", *channels, *[None] * (call.spec("input").ndim - 2)]
    inputs = named(
        call, input=x, grad_out=x, mean=statistics, rstd=statistics, weight=channels, bias=channels
    )
    if base_name(call.op) == "native_group_norm":
        return Dims(inputs, [x, statistics, statistics])
    return Dims(inputs, _returned(call, x, channels, channels))


@rule("_native_batch_norm_legit_no_training native_batch_norm_backward")
def batch_norm_with_fixed_statistics(call: Call) -> Dims | None:
    if call.get("train"):
        return None
    x = call.spec("input")

    def labels(spec: TensorSpec) -> Labels:
        if spec.ndim > 1:
            return axes(x.ndim)
        return [1 if spec.shape == x.shape[1:2] else None]

    # Saved statistics are empty on the CPU, and the running ones elsewhere.
    saved = not base_name(call.op).endswith("backward")
    outputs = [None if saved and s.ndim == 1 else labels(s) for s in call.outputs]
    if saved and any(spec.ndim == 1 and spec.numel for spec in call.outputs):
        rows = axes(x.ndim, 1)
        return Dims(named(call, input=rows), [rows, None, None])
    return Dims([labels(spec) for spec in call.inputs], outputs)


def _spatial_kernel(call: Call, shard: Shard) -> Kernel:
    if call.get("input_size") is None:
        return Kernel(call.op, call.args, call.kwargs)
    return Kernel(call.op, *call.replacing(input_size=list(shard.output_shapes[0])))


def _register_spatial(count: int, names: str) -> None:
    """Register ops, and their backward ops, that keep their last `count` axes whole."""
    backward = [f"{name}_backward" for name in names.split()]

    @rule(" ".join([names, *backward]), _spatial_kernel)
    def spatial(call: Call) -> Dims:
        labels = axes(call.inputs[0].ndim, *range(-count, 0))
        return Dims([labels] * len(call.inputs), [labels] * len(call.outputs))


_register_spatial(
    1,
    "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d reflection_pad1d "
    "replication_pad1d",
)
_register_spatial(
    2,
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
    "_upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d reflection_pad2d replication_pad2d",
)
_register_spatial(
    3,
    "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d "
    "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d reflection_pad3d "
    "replication_pad3d",
)


@rule("""
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward im2col col2im
    pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d max_unpool3d
    fractional_max_pool2d fractional_max_pool2d_backward
""")
def per_image(call: Call) -> Dims | None:
    if max(spec.ndim for spec in (*call.inputs, *call.outputs)) < 4:
        return None  # There is no batch axis.
    inputs, outputs = (
        [["batch", *[None] * (spec.ndim - 1)] for spec in specs]
        for specs in (call.inputs, call.outputs)
    )
    return Dims(inputs, outputs)


def _affine_grid_kernel(call: Call, shard: Shard) -> Kernel:
    return Kernel(call.op, *call.replacing(size=[shard.output_shapes[0][0], *call["size"][1:]]))


rule("affine_grid_generator", _affine_grid_kernel)(per_image)


def _on_held_classes(
    op: OpOverload, classes: Positions, at: int, ignored: int, *args: Any
) -> object:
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
    is_per_target = (
        call["reduction"] == NO_REDUCTION and call.spec("grad_output").ndim == len(targets) > 0
    )
    each = {"grad_output": targets} if is_per_target else {}
    return Dims(named(call, self=scores, target=targets, weight=["class"], **each), [scores])


@rule(" ".join(ELEMENT_LOSSES + ELEMENT_LOSS_GRADIENTS))
def element_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN:
        return None
    shape = call.spec("self").shape
    if shape != call.spec("target").shape:
        return None
    out = call.outputs[0]
    return Dims([aligned(spec.shape, shape) for spec in call.inputs], [axes(out.ndim)])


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
