"""Ranks that loop over a set, and so record the same ops in different orders, take one order."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from training import Train, assert_same_state, whole

import braidflow as flow
from braidflow._compiler.graph.step import Orders
from braidflow.parallel import Mesh, lay_out

NAMES = ["a", "b", "c"]


def as_a_set():
    """The names in an order that depends on the rank."""
    return NAMES[::-1] if flow.env.get_rank() else NAMES


def train_like_heads():
    torch.manual_seed(0)
    mesh, plain = Mesh("cpu", data=-1), nn.ModuleDict({name: nn.Linear(2, 2) for name in NAMES})
    scales = {name: torch.rand(2) for name in NAMES}

    def loss_of(heads, x):
        found = {name: heads[name](x * scales[name]).relu_() for name in as_a_set()}
        return sum((found[name] * weight).mean() for weight, name in enumerate(NAMES, 1))

    model = lay_out(copy.deepcopy(plain), mesh)
    graph = Train(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_of)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for rows in 5, 3, 7:
        optimizer.zero_grad()
        (loss := loss_of(plain, x := torch.randn(rows, 2))).backward()
        optimizer.step()
        assert_close(whole(graph(mesh.batch(x))), loss.detach())
    assert_same_state(model, plain)
    return len(graph._cache._steps)


def test_like_layers_keep_their_own_gradients(two_ranks):
    assert two_ranks(train_like_heads) == [2, 2]


def assume_more_in_the_new_order():
    learn = Orders.learn

    def learn_and_assume(orders, recording, ranks):
        """Stands for a pass that, in the new order, compares a size on one rank."""
        assert not flow.env.get_rank() or recording.job.feeds[0].value.spec.shape[1] < 6
        return learn(orders, recording, ranks)

    @flow.nn.Graph.trace
    def graph(x):
        found = {name: x + NAMES.index(name) for name in as_a_set()}
        return found["a"] * found["b"] - found["c"]

    for length, method in (2, learn_and_assume), (3, learn_and_assume), (4, learn), (8, learn):
        x = torch.arange(3.0 * length).view(3, length)
        with mock.patch.object(Orders, "learn", method):
            assert_close(whole(graph(Mesh("cpu", data=-1).batch(x))), x * x - 2)
    return [bool(step.free.groups) for step in graph._cache._steps]


def test_ranks_exchange_their_guards_again_in_the_new_order(two_ranks):
    assert two_ranks(assume_more_in_the_new_order) == [[False, True, True]] * 2


def write_in_turn():
    def build(x):
        y = x.clone()
        for name in as_a_set():
            y[:, 0].mul_(2) if name == "a" else y.add_(1)
        return y.sum()

    with pytest.raises(flow.errors.RankError, match="different jobs"):
        flow.nn.Graph.trace(build)(Mesh("cpu", data=-1).batch(torch.ones(3, 2)))


def test_an_order_that_changes_the_result_is_refused(two_ranks):
    two_ranks(write_in_turn)
