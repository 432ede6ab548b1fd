"""Ranks that stall or run different programs end the run, and each one's position is shown once."""

import re

import pytest

from braidflow._tensor.comm import world
from braidflow.errors import LaunchError

GRAPH = """
        class Graph(flow.nn.Graph):
            def __init__(self, factor):
                super().__init__()
                self.head = Head(factor)
            def build(self, x):
                return self.head(x)
        class Head(flow.nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor
            def forward(self, x):
                return (x * self.factor).sum().to_global(sbp=flow.sbp.broadcast)
        graphs, x = [Graph(2), Graph(3)], split(4)
        [graph(x) for graph in graphs]"""


def test_a_stall_shows_the_graph_and_the_module(runs):
    runs.write(f"""
        meet_by_files(){GRAPH}
        if rank == 1:
            fault()
            time.sleep(200)
        graphs[0](x)
        """)
    [result] = runs.finish(runs.launcher("--timeout", 5))
    assert 4 < runs.since_fault() < 15
    assert result.returncode == 1
    headline, first, second = result.stderr.splitlines()
    assert headline.startswith("braidflow: rank 0 has waited 5 s for rank 1 (--timeout")
    assert re.fullmatch(
        r"  rank 0: waiting for rank 1 in the graph Graph_0 \(the forward part of \S*head at "
        r"\S+job.py:15\), at \S+job.py:21: graphs\[0\]\(x\)",
        first,
    )
    assert re.fullmatch(r"  rank 1: running at \S+job.py:20: time.sleep\(200\)", second)


def test_without_a_launcher_a_deadlock_on_gloo_is_shown_once(runs):
    runs.use_gloo()
    runs.write("""
        meet_by_files()
        group = groups.group([0, 1])
        fault()
        group.exchange({}, {1 - rank: torch.empty(3)})()
        """)
    results = runs.finish(*runs.by_hand(BRAIDFLOW_TIMEOUT=3))
    assert runs.since_fault() < 13
    assert [result.returncode for result in results] == [1, 1]
    shown = "".join(result.stderr for result in results)
    assert shown.count("has waited 3 s") == 1
    for rank in (0, 1):
        assert shown.count(f"  rank {rank}: waiting for rank {1 - rank} in ") == 1


MISMATCHES = {
    "one rank alone reads values": (
        "split(4).numpy() if rank else split(4).sum().item()",
        r"rank \d expects \d+ bytes, and rank \d sends \d+",
    ),
    "sizes": ("split(4 + 2 * rank).numpy()", r"expects (8|12) bytes, and rank \d sends (12|8)"),
    "shapes of one size": ("split(*[(2, 6), (4, 3)][rank]).numpy()", "differ in their operation"),
    "reductions": (
        'groups.group([0, 1]).all_reduce(torch.ones(3), ["sum", "max"][rank])()',
        "differ in their operation",
    ),
    "flow.comm": (
        "flow.comm.barrier() if rank else split(4).numpy()",
        "differ in their operation",
    ),
    "graphs": ("graphs[rank](x)", r"(?s)differ in their operation.*graph Graph_0.*graph Graph_1"),
}


@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
def test_a_mismatch_is_an_error_at_once_with_both_positions(runs, transport):
    if transport == "gloo":
        runs.use_gloo()
    cases = "".join(
        f"""
        try:
            {line}
        except flow.errors.RankError as error:
            print(error, end="\\0")
        start_afresh()"""
        for line, _ in MISMATCHES.values()
    )
    runs.write(f"""
        from braidflow._tensor.comm import shared_memory, world
        kept = []
        def start_afresh():
            kept.append(dict(groups._GROUPS))
            for table in (groups._GROUPS, shared_memory._links, shared_memory._busy):
                table.clear()
            store = torch.distributed.PrefixStore("again", world.store())
            world.store = lambda: store
            flow.comm.barrier(){GRAPH}{cases}
        """)
    results = runs.finish(*runs.by_hand(BRAIDFLOW_TIMEOUT=60))
    assert [result.returncode for result in results] == [0, 0], results
    errors = [result.stdout.split("\0")[:-1] for result in results]
    for (line, complaint), *pair in zip(MISMATCHES.values(), *errors, strict=True):
        assert any(re.search(complaint, error) and error.count(line) == 2 for error in pair), pair


def test_an_error_of_every_rank_is_shown_once(runs):
    runs.write("""
        split(4 + 2 * rank).numpy()
        """)
    [result] = runs.finish(runs.launcher())
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("out of step") == 1


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_is_refused(text, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_TIMEOUT", text)
    with pytest.raises(LaunchError, match=f"BRAIDFLOW_TIMEOUT must be a positive .* '{text}'"):
        world.timeout()
