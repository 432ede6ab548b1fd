"""Matrix products, attention and convolution."""

from __future__ import annotations

from collections.abc import Hashable

from braidflow._tensor.layout.calls import Call, operands_in
from braidflow._tensor.layout.regions import shape_of
from braidflow._tensor.layout.registry import base_name, rule
from braidflow._tensor.layout.signatures import (
    Dims,
    Grouped,
    Kernel,
    Labels,
    Shard,
    aligned,
    axes,
    named,
)

_PRODUCTS = {
    "dot": ("k", "k", ""),
    "mv": ("mk", "k", "m"),
    "mm": ("mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
}
_WITH_ADDEND = {
    "addmv": _PRODUCTS["mv"],
    "addmm": _PRODUCTS["mm"],
    "baddbmm": _PRODUCTS["bmm"],
    "addbmm": ("bmk", "bkn", "mn"),
    "addr": ("m", "n", "mn"),
}


@rule(" ".join(_PRODUCTS))
def product(call: Call) -> Dims:
    left, right, out = map(list, _PRODUCTS[base_name(call.op)])
    return Dims([left, right], [out], linear=[[0], [1]])


@rule(" ".join(_WITH_ADDEND))
def product_with_addend(call: Call) -> Dims:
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
    # Query heads stay with the key head that they share. A single key head serves every rank.
    shared = key[1] == 1 < query[1]
    heads: dict[int, Hashable] = {query[1]: "heads"}
    if not shared and key[1] != query[1]:
        if query[1] % key[1] or call.spec("value").shape[1] != key[1]:
            return None
        heads = {key[1]: "heads", query[1]: Grouped("heads", query[1] // key[1])}
    names = ["batch", heads[query[1]]]

    def labels(shape: tuple[int, ...]) -> Labels:
        if len(shape) < 3:
            return [None] * len(shape)
        batch = "batch" if shape[0] == query[0] else None
        return [batch, heads.get(shape[1]), *[None] * (len(shape) - 2)]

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
