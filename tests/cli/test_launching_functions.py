"""`flow.launch` and the pytest helper built on it."""

import linecache
import os
import signal
import threading
import time
import unittest
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from user_shell import survivors

import braidflow as flow
from braidflow.errors import LaunchError, RankError
from braidflow.testing import assert_close, on_ranks


def test_results_come_back_in_rank_order(capsys):
    @dataclass
    class Report:
        rank: int
        total: object

    method = Report.__eq__

    whole, environment = torch.arange(10.0).reshape(5, 2), dict(os.environ)

    def work(scale, *, word):
        rank, mesh = flow.env.get_rank(), flow.parallel.Mesh("cpu", data=-1)
        x = mesh.batch(whole) * scale
        layer = flow.nn.Linear(2, 3)
        layer.load_state_dict({"weight": whole[:3], "bias": whole[:3, 0]})
        layer.to_global(mesh.placement, flow.sbp.broadcast).to_global(sbp=flow.sbp.split(0))
        with pytest.raises(LaunchError, match="__main__"):
            flow.launch(print)
        print(f"{word} {rank}")
        large = np.full(1 << 25, rank, np.uint8)
        return Report(rank, x.sum()), x, x.to_local(), layer, large

    results = flow.launch(work, ranks=2, args=(2,), kwargs={"word": "größe"})
    for rank, (report, x, piece, layer, large) in enumerate(results):
        assert report == Report(rank, 90) and Report.__eq__ is method
        assert x.is_local and x.equal(2 * whole) and piece.equal(2 * whole.split(3)[rank])
        assert isinstance(layer.weight, flow.nn.Parameter) and layer.weight.requires_grad
        assert_close(layer(whole), whole @ whole[:3].T + whole[:3, 0])
        assert large.size == 1 << 25 and (large == rank).all()
    assert sorted(capsys.readouterr().out.splitlines()) == ["größe 0", "größe 1"]
    assert dict(os.environ) == environment


CELL = """\
def work(folder):
    (folder / str(os.getpid())).touch()
    flow.comm.barrier()
    if flow.env.get_rank() == 1:
        raise KeyError("the cause")
    flow.comm.barrier()
"""


def test_an_error_in_a_notebooks_function_is_raised_once_with_its_line(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setitem(linecache.cache, "<cell>", (1, None, CELL.splitlines(True), "<cell>"))
    notebook = {"__name__": "__main__", "os": os, "flow": flow}
    exec(compile(CELL, "<cell>", "exec"), notebook)
    with pytest.raises(KeyError, match="the cause") as caught:
        flow.launch(notebook["work"], 2, [tmp_path])
    assert [line for line in caught.value.__notes__[0].splitlines() if "^" not in line] == [
        "",
        "Raised on rank 1. Traceback (most recent call last):",
        '  File "<cell>", line 5, in work',
        '    raise KeyError("the cause")',
    ]
    assert capfd.readouterr() == ("", "")
    ranks = [int(path.name) for path in tmp_path.iterdir()]
    assert len(ranks) == 2 and survivors(ranks) == []


def test_ctrl_c_reaches_the_ranks_and_leaves_none(tmp_path):
    def work():
        try:
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(300)
        finally:
            (tmp_path / "pid").write_text(str(os.getpid()))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            flow.launch(work)
    finally:
        signal.signal(signal.SIGINT, before)
    assert survivors([int((tmp_path / "pid").read_text())]) == []


def test_a_timeout_stops_the_ranks():
    with pytest.raises(TimeoutError, match=r"timeout of 0.1 s\n  rank 0: "):
        flow.launch(time.sleep, args=(300,), timeout=0.1)


def test_a_rank_that_dies_is_named():
    with pytest.raises(RankError, match="rank 0 was killed by signal 9"):
        flow.launch(lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"fn": "train.py"}, "braidflow run"),
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 2.0}, "number of processes"),
        ({"args": "text"}, r"args=\(x,\)"),
        ({"timeout": 0}, "positive"),
        ({"args": (threading.Lock(),)}, "create that object inside the function"),
    ],
)
def test_a_bad_call_starts_nothing(call, complaint):
    with pytest.raises((TypeError, LaunchError), match=complaint):
        flow.launch(**{"fn": print, **call})


@pytest.mark.parametrize("rows", [5])
@on_ranks(2)
def test_the_helper_passes_fixtures_and_parameters(rows, tmp_path, ranks):
    assert flow.env.get_world_size() == ranks == 2 and tmp_path.is_dir()
    x = flow.parallel.Mesh("cpu", data=-1).batch(np.arange(rows))
    assert_close({"x": x, "sum": [x.sum()]}, {"x": np.arange(5), "sum": [torch.tensor(10)]})
    with pytest.raises(AssertionError, match="Mismatched elements: 1 / 5"):
        assert_close(x, torch.tensor([0, 1, 2, 3, 5]))


def test_the_helper_fails_when_a_rank_does():
    class Case(unittest.TestCase):
        def setUp(self):
            self.size = 7

        @on_ranks(1)
        def runTest(self):
            assert flow.env.get_world_size() == self.size

    [(_, report)] = Case().run().failures
    assert "assert 1 == 7" in report and "Raised on rank 0" in report


def test_the_helper_needs_its_counts():
    with pytest.raises(LaunchError, match=r"@on_ranks\(2, 3\)"):
        on_ranks(print)
