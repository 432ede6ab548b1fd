"""A memory limit is met by recomputing single ops, and leaves the numbers unchanged."""

import copy
import json
import re

import pytest
import torch
from devices import cpu_only, device_type, on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import (
    PATTERNS,
    Settings,
    Transformer,
    adamw,
    token_batches,
    token_loss,
    train_in_pytorch,
)
from torch.testing import assert_close
from training import Train, assert_same_state, assert_trains_like_pytorch, op_types, sgd, whole

import braidflow as flow
from braidflow._compiler.search.budget import least_share
from braidflow.errors import ArgumentError, PlanningError
from braidflow.parallel import lay_out

pytestmark = on_every_device


def report(model, batch, limit):
    graph = Train(model, sgd(model.parameters()), token_loss)
    graph.config.set_memory_limit(limit)
    return graph.explain(*batch).data


def least_limit(explain):
    with pytest.raises(PlanningError, match="does not fit") as refusal:
        explain(1)
    return int(re.search(r"\((\d+) bytes", str(refusal.value))[1])


def allocated(graph, batch):
    with torch.profiler.profile(profile_memory=True) as profile:
        graph(*batch)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@cpu_only
def test_cheap_ops_go_first_and_the_step_really_fits():
    torch.manual_seed(0)
    model, batches = Transformer(layers=6), token_batches(rows=40, steps=2, length=16)
    free = report(model, batches[0], None)["peak_bytes"]
    least = least_limit(lambda limit: report(model, batches[0], limit))
    assert least < 0.4 * free
    counts = []
    for limit in (free, 0.92 * free, least):
        graph = assert_trains_like_pytorch(
            copy.deepcopy(model),
            token_loss,
            batches,
            configure=lambda graph, limit=limit: graph.config.set_memory_limit(limit),
        )
        assert 0.9 * limit < graph.explain().data["peak_bytes"] <= limit
        assert allocated(graph, batches[0]) < 1.05 * limit
        counts.append([op_types(graph).count(name) for name in ("native_layer_norm", "addmm")])
    assert counts[0] == [13, 24] and counts[1][0] > 13 and counts[1][1] == 24 < counts[2][1]


def test_dropout_keeps_its_masks_and_marked_blocks_stay():
    torch.manual_seed(0)
    model, batches = Transformer(layers=4, dropout=0.2), token_batches(rows=20, steps=2)

    def graph_for(limit):
        own = copy.deepcopy(model)
        graph = Train(own, sgd(own.parameters()), token_loss)
        graph.model.layers[1].to(flow.nn.graph.GraphModule).activation_checkpointing = True
        graph.config.set_memory_limit(limit)
        return graph

    least = least_limit(lambda limit: graph_for(limit).explain(*batches[0]))
    losses = []
    for graph in (graph_for(None), graph_for(least)):
        torch.manual_seed(1)
        losses.append([whole(graph(*batch)) for batch in batches])
    assert_close(*losses)
    chosen = graph.explain().data["settings"]
    assert chosen["checkpointed blocks"] == 1 and chosen["recomputed ops"] > 0


def test_a_longer_batch_is_fitted_anew_and_a_shorter_one_is_not():
    torch.manual_seed(0)
    batches = [token_batches(20, 1, length)[0] for length in (5, 8, 6, 12, 9)]
    model = Transformer(layers=3)
    limit = 0.8 * report(model, batches[3], None)["peak_bytes"]
    graph = assert_trains_like_pytorch(
        model,
        token_loss,
        batches,
        configure=lambda graph: graph.config.enable_auto_parallel(memory_limit=limit),
    )
    assert len(graph._cache._steps) == 3  # For 5, for up to 8, and for up to 12.
    graph.config.allow_recompile(False)
    assert 0.9 * limit < graph.explain(*batches[3]).data["peak_bytes"] <= limit


def train_at_the_least_limit(layout):
    torch.manual_seed(0)
    model, batches, mesh = Transformer(4), token_batches(rows=23, steps=2), layout.mesh()
    expected = train_in_pytorch(reference := copy.deepcopy(model), batches, layout)
    lay_out(model, mesh, PATTERNS if layout.tensor > 1 else None)
    batches = [list(map(mesh.batch, batch)) for batch in batches]

    def graph_for(limit):
        graph = layout.graph(model, adamw(model))
        graph.config.set_memory_limit(limit)
        return graph

    graph = graph_for(least_limit(lambda limit: graph_for(limit).explain(*batches[0])))
    losses = [whole(graph(*batch)).mean() for batch in batches]
    assert_close(losses, expected, rtol=0, atol=1e-4)
    assert_same_state(model, reference, rtol=0, atol=1e-4)
    assert graph.explain().data["settings"]["recomputed ops"] > 0


@pytest.mark.parametrize(
    "layout",
    [Settings(data=2, zero=3), Settings(tensor=2), Settings(pipeline=2, accumulate=3)],
    ids=["zero", "tensor", "pipeline"],
)
def test_a_limit_composes_with_other_settings(two_ranks, layout):
    two_ranks(train_at_the_least_limit, layout)


def test_a_layout_file_keeps_the_share(tmp_path):
    def searched(**search):
        with flow.parallel.simulate(2):
            mesh = flow.parallel.Mesh(device_type(), data=2)
            layers = (torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(9))
            model = lay_out(torch.nn.Sequential(*layers), mesh)
            graph = Train(model, sgd(model.parameters()), lambda model, x: model(x).sum())
            graph.config.enable_auto_parallel(**search)
            data = graph.explain(mesh.batch(torch.ones(4096, 8))).data
            graph.save_layout(tmp_path / "layout.json")
            return data["peak_bytes"], data["settings"]

    found = searched(memory_limit=0.8 * searched()[0])
    saved = json.loads((tmp_path / "layout.json").read_text())
    assert 0 < saved["recompute"] < 1 and searched(layout=tmp_path / "layout.json") == found
    (tmp_path / "layers.json").write_text(json.dumps(saved | {"recompute": True}))
    assert searched(layout=tmp_path / "layers.json")[1] == {"ranks": 2, "checkpointed blocks": 9}


@cpu_only
@settings(max_examples=50)
@given(st.lists(st.integers(0, 100), min_size=2, max_size=9), st.integers(0, 100))
def test_the_share_that_is_found_fits(peaks, limit):
    def peak_at(share):
        return peaks[round(share * (len(peaks) - 1))]

    share = least_share(peak_at, limit)
    assert peak_at(share) <= limit if min(peaks[0], peaks[-1]) <= limit else share is None


@cpu_only
@pytest.mark.parametrize("limit", [0, -1, float("nan"), "4GB"])
def test_a_limit_is_a_positive_number(limit):
    with pytest.raises(ArgumentError, match="memory limit"):
        flow.nn.Graph().config.set_memory_limit(limit)
