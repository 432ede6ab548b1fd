"""The speed that braidflow aims for, and whether a race shows it."""

from __future__ import annotations

from benchmarks.contestants import CONTESTANTS, OURS
from benchmarks.race import Entry, fastest_peer, speedup
from benchmarks.works import Work

_ANY_MAKER = ""
# Over the fastest peer, by CPU maker. PyTorch's matrix library is slow on AMD, so more is due.
_SPEEDUPS = {
    "mlp-1": {_ANY_MAKER: 1.4},
    "gpt-1": {"Intel": 1.15, "AMD": 1.8},
    "gpt-dp": {"Intel": 1.15, "AMD": 1.8},
}
_FIRST_STEP_SECONDS = {"gpt": 10.0}


def verdicts(work: Work, entries: list[Entry], cpu: str) -> list[str]:
    """One line for each target of this work; none if braidflow did not race."""
    ours = next((entry for entry in entries if entry.contestant.name == OURS), None)
    if ours is None:
        return []
    lines = []
    for maker, goal in _SPEEDUPS.get(work.name, {}).items():
        if maker in cpu:
            lines.append(f"{goal}x the fastest peer: {_speed(work, ours, entries, goal)}")
    if work.name in _SPEEDUPS and not lines:
        lines.append("no speed target for this CPU")
    if limit := _FIRST_STEP_SECONDS.get(work.model.name):
        lines.append(f"first step within {limit:g} s: {_first_step(ours, limit)}")
    return [f"{work.name}: {line}" for line in lines]


def _speed(work: Work, ours: Entry, entries: list[Entry], goal: float) -> str:
    if ours.failure:
        return "MISSED (braidflow failed)"
    peer = fastest_peer(entries)
    if peer is None:
        return "not measured (no peer has a result)"
    ratio = speedup(ours, peer)[0]
    detail = f"{ratio:.2f}x {peer.contestant.name}"
    finished = {entry.contestant.name for entry in entries if not entry.failure}
    absent = [
        name
        for name, each in CONTESTANTS.items()
        if each.is_peer and work.layout in each.layouts and name not in finished
    ]
    if absent:
        detail += f"; no result from {', '.join(absent)}"
    return f"{'met' if ratio >= goal else 'MISSED'} ({detail})"


def _first_step(ours: Entry, limit: float) -> str:
    if ours.failure:
        return "MISSED (braidflow failed)"
    seconds = ours.first_step_seconds
    return f"{'met' if seconds <= limit else 'MISSED'} ({seconds:.1f} s)"
