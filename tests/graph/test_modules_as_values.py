"""Modules as arguments and results of a graph, and optimizers with nothing to train."""

import warnings

import pytest
import torch
from graph_helpers import graph_of
from torch.testing import assert_close

import braidflow as flow
from braidflow import nn

X = flow.ones(2, 3)


def test_a_module_argument_is_read_at_each_call():
    apply, first, second = graph_of(lambda module, x: module(x)), nn.Linear(3, 2), nn.Linear(3, 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*will not be trained")
        assert_close(apply(first, X), first(X))
        assert_close(apply(second, X), second(X))
        nn.init.ones_(first.weight)
        assert_close(apply(first, X), first(X))
        first.bias = nn.Parameter(flow.full((2,), 5.0))
        assert apply(first, X).tolist() == [[8, 8], [8, 8]]
    assert_close(apply(nn.Tanh(), X), X.tanh())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3)),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 2)),
        lambda: nn.GRU(3, 2),
    ],
)
def test_a_module_made_in_build_comes_back_real(make):
    graph = graph_of(make)
    torch.manual_seed(0)
    made, other = graph(), graph()
    torch.manual_seed(0)
    eager = make()
    assert_close(made.state_dict(), eager.state_dict())
    assert_close(made(X), eager(X))
    assert [p.requires_grad for p in made.parameters()] == [
        p.requires_grad for p in eager.parameters()
    ]
    assert all(isinstance(p, nn.Parameter) for p in made.parameters())
    assert {p.data_ptr() for p in made.parameters()}.isdisjoint(
        p.data_ptr() for p in other.parameters()
    )


def test_an_existing_module_is_returned_as_itself():
    outside = nn.Linear(3, 2)
    assert graph_of(lambda: outside)() is outside

    class Noting(nn.Module):
        def forward(self, x):
            self.last = 2 * x
            return self, self.last

    noting = Noting()
    returned, last = graph_of(lambda module, x: module(x))(noting, X)
    assert returned is noting and last.equal(2 * X)


def test_a_module_made_in_build_shares_the_tensors_of_existing_ones():
    class Making(nn.Graph):
        def build(self):
            return nn.Sequential(self.own, outside, nn.Linear(3, 2))

    graph, outside = Making(), nn.Linear(3, 3)
    graph.own = own = nn.Linear(3, 3)
    made = graph()
    assert made[0].weight is own.weight and made[1].weight is outside.weight
    assert_close(made(X), made[2](outside(own(X))))


def test_a_blocks_forward_sees_tensors_outside_build_too():
    class Kind(nn.Linear):
        def forward(self):
            return self.weight

    graph = nn.Graph()
    graph.model = model = Kind(1, 1)
    assert graph.model.forward() is model.weight
    assert graph.model.weight is not model.weight


@pytest.mark.parametrize("is_global", [False, True])
def test_build_makes_parameters_of_a_captured_tensor(is_global):
    layout = {"placement": flow.placement("cpu", [0]), "sbp": flow.sbp.broadcast}
    table = flow.arange(6.0, **layout if is_global else {}).reshape(3, 2)
    rows = flow.tensor([2, 0], **layout if is_global else {})
    graph = graph_of(
        lambda: nn.Embedding.from_pretrained(table)(rows) + nn.Parameter(table, False)[:2]
    )
    assert graph().tolist() == [[4, 6], [2, 4]]
    table += 1
    assert graph().tolist() == [[6, 8], [4, 6]]
