"""The speed and memory that braidflow aims for, and whether a race shows them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.contestants import (
    CONTESTANTS,
    DEFAULT_TIER,
    EAGER,
    FUSED,
    FUSED_ATEN,
    MATMULS,
    ONE_RANK,
)
from benchmarks.results import Entry, Result, has_wide_gap, speedup
from benchmarks.workloads import WORKLOADS

# The fused tier over the fastest peer, on any CPU.
SPEEDUPS = {
    "smollm-1": 1.8,
    "sft-1": 2,
    "llama-1": 1.5,
    "bf16-1": 1.5,
    "lora-1": 1.5,
    "llama-dp-net": 1.4,
    "moe-1": 1.5,
    "moe-ep": 1.6,
    "gpt-1": 1.3,
    "gpt-dp": 1.4,
    "gpt-dp-net": 1.5,
    "gpt-zero": 1.5,
    "gpt-pp": 1.4,
    "ffn-tp": 1.25,
    "mlp-1": 1.2,
    "mlp-dp": 10,
}
_GPU_SPEEDUP = 1.15
_TRAINER_SPEEDUP = 1.3
_CONTEXT_SPEEDUP, _CONTEXT_MEMORY = 1.7, 0.6
_EXPERT_STATE = 0.6
_MOST_OVER_MATMULS = 1.12
_FIRST_STEP_DELAY_SECONDS = 5
_NEW_LENGTH_SECONDS = 0.01
_TIERS = {"default": DEFAULT_TIER, "fused": FUSED}

_Judge = Callable[[Entry, Entry], tuple[bool, str]]


@dataclass(frozen=True)
class Verdict:
    topic: str
    target: str
    outcome: str
    """One of `met`, `MISSED` and `not measured`."""
    evidence: str

    def __str__(self) -> str:
        return f"{self.topic}, {self.target}: {self.outcome} ({self.evidence})"


def verdicts(result: Result) -> list[Verdict]:
    return list(_gpu_verdicts(result) if WORKLOADS[result.work].on_gpu else _cpu_verdicts(result))


def absent_peers(result: Result) -> list[str]:
    """Those that can run the workload and have no result, so that no verdict speaks of them."""
    workload = WORKLOADS[result.work]
    able = [name for name, each in CONTESTANTS.items() if each.is_peer and each.runs(workload)]
    return [name for name in able if not result.counted(name)]


def _gpu_verdicts(result: Result) -> Iterator[Verdict]:
    outcome, evidence = _compare(result, FUSED, result.fastest_peer, _at_least(_GPU_SPEEDUP))
    if outcome == "met" and (absent := absent_peers(result)):
        outcome, evidence = "not measured", f"{evidence}, but no result from {', '.join(absent)}"
    yield Verdict("speed", f"{_GPU_SPEEDUP}x the fastest peer", outcome, evidence)


def _cpu_verdicts(result: Result) -> Iterator[Verdict]:
    workload, fastest = WORKLOADS[result.work], result.fastest_peer
    eager = result.counted(EAGER[workload.layout])
    if goal := SPEEDUPS.get(workload.name):
        target = f"{goal}x the fastest peer"
        yield Verdict("speed", target, *_compare(result, FUSED, fastest, _at_least(goal)))
        if CONTESTANTS[FUSED_ATEN].runs(workload) and has_wide_gap(result.rates):
            outcome = _compare(result, FUSED_ATEN, result.rival(FUSED_ATEN), _at_least(goal))
            yield Verdict("speed on PyTorch's backend", target, *outcome)
    if workload.model.through_trainer:
        for tier, name in _TIERS.items():
            outcome = _compare(result, name, fastest, _at_least(_TRAINER_SPEEDUP))
            yield Verdict(f"{tier} speed", f"{_TRAINER_SPEEDUP}x transformers' Trainer", *outcome)
    elif workload.model.whole_run:
        yield from _whole_run_verdicts(result)
    elif workload.layout == "cp":
        yield from _context_verdicts(result)
    elif workload.model.from_transformers and workload.model.family is None:
        for tier, name in _TIERS.items():
            outcome = _compare(result, name, eager, _at_least(1))
            yield Verdict(f"{tier} speed", "no slower than eager", *outcome)
    else:
        outcome = _compare(result, DEFAULT_TIER, fastest, _ahead)
        yield Verdict("default speed", "ahead of every peer", *outcome)
    if workload.layout == "ep":
        outcome = _compare(result, DEFAULT_TIER, result.counted(DEFAULT_TIER), _holds_few_experts)
        yield Verdict("expert state", f"at most {_EXPERT_STATE}x one rank's", *outcome)
    if CONTESTANTS[MATMULS].runs(workload):
        outcome = _compare(result, FUSED, result.counted(MATMULS), _near_matmuls)
        yield Verdict("matmuls", f"within {_MOST_OVER_MATMULS}x their time", *outcome)
    for tier, name in _TIERS.items():
        outcome = _compare(result, name, result.leanest_peer, _as_lean)
        yield Verdict(f"{tier} memory", "no more than the leanest peer", *outcome)
    for tier, name in _TIERS.items():
        target = f"at most {_FIRST_STEP_DELAY_SECONDS} s after eager's"
        yield Verdict(f"{tier} first step", target, *_compare(result, name, eager, _as_prompt))


def _whole_run_verdicts(result: Result) -> Iterator[Verdict]:
    fastest = result.fastest_peer
    for tier, name in _TIERS.items():
        outcome = _compare(result, name, fastest, _ahead)
        yield Verdict(f"{tier} speed", "ahead of every peer", *outcome)
    fused = result.counted(FUSED)
    if fused and fused.cold_run_seconds is None:
        outcome = "not measured", "the cache was not empty: give --caches a new folder"
    else:
        outcome = _compare(result, FUSED, fastest, _ahead_when_cold)
    yield Verdict("fused cold speed", "ahead of every peer with an empty cache", *outcome)
    for tier, name in _TIERS.items():
        target = f"under {1000 * _NEW_LENGTH_SECONDS:.0f} ms more than a known one"
        outcome = _compare(result, name, result.counted(name), _binds_quickly)
        yield Verdict(f"{tier} new length", target, *outcome)


def _context_verdicts(result: Result) -> Iterator[Verdict]:
    for tier, name in _TIERS.items():
        outcome = _compare(result, name, result.fastest_peer, _ahead)
        yield Verdict(f"{tier} speed", "ahead of every peer", *outcome)
        alone = result.counted(ONE_RANK[name])
        outcome = _compare(result, name, alone, _at_least(_CONTEXT_SPEEDUP))
        yield Verdict(f"{tier} scaling", f"{_CONTEXT_SPEEDUP}x its own one rank", *outcome)
        outcome = _compare(result, name, alone, _holds_its_share)
        yield Verdict(f"{tier} activations", f"at most {_CONTEXT_MEMORY}x one rank's", *outcome)


def _compare(result: Result, name: str, other: Entry | None, judge: _Judge) -> tuple[str, str]:
    if any(entry.name == name and entry.failure for entry in result.entries):
        return "MISSED", f"{name} failed"
    ours = result.counted(name)
    if ours is None or other is None:
        return "not measured", "nothing to compare with" if ours else f"{name} did not race"
    met, evidence = judge(ours, other)
    return "met" if met else "MISSED", evidence


def _at_least(goal: float) -> _Judge:
    def judge(ours: Entry, peer: Entry) -> tuple[bool, str]:
        ratio = speedup(ours, peer)
        return ratio.median >= goal, f"{ratio} over {peer.name}"

    return judge


def _ahead(ours: Entry, peer: Entry) -> tuple[bool, str]:
    ratio = speedup(ours, peer)
    return ratio.median > 1, f"{ratio} over {peer.name}"


def _ahead_when_cold(ours: Entry, peer: Entry) -> tuple[bool, str]:
    assert ours.cold_run_seconds is not None
    ratio = peer.step_seconds / ours.cold_run_seconds
    return ratio > 1, f"{ratio:.2f}x over {peer.name}, in one run"


def _binds_quickly(ours: Entry, _: Entry) -> tuple[bool, str]:
    extra = statistics.median(run.new_length_seconds for run in ours.runs)
    return extra < _NEW_LENGTH_SECONDS, f"{1000 * extra:.1f} ms"


def _near_matmuls(ours: Entry, matmuls: Entry) -> tuple[bool, str]:
    ratio = speedup(matmuls, ours)
    evidence = f"{ratio} their {1000 * matmuls.step_seconds:.0f} ms"
    return ratio.median <= _MOST_OVER_MATMULS, evidence


def _as_lean(ours: Entry, peer: Entry) -> tuple[bool, str]:
    evidence = f"{ours.peak_bytes / 1e6:.0f} MB against {peer.peak_bytes / 1e6:.0f} for {peer.name}"
    return ours.peak_bytes <= peer.peak_bytes, evidence


def _holds_its_share(ours: Entry, alone: Entry) -> tuple[bool, str]:
    part, whole = (statistics.median(run.step_bytes for run in e.runs) for e in (ours, alone))
    evidence = f"{part / whole:.2f}x: {part / 1e6:.0f} MB of tensors against {whole / 1e6:.0f}"
    return part <= _CONTEXT_MEMORY * whole, evidence


def _holds_few_experts(ours: Entry, _: Entry) -> tuple[bool, str]:
    share = max(run.expert_share or 1.0 for run in ours.runs)
    return share <= _EXPERT_STATE, f"{share:.2f}x"


def _as_prompt(ours: Entry, eager: Entry) -> tuple[bool, str]:
    delay = ours.first_step_seconds - eager.first_step_seconds
    return delay <= _FIRST_STEP_DELAY_SECONDS, f"{delay:+.1f} s against {eager.name}"
