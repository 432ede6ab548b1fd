"""What `scripts/gpu` does around its measurements, which are made up here."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import models, processes, published
from benchmarks.contestants import CONTESTANTS
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import budget, cuda_tests, machine
from benchmarks.gpu.findings import flops_per_token
from benchmarks.results import Run
from benchmarks.workloads import MODELS, WORKLOADS

SECONDS = {"eager": 0.04, "compile": 0.03, "reduce-overhead": 0.024}


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Runs the script with `run` for each contestant. Gives its exit code and what it wrote."""
    monkeypatch.setattr(machine, "gpu_name", lambda: "NVIDIA H100 80GB HBM3")

    def call(run, parts=("gpt2",)):
        monkeypatch.setattr(processes, "run", lambda _, who, *__, log, **___: run(who.name, log))
        code = command.main(["--out", str(tmp_path), "--parts", *parts])
        return code, (tmp_path / "gpu.md").read_text()

    return call


def timed(name, log, loss=9.0):
    return Run(SECONDS.get(name, 0.02), 30.0, 12 * 10**9, loss)


def test_the_figures_and_the_verdict(script, tmp_path):
    code, text = script(timed)
    (race,) = json.loads((tmp_path / "gpu.json").read_text())["races"]
    fused = race["contestants"]["braidflow-fused"]
    assert code == 0 and "met (1.20x (1.20 to 1.20) over reduce-overhead)" in text
    assert fused["tokens_per_second"] == 409_600 and fused["peak_gigabytes"] == 12
    assert fused["share_of_peak_flops"] == pytest.approx(409_600 * 0.798e9 / 989e12, rel=1e-3)
    able = {name for name, each in CONTESTANTS.items() if each.runs(WORKLOADS["gpt2-cuda"])}
    assert set(race["contestants"]) == able


def test_a_wrong_loss_a_timeout_and_a_fallback_are_reported(script):
    def run(name, log):
        if name == "compile":
            raise processes.RunError("no result within 5 s")
        if name == "braidflow-fused":
            log.write_text("x.py:1: RuntimeWarning: runs without a CUDA graph\n")
        return timed(name, log, 9.2 if name == "braidflow" else 9.0)

    code, text = script(run)
    assert code == 1 and "not measured" in text and "no result within 5 s" in text
    assert "is 9.200000; eager's is 9.000000" in text
    assert text.count("RuntimeWarning") == 1 and "fused: RuntimeWarning: runs without" in text


def test_a_run_that_is_cut_short_keeps_its_finished_parts(script, tmp_path):
    def run(name, log):
        return sys.exit(143) if name == "compile" else timed(name, log)

    with pytest.raises(SystemExit):
        script(run)
    text = (tmp_path / "gpu.md").read_text()
    assert "409,600" in text and "Not run: gpt2-cuda compile, gpt2-cuda braidflow." in text


def test_missing_packages_are_named(script, monkeypatch):
    lacking = {"msgspec", "hypothesis", "transformers"}
    monkeypatch.setattr(machine, "_version", lambda name: None if name in lacking else "1")
    code, text = script(None, ["tests", "llama"])
    assert code == 1 and "lacks msgspec, which braidflow requires" in text
    assert re.search(r"`pip install --target build/packages .*--python-version .* msgspec`", text)
    assert "tests cannot run without hypothesis" in text
    assert "races cannot run without transformers" in text


def test_without_a_gpu_it_says_so(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        command.main(["--out", str(tmp_path)])
    assert "finds no GPU" in capsys.readouterr().err


def test_parts_that_take_all_they_may_end_at_the_limit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(budget.time, "monotonic", lambda: now[0])
    shares = budget.Budget(100, 10)
    for weight in (1, 4, 5):
        seconds = shares.take(weight)
        assert seconds > 0
        now[0] += seconds
    assert now[0] == pytest.approx(100)


def test_outcomes_are_read_from_a_log_that_was_cut_short():
    log = (
        "tests/a.py::test_x[cuda-batch norm] PASSED    [ 10%]\n"
        "[gw1] [ 20%] FAILED tests/a.py::test_y[cuda-lstm cell] \n"
        "[gw0] [ 30%] SKIPPED tests/a.py::test_z[cuda] \n"
        "tests/a.py::test_unfinished[cuda] "
    )
    expected = cuda_tests.Outcomes(1, 1, ["tests/a.py::test_y[cuda-lstm cell]"], None)
    assert cuda_tests.Outcomes.of(log, None) == expected
    assert all((machine.ROOT / file).is_file() for file in cuda_tests.FILES)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_models_are_transformers_own_and_their_flops_are_counted(family):
    model = dataclasses.replace(MODELS[f"tiny-{family}"], device="cpu")
    module, (tokens, labels) = models.build(torch, model), models.batches(model)[0]
    tokens, labels = torch.from_numpy(tokens), torch.from_numpy(labels)
    usual = getattr(published, family)(model)
    torch.testing.assert_close(module.network(tokens), usual(tokens).logits)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(tokens, labels).backward()
    masked = 6 * model.layers * model.width * model.labels[1]
    counted = counter.get_total_flops() / tokens.numel()
    assert flops_per_token(model) + masked == pytest.approx(counted, rel=1e-3)
