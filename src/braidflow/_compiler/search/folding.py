"""Find a job's repeated layers, so that the search decides once for all of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from braidflow._compiler.ir.job import Feed, Job, Op
from braidflow._compiler.ir.text import op_type

_NUMBERED = re.compile(r".*?\.\d+(?=\.|$)")
_WORTH_FOLDING = 400
"""A job with fewer ops is solved as it stands, so that its layers may differ."""


def layer_of(name: str) -> str | None:
    """Return the outermost numbered module that a name lies in, such as `model.layers.3`."""
    return match[0] if (match := _NUMBERED.match(name)) else None


def layers(job: Job) -> list[str]:
    """Return the members of the job's numbered containers, in the order in which they run."""
    names = (layer_of(op.origin.scope.name) for op in job.ops if op.origin.phase == "forward")
    return [name for name in dict.fromkeys(names) if name is not None]


def is_folded(names: Iterable[str]) -> bool:
    return any(".*" in name for name in names)


def keys(job: Job, fold: bool | None = None) -> dict[Op | Feed, str]:
    """Name every feed and op. With `fold`, those that do the same in different layers are one."""
    fold = len(job.ops) >= _WORTH_FOLDING if fold is None else fold
    scopes = {op.origin.scope.name for op in job.ops}
    # A bare Linear in a Sequential is no layer: its neighbour may want the opposite split.
    composite = {layer for name in scopes if (layer := layer_of(name)) not in (None, name)}

    def folded(name: str) -> str:
        layer = layer_of(name)
        if layer is None or layer not in composite or not fold:
            return name
        return f"{layer.rpartition('.')[0]}.*{name[len(layer) :]}"

    found: dict[Op | Feed, str] = {f: f"{folded(f.name)} {f.value.spec}" for f in job.feeds}
    seen: Counter[tuple[str, str]] = Counter()
    for op in job.ops:
        kind = op_type(op) if op.call is not None else f"to {[v.layout for v in op.outputs]}"
        shapes = " ".join(
            "x".join(map(str, v.spec.shape)) or "1" for v in (*op.inputs, *op.outputs)
        )
        text, scope = f"{op.origin.phase} {kind} {shapes}", op.origin.scope.name
        seen[scope, text] += 1
        found[op] = f"{folded(scope)} {text} #{seen[scope, text]}"
    return found
