"""Norms, pooling, resampling and losses."""

from __future__ import annotations

from braidflow.sbp.calls import Call
from braidflow.sbp.regions import shape_of
from braidflow.sbp.registry import base_name, rule
from braidflow.sbp.signatures import Dims, Kernel, Labels, Shard, aligned, axes

NO_REDUCTION, MEAN, SUM = 0, 1, 2


def _named(call: Call, **labels: Labels) -> list[Labels]:
    """Order labels by operand. Operands that are not named stay whole."""
    ordered: list[Labels] = [[None] * spec.ndim for spec in call.inputs]
    for name, names in labels.items():
        if (operand := call.get(name)) is not None:
            ordered[operand.index] = names
    return ordered


def _returned(call: Call, *labels: Labels | None) -> list[Labels | None]:
    """Keep the labels of the gradients that were asked for."""
    return [names for names, result in zip(labels, call.returns, strict=True) if result]


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def layer_norm(call: Call) -> Dims:
    count = len(call["normalized_shape"])
    rows = axes(call.spec("input").ndim, *range(-count, 0))
    inputs = _named(call, input=rows, grad_out=rows, mean=rows, rstd=rows)
    if not base_name(call.op).endswith("backward"):
        return Dims(inputs, [rows] * len(call.outputs))
    weights = [[None] * count] * (len(call.returns) - 1)
    return Dims(inputs, _returned(call, rows, *weights), linear=[[0]])


def _group_norm_kernel(call: Call, shard: Shard) -> Kernel:
    return Kernel(call.op, *call.replacing(N=shape_of(shard.inputs[0])[0]))


@rule("native_group_norm native_group_norm_backward", _group_norm_kernel)
def group_norm(call: Call) -> Dims:
    x, statistics = ["batch", *[None] * (call.spec("input").ndim - 1)], ["batch", None]
    inputs = _named(call, input=x, grad_out=x, mean=statistics, rstd=statistics)
    if base_name(call.op) == "native_group_norm":
        return Dims(inputs, [x, statistics, statistics])
    return Dims(inputs, _returned(call, x, [None], [None]))


@rule("_native_batch_norm_legit_no_training native_batch_norm_backward")
def batch_norm_with_fixed_statistics(call: Call) -> Dims | None:
    if call.get("train"):
        return None
    x = axes(call.spec("input").ndim, 1)
    inputs = _named(call, input=x, grad_out=x)
    if base_name(call.op).endswith("backward"):
        return Dims(inputs, _returned(call, x, [None], [None]))
    return Dims(inputs, [x, None, None])


def _spatial_kernel(call: Call, shard: Shard) -> Kernel:
    if call.get("input_size") is None:
        return Kernel(call.op, call.args, call.kwargs)
    return Kernel(call.op, *call.replacing(input_size=list(shard.output_shapes[0])))


def _register_spatial(count: int, names: str) -> None:
    backward = [f"{name}_backward" for name in names.split()]

    @rule(" ".join([names, *backward]), _spatial_kernel)
    def spatial(call: Call) -> Dims:
        labels = axes(call.inputs[0].ndim, *range(-count, 0))
        return Dims([labels] * len(call.inputs), [labels] * len(call.outputs))


_register_spatial(1, "upsample_nearest1d upsample_linear1d reflection_pad1d replication_pad1d")
_register_spatial(
    2,
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d reflection_pad2d replication_pad2d",
)
_register_spatial(
    3,
    "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d "
    "upsample_nearest3d upsample_trilinear3d reflection_pad3d replication_pad3d",
)


def _class_loss_labels(call: Call) -> tuple[Labels, Labels]:
    """Name the axes of the scores and of the targets."""
    targets = axes(call.spec("target").ndim)
    if call.spec("self").ndim == 1:
        return [None], [None] * len(targets)
    return [targets[0], None, *targets[1:]], targets


@rule("nll_loss_forward nll_loss2d_forward")
def class_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN:
        return None  # Over a split batch, a decomposition turns this into a sum.
    scores, targets = _class_loss_labels(call)
    inputs = _named(call, self=scores, target=targets)
    if call["reduction"] == SUM or len(scores) == 1:
        return Dims(inputs, [[], []])
    return Dims(inputs, [targets, None])


@rule("nll_loss_backward nll_loss2d_backward")
def class_loss_backward(call: Call) -> Dims:
    scores, targets = _class_loss_labels(call)
    each = {"grad_output": targets} if call.spec("grad_output").ndim == len(targets) > 0 else {}
    if call["reduction"] != NO_REDUCTION:
        each = {}
    return Dims(_named(call, self=scores, target=targets, **each), [scores])


ELEMENT_LOSSES = [
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]


@rule(" ".join(f"{name} {name}_backward" for name in ELEMENT_LOSSES))
def element_loss(call: Call) -> Dims | None:
    if call["reduction"] == MEAN:
        return None  # As for `class_loss`.
    shape = call.spec("self").shape
    if shape != call.spec("target").shape:
        return None
    out = call.outputs[0]
    return Dims([aligned(spec.shape, shape) for spec in call.inputs], [axes(out.ndim)])
