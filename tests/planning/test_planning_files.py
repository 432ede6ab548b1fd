"""Cluster and layout files as people type them, and what the cost model reads from an op's name."""

import json

import pytest
import torch
from test_search import mlp, planned, sbp_of

from braidflow._compiler.search.costs import Link, cluster_for, is_transcendental
from braidflow._compiler.search.found import FoundLayout
from braidflow._tensor.layout.calls import Call
from braidflow._tensor.layout.layout import B, Split
from braidflow.errors import PlanningError

aten = torch.ops.aten
RATES = '"flops": 1e12, "memory_bandwidth": 1e11, "op_seconds": 1e-6'
NEAR, FAR = '{"ranks": 4.0, "latency": 1, "bandwidth": 9}', '{"latency": 2, "bandwidth": 3}'


def cluster(tmp_path, more="", links=FAR):
    (path := tmp_path / "cluster.json").write_text(f'{{{RATES}, {more} "links": [{links}]}}')
    return cluster_for("cpu", path)


def test_links_may_come_in_any_order_and_null_leaves_a_rate_out(tmp_path):
    found = cluster(tmp_path, '"memory": null,', f"{FAR}, {NEAR}")
    assert (found.link((0, 3)), found.link((3, 4))) == (Link(1, 9, 4), Link(2, 3))
    found.write(tmp_path / "again.json")
    assert cluster_for("cpu", tmp_path / "again.json") == found


@pytest.mark.parametrize(
    ("more", "links", "message"),
    [
        ('"flops": 5,', FAR, "'flops' is given twice"),
        ('"Memory": 5,', FAR, "cluster.json is not a cluster: .* unknown field `Memory`"),
        ('"memory": "80 GB",', FAR, r"got `str` - at `\$.memory`.* in FLOPs, bytes"),
        ('"half_flops": Infinity,', FAR, r"at `\$.half_flops`"),
        ('"half_flops": NaN,', FAR, r"at `\$.half_flops`"),
        ('"memory": true,', FAR, r"got `bool` - at `\$.memory`"),
        ("", NEAR.replace("4.0", "2.5"), r"links\[0\].ranks`.* whole number"),
        ("", f"{FAR}, {FAR}", "two links join the same ranks"),
        ("\n// rates\n", FAR, "line 2 .* in '// rates'; JSON has no comments"),
        ("", "8", r"Expected `object`, got `int` - at `\$.links\[0\]`"),
    ],
)
def test_a_cluster_file_is_never_misread(tmp_path, more, links, message):
    with pytest.raises(PlanningError, match=message):
        cluster(tmp_path, more, links)


def test_spaces_in_a_layout_mean_nothing():
    ops = {"mm": " S( 0 ), B   B ,B\tS(0),B "}
    found = FoundLayout.from_json(
        {"mesh": [2, 2.0], "variables": {"w": "B, S (1)"}, "ops": ops}, "file"
    )
    assert (found.mesh, found.variables["w"]) == ((2, 2), (B, Split(1)))
    assert found.ops["mm"] == ((Split(0), B), (B, B), (Split(0), B))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Zero": 3}, "l.json is not a layout: .* unknown field `Zero`"),
        ({"zero": True}, r"got `bool` - at `\$.zero`"),
        ({"zero": 4}, "zero is 0 to 3"),
        ({"mesh": "2"}, r"Expected `array`, got `str` - at `\$.mesh`"),
        ({"mesh": [2.5]}, r"at `\$.mesh\[0\]`.* whole numbers"),
        ({"ops": None}, r"Expected `object`, got `null` - at `\$.ops`"),
        ({"variables": {"w": ["B"]}}, "w needs a string"),
        ({"stages": {"model.0": 0.5}}, r"at `\$.stages.*a whole number for each layer"),
        ({"stages": {"model.7": 0}}, "no layer model.7"),
    ],
)
def test_a_layout_file_is_never_misread(tmp_path, changes, message):
    (path := tmp_path / "l.json").write_text(json.dumps({"mesh": [2], "variables": {}, **changes}))
    with pytest.raises(PlanningError, match=message):
        planned(lambda: mlp(4, 8), (4, 4), layout=path)


def test_a_layout_typed_by_hand_is_followed(tmp_path):
    typed = {"mesh": [2], "variables": {"model.0.0.weight float32[8,4]": "S(1)"}}
    (path := tmp_path / "l.json").write_text(json.dumps(typed), "utf-8-sig")
    assert sbp_of(planned(lambda: mlp(4, 8), (4, 4), layout=path), "model.0.0") == "S(1)"


def test_only_whole_words_make_an_op_dear():
    def dear(*ops):
        return [is_transcendental(Call(op.default, (), {}, ())) for op in ops]

    assert all(dear(aten.exp, aten.log1p, aten._log_softmax, aten.gelu_backward, aten.tanh_))
    assert not any(dear(aten.logical_and, aten.logical_not, aten.expand_copy, aten.hardtanh))
