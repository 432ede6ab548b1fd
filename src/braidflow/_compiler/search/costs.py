"""The cost model: a cluster's rates, and from them the time of an op or a layout conversion."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from braidflow._base.errors import PlanningError
from braidflow._compiler.ir.analysis import shares_memory
from braidflow._compiler.passes.overlap import TYPICAL_LINKS
from braidflow._compiler.search.files import Count, read_json, validated, write_json
from braidflow._tensor.layout.boxing_plan import MOST_PADDING
from braidflow._tensor.layout.calls import Call, TensorSpec
from braidflow._tensor.layout.choice import bytes_sent, same_shards
from braidflow._tensor.layout.layout import B, Layout, P, Placement, Sbp, Split, broadcast_on
from braidflow._tensor.layout.signatures import base_name
from braidflow._tensor.routed_ops import ROUTED

_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""For each matmul op, the position of its left operand."""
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
_CLUSTER_FORMAT = (
    'A cluster has "flops", "memory_bandwidth", "op_seconds" and "links", and may have '
    '"half_flops" and "memory". Each of its links has "latency" and "bandwidth", and may have a '
    'whole number of "ranks". All numbers are positive, in FLOPs, bytes and seconds'
)
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e300)]


class Link(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A level of the network, such as NVLink within a host or Ethernet between hosts."""

    latency: _Positive
    """Seconds for one small message."""
    bandwidth: _Positive
    """Bytes that each rank of a ring can send in a second."""
    ranks: Count | None = None
    """The link joins each block of this many consecutive ranks, or by default all ranks."""


class Line(NamedTuple):
    """The ranks along one mesh axis, as the network sees them."""

    ranks: int
    link: Link
    """The furthest that they cross."""
    crowding: float
    """How many times a ring's bytes cross that link if each rank sends straight to every other."""


class Cluster(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The rates of one rank, and the links between ranks. This is the cluster file's schema."""

    flops: _Positive
    memory_bandwidth: _Positive
    op_seconds: _Positive
    """The fixed overhead of one op."""
    links: Annotated[tuple[Link, ...], msgspec.Meta(min_length=1)]
    """From the nearest to the furthest."""
    half_flops: _Positive | None = None
    memory: _Positive | None = None

    def link(self, ranks: tuple[int, ...]) -> Link:
        """Return the nearest link that joins all these ranks."""
        for link in self.links:
            if link.ranks is None or min(ranks) // link.ranks == max(ranks) // link.ranks:
                return link
        return self.links[-1]

    def link_along(self, placement: Placement, axis: int) -> Link:
        """Return the link that a collective along one mesh axis crosses."""
        return self.link(_ranks_along(placement, axis))

    def line_along(self, placement: Placement, axis: int) -> Line:
        ranks = _ranks_along(placement, axis)
        link, count = self.link(ranks), len(ranks)
        # A ring enters a host once. Otherwise each rank there hears from all those outside.
        near = sum(self.link((ranks[0], rank)) is not link for rank in ranks)
        return Line(count, link, max(1.0, near * (count - near) / max(1, count - 1)))

    def write(self, path: str | os.PathLike[str]) -> None:
        write_json(path, msgspec.to_builtins(self))


def _ranks_along(placement: Placement, axis: int) -> tuple[int, ...]:
    step = math.prod(placement._mesh[axis + 1 :])
    return placement._members[: step * placement._mesh[axis] : step]


# Round figures for one core of a server, and for hosts of eight recent GPUs.
TYPICAL = {
    "cpu": Cluster(6e10, 1.5e10, 3e-6, (Link(*TYPICAL_LINKS["cpu"]),)),
    "cuda": Cluster(
        5e13, 2e12, 6e-6, (Link(1e-5, 2e11, 8), Link(*TYPICAL_LINKS["cuda"])), half_flops=5e14
    ),
}


def cluster_for(device_type: str, path: str | os.PathLike[str] | None = None) -> Cluster:
    """Read the cluster at `path` or `BRAIDFLOW_CLUSTER`, or else return a typical one."""
    path = path or os.environ.get("BRAIDFLOW_CLUSTER")
    if not path:
        return TYPICAL[device_type]
    cluster = validated(read_json(path), Cluster, path, "a cluster", _CLUSTER_FORMAT)
    if len({link.ranks for link in cluster.links}) < len(cluster.links):
        raise PlanningError(f'{path}: two links join the same ranks: give each its own "ranks"')
    nearest_first = sorted(cluster.links, key=lambda link: link.ranks or math.inf)
    return msgspec.structs.replace(cluster, links=tuple(nearest_first))


def op_seconds(call: Call, fractions: Sequence[float], work: float, cluster: Cluster) -> float:
    """Estimate the time of an op on one rank.

    The rank holds `fractions` of each operand and result, and does the fraction `work` of the
    FLOPs.
    """
    if shares_memory(call) or not call.outputs:
        return cluster.op_seconds
    name, specs = base_name(call.op), (*call.inputs, *call.outputs)
    sizes = [spec.nbytes * part for spec, part in zip(specs, fractions, strict=True)]
    if name in _LOOKUPS or name.endswith("_like"):
        # A lookup reads only what it returns, and a `*_like` op reads nothing.
        sizes[0] = sizes[-1] * (name in _LOOKUPS)
    if name in _MATMULS:  # BLAS packs both operands before it multiplies them.
        sizes += sizes[_MATMULS[name] : _MATMULS[name] + 2]
    rate = (call.outputs[0].dtype.itemsize == 2 and cluster.half_flops) or cluster.flops
    computing = flops(call) * work / rate
    if is_transcendental(call):
        computing = _FLOPS_OF_AN_EXP * call.outputs[0].numel * work / cluster.flops
    return cluster.op_seconds + computing + sum(sizes) / cluster.memory_bandwidth


def flops(call: Call) -> float:
    """Count the FLOPs of a matmul, convolution or attention. Other ops count as 0."""
    name = base_name(call.op)
    if name in _MATMULS:
        return 2 * call.outputs[0].numel * call.inputs[_MATMULS[name]].shape[-1]
    if call.op in ROUTED:
        return 2 * call.inputs[0].numel * call.outputs[0].shape[-1]
    if name in ("convolution", "convolution_backward"):
        forward = name == "convolution"
        out = call.outputs[0] if forward else call.inputs[0]
        points = call.spec("input") if call["transposed"] else out
        matmuls = 1 if forward else sum(call["output_mask"][:2])
        return 2 * matmuls * points.numel * math.prod(call.spec("weight").shape[1:])
    if name.startswith("_scaled_dot_product"):
        # Two matmuls forward and five backward, at two thirds of a plain matmul's rate.
        matmuls = 5 if name.endswith("backward") else 2
        share = 0.5 if call.get("is_causal") else 1  # Of the scores.
        return 3 * matmuls * share * call.spec("query").numel * call.spec("key").shape[-2]
    return 0


def is_transcendental(call: Call) -> bool:
    return not _TRANSCENDENTAL.isdisjoint(base_name(call.op).split("_"))


def update_seconds(size: float, slots: int, cluster: Cluster) -> float:
    """Estimate the optimizer's time for a variable of `size` bytes with `slots` state tensors.

    The gradient is only read. The rest is also written, which in place costs half as much again.
    """
    return size * (1 + 1.5 * (1 + slots)) / cluster.memory_bandwidth


class Traffic(NamedTuple):
    """What one layout conversion sends, and how long it takes."""

    kind: str
    """The collective's name, or empty if nothing is sent."""
    bytes: float
    """Sent by one rank, with any padding."""
    seconds: float
    way: str = ""
    """How it travels: "ring", "all-to-all" or "point to point"."""


def traffic(
    spec: TensorSpec,
    source: Layout | None,
    target: Layout,
    cluster: Cluster,
    bucketed: bool = False,
    is_first: bool = False,
) -> Traffic:
    """Estimate a conversion axis by axis. Its exact plan is too slow for a thousand ranks.

    Of the conversions in a bucket, only the first pays for the message.
    """
    source = source or broadcast_on(target.placement)
    if source.placement != target.placement:
        size = spec.nbytes * layout_fraction(spec, target)
        if set(target.members) <= set(source.members) and not source.partial_axes:
            return Traffic("", 0, cluster.op_seconds + 2 * size / cluster.memory_bandwidth)
        link = cluster.link((source.members[0], target.members[0]))
        return Traffic("transfer", size, link.latency + size / link.bandwidth, "point to point")
    kinds, ways, sent, seconds = list[str](), list[str](), 0.0, 0.0
    present = list(source.sbp)
    # Conversions that shrink the shard come first.
    for axis in sorted(range(len(present)), key=lambda a: not isinstance(target.sbp[a], Split)):
        old, new, ranks = present[axis], target.sbp[axis], source.mesh[axis]
        part = math.prod(
            shard_fraction(spec, sbp, source.mesh[other])
            for other, sbp in enumerate(present)
            if other != axis
        )
        line = cluster.line_along(source.placement, axis)
        seconds += conversion_seconds(spec, part, old, new, line, cluster, bucketed)
        size = bytes_sent(spec.nbytes * part * _padding(spec, old, new, ranks), old, new, ranks)
        if size and not same_shards(spec.shape, old, new, ranks):
            sent += size
            seconds += _latency(line) * (bucketed and is_first and not kinds)
            kinds.append(_collective_name(old, new))
            ways.append("ring" if _is_ring(spec, old, new, ranks, bucketed) else "all-to-all")
        present[axis] = new
    return Traffic("+".join(dict.fromkeys(kinds)), sent, seconds, "+".join(dict.fromkeys(ways)))


def conversion_seconds(
    spec: TensorSpec,
    part: float,
    source: Sbp,
    target: Sbp,
    line: Line,
    cluster: Cluster,
    bucketed: bool = False,
) -> float:
    """Estimate the time to change a tensor's SBP along one mesh axis.

    `part` is the fraction of the tensor that the other axes leave to a rank. A `bucketed`
    conversion shares its message, and so its latency, with others, unless it is an all-to-all.
    """
    ranks = line.ranks
    if source == target or ranks == 1 or same_shards(spec.shape, source, target, ranks):
        return 0.0
    copy = 2 * spec.nbytes * part * shard_fraction(spec, target, ranks) / cluster.memory_bandwidth
    if source == B or target == P:
        return 4 * cluster.op_seconds + copy
    size = spec.nbytes * part * _padding(spec, source, target, ranks)
    sending = bytes_sent(size, source, target, ranks) / line.link.bandwidth
    if not _is_ring(spec, source, target, ranks, bucketed):
        return _latency(line) + sending * line.crowding + copy
    return (2 * cluster.op_seconds if bucketed else _latency(line)) + sending + copy


def travel(size: float, lines: Sequence[Line], cluster: Cluster) -> Traffic:
    """Estimate how a rank's `size` bytes of rows go to their experts or back, at an even load."""
    copy = 2 * size / cluster.memory_bandwidth
    if not lines:
        return Traffic("", 0, cluster.op_seconds + copy)
    ranks = math.prod(line.ranks for line in lines)
    sent = size * (ranks - 1) / ranks
    seconds = max(_latency(line) + sent * line.crowding / line.link.bandwidth for line in lines)
    return Traffic("all_to_all", sent, seconds + 3 * copy, "all-to-all")


def _latency(line: Line) -> float:
    return line.link.latency * math.log2(line.ranks)


def _padding(spec: TensorSpec, source: Sbp, target: Sbp, ranks: int) -> float:
    """Return how much an uneven gather or reduce-scatter grows, with each part as the longest."""
    splits = [sbp for sbp in (source, target) if isinstance(sbp, Split)]
    return ranks * shard_fraction(spec, splits[0], ranks) if len(splits) == 1 else 1.0


def _is_ring(spec: TensorSpec, source: Sbp, target: Sbp, ranks: int, bucketed: bool) -> bool:
    if isinstance(source, Split) and isinstance(target, Split):
        return False
    return bucketed or _padding(spec, source, target, ranks) <= MOST_PADDING


def shard_fraction(spec: TensorSpec, sbp: Sbp, ranks: int) -> float:
    """Return the fraction of a tensor that the busiest rank of one mesh axis holds."""
    if not isinstance(sbp, Split):
        return 1.0
    parts = spec.shape[sbp.dim] // (sbp.outer * sbp.inner)
    return -(-parts // ranks) / parts if parts else 1.0


def layout_fraction(spec: TensorSpec, layout: Layout | None) -> float:
    """Return the fraction of a tensor that the first rank, which is the busiest, holds."""
    if layout is None or not spec.numel:
        return 1.0
    return math.prod(layout.local_shape(spec.shape, layout.members[0])) / spec.numel


def _collective_name(source: Sbp, target: Sbp) -> str:
    if isinstance(source, Split):
        return "all_gather" if target == B else "all_to_all"
    return "all_reduce" if target == B else "reduce_scatter"
