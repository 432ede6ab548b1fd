"""How the benchmark turns figures into verdicts. Nothing here is timed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks.contestants import CONTESTANTS
from benchmarks.processes import Run
from benchmarks.race import Entry, fastest_peer, speedup
from benchmarks.report import table
from benchmarks.targets import verdicts
from benchmarks.works import WORKS


def entry(name, *seconds, loss=2.0, first_step=4.0):
    result = Entry(CONTESTANTS[name])
    for each in seconds:
        result.add(Run(each, first_step, 10**8, loss), eager_loss=2.0)
    return result


def test_only_a_peer_with_the_right_loss_sets_the_bar():
    entries = [entry("braidflow-aten", 1), entry("compile", 2, loss=2.01), entry("eager", 3)]
    assert fastest_peer(entries) is entries[2]
    assert "compile does not count" in table(WORKS["mlp-1"], entries)


def test_the_spread_pairs_runs_of_the_same_round():
    assert speedup(entry("braidflow", 1, 2, 4), entry("eager", 3, 4, 4)) == (2, 1, 3)


def test_targets_depend_on_the_cpu_and_name_absent_peers():
    entries = [entry("braidflow", 2, first_step=11), entry("eager", 3)]
    speed, first_step = verdicts(WORKS["gpt-1"], entries, "Intel(R) Xeon(R)")
    assert speed.endswith("met (1.50x eager; no result from compile, oneflow)")
    assert first_step.endswith("MISSED (11.0 s)")
    assert "MISSED" in verdicts(WORKS["gpt-1"], entries, "AMD EPYC")[0]
    assert "no speed target" in verdicts(WORKS["gpt-1"], entries, "arm")[0]


def test_a_wrong_loss_misses_the_target_at_any_speed():
    entries = [entry("braidflow", 1, loss=float("nan")), entry("eager", 9)]
    assert "MISSED" in verdicts(WORKS["mlp-1"], entries, "AMD EPYC")[0]
