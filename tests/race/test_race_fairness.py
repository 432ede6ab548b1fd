"""That the benchmark measures what it says. Nothing here is timed."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks import __main__ as command  # noqa: E402
from benchmarks import backends, loopback, models, race, resident, worker  # noqa: E402
from benchmarks.contestants import CONTESTANTS  # noqa: E402
from benchmarks.results import Run  # noqa: E402
from benchmarks.workloads import MODELS, SLOW_LINK, WORKLOADS  # noqa: E402

TINY = dataclasses.replace(MODELS["gpt"], width=8, hidden=20, heads=2, classes=11, labels=(3, 5))


def test_the_matmuls_alone_are_all_that_a_step_computes():
    module = models.build(torch, TINY)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*map(torch.from_numpy, models.batches(TINY)[0])).backward()
    listed = sum(count * matmul.flops for matmul, count in backends.matmuls(TINY).items())
    assert listed == counter.get_total_flops()


def test_every_backend_computes_the_same_matmul():
    for matmul in backends.matmuls(TINY):
        calls = backends.calls(matmul)
        expected = calls["ATen"]().clone()
        for call in calls.values():
            calls["ATen"]().zero_()  # All write to one result.
            torch.testing.assert_close(torch.as_tensor(call()), expected)


def test_the_pipeline_is_cut_by_matmuls_and_not_by_layers():
    assert models.pipeline_cut(MODELS["ffn"]) == 2
    assert models.pipeline_cut(MODELS["gpt"]) == 1 + 3  # The head weighs 2.5 layers.


def test_compilers_warm_up_untimed_and_only_an_empty_cache_is_cold(tmp_path, monkeypatch):
    turns = []

    def run(workload, contestant, python, cache, timed):
        turns.append((contestant.name, timed))
        cache.mkdir(parents=True, exist_ok=True)
        return Run(1.0, 5.0 if timed else 60.0, 1, 2.0)

    monkeypatch.setattr(race, "run", run)
    names, workload = ["eager", "compile", "ddp"], WORKLOADS["mlp-1"]
    eager, compiled = race.Race(names, 2, tmp_path).on(workload)
    rounds = [("eager", True), ("compile", True), ("compile", True), ("eager", True)]
    assert turns == [("compile", False), *rounds]
    assert (compiled.cold_first_step_seconds, compiled.first_step_seconds) == (60, 5)
    assert eager.cold_first_step_seconds is None
    assert race.Race(names, 2, tmp_path).on(workload)[1].cold_first_step_seconds is None

    turns.clear()
    race.Race(names, 2, tmp_path, caches_are_warm=True).on(workload)
    assert turns == rounds


def test_padded_rows_vary_in_length_and_are_labelled_in_their_second_halves():
    batches = models.batches(MODELS["sft"])
    assert len(batches) == 60 and len({labels.shape for _, labels in batches}) > 30
    for inputs, labels in batches:
        lengths = inputs["attention_mask"].sum(1)
        assert 24 <= min(lengths) <= max(lengths) == labels.shape[1] <= 159
        for tokens, row, n in zip(inputs["input_ids"], labels, lengths, strict=True):
            assert list(row) == [-100] * (n // 2) + list(tokens[n // 2 : n]) + [-100] * (
                len(row) - n
            )


def test_conversations_have_the_stated_lengths_and_only_replies_are_labelled():
    model = MODELS["smollm"]
    batches = models.batches(model)
    assert len({labels.shape for _, labels in batches}) == model.warm_steps + model.timed_steps
    prompts, replies = [], []
    for inputs, labels in batches[model.warm_steps :]:
        for mask, row in zip(inputs["attention_mask"], labels, strict=True):
            (labelled,) = (row != -100).nonzero()
            assert list(labelled) == list(range(labelled[0], mask.sum()))
            prompts.append(labelled[0])
            replies.append(len(labelled))
    lengths = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    assert (len(set(lengths)), min(lengths), max(lengths)) == (16, 48, model.labels[1])
    positions = sum(labels.size for _, labels in batches[model.warm_steps :])
    assert 1 - sum(lengths) / positions == pytest.approx(0.44, abs=0.005)
    assert sum(replies) / positions == pytest.approx(0.22, abs=0.005)


def test_a_slow_link_is_slow_only_in_its_own_network():
    show = ["tc", "qdisc", "show", "dev", "lo"]
    try:
        with loopback.private_network(SLOW_LINK) as inside:
            shown = [subprocess.check_output(each, text=True) for each in (inside + show, show)]
    except OSError as error:
        pytest.skip(str(error))
    assert ["rate 2Gbit" in text for text in shown] == [True, False]


def test_a_workload_is_skipped_where_its_link_cannot_be_made(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit):
        command.main(["--workloads", "gpt-dp-net"])
    assert "gpt-dp-net is skipped: a private network needs Linux with" in capsys.readouterr().err


def test_a_whole_run_counts_preparing_and_not_the_batches_after_it(monkeypatch):
    now, seen = [0.0], set()

    def run(batches, after_step):
        for _, labels in batches:
            now[0] += 1 if labels.shape in seen else 1.25
            seen.add(labels.shape)
            after_step(float(labels.shape[1]))

    def prepared(workload, contestant):
        now[0] += 100
        return SimpleNamespace(run=run)

    clock = SimpleNamespace(time=lambda: 1000 + now[0], perf_counter=lambda: now[0])
    monkeypatch.setattr(worker, "time", clock)
    monkeypatch.setattr(worker, "_prepared", prepared)
    monkeypatch.setattr(models, "build", lambda library, model: None)
    found = worker.measure_whole_run(WORKLOADS["sft-1"], CONTESTANTS["braidflow"])
    lengths = [labels.shape[1] for _, labels in models.batches(MODELS["sft"])]
    assert found["losses"] == lengths and found["first_step_at"] == 1101.25
    assert found["step_seconds"] == 100 + 60 + len(set(lengths)) / 4
    assert found["new_length_seconds"] == 0.25


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")
def test_memory_counts_a_ranks_children_and_not_its_parent():
    child = "held = b'x' * 80_000_000; print(flush=True); input()"
    rank = (
        "import subprocess, sys; from benchmarks import resident;"
        f"print(resident.own_peak(), flush=True); subprocess.run([sys.executable, '-c', {child!r}])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", rank], cwd=ROOT, **pipes) as process:
        own = int(process.stdout.readline())
        process.stdout.readline()
        family = resident.family_peak(process.pid)
        process.communicate(b"\n")
    assert own < 50e6 < resident.own_peak()
    assert 80e6 < family - own < 130e6
