"""What the cost model knows of the machines: a few rates, from a small JSON file."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.search.files import read_json, require_known_keys, whole_number, write_json
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import bytes_sent, same_shards
from braidflow._tensor.layout.layout import B, Layout, P, Placement, Sbp, Split, broadcast_on
from braidflow._tensor.layout.signatures import base_name


@dataclass(frozen=True)
class Link:
    latency: float
    """Seconds for one small message."""
    bandwidth: float
    """Bytes that one rank can send in a second."""
    ranks: float = math.inf
    """The link joins each block of this many consecutive ranks, such as those of one host."""


@dataclass(frozen=True)
class Cluster:
    flops: float
    memory_bandwidth: float
    op_seconds: float
    links: tuple[Link, ...]
    """From the nearest to the furthest."""
    half_flops: float | None = None
    memory: float = math.inf

    def link(self, ranks: tuple[int, ...]) -> Link:
        """Return the nearest link that joins all these ranks."""
        joining = (k for k in self.links if min(ranks) // k.ranks == max(ranks) // k.ranks)
        return next(joining, self.links[-1])

    def link_along(self, placement: Placement, axis: int) -> Link:
        step = math.prod(placement._mesh[axis + 1 :])
        return self.link(placement._members[: step * placement._mesh[axis] : step])

    def write(self, path: str | os.PathLike[str]) -> None:
        def stated(fields: Any) -> dict[str, Any]:
            return {name: value for name, value in fields if value not in (None, math.inf)}

        write_json(path, dataclasses.asdict(self, dict_factory=stated))


# Round figures for one core of a server, and for hosts of eight recent GPUs.
_TYPICAL = {
    "cpu": Cluster(6e10, 1.5e10, 3e-6, (Link(6e-5, 3e9),)),
    "cuda": Cluster(5e13, 2e12, 6e-6, (Link(1e-5, 2e11, 8), Link(3e-5, 2.5e10)), half_flops=5e14),
}


def cluster_for(device_type: str, path: str | os.PathLike[str] | None = None) -> Cluster:
    path = path or os.environ.get("BRAIDFLOW_CLUSTER")
    if not path:
        return _TYPICAL[device_type]
    content = read_json(path)
    links = content.pop("links", None)
    if not isinstance(links, list) or not links:
        raise PlanningError(f'{path} needs "links": a list of {{"latency": s, "bandwidth": B/s}}')
    try:
        nearest_first = sorted((_checked(Link, k) for k in links), key=lambda link: link.ranks)
        if len({link.ranks for link in nearest_first}) < len(links):
            raise ValueError('two links join the same ranks: give each its own "ranks"')
        return _checked(Cluster, content, links=tuple(nearest_first))
    except ValueError as error:
        raise PlanningError(f"{path}: {error}") from None


def _checked(kind: Any, given: Any, **known: Any) -> Any:
    what, fields = f"a {kind.__name__.lower()}", {f.name: f for f in dataclasses.fields(kind)}
    if not isinstance(given, dict):
        raise ValueError(f"{what} is an object with {list(fields)}, not {given!r:.50}")
    require_known_keys(given, fields, what)
    for name, field in fields.items():
        value = given.get(name)
        if name in known or (value is None and field.default is not dataclasses.MISSING):
            continue
        if not isinstance(value, (int, float)) or value is True or not 0 < value < 1e300:
            raise ValueError(f"{name} must be a positive number, not {value!r:.50}")
        known[name] = whole_number(value, name, 1) if name == "ranks" else value
    return kind(**known)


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


class Traffic(NamedTuple):
    kind: str
    """Empty if nothing is sent."""
    bytes: float
    """Sent by one rank."""
    seconds: float


def traffic(
    spec: TensorSpec,
    source: Layout | None,
    target: Layout,
    cluster: Cluster,
    bucketed: bool = False,
) -> Traffic:
    source = source or broadcast_on(target.placement)
    if source.placement != target.placement:
        size = spec.nbytes * layout_share(spec, target)
        if set(target.members) <= set(source.members) and not source.partial_axes:
            return Traffic("", 0, cluster.op_seconds + 2 * size / cluster.memory_bandwidth)
        link = cluster.link((source.members[0], target.members[0]))
        return Traffic("transfer", size, link.latency + size / link.bandwidth)
    kinds, sent, seconds = [], 0.0, 0.0
    present = list(source.sbp)
    # What shrinks the tensor goes first.
    for axis in sorted(range(len(present)), key=lambda a: not isinstance(target.sbp[a], Split)):
        old, new, ranks = present[axis], target.sbp[axis], source.mesh[axis]
        part = 1.0
        for other, sbp in enumerate(present):
            part *= 1 if other == axis else share(spec, sbp, source.mesh[other])
        link = cluster.link_along(source.placement, axis)
        seconds += conversion_seconds(spec, part, old, new, ranks, link, cluster, bucketed)
        size = bytes_sent(spec.nbytes * part, old, new, ranks)
        if size and not same_shards(spec.shape, old, new, ranks):
            sent += size
            reductions = ("all_reduce", "reduce_scatter")
            kinds.append(
                (("all_gather", "all_to_all") if isinstance(old, Split) else reductions)[new != B]
            )
        present[axis] = new
    return Traffic("+".join(dict.fromkeys(kinds)), sent, seconds)
