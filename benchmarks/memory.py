"""Peak memory per rank under ZeRO, checkpointing and pipelining: `python -m benchmarks.memory`.

Each case runs in fresh processes. Tensor bytes come from the profiler's record of allocations in
one warm step; resident bytes are the process's peak over all steps, less its size before the model.
"""

from __future__ import annotations

import ctypes
import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import models, report
from benchmarks.workloads import ADAMW, MODELS

_WIDE = dataclasses.replace(MODELS["gpt"], layers=8, width=512, hidden=2048, labels=(4, 64))
_DEEP = dataclasses.replace(MODELS["gpt"], layers=12, classes=256)
CASES: dict[str, dict[str, Any]] = {
    "one rank": {"model": _WIDE, "ranks": 1},
    "ZeRO-3": {"model": _WIDE, "ranks": 4, "zero": 3},
    "FSDP2": {"model": _WIDE, "ranks": 4},
    "no checkpointing": {"model": _DEEP, "ranks": 1},
    "checkpointing": {"model": _DEEP, "ranks": 1, "recompute": True},
    **{
        f"{schedule}, {count} micro-batches": {
            "model": dataclasses.replace(_DEEP, layers=4, labels=(4 * count, 128)),
            "ranks": 2,
            "pipeline": (schedule, count),
        }
        for schedule in ("1f1b", "gpipe")
        for count in (4, 16)
    },
}


def _graph(case: dict[str, Any], module: Any) -> tuple[Any, Any, Any]:
    import braidflow as flow

    mesh = flow.parallel.Mesh("cpu", **{"pipeline" if "pipeline" in case else "data": -1})
    optimizer = flow.optim.AdamW(flow.parallel.lay_out(module, mesh).parameters(), **ADAMW)

    class Step(flow.nn.Graph):
        def build(self, inputs: Any, labels: Any) -> Any:
            (loss := self.module(inputs, labels)).backward()
            return loss

    graph = Step()
    graph.module = module
    graph.add_optimizer(optimizer)
    graph.config.enable_zero("zero" in case, stage=case.get("zero", 1))
    layers = list(graph.module.network)[1:-1]
    for layer in layers:
        layer.to(flow.nn.graph.GraphModule).activation_checkpointing = "recompute" in case
    if "pipeline" in case:
        graph.config.set_pipeline_schedule(case["pipeline"][0])
        graph.config.set_gradient_accumulation_steps(case["pipeline"][1])
        flow.parallel.set_stages(layers, mesh)
    batch = [*map(mesh.batch, models.batches(case["model"])[0])]
    graph._compile(*batch)
    return graph, batch, optimizer


def _fsdp(case: dict[str, Any], module: Any) -> tuple[Any, Any, Any]:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    for part in (*module.network, module):
        fully_shard(part, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(module.parameters(), **ADAMW, fused=True)

    def step(inputs: Any, labels: Any) -> None:
        module(inputs, labels).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    whole = map(torch.from_numpy, models.batches(case["model"])[0])
    return step, [x.chunk(case["ranks"])[int(os.environ["RANK"])] for x in whole], optimizer


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def step_peak(step: Any, batch: Any) -> int:
    """Return the most bytes that one call has allocated at any time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step(*batch)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def _measure(name: str) -> dict[str, int]:
    import torch._dynamo  # Both sides load it at their first step.

    case, before = CASES[name], _status("VmRSS")
    module = models.build(torch, case["model"])
    step, batch, optimizer = (_fsdp if name == "FSDP2" else _graph)(case, module)
    # Both sides built the whole model first. Deferred building is another matter.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        step(*batch)
    resident = _status("VmHWM") - before
    peak = step_peak(step, batch)
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    pieces = [t.to_local() if t.ndim else t for t in (*module.parameters(), *slots)]
    return {"state": sum(piece.nbytes for piece in pieces), "step": peak, "resident": resident}


def _run(name: str) -> dict[str, float]:
    launch = [sys.executable, "-m", "braidflow", "run", "--ranks", str(CASES[name]["ranks"])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*launch, "-m", "benchmarks.memory", name], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    ranks = [json.loads(text) for text in re.findall(r"\{.*?\}", done.stdout)]
    return {key: max(rank[key] for rank in ranks) / 1e6 for key in ranks[0]}


def main() -> None:
    print(
        "| case | state (MB) | a step's tensors (MB) | resident (MB) |\n| --- | --- | --- | --- |"
    )
    found = {}
    for name in CASES:
        found[name] = _run(name)
        print(f"| {name} | {' | '.join(f'{n:.0f}' for n in found[name].values())} |", flush=True)
    for label, ours, theirs, key, limit in (
        ("ZeRO-3's state over one rank's", "ZeRO-3", "one rank", "state", 0.3),
        ("ZeRO-3's step over FSDP2's", "ZeRO-3", "FSDP2", "step", 1),
        ("ZeRO-3's resident peak over FSDP2's", "ZeRO-3", "FSDP2", "resident", 1),
        (
            "a step with checkpointing over one without",
            "checkpointing",
            "no checkpointing",
            "step",
            0.5,
        ),
        (
            "1F1B, 16 micro-batches over 4",
            "1f1b, 16 micro-batches",
            "1f1b, 4 micro-batches",
            "step",
            1.01,
        ),
    ):
        ratio = found[ours][key] / found[theirs][key]
        print(f"{label}: {ratio:.2f} ({'met' if ratio <= limit else 'MISSED'}: at most {limit})")
    print(report.machine())


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1]))) if sys.argv[1:] else main()
