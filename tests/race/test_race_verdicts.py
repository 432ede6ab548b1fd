"""How the benchmark turns figures into verdicts, tables and a chart. Nothing here is timed."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import __main__ as command
from benchmarks import race, report, results
from benchmarks.results import Entry, Result, Run, speedup
from benchmarks.targets import verdicts
from benchmarks.workloads import DEFAULT_WORKLOADS

RATES = {"ATen": 80, "NumPy": 120, "oneDNN": 160}


def entry(name, *seconds, loss=2.0, first_step=4.0, megabytes=100, losses=(), new_length=None):
    made, eager = Entry(name), Run(1, 1, 1, 2.0, [2.0] * len(losses))
    for each in seconds:
        run = Run(each, first_step, megabytes * 10**6, loss, list(losses), new_length)
        made.add(run, eager, tolerance=1e-3)
    return made


def result(workload, *entries):
    return Result(workload, "Some CPU, 2 logical cores", RATES, list(entries))


def outcomes(*arguments, **options):
    return {v.topic: v.outcome for v in verdicts(result(*arguments, **options))}


def test_only_a_peer_with_the_right_loss_sets_the_bar():
    entries = [entry("products", 1, loss=None), entry("compile", 2, loss=2.01), entry("eager", 3)]
    race = result("gpt-1", *entries)
    assert race.fastest_peer is entries[2]
    assert "compile does not count" in report.details(race)
    assert "no result from compile, oneflow, jax" in report.details(race)


def test_the_spread_pairs_runs_of_the_same_round():
    assert speedup(entry("braidflow", 1, 2, 4), entry("eager", 3, 4, 4)) == (2, 1, 3)


def test_a_faster_backend_does_not_meet_the_target_for_other_cpus():
    ours = entry("braidflow-fused", 1), entry("braidflow-fused-aten", 2.5)
    found = outcomes("gpt-1", *ours, entry("eager", 3))
    assert (found["speed"], found["speed on PyTorch's backend"]) == ("met", "MISSED")
    race = result("gpt-1", *ours, entry("eager", 3), entry("jax", 2))
    assert [race.ratio(each.name).median for each in ours] == [2, 1.2]


def test_each_target_is_held_against_its_own_contestant():
    assert outcomes(
        "gpt-1",
        entry("eager", 6, first_step=4, megabytes=100),
        entry("compile", 5, first_step=20, megabytes=150),
        entry("braidflow", 5.5, first_step=9, megabytes=100),
        entry("braidflow-fused", 2.6, first_step=9.1, megabytes=101),
        entry("products", 2, loss=None, megabytes=50),
    ) == {
        "speed": "met",
        "speed on PyTorch's backend": "not measured",
        "default speed": "MISSED",
        "matmuls": "MISSED",
        "default memory": "met",
        "fused memory": "MISSED",
        "default first step": "met",
        "fused first step": "MISSED",
    }


def test_pretrained_models_must_lose_no_speed_in_either_tier():
    tiers = entry("braidflow", 2), entry("braidflow-fused", 2.1)
    found = outcomes("resnet50-1", entry("eager", 2), *tiers)
    assert (found["default speed"], found["fused speed"]) == ("met", "MISSED")


def test_a_whole_run_is_judged_warm_and_cold_and_by_what_a_new_length_costs():
    default, fused = (
        entry("braidflow", 40, new_length=0.012),
        entry("braidflow-fused", 30, new_length=0.002),
    )
    entries = entry("eager", 50), entry("compile", 70), default, fused
    found = outcomes("sft-1", *entries)
    assert (found["default speed"], found["fused speed"]) == ("met", "met")
    assert (found["default new length"], found["fused new length"]) == ("MISSED", "met")
    assert found["fused cold speed"] == "not measured"
    fused.cold_run_seconds = 120
    assert outcomes("sft-1", *entries)["fused cold speed"] == "MISSED"
    assert "30 (30 to 30) (cold: 120)" in report.details(result("sft-1", *entries))
    assert "eager, 50 s" in report.summary([result("sft-1", *entries)])


def test_every_loss_of_a_whole_run_is_checked():
    assert entry("braidflow", 1, losses=[2.0] * 6).failure is None
    assert "loss of step 6 is 2.1" in entry("braidflow", 1, losses=[2.0] * 5 + [2.1]).failure


def test_the_gpu_target_is_met_only_against_every_peer():
    fused, eager = entry("braidflow-fused", 1), entry("eager", 2)
    assert outcomes("gpt2-cuda", fused, eager) == {"speed": "not measured"}
    assert outcomes("gpt2-cuda", fused, eager, entry("reduce-overhead", 1.1)) == {"speed": "MISSED"}
    peers = eager, entry("reduce-overhead", 1.2)
    assert outcomes("gpt2-cuda", fused, *peers) == {"speed": "not measured"}
    assert outcomes("gpt2-cuda", fused, *peers, entry("compile", 1.1)) == {"speed": "MISSED"}
    assert outcomes("gpt2-cuda", fused, *peers, entry("compile", 1.3)) == {"speed": "met"}


def test_a_wrong_loss_misses_at_any_speed_and_an_absent_tier_meets_nothing():
    found = outcomes("mlp-1", entry("braidflow-fused", 1, loss=float("nan")), entry("eager", 9))
    assert (found["speed"], found["default speed"]) == ("MISSED", "not measured")


def test_redrawing_takes_each_workload_from_its_last_file(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    whole, rerun, chart = tmp_path / "whole.json", tmp_path / "rerun.json", tmp_path / "speed.svg"
    monkeypatch.setattr(command, "_README_CHART", chart)
    ours = entry("braidflow", 2, new_length=0), entry("braidflow-fused", 1, new_length=0)
    ours += (entry("braidflow-fused-aten", 1.4),)
    results.save(
        [result(workload, *ours, entry("eager", 3)) for workload in DEFAULT_WORKLOADS], whole
    )
    results.save([result("gpt-1", *ours, entry("eager", 7))], rerun)

    assert command.main(["--redraw", str(rerun)]) == 0
    assert not chart.exists(), "a partial race must leave the README's chart alone"
    capsys.readouterr()

    assert command.main(["--redraw", str(whole), str(rerun)]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
    assert [row.split("`")[1] for row in rows] == list(DEFAULT_WORKLOADS)
    assert ["7.00x" in row for row in rows] == [
        workload == "gpt-1" for workload in DEFAULT_WORKLOADS
    ]
    texts = [text[:4] for text in ElementTree.parse(chart).getroot().itertext()]
    assert texts.index("5.00") < texts.index("7.00"), "PyTorch's backend comes first"


def test_a_common_cpu_is_charted_as_it_runs_and_zen_5_apart():
    chart = pytest.importorskip("benchmarks.chart")
    entries = [entry("braidflow-fused", 1), entry("braidflow-fused-aten", 2), entry("eager", 3)]
    common = Result("gpt-1", "Another CPU", {"ATen": 80, "oneDNN": 90}, entries)
    zen_5 = [result(workload, *entries) for workload in ("gpt-1", "llama-1")]
    assert chart.common_bars([common, *zen_5]) == {
        "gpt-1": (common, "braidflow-fused"),
        "llama-1": (zen_5[1], "braidflow-fused-aten"),
    }
    assert "PyTorch's backend" not in "".join(verdict.topic for verdict in verdicts(common))


def test_rounds_add_up_across_calls_until_the_code_changes(tmp_path, monkeypatch):
    seconds, turns = {"eager": 4, "compile": 3, "ddp": 5}, []

    def run(workload, contestant, python, cache, timed):
        turns.append(contestant.name)
        return Run(seconds.get(contestant.name, 1), 5.0, 1, 2.0)

    def call(*words):
        turns.clear()
        fixed = ["--warm", "--rounds", "1", "--caches", str(tmp_path), "--json", str(path)]
        assert command.main([*fixed, "--workloads", *words]) == 0
        return {each.work: each for each in results.load([path])}

    path = tmp_path / "race.json"
    monkeypatch.setattr(race, "run", run)
    monkeypatch.setattr(command, "backend_rates", lambda: {"ATen": 80, "oneDNN": 90})
    call("llama-1")
    assert turns == ["eager", "braidflow", "braidflow-fused", "compile"]
    call("llama-dp", "--contestants", "ddp")
    assert turns == ["ddp"], "eager's loss is in the file"
    seconds["compile"] = 2
    found = call("llama-1", "--leaders")
    assert turns == ["braidflow-fused", "compile"] and list(found) == ["llama-1", "llama-dp"]
    assert found["llama-1"].ratio("braidflow-fused") == (2.5, 2, 3)
    assert found["llama-1"].ratio("braidflow") == (3, 3, 3), "it ran in the first round only"
    monkeypatch.setattr(results, "code_digest", lambda: "another")
    assert call("llama-1")["llama-1"].ratio("braidflow-fused") == (2, 2, 2)

    path.write_text("not figures")
    with pytest.raises(SystemExit):
        call("llama-1")
    assert path.read_text() == "not figures"


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"works": {}}', '[{"work": "gpt-1"}]'])
def test_a_file_without_figures_is_refused(text, tmp_path, capsys):
    (path := tmp_path / "race.json").write_text(text)
    with pytest.raises(SystemExit):
        command.main(["--redraw", str(path)])
    assert "error: --redraw" in capsys.readouterr().err
