"""Matrix products, attention and convolution."""

from __future__ import annotations

from braidflow.sbp.calls import Call, operands_in
from braidflow.sbp.registry import base_name, rule
from braidflow.sbp.signatures import Dims, Kernel, Labels, Shard, aligned

_PRODUCTS = {
    "dot": ("k", "k", ""),
    "mv": ("mk", "k", "m"),
    "mm": ("mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
}
_WITH_ADDEND = {"addmv": "mv", "addmm": "mm", "baddbmm": "bmm"}


@rule(" ".join(_PRODUCTS))
def product(call: Call) -> Dims:
    left, right, out = map(list, _PRODUCTS[base_name(call.op)])
    return Dims([left, right], [out], linear=[[0], [1]])


@rule(" ".join(_WITH_ADDEND))
def product_with_addend(call: Call) -> Dims:
    left, right, out = map(list, _PRODUCTS[_WITH_ADDEND[base_name(call.op)]])
    addend = aligned(call.inputs[0].shape, call.outputs[0].shape, out)
    return Dims([addend, left, right], [out], linear=[[0, 1], [0, 2]], added=[0])


@rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
""")
def attention(call: Call) -> Dims | None:
    query, key = call.spec("query").shape, call.spec("key").shape
    if len(query) != 4 or query[0] != key[0]:
        return None
    # With grouped queries, a split of the heads could part a group from its key.
    names = ["batch", "heads" if query[1] == key[1] else None]

    def labels(shape: tuple[int, ...]) -> Labels:
        if len(shape) < 3:
            return [None] * len(shape)
        return [*aligned(shape[:2], query[:2], names), *[None] * (len(shape) - 2)]

    mask = {o.index for name in ("attn_mask", "attn_bias") for o in operands_in(call.get(name))}
    return Dims(
        [
            aligned(s.shape, query, [*names, None, None]) if index in mask else labels(s.shape)
            for index, s in enumerate(call.inputs)
        ],
        # The GPU kernels also return their random state, which is only good on this rank.
        [labels(s.shape) if s.ndim >= 3 else None for s in call.outputs],
    )


def _convolution_labels(call: Call) -> tuple[Labels, Labels, Labels, Labels]:
    """Name the axes of the input, weight, bias and output."""
    space = [None] * (call.spec("weight").ndim - 2)
    ins, outs = ("in", "out") if call["groups"] == 1 else (None, None)
    weight = [ins, outs] if call["transposed"] else [outs, ins]
    return ["batch", ins, *space], [*weight, *space], [outs], ["batch", outs, *space]


@rule("convolution")
def convolution(call: Call) -> Dims:
    x, weight, bias, out = _convolution_labels(call)
    if call["bias"] is None:
        return Dims([x, weight], [out], linear=[[0], [1]])
    # A bias would enter once per rank if the input channels were split.
    x, weight = ([None if name == "in" else name for name in labels] for labels in (x, weight))
    return Dims([x, weight, bias], [out])


def _convolution_backward_kernel(call: Call, shard: Shard) -> Kernel:
    if call["bias_sizes"] is None:
        return Kernel(call.op, call.args, call.kwargs)
    channels = sum(stop - start for start, stop in shard.inputs[0][1])
    return Kernel(call.op, *call.replacing(bias_sizes=[channels]))


@rule("convolution_backward", _convolution_backward_kernel)
def convolution_backward(call: Call) -> Dims:
    x, weight, bias, out = _convolution_labels(call)
    if call.returns[2] is not None:
        x, weight = ([None if name == "in" else name for name in labels] for labels in (x, weight))
    present = [o for o, result in zip((x, weight, bias), call.returns, strict=True) if result]
    return Dims([out, x, weight], present, linear=[[0]])
