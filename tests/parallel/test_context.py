"""A context axis splits sequences, alone and with each other setting, on unmodified models."""

import fused_tier
import pytest
import torch
from context_cases import (
    LENGTH,
    WIDTH,
    WORDS,
    Gpt,
    assert_shares_sequences,
    batch_of,
    compare,
    loss_of,
    ops_of,
    published,
    whole_sequences,
)
from devices import device_type, on_every_device
from layouts import accumulate, recompute, zero
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, whole

import braidflow as flow
from braidflow.parallel import Mesh, lay_out, split_in_units

pytestmark = on_every_device


def check_batches():
    mesh, tokens = Mesh(device_type(), data=2, context=2), torch.arange(15).view(3, 5)
    batch = {"tokens": tokens, "classes": tokens[:, 0], "mask": torch.ones(3, 1, 5, 5)}
    row, column = divmod(flow.env.get_rank(), 2)
    rows, columns = [slice(2), slice(2, 3)][row], [slice(3), slice(3, 5)][column]
    for found in (mesh.batch(batch), next(iter(mesh.batches([batch])))):
        assert [x.sbp for x in found.values()] == [(S(0), S(1)), (S(0), B), (S(0), S(2))]
        assert found["tokens"].to_local().tolist() == tokens[rows, columns].tolist()


def test_a_batch_is_split_by_position(four_ranks):
    four_ranks(check_batches)


# A model, its attention, its batch, changes to its sizes, and how attention communicates.
MODELS = {
    "llama": ("llama", "sdpa", "plain", {"use_cache": True}, "heads"),
    "llama, one key head": ("llama", "sdpa", "plain", {"num_key_value_heads": 1}, "folded"),
    "llama, packed": ("llama", "sdpa", "packed", {}, "keys"),
    "mistral, padded, with a window": ("mistral", "sdpa", "padded", {}, "keys"),
    "gpt2, eager": ("gpt2", "eager", "padded", {}, "keys"),
    "bert": ("bert", "sdpa", "plain", {}, "heads"),
    "bert's classifier, eager": ("classifier", "eager", "classes", {}, "keys"),
}


def check_model(name, attention, kind, changes, way):
    torch.manual_seed(0)
    graph = compare(published(name, attention, **changes), [batch_of(kind)])
    if name == "llama" and device_type() == "cuda":  # No fused float32 kernel shares key heads.
        way = "keys"
    # To pick the first position, ranks exchange the last layer's output.
    pools = {(phase, "all_to_all"): name == "classifier" for phase in ("forward", "backward")}
    assert_shares_sequences(graph, way, more=pools)


@pytest.mark.parametrize("case", MODELS)
def test_a_published_model(two_ranks, case):
    two_ranks(check_model, *MODELS[case])


def check_own_model(attention, way):
    torch.manual_seed(0)
    graph = compare(Gpt(attention), [batch_of()])
    assert_shares_sequences(graph, way)
    logits = next(op.inputs[0] for name, op in ops_of(graph) if name == "_log_softmax")
    return logits.layout.local_shape(logits.spec.shape, flow.env.get_rank())


@pytest.mark.parametrize(("attention", "way"), [("sdpa", "folded"), ("eager", "keys")])
def test_shifted_logits_stay_where_they_are(three_ranks, attention, way):
    shapes = three_ranks(check_own_model, attention, way)
    lengths = (15, 16, 15) if way == "folded" else (16, 16, 14)
    assert shapes == [(2 * length, WORDS) for length in lengths]


# The mesh's other axes, and the graph's settings.
SETTINGS = {
    "data": ({"data": 2}, None),
    "tensor": ({"tensor": 2}, None),
    "sequence": ({"tensor": 2}, lambda graph: graph.config.enable_sequence_parallel()),
    "search": ({"tensor": 2}, lambda graph: graph.config.enable_auto_parallel()),
    "pipeline": ({"pipeline": 2}, accumulate),
    "zero1": ({}, zero(1)),
    "zero3": ({}, zero(3)),
    "accumulate": ({}, accumulate),
    "recompute": ({}, recompute),
    "amp": ({}, lambda graph: graph.config.enable_amp(dtype=torch.bfloat16)),
    "fusion": ({}, None),
}


def check_setting(name, attention, heads, way):
    torch.manual_seed(0)
    axes, configure = SETTINGS[name]
    layers, rank, head = axes.get("pipeline", 1), flow.env.get_rank(), WIDTH // heads
    patterns = {"*.qkv.weight": split_in_units(0, head, 3), "*.out.weight": split_in_units(1, head)}
    model, patterns = Gpt(attention, heads, layers), patterns if "tensor" in axes else None
    tolerance = 0.1 if name == "amp" else 2e-4
    with fused_tier.everywhere("interpreted") if name == "fusion" else torch.enable_grad():
        graph = compare(
            model, [batch_of(rows=4)], configure, patterns, tolerance, **axes, context=2
        )
    assert_shares_sequences(graph, way, layers, recomputes=name == "recompute")

    x = next(op.inputs[0] for kind, op in ops_of(graph) if kind == "native_layer_norm")
    if x.layout.holds(rank):
        rows, length, _ = x.layout.local_shape(x.spec.shape, rank)
        assert rows == (2 if name in ("data", "pipeline", "accumulate") else 4)
        assert length == (24, 23)[rank % 2]
    if name == "sequence":  # The tensor axis cuts each part again, where ranks add up their terms.
        x = next(op.outputs[0] for kind, op in ops_of(graph) if kind == "reduce_scatter")
        assert x.layout.local_shape(x.spec.shape, rank)[1] in (11, 12)
    weight = model.layers[0].qkv.weight
    share = {"pipeline": rank < 2}.get(name, 0.5 if "tensor" in axes or "zero" in name else 1)
    assert weight._local.numel() == share * weight.numel()
    products = {op.outputs[0].spec.dtype for kind, op in ops_of(graph) if kind == "mm"}
    assert products == {torch.bfloat16 if name == "amp" else torch.float32}
    if way == "heads":
        q = next(op.inputs[0] for kind, op in ops_of(graph) if "attention" in kind)
        assert q.layout.local_shape(q.spec.shape, q.layout.members[-1])[1:3] == (1, LENGTH)


@pytest.mark.parametrize(
    ("name", "attention", "heads", "way"),
    [
        ("data", "sdpa", 1, "folded"),
        ("tensor", "sdpa", 4, "heads"),
        ("sequence", "sdpa", 2, "folded"),
        ("search", "sdpa", 4, "heads"),
        ("pipeline", "eager", 2, "keys"),
        ("zero1", "eager", 2, "keys"),
        ("zero3", "sdpa", 2, "heads"),
        ("accumulate", "sdpa", 1, "folded"),
        ("recompute", "sdpa", 1, "folded"),
        ("amp", "sdpa", 1, "folded"),
        ("fusion", "sdpa", 1, "folded"),
    ],
)
def test_with_another_setting(request, name, attention, heads, way):
    ranks = request.getfixturevalue("four_ranks" if SETTINGS[name][0] else "two_ranks")
    ranks(check_setting, name, attention, heads, way)


def check_experts():
    torch.manual_seed(0)
    model = published("mixtral", output_router_logits=True)
    graph = compare(model, [batch_of()], expert=2, context=2)
    assert_shares_sequences(graph, "keys" if device_type() == "cuda" else "heads")  # As for Llama.
    assert model.model.layers[0].mlp.experts.down_proj.to_local().shape[0] == 2


def test_with_experts(four_ranks):
    four_ranks(check_experts)


def check_lengths():
    torch.manual_seed(0)
    graph = compare(Gpt(heads=1), [batch_of(length=n) for n in (13, 30, 31, 18, 21, 64, 3)])
    return len(graph._cache._steps)


def test_lengths_share_plans(two_ranks):
    # The first length, the others, and one at which a rank has a single query.
    assert two_ranks(check_lengths) == [3, 3]


class Predict(flow.nn.Graph):
    def build(self, tokens):
        return self.model(tokens)[:, 2:]


def check_outputs():
    torch.manual_seed(0)
    model, tokens = nn.Sequential(nn.Embedding(WORDS, WIDTH), Shift()), batch_of()["input_ids"]
    expected, mesh, graph = model(tokens)[:, 2:], Mesh(device_type(), context=2), Predict()
    graph.model = lay_out(model, mesh)
    found = graph(mesh.batch(tokens))
    assert_close(whole(found), expected)
    assert found.sbp == (S(1),) and not whole_sequences(graph)
    assert_close(whole(found.to_local()), expected.tensor_split(2, 1)[flow.env.get_rank()])


class Shift(nn.Module):
    def forward(self, x):
        return x.cumsum(1) + x.roll(1, 1)


def test_ops_that_need_whole_sequences_split_the_channels(two_ranks):
    two_ranks(check_outputs)


def check_refusals():
    mesh = Mesh(device_type(), context=2)
    model = lay_out(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1)), mesh)
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=1), lambda m, x: m(x).sum())
    with pytest.raises(
        flow.errors.LayoutError, match=r'from addmm on.*another axis, such as "data"'
    ):
        graph(mesh.batch(torch.ones(4, 6)))
    model = lay_out(Gpt(), mesh)
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=1), loss_of)
    batch = {name: x.to_global(sbp=B) for name, x in mesh.batch(batch_of()).items()}
    with pytest.raises(flow.errors.LayoutError, match=r"no input .* is split along it: pass mesh"):
        graph(batch)


def test_an_axis_that_a_step_would_not_use_is_refused(two_ranks):
    two_ranks(check_refusals)
