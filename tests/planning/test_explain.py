"""Reports, their page, traces and cluster files."""

import html.parser
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from training import B, S, Train, sgd

import braidflow as flow
from braidflow._compiler.search.costs import cluster_for, traffic
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.layout import Layout
from braidflow.errors import PlanningError
from braidflow.parallel import Mesh, lay_out, set_stages, simulate

HOSTILE = "<img src=x onerror=document_title=1><script>document_write(7)</script>&amp;\x1b[2J"
EXAMPLES = Path(__file__).parents[2] / "examples"


class Odd(nn.Module):
    def forward(self, x):
        return torch.renorm(x, 2, 0, 1.0)  # This op has no rule.


def staged(width=64):
    mesh = Mesh("cpu", pipeline=2, tensor=-1)
    layers = nn.ModuleDict()
    for name in ("first", HOSTILE):
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        layers[name] = nn.Sequential(up, nn.ReLU(), down, Odd())
    model = lay_out(layers, mesh, {"*.0.*": S(0), "*.2.weight": S(1)})
    graph = Train(model, sgd(model.parameters()), lambda m, x: m[HOSTILE](m["first"](x)).sum())
    set_stages(graph.model.values(), mesh)
    graph.config.set_gradient_accumulation_steps(4, exact=False)
    return graph, mesh.batch(torch.ones(32, width))


@pytest.fixture(scope="module")
def report():
    with simulate(8):
        graph, x = staged(width=1 << 15)  # 69 GB of weights, which are never made.
        found = graph.explain(x)
        assert not graph.is_compiled
        with pytest.raises(PlanningError, match="simulated ranks"):
            graph(x)
    return found


def test_a_report_has_layouts_collectives_fallbacks_and_memory(report):
    modules, width = report.data["modules"], 1 << 15
    assert modules["model.first.0"]["variables"]["weight"] == f"float32[{4 * width},{width}] S(0)"
    reduction = modules["model.first.3"]["collectives"][0]
    assert (reduction["kind"], reduction["times"]) == ("all_reduce", 4)
    assert reduction["bytes"] == 8 * width * 4 * 2 * 3 / 4
    assert reduction["cause"] == "renorm reads the result of addmm"
    [fallback] = modules["model.first.3"]["fallbacks"]
    assert fallback["op"] == "renorm" and f"{__file__}:" in fallback["source"]
    first, second = report.data["stages"]
    assert (first["ranks"], second["ranks"]) == ("0-3", "4-7")
    weights = (2 * width * width + 2 * width) * 4
    assert first["peak_by_kind"]["variables"] == first["peak_by_kind"]["optimizer"] == weights
    order = [task["phase"][0] + str(task["micro_batch"]) for task in first["tasks"]]
    assert " ".join(name for name in order if name[0] in "fb") == "f0 f1 b0 f2 b1 f3 b2 b3"
    assert "\x1b" not in str(report) and "all_reduce" in str(report)


class Elements(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_in_a_browser_keeps_names_as_text(report, tmp_path):
    if (browser := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    report.save(page := tmp_path / "report.html")
    flags = ["headless", "no-sandbox", "disable-gpu", "disable-quic", "no-first-run", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update", "disable-sync"]
    flags += [f"user-data-dir={tmp_path / 'profile'}"]
    command = [browser, *(f"--{flag}" for flag in flags), page.as_uri()]
    found = Elements(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert HOSTILE in found.text and not {"img", "script", "link"} & set(found.tags)
    assert found.tags.count("polyline") == 2 and found.tags.count("rect") >= 16
    assert found.tags.count("details") >= 10


def test_saving(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["peak_bytes"] > 2**34
    with pytest.raises(PlanningError, match="html"):
        report.save(tmp_path / "report.pdf")


@pytest.mark.parametrize(("rows", "way"), [(50_257, "ring"), (17, "all-to-all")])
def test_a_gather_is_priced_as_it_travels(rows, way):
    cluster, everyone = cluster_for("cuda"), flow.placement("cpu", range(16))
    spec = TensorSpec.dense((rows, 1 << 24), torch.float32, torch.device("cpu"))
    sent = traffic(spec, Layout(everyone, [S(0)]), Layout(everyone, [B]), cluster)
    assert (sent.way, sent.bytes) == (way, pytest.approx(15 * -(-rows // 16) * 4 * (1 << 24)))
    # Each of a host's eight ranks hears from the other host's eight, where a ring brings 15 parts.
    crossing = sent.bytes * (1 if way == "ring" else 8 * 8 / 15)
    assert sent.seconds == pytest.approx(crossing / cluster.links[-1].bandwidth, rel=0.03)


def profile(path):
    torch.manual_seed(0)
    (graph, x), (twin, _) = staged(), staged()
    twin.load_state_dict(graph.state_dict())
    losses = [graph.profile(path, x).tolist(), graph(x).tolist()]
    assert losses == [twin(x).tolist(), twin(x).tolist()]
    return graph.explain().data["settings"]


def test_a_profile_is_a_step_with_a_trace_of_all_ranks(two_ranks, tmp_path):
    settings = two_ranks(profile, tmp_path / "trace.json")[0]
    assert settings == {"ranks": 2, "micro-batches": 4, "stages": 2, "schedule": "1f1b"}
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    products = [event for event in events if event["name"].endswith(": addmm")]
    assert all(event["ph"] == "X" and event["dur"] > 0 <= event["ts"] for event in products)
    assert sorted((event["pid"], event["args"]["module"]) for event in products) == sorted(
        (rank, f"model.{name}.{index}")
        for rank, name in enumerate(("first", HOSTILE))
        for index in (0, 2) * 4
    )


def braidflow(*arguments):
    command = [sys.executable, "-m", "braidflow", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_calibrate_then_explain_a_script_for_more_ranks(tmp_path):
    cluster = tmp_path / "cluster.json"
    assert braidflow("calibrate", cluster).returncode == 0
    assert cluster_for("cpu", cluster).links[0].bandwidth > 0
    result = braidflow(
        "explain", EXAMPLES / "zero.py", "--ranks", 8, "--cluster", cluster, "--json"
    )
    assert json.loads(result.stdout)["settings"] == {"ranks": 8, "ZeRO stage": 3}


CLUSTER = {"flops": 1e12, "memory_bandwidth": 1e11, "op_seconds": 1e-6}
LINKS = [{"ranks": 4, "latency": 1e-6, "bandwidth": 1e11}, {"latency": 1e-4, "bandwidth": 1e9}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_mesh_axis_gets_the_link_that_it_crosses(tmp_path, encoding):
    (path := tmp_path / "c.json").write_text(json.dumps({**CLUSTER, "links": LINKS}), encoding)
    cluster, placement = (
        cluster_for("cpu", path),
        flow.placement("cpu", [[0, 1, 2, 3], [4, 5, 6, 7]]),
    )
    assert [cluster.link_along(placement, axis).bandwidth for axis in (0, 1)] == [1e9, 1e11]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"links": []}, r"length >= 1 - at `\$.links`"),
        ({"flops": "fast"}, r"Expected `float`, got `str` - at `\$.flops`"),
        ({"flops": None}, r"got `null` - at `\$.flops`"),
        ({"flop": 1}, 'unknown field `flop`. A cluster has "flops"'),
        ({"links": [{"latency": -1, "bandwidth": 1}]}, r"> 0.0 - at `\$.links\[0\].latency`"),
    ],
)
def test_bad_cluster_files(tmp_path, changes, message):
    (path := tmp_path / "c.json").write_text(json.dumps({**CLUSTER, "links": LINKS, **changes}))
    with pytest.raises(PlanningError, match=message):
        cluster_for("cpu", path)
