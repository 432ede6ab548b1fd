"""The time of one op and of one conversion, from FLOPs, bytes, latency and bandwidth."""

from __future__ import annotations

import math
from collections.abc import Sequence

from braidflow._compiler.ir.aliasing import shares_memory
from braidflow._compiler.search.cluster import Cluster, Link
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import bytes_sent, same_shards
from braidflow._tensor.layout.kinds import B, P, Sbp, Split
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.layout.registry import base_name

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""The position of the left factor."""
_LOOKUPS = (
    "embedding",
    "index",
    "index_select",
    "gather",
    "nll_loss_forward",
    "nll_loss2d_forward",
)
_TRANSCENDENTAL = {
    "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "logsumexp",
    "logcumsumexp", "logit", "logits", "pow", "sin", "cos", "tanh", "atanh", "erf", "sigmoid",
    "softmax", "softplus", "elu", "gelu", "silu", "mish", "bernoulli", "exponential",
}  # fmt: skip
"""Whole words of an op's name, as in `_log_softmax` and `gelu_backward`."""
_FLOPS_OF_AN_EXP = 60


def share(spec: TensorSpec, sbp: Sbp, ranks: int) -> float:
    """Return the part of a tensor that the busiest rank holds."""
    if not isinstance(sbp, Split):
        return 1.0
    parts = spec.shape[sbp.dim] // (sbp.outer * sbp.inner)
    return -(-parts // ranks) / parts if parts else 1.0


def layout_share(spec: TensorSpec, layout: Layout | None) -> float:
    if layout is None or not spec.numel:
        return 1.0
    return math.prod(layout.local_shape(spec.shape, layout.members[0])) / spec.numel


def update_seconds(size: float, slots: int, cluster: Cluster) -> float:
    """The gradient is read. The rest is also written, which in place costs half as much again."""
    return size * (1 + 1.5 * (1 + slots)) / cluster.memory_bandwidth


def is_transcendental(call: Call) -> bool:
    return not _TRANSCENDENTAL.isdisjoint(base_name(call.op).split("_"))


def flops(call: Call) -> float:
    name = base_name(call.op)
    if name in _PRODUCTS:
        return 2 * call.outputs[0].numel * call.inputs[_PRODUCTS[name]].shape[-1]
    if name in ("convolution", "convolution_backward"):
        forward = name == "convolution"
        out = call.outputs[0] if forward else call.inputs[0]
        points = call.spec("input") if call["transposed"] else out
        products = 1 if forward else sum(call["output_mask"][:2])
        return 2 * products * points.numel * math.prod(call.spec("weight").shape[1:])
    if name.startswith("_scaled_dot_product"):
        # Two products forward and five back, at two thirds of a plain product's rate.
        products = 5 if name.endswith("backward") else 2
        return 3 * products * call.spec("query").numel * call.spec("key").shape[-2]
    return 0


def op_seconds(call: Call, shares: Sequence[float], work: float, cluster: Cluster) -> float:
    """`shares` has the part of each operand and result that a rank holds, `work` of the FLOPs."""
    if shares_memory(call) or not call.outputs:
        return cluster.op_seconds
    name, specs = base_name(call.op), (*call.inputs, *call.outputs)
    sizes = [spec.nbytes * part for spec, part in zip(specs, shares, strict=True)]
    if name in _LOOKUPS or name.endswith("_like"):
        sizes[0] = sizes[-1] * (name in _LOOKUPS)
    if name in _PRODUCTS:  # The library packs both factors before it multiplies them.
        sizes += sizes[_PRODUCTS[name] : _PRODUCTS[name] + 2]
    rate = (call.outputs[0].dtype.itemsize == 2 and cluster.half_flops) or cluster.flops
    computing = flops(call) * work / rate
    if is_transcendental(call):
        computing = _FLOPS_OF_AN_EXP * call.outputs[0].numel * work / cluster.flops
    return cluster.op_seconds + computing + sum(sizes) / cluster.memory_bandwidth


def conversion_seconds(
    spec: TensorSpec,
    part: float,
    source: Sbp,
    target: Sbp,
    ranks: int,
    link: Link,
    cluster: Cluster,
    bucketed: bool = False,
) -> float:
    """Along one mesh axis, for the `part` of the tensor that the other axes leave to a rank."""
    if source == target or ranks == 1 or same_shards(spec.shape, source, target, ranks):
        return 0.0
    copy = 2 * spec.nbytes * part * share(spec, target, ranks) / cluster.memory_bandwidth
    if source == B or target == P:
        return 4 * cluster.op_seconds + copy
    sending = bytes_sent(spec.nbytes * part, source, target, ranks) / link.bandwidth
    shares_a_message = bucketed and (source, target) == (P, B)
    waiting = 2 * cluster.op_seconds if shares_a_message else link.latency * math.log2(ranks)
    return waiting + sending + copy
