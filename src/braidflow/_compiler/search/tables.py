"""A report as tables for the terminal. Layers that read alike are shown once."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any


def as_text(data: dict[str, Any]) -> str:
    modules = data["modules"].items()
    layouts = [
        [name, tensor, layout, module["source"]]
        for name, module in modules
        for tensor, layout in {**module["variables"], "(output)": module.get("output")}.items()
        if layout is not None
    ]
    collectives = [
        [
            name,
            c["phase"],
            c["kind"],
            size(c["bytes"]),
            f"{c['tensor']} -> {c['to']}",
            c["cause"],
            c["source"],
        ]
        for name, module in modules
        for c in module["collectives"]
    ]
    fallbacks = [[name, f["op"], f["source"]] for name, m in modules for f in m["fallbacks"]]
    times: dict[str, float] = {}
    for name, module in modules:
        times[_folded(name)] = times.get(_folded(name), 0) + module["seconds"]
    kinds = list(dict.fromkeys(kind for stage in data["stages"] for kind in stage["peak_by_kind"]))
    memory = [
        [s["ranks"], size(s["peak_bytes"]), *(size(s["peak_by_kind"].get(k, 0)) for k in kinds)]
        for s in data["stages"]
    ]
    parts = [
        _table("Layouts", ["module", "tensor", "layout", "source"], _once(layouts)),
        _table(
            "Collectives",
            ["module", "phase", "kind", "sent", "tensor", "cause", "source"],
            _once(collectives),
        ),
        _table(
            "Ops without a rule, run on whole tensors", ["module", "op", "source"], _once(fallbacks)
        ),
        _table(
            "Time", ["module", "its own ops"], [[n, duration(s)] for n, s in times.items() if s]
        ),
        _table("Peak memory of a rank", ["ranks", "total", *kinds], memory),
    ]
    return "\n\n".join([*filter(None, parts), headline(data)])


def headline(data: dict[str, Any]) -> str:
    settings = "".join(f"; {name} {value}" for name, value in data["settings"].items())
    return (
        f"{data['job']}: predicted {duration(data['predicted_seconds'])} a step and "
        f"{size(data['peak_bytes'])} a rank{settings}"
    )


def size(count: float) -> str:
    unit = next((u for u in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u[0]), None)
    return f"{count / unit[0]:.1f} {unit[1]}" if unit else f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _folded(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _once(rows: list[list[str]]) -> list[list[str]]:
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for row in rows:
        alike.setdefault(tuple(map(_folded, row)), []).append(row)
    return [
        same[0] if len(same) == 1 else [f"{key[0]} (x{len(same)})", *key[1:]]
        for key, same in alike.items()
    ]


def _table(title: str, heads: Sequence[str], rows: list[list[str]]) -> str:
    # Names are the user's, and must not steer the terminal.
    cells = [[c if c.isprintable() else ascii(c)[1:-1] for c in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines]) if rows else ""
