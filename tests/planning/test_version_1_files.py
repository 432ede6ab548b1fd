"""A layout file and a cluster file of version 1, as the first release wrote them, still open."""

import copy
import json
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, sgd, train_plain, whole

from braidflow._compiler.search.costs import Cluster, Link, cluster_for
from braidflow._compiler.search.found import FoundLayout
from braidflow._tensor.layout.layout import short_name
from braidflow.parallel import Mesh, lay_out

FILES = Path(__file__).with_name("version_1")


def squares(model, x):
    return model(x).square().mean()


def train(**search):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 6)), torch.randn(4, 6)
    reference, mesh = copy.deepcopy(model), Mesh("cpu", tensor=2)
    (expected,) = train_plain(reference, sgd(reference.parameters()), squares, [(x,)])
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), squares)
    graph.config.set_auto_parallel_computation_cost_ratio(1e4)
    graph.config.enable_auto_parallel(**search)
    graph.config.set_gradient_accumulation_steps(2)
    assert_close(whole(graph(mesh.batch(x))).mean(), expected)
    assert_same_state(model, reference)
    return graph


def layouts_from_the_file():
    model = train(layout=FILES / "layout.json").model
    return {f"model.{name}": short_name(p.sbp[0]) for name, p in model.named_parameters()}


def test_a_layout_for_a_step_with_accumulation(two_ranks):
    saved = json.loads((FILES / "layout.json").read_text())["variables"]
    expected = {key.split()[0]: sbp for key, sbp in saved.items()}
    assert set(expected.values()) != {"B"} and two_ranks(layouts_from_the_file) == [expected] * 2


def test_a_cluster():
    links = Link(1e-5, 2e11, 8), Link(3e-5, 2.5e10)
    assert cluster_for("cpu", FILES / "cluster.json") == Cluster(5e13, 2e12, 6e-6, links, 5e14)


def test_both_files_are_written_as_they_were(tmp_path):
    cluster_for("cpu", FILES / "cluster.json").write(tmp_path / "cluster.json")
    FoundLayout.read(FILES / "layout.json").write(tmp_path / "layout.json")
    for name in ("cluster.json", "layout.json"):
        assert (tmp_path / name).read_text() == (FILES / name).read_text()
