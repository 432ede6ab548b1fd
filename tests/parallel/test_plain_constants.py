"""A local tensor that is alike on all ranks counts as broadcast, for as long as it stays alike."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, whole
from transformers.optimization import Adafactor

import braidflow as flow
from braidflow.errors import LayoutError, RankError
from braidflow.parallel import Mesh, lay_out


def train_with_constants(in_graph):
    torch.manual_seed(0)
    mesh, plain = Mesh("cpu", data=-1), nn.Linear(3, 3)
    model, table = lay_out(copy.deepcopy(plain), mesh), torch.tensor([1.0, 2.0, 3.0])
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([0.5, 1.0, 2.0]))

    def loss_of(model, x, y):
        return criterion(model(x), y) + (model(x) * table.sqrt()[y, None]).mean()

    def eager_step(model, optimizer, *batch):
        optimizer.zero_grad()
        (loss := loss_of(model, *batch)).backward()
        optimizer.step()
        return loss.detach()

    optimizer, reference = Adafactor(model.parameters()), Adafactor(plain.parameters())
    graph = Train(model, optimizer, loss_of) if in_graph else None
    for rows in 5, 5, 7:
        batch = torch.randn(rows, 3), torch.randint(3, (rows,))
        parts = map(mesh.batch, batch)
        loss = graph(*parts) if in_graph else eager_step(model, optimizer, *parts)
        assert_close(whole(loss), eager_step(plain, reference, *batch))
        table.mul_(1.5)
    assert_same_state(model, plain)


@pytest.mark.parametrize("in_graph", [True, False])
def test_class_weights_tables_and_an_optimizers_zeros(two_ranks, in_graph):
    two_ranks(train_with_constants, in_graph)


def use_one_that_differs():
    x, table = Mesh("cpu", data=-1).batch(torch.ones(3, 2)), torch.ones(2) * flow.env.get_rank()
    with pytest.raises(LayoutError, match=rf"{__file__}:\d+: .*differs between the ranks"):
        flow.nn.Graph.trace(lambda x: x * table)(x)
    with pytest.raises(LayoutError, match="since it differs"):
        x * table
    with pytest.raises(LayoutError, match="since it differs"):
        table.add_(x.sum(0))
    own = flow.nn.Graph.trace(lambda x: (x.sum(), table * 2))(x)[1]  # It meets no global tensor.
    assert_close(own, table * 2)


def test_one_that_differs_is_refused(two_ranks):
    two_ranks(use_one_that_differs)


def let_one_come_to_differ():
    x, table = Mesh("cpu", data=-1).batch(torch.ones(3, 2)), torch.ones(2)
    graph = flow.nn.Graph.trace(lambda x: (x * table).sum())
    assert graph(x).item() == 6
    table.numpy()[0] += flow.env.get_rank()
    with pytest.raises(RankError, match="checksum of the local tensor"):
        graph(x).item()


def test_one_that_comes_to_differ_stops_the_run(two_ranks):
    try:
        two_ranks(let_one_come_to_differ)
    finally:
        two_ranks.close()
