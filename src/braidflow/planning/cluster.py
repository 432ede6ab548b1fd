"""What the cost model knows of the machines: a few rates, from a small JSON file."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from braidflow.errors import PlanningError
from braidflow.planning.files import read_json
from braidflow.sbp.placement import Placement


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

        content = {"version": 1, **dataclasses.asdict(self, dict_factory=stated)}
        Path(path).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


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
    return _checked(Cluster, content, path, links=tuple(_checked(Link, k, path) for k in links))


def _checked(kind: Any, given: Any, path: Any, **known: Any) -> Any:
    fields = [field for field in dataclasses.fields(kind) if field.name not in known]
    names = [field.name for field in fields]
    if not isinstance(given, dict) or given.keys() - names:
        raise PlanningError(f"{path}: a {kind.__name__.lower()} has {names}, not {given!r:.200}")
    for field in fields:
        value = given.get(field.name)
        required = field.default is dataclasses.MISSING
        if (required or field.name in given) and not (type(value) in (int, float) and value > 0):  # type: ignore[operator]
            raise PlanningError(
                f"{path}: {field.name} must be a positive number, not {value!r:.50}"
            )
    return kind(**given, **known)
