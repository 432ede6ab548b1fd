"""flowvision 0.2.2 (Oneflow-Inc/vision). Needs Pillow, SciPy, requests, six, tabulate and tqdm.

The one edit is `"cuda"` to `"cpu"`, for mixup. Nothing is downloaded: the weights are fixed noise,
and the datasets are generated files. Real OneFlow 0.9 needs the additions in
`drivers/complete_peer.py`; braidflow gets none.

The detectors run only eagerly, since their shapes depend on values. Each case's result stays in the
scratch folder, so an interrupted run goes on where it stopped. Use a new folder to run all again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from compatibility.harness import Harness, Row, row

CHECKOUTS = ["flowvision"]
DRIVERS = Path(__file__).parents[1] / "drivers"
# What each group of cases shows alone, and what it also shows with a peer.
GROUPS = {
    "models": ("a model of each family, forward and backward", "outputs and gradients"),
    "graphs": ("a training step of those in `nn.Graph`, equal to the eager one", None),
    "detectors": ("the 6 detectors, detecting and training eagerly", "boxes, losses and gradients"),
    "transforms": ("transforms, on PIL images and tensors", "pixels"),
    "layers": ("layers, box ops, losses, mixup, schedulers and utilities", "numbers"),
    "datasets": ("datasets, from generated files", "batches"),
}
# The cases that OneFlow 0.9 cannot run, and which therefore need only be finite.
BEYOND_THE_PEER = {"clip-agc"}

_Arrays = Mapping[str, np.ndarray]


def _record(harness: Harness, library: Path, on_peer: bool) -> Path:
    results = harness.scratch / "flowvision-results" / ("oneflow" if on_peer else "braidflow")
    for part in ("models", "parts"):
        command = [DRIVERS / "complete_peer.py"] * on_peer + [DRIVERS / f"flowvision_{part}.py"]
        while True:  # Again after a case that killed the process.
            done = len([*results.glob("*/*")])
            name, arguments = f"flowvision-{part}", [*command, results]
            failure = harness.run(
                name, arguments, library, on_peer=on_peer, offline=True, seconds=3600
            ).failure
            if failure is None:
                break
            if len([*results.glob("*/*")]) == done:
                raise RuntimeError(f"{name}: {failure}")
    return results


def _is_drawn_alike(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compare rows of size, mean and deviation. One may differ, since rare draws lie far out."""
    size, spread = found[:, 0], np.maximum(found, expected)[:, 2]
    differs = abs(found - expected).max(1) > 6 * spread / np.sqrt(size) + 1e-6
    return int((differs & (size >= 16)).sum()) <= 1


def _agree(name: str, found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if name == "initial":
        return _is_drawn_alike(found, expected)
    if found.dtype.kind != "f":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, rtol=0, atol=1e-3 * abs(expected).max(initial=0))


def _difference(found: _Arrays, expected: _Arrays) -> str | None:
    if "error" in expected:
        return f"OneFlow failed: {expected['error']}"
    names = found.keys() ^ expected.keys() or [
        name for name in found if not _agree(name, found[name], expected[name])
    ]
    return f"differs in {', '.join(names)}" if names else None


def _failure(file: Path, peer: Path | None) -> str | None:
    arrays = dict(np.load(file))
    if "error" in arrays:
        return str(arrays["error"])
    if not all(np.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"):
        return "not finite"
    found, expected = (
        {name.removeprefix(side): a for name, a in arrays.items() if name.startswith(side)}
        for side in ("found", "expected")
    )
    if expected:  # The case has its own reference.
        return _difference(found, expected)
    if peer is None or file.stem in BEYOND_THE_PEER:
        return None
    return _difference(arrays, dict(np.load(peer / file.parent.name / file.name)))


def check(harness: Harness) -> Iterable[Row]:
    library = harness.copy("flowvision", {'"cuda"': '"cpu"'})
    ours = _record(harness, library, on_peer=False)
    peer = harness.peer and _record(harness, library, on_peer=True)
    for group, (what, compared) in GROUPS.items():
        failures = {file.stem: _failure(file, peer) for file in sorted((ours / group).iterdir())}
        if peer and compared:
            what += f", with OneFlow's {compared}"
        yield row("flowvision 0.2.2", what, failures)
