"""Name and cost a conversion axis by axis. Its exact plan takes too long for a thousand ranks."""

from __future__ import annotations

from typing import NamedTuple

from braidflow._compiler.search.cluster import Cluster
from braidflow._compiler.search.costs import conversion_seconds, layout_share, share
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.choice import bytes_sent, same_shards
from braidflow._tensor.layout.kinds import B, Split
from braidflow._tensor.layout.layout import Layout, broadcast_on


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
