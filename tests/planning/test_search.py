"""The search finds the best layout, keeps what is pinned, and leaves the numbers unchanged."""

import copy
import itertools
import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from devices import device_type, on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from training import B, P, S, Train, assert_same_state, sgd, train_plain, whole

import braidflow as flow
from braidflow._compiler.search.costs import cluster_for
from braidflow._compiler.search.problem import ProblemBuilder, Savings
from braidflow._compiler.search.search import SearchSettings, balanced_cuts, prepare_for_search
from braidflow._compiler.search.solver import solve
from braidflow.errors import PlanningError
from braidflow.parallel import Mesh, lay_out, simulate


def squared(model, x):
    return model(x).square().mean()


def mlp(width, hidden, layers=1):
    def layer():
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    return nn.Sequential(*(layer() for _ in range(layers)))


def planned(make, shape, ranks=2, dtype=torch.float32, loss_of=squared, **search):
    """Search for a model that is never allocated, and return the report's data."""
    with simulate(ranks):
        mesh = Mesh(device_type(), data=ranks)
        model = lay_out(make(), mesh)
        graph = Train(model, flow.optim.AdamW(model.parameters()), loss_of)
        graph.config.enable_auto_parallel(**search)
        x = flow.zeros(shape, dtype=dtype, placement=mesh.placement, sbp=B)
        return graph.explain(x).data


def sbp_of(data, module, tensor="weight"):
    found = data["modules"][module]
    return (found["output"] if tensor == "output" else found["variables"][tensor]).split()[1]


def test_a_small_model_with_a_large_batch_is_data_parallel():
    data = planned(lambda: mlp(32, 64), (8192, 32))
    assert [sbp_of(data, f"model.0.{i}") for i in (0, 2)] == ["B", "B"]
    assert [sbp_of(data, f"model.0.{i}", "output") for i in (0, 2)] == ["S(0)", "S(0)"]


def test_wide_layers_with_a_small_batch_split_by_columns_then_rows():
    data = planned(lambda: mlp(1024, 8192, layers=2), (64, 1024), ranks=4)
    assert [sbp_of(data, f"model.{i}.{j}") for i in (0, 1) for j in (0, 2)] == ["S(0)", "S(1)"] * 2


def test_a_huge_table_is_split():
    make = lambda: nn.Sequential(nn.Embedding(10_000_000, 64), nn.Linear(64, 4))  # noqa: E731
    data = planned(make, (256,), dtype=torch.int64)
    assert sbp_of(data, "model.0").startswith("S")
    sent = [c["bytes"] for module in data["modules"].values() for c in module["collectives"]]
    assert sum(sent) < 1e6


def test_memory_limits_turn_on_what_they_need_and_the_last_says_how_much_would_do():
    def under(limit):
        return planned(lambda: mlp(256, 1024, layers=8), (16384, 256), ranks=4, memory_limit=limit)

    free = under(None)
    assert free["settings"] == {"ranks": 4}
    tight = under(free["peak_bytes"] * 0.7)
    assert under(free["peak_bytes"] * 0.9)["settings"] == {"ranks": 4, "ZeRO stage": 3}
    assert tight["settings"]["recomputed ops"] > 0 and "ZeRO stage" not in tight["settings"]
    with pytest.raises(PlanningError, match="leanest found needs") as refusal:
        under(1e6)
    needed = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    leanest = under(needed)
    assert leanest["peak_bytes"] <= needed < tight["peak_bytes"] <= free["peak_bytes"] * 0.7
    assert leanest["settings"]["ZeRO stage"] == 3
    assert free["predicted_seconds"] < tight["predicted_seconds"]


@settings(max_examples=12)
@given(st.lists(st.sampled_from([3, 64, 1000]), min_size=3, max_size=3), st.floats(0, 1.3))
def test_the_solver_equals_brute_force(sizes, room):
    rows, inner, columns = sizes
    with simulate(3):
        mesh = Mesh(device_type(), data=3)
        model = lay_out(nn.Embedding(inner, columns), mesh)
        graph = Train(model, sgd(model.parameters()), lambda m, x: (x @ m.weight).sum())
        step = graph._steps().unready_step((mesh.batch(torch.ones(rows, inner)),), {})
        job = prepare_for_search(step.recorded, SearchSettings())
    _, problem = ProblemBuilder(job, mesh.placement, {}, 1, cluster_for(device_type())).problem(
        0, {}, Savings()
    )
    budget = problem.least_memory * (1 + 2 * room)
    everything = list(itertools.product(*(range(len(node.seconds)) for node in problem.nodes)))
    assert 500 < len(everything) < 200_000
    best = min(problem.seconds(picks) for picks in everything if problem.memory(picks) <= budget)
    assert math.isclose(problem.seconds(solve(problem, budget)), best, rel_tol=1e-9)


@given(st.lists(st.integers(1, 9), min_size=3, max_size=7), st.integers(1, 3))
def test_cuts_are_the_most_even(lengths, parts):
    def longest(cuts):
        return max(sum(lengths[a:b]) for a, b in itertools.pairwise((0, *cuts, len(lengths))))

    best = min(map(longest, itertools.combinations(range(1, len(lengths)), parts - 1)))
    assert longest(balanced_cuts(lengths, parts)) == best


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (3, 4)).transpose(1, 2) for part in parts)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def token_loss(model, tokens, labels):
    return F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def train(sizes, folder, ratio, layers=2, accumulate=1, **search):
    """With computing made dear, even this tiny model is split wherever it can be."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(11, 12), *(Attending() for _ in range(layers)), nn.Linear(12, 11)
    )
    batches = [tuple(torch.randint(11, (2, rows * accumulate, 5))) for rows in (3, 3, 5, 3)]
    reference, mesh = copy.deepcopy(model), Mesh(device_type(), **sizes)
    expected = train_plain(reference, sgd(reference.parameters()), token_loss, batches)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), token_loss)
    graph.config.set_auto_parallel_computation_cost_ratio(ratio)
    graph.config.enable_auto_parallel(**search)
    graph.config.set_gradient_accumulation_steps(accumulate)
    losses = [whole(graph(*map(mesh.batch, batch))).mean() for batch in batches]
    assert_close(losses, expected, rtol=0, atol=1e-4)
    assert_same_state(model, reference, rtol=0, atol=1e-4)
    graph.save_layout(folder / "layout.json")
    return {name: (p.sbp, p.placement.ranks.tolist()) for name, p in model.named_parameters()}


def train_with(sizes, folder, ratio, options):
    return train(sizes, folder, ratio, **options)


@on_every_device
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tensor": 3}, {}),
        ({"data": 3}, {"layers": 12}),
        ({"data": 2, "tensor": 2}, {}),
        ({"data": 4}, {"stages": 2, "accumulate": 2}),
        ({"data": 2}, {"memory_limit": 24_000}),
    ],
    ids=str,
)
def test_found_layouts_train_like_pytorch_and_can_be_loaded(request, tmp_path, sizes, options):
    pool = request.getfixturevalue(
        ("two", "three", "four")[math.prod(sizes.values()) - 2] + "_ranks"
    )
    first, *others = pool(train_with, sizes, tmp_path, 1e4, options)
    assert all(other == first for other in others)
    assert any(set(sbp) != {B} for sbp, _ in first.values())
    if "stages" in options:
        assert (first["1.out.bias"][1], first["2.out.bias"][1]) == ([0, 1], [2, 3])
    saved = json.loads((tmp_path / "layout.json").read_text())
    assert ("model.*.qkv.weight float32[36,12]" in saved["variables"]) == ("layers" in options)
    kept = {name: options[name] for name in options.keys() & {"layers", "accumulate"}}
    loaded = pool(train_with, sizes, tmp_path, 1e-3, {**kept, "layout": tmp_path / "layout.json"})
    assert loaded[0] == first


@on_every_device
@pytest.mark.parametrize(
    ("setting", "ignores"),
    [
        ("ignore_user_sbp_config", False),
        ("ignore_user_sbp_config", True),
        ("prune_parallel_cast_ops", True),
    ],
)
def test_pins_are_kept(setting, ignores):
    def loss_of(model, x):
        return model[2](model[1](model[0](x).to_global(sbp=P))).square().mean()

    with simulate(2):
        mesh = Mesh(device_type(), tensor=2)
        model = lay_out(mlp(32, 64)[0], mesh, {"2.bias": S(0)})
        graph = Train(model, sgd(model.parameters()), loss_of)
        graph.config.enable_auto_parallel()
        graph.config.enable_auto_parallel_mainstem_algo(True)
        getattr(graph.config, f"enable_auto_parallel_{setting}")(ignores)
        step = graph._steps().unready_step((mesh.batch(torch.ones(8192, 32)),), {})
    assert next(f.value.layout.sbp for f in step.job.feeds if f.name == "model.2.bias") == (S(0),)
    hidden = {v.layout.sbp for op in step.job.ops for v in op.outputs if v.spec.shape == (8192, 64)}
    if not ignores or device_type() == "cpu":  # With a GPU's costs, the search itself picks P.
        assert ((P,) in hidden) != ignores


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "as JSON"),
        ('{"version": 2}', "version 2"),
        ('{"mesh": [2]}', "missing required field `variables`"),
        ('{"mesh": [4], "variables": {}}', r"for a mesh of \(4,\)"),
        ('{"mesh": [2], "variables": {"w float32[1]": "B"}}', "another model"),
        ('{"mesh": [2], "variables": {"model.0.0.bias float32[8]": "S(1)"}}', "cannot be laid out"),
        ('{"mesh": [2], "variables": {"model.0.0.bias float32[8]": "split"}}', "is not B, P"),
    ],
)
def test_bad_layout_files(tmp_path, content, message):
    (tmp_path / "layout.json").write_text(content)
    with pytest.raises(PlanningError, match=message):
        planned(lambda: mlp(4, 8), (4, 4), layout=tmp_path / "layout.json")


@pytest.mark.parametrize(("stages", "message"), [(3, "cannot share the 4"), (4, "has 2 layers")])
def test_stages_that_cannot_be_cut(stages, message):
    with pytest.raises(PlanningError, match=message):
        planned(lambda: mlp(4, 8, layers=2), (4, 4), ranks=4, stages=stages)
