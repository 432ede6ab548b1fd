"""Norms, pooling and resampling."""

from __future__ import annotations

from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.regions import shape_of
from braidflow._tensor.layout.registry import base_name, rule
from braidflow._tensor.layout.signatures import Dims, Grouped, Kernel, Labels, Shard, axes, named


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
