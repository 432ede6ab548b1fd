"""What the cost model knows of the machines: a few rates, from a small JSON file."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

from braidflow._base.errors import PlanningError
from braidflow._compiler.search.files import read_json, require_known_keys, whole_number, write_json
from braidflow._tensor.layout.placement import Placement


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
