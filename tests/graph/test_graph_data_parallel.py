"""A graph on two ranks gives the numbers of one process."""

import copy

import pytest
import torch
from devices import device_type, on_every_device
from graph_helpers import Infer, graph_of, mlp, rows, squared
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from training import (
    B,
    S,
    Train,
    assert_same_state,
    assert_trains_like_pytorch,
    collectives,
    everyone,
    sgd,
    spread,
    train_plain,
    whole,
)

import braidflow as flow

pytestmark = on_every_device


def classify(model, x, labels):
    return nn.functional.cross_entropy(model(x), labels)


def uneven_and_empty_shards(kind):
    torch.manual_seed(0)
    batches = [(x, torch.randint(3, (len(x),))) for (x,) in rows(5, 1, 4, 5)]
    batches[0][1][3:] = -100  # The second rank has no label.
    graph = assert_trains_like_pytorch(
        mlp(), classify, batches, lambda parameters: kind(parameters, lr=0.05), parallel=True
    )
    assert set(collectives(graph)) == {"all_reduce"}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, flow.optim.LAMB])
def test_uneven_and_empty_shards(two_ranks, kind):
    two_ranks(uneven_and_empty_shards, kind)


def layers():
    def checkpointed(graph):
        graph.model.config.activation_checkpointing = True

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))
    assert_trains_like_pytorch(model, squared, rows(5, 5), parallel=True, configure=checkpointed)
    for model in (
        nn.LSTM(4, 3, batch_first=True),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    ):
        assert_trains_like_pytorch(model, squared, torch.randn(2, 1, 3, 2, 4), parallel=True)


def test_layers(two_ranks):
    two_ranks(layers)


def clipping_and_resuming():
    def trainer(model):
        group = {"params": model.parameters(), "clip_grad_max_norm": 0.1, "clip_grad_norm_type": 2}
        return Train(model, flow.optim.SGD([group], lr=0.5, momentum=0.9), squared)

    torch.manual_seed(0)
    alone = trainer(mlp())
    state = alone.state_dict()
    state["model"] = {name: spread(value, B) for name, value in state["model"].items()}
    for (x,) in rows():
        shared = trainer(flow.to_global(mlp(), everyone(), B))
        shared.load_state_dict(state)
        assert_close(whole(shared(spread(x, S(0)))), whole(alone(x)))
        state = shared.state_dict()
    assert_same_state(shared.model, alone.model)


def test_clipping_and_resuming(two_ranks):
    two_ranks(clipping_and_resuming)


def dropout():
    torch.manual_seed(flow.env.get_rank())
    graph, masks = Infer(nn.Dropout(0.5)), []
    for sbp in (S(0), S(0), B):
        masks.append(graph(spread(torch.ones(2, 64), sbp)).to_local()[0].tolist())
    return masks


def test_dropout_differs_between_shards_and_steps_but_not_replicas(two_ranks):
    first, second = two_ranks(dropout)
    assert len({tuple(mask) for mask in first[:2] + second[:2]}) == 4
    assert first[2] == second[2]


def recomputed_dropout():
    def loss_of(model, x):
        return checkpoint(nn.functional.dropout, model(x), use_reentrant=False).square().sum()

    def kept_loss_of(model, x):
        return nn.functional.dropout(model(x)).square().sum()

    runs = []
    for function in (loss_of, kept_loss_of):
        torch.manual_seed(0)
        model = flow.to_global(mlp(), everyone(), B)
        graph = Train(model, sgd(model.parameters()), function)
        runs.append([whole(graph(spread(x, S(0)))) for (x,) in rows()])
    assert_close(*runs)


def test_recomputation_sees_each_shards_own_mask(two_ranks):
    two_ranks(recomputed_dropout)


def local_inputs():
    def loss_of(model, x):
        return squared(model, x.to_global(everyone(), S(0)))

    torch.manual_seed(0)
    model, batches = mlp(), rows(4, 3, 4, 1, 3)  # From 4 to 3 rows, only one rank's input changes.
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), squared, batches)
    flow.to_global(model, everyone(), B)
    graph = Train(model, sgd(model.parameters()), loss_of)
    pieces = [x.tensor_split(2)[flow.env.get_rank()] for (x,) in batches]
    assert_close([whole(graph(piece)) for piece in pieces], expected)
    assert_same_state(model, reference)


def test_local_inputs_made_global_in_build(two_ranks):
    two_ranks(local_inputs)


def different_jobs():
    rank, x = flow.env.get_rank(), spread(torch.ones(4), S(0))
    for function in (
        lambda x: x.sin() if rank else x.cos(),
        lambda x: x * rank,
        lambda x: x + torch.tensor([rank]),
    ):
        with pytest.raises(RuntimeError, match=r"(?s)different jobs.*rank 0: .*rank 1: "):
            graph_of(function)(x)
    assert whole(graph_of(lambda x: x.sum())(x)) == 4


def test_ranks_that_build_different_jobs_stop_and_recover(two_ranks):
    two_ranks(different_jobs)


def layouts():
    x = torch.arange(6.0).reshape(3, 2)
    graph = graph_of(lambda x: x * 2)
    for sbp in (S(0), S(1), B):
        y = graph(spread(x, sbp))
        assert y.sbp == (sbp,)
        assert_close(whole(y), x * 2)
    apart = spread(x, B, flow.placement(device_type(), [0]))
    add = graph_of(lambda a, b: a + b)
    with pytest.raises(RuntimeError, match=rf"{__file__}:\d+: add.*different placements"):
        add(y, apart)
    with pytest.raises(RuntimeError, match="mix local and global"):
        add(y, x)


def test_each_layout_gets_a_plan_and_bad_ones_are_named(two_ranks):
    two_ranks(layouts)


def split_in_build(rows):
    def double(x):
        part = x.to_global(sbp=S(0))
        return part, part.relu() * 2

    x = spread(torch.arange(rows * 2.0).view(rows, 2) - 1, B)
    part, doubled = flow.nn.Graph.trace(double)(x)
    before = whole(x).clone()
    x.zero_()
    assert_close([whole(part), whole(doubled)], [before, before.relu() * 2])


@pytest.mark.parametrize("rows", [1, 5])
def test_an_input_that_is_split_in_build_is_neither_changed_nor_kept(three_ranks, rows):
    three_ranks(split_in_build, rows)
