"""Ranks read the same values in `build`, and take the same branch, in every layout."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, sgd, train_plain, whole

import braidflow as flow
from braidflow.errors import RankError
from braidflow.parallel import Mesh, lay_out


@flow.nn.graph.eager_call
def order_of(scores):
    return torch.from_numpy(scores.numpy().argsort())


def loss_of(model, x):
    hidden = model[0](x)
    y = model[1](hidden * 2 if x.sum() > 0 else hidden.tanh())
    y = y + hidden[order_of(y.detach()[:, 0])]
    ones, scores = torch.ones_like(x[:, 0], dtype=torch.int64), torch.stack([y, hidden])
    ctc = nn.functional.ctc_loss(scores.log_softmax(-1), ones[:, None], ones * 2, ones)
    return ctc + y[x[:, 0] != 0].square().sum() * (0.1 if (y + hidden).isfinite().all() else 0)


def plain_and_graph(kind, loss_of, graph_class=Train):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = copy.deepcopy(plain)
    mesh = Mesh("cpu", **{"tensor" if kind == "tensor" else "data": -1})
    lay_out(model, mesh, {"0.weight": S(0), "1.weight": S(1)} if kind == "tensor" else None)
    graph = graph_class(model, sgd(model.parameters()), loss_of)
    if kind == "ZeRO":
        graph.config.enable_zero(stage=3, shard_min_size=1)
    if kind == "pipeline":
        graph.config.set_gradient_accumulation_steps(2)
        for stage in range(2):
            graph.model[stage].config.set_stage(stage, flow.placement("cpu", [stage]))
    return plain, model, graph, mesh


def train_with_branches(kind):
    plain, model, graph, mesh = plain_and_graph(kind, loss_of)
    batches = [(sign * torch.rand(5, 4),) for sign in (1, -1, 1, -1)]
    for number, (x,) in enumerate(batches):
        x[number] = 0
    expected = train_plain(plain, sgd(plain.parameters()), loss_of, batches)
    for (x,), loss in zip(batches, expected, strict=True):
        assert_close(whole(graph(mesh.batch(x))).mean(), loss)
    assert_same_state(model, plain)
    return len(graph._cache._steps)


@pytest.mark.parametrize("kind", ["ZeRO", "tensor", "pipeline"])
def test_branches_and_masks(two_ranks, kind):
    assert two_ranks(train_with_branches, kind) == [2, 2]


def selected_loss(model, x, labels):
    logits = model(x / x.abs().max().item())[labels != -100]
    return nn.functional.cross_entropy(logits, labels[labels != -100], reduction="sum")


class WithFloat(Train):
    def build(self, *batch):
        return super().build(*batch).item()


def train_on_selected_rows(kind, sizes):
    plain, model, graph, mesh = plain_and_graph(kind, selected_loss, WithFloat)
    batches = [
        (torch.randn(rows, 4), torch.randint(4, (rows,)).where(torch.arange(rows) < count, -100))
        for rows, count in sizes
    ]
    expected = train_plain(plain, sgd(plain.parameters()), selected_loss, batches)
    assert_close(
        [graph(*map(mesh.batch, b)) for b in batches],
        [x.item() for x in expected],
        rtol=1e-5,
        atol=0,
    )
    assert_same_state(model, plain)
    return len(graph._cache._steps)


@pytest.mark.parametrize(
    ("kind", "sizes", "plans"),
    [
        ("ZeRO", [(7, 3), (9, 5), (11, 2), (7, 7), (13, 6)], 2),
        ("data", [(1, 1), (1, 0), (1, 1)], 2),
        ("tensor", [(7, 0), (7, 5), (7, 2), (7, 3), (7, 6), (7, 0)], 2),
        ("pipeline", [(7, 3), (7, 5), (7, 6), (7, 2)], 2),
    ],
)
def test_a_count_that_varies_and_a_float_need_no_more_plans(two_ranks, kind, sizes, plans):
    assert two_ranks(train_on_selected_rows, kind, sizes) == [plans] * 2


def split_selected_rows(counts):
    mesh = Mesh("cpu", data=-1)

    @flow.nn.Graph.trace
    def graph(x):
        kept = x[x > 0].to_global(sbp=S(0))
        if flow.env.get_rank() and kept.shape[0] > 5:  # A guard that only one rank has.
            pass
        return kept * 2

    for count in counts:
        x = (count - torch.arange(9.0)).relu()
        assert_close(whole(graph(mesh.batch(x))), x[x > 0] * 2)
    return len(graph._cache._steps)


def test_ranks_compile_together_if_one_of_them_needs_it(two_ranks):
    assert two_ranks(split_selected_rows, [1, 3, 5, 7, 9, 3, 0]) == [4, 4]


def read_local_values():
    x = Mesh("cpu", data=-1).batch(torch.ones(3, 2))
    torch.manual_seed(flow.env.get_rank())
    graph = flow.nn.Graph.trace(lambda x: x.sum() if torch.rand([]) < 0.5 else -x.sum())
    signs = [graph(x).item() > 0 for _ in range(6)]
    torch.manual_seed(0)
    assert signs == [bool(torch.rand([]) < 0.5) for _ in range(6)]
    with pytest.raises(RankError, match="differs between the ranks"):
        flow.nn.Graph.trace(lambda x: x if x.to_local().sum() > 3 else -x)(x)


def test_a_draw_is_the_first_ranks_and_other_local_values_must_agree(two_ranks):
    two_ranks(read_local_values)
