"""A step on a batch that is split by rows moves no rows. Accumulation rests on the same rules."""

import copy

import pytest
import torch
from row_programs import PROGRAMS, ROWS, Layer
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from training import B, S, Train, assert_same_state, everyone, sgd, spread, train_plain, whole

import braidflow as flow
from braidflow._compiler.ir.job import op_type


class Scaled(nn.Module):
    """A weight before the program makes backward go through it."""

    def __init__(self, function):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.function = function.make() if isinstance(function, Layer) else function

    def forward(self, first, *others):
        first = first * self.scale if first.is_floating_point() else first
        results = tree_leaves(self.function(first, *others))
        return sum((result * self.scale).sin().sum() for result in results)


def loss_of(model, *batch):
    return model(*batch)


def ops_that_move_rows(name):
    function, operands = PROGRAMS[name]
    torch.manual_seed(0)
    model = Scaled(function).double()
    batch = [o() if callable(o) else torch.randn(ROWS, *o, dtype=torch.float64) for o in operands]
    reference = copy.deepcopy(model)
    (expected,) = train_plain(reference, sgd(reference.parameters()), loss_of, [batch])
    flow.to_global(model, everyone(), B)
    graph = Train(model, sgd(model.parameters()), loss_of)
    loss, ops = graph(*(spread(x, S(0)) for x in batch)), graph._compiled_job.ops
    if not any(op.call and op.call.is_random for op in ops):
        assert_close(whole(loss), expected)
        assert_same_state(model, reference)
    moved = {
        op.outputs[0]
        for op in ops
        if op.call is None and op.outputs and op.inputs[0].layout and op.inputs[0].layout.split_dims
        if op_type(op) != "to_global"
    }
    return sorted({op_type(op) for op in ops if moved & set(op.inputs)})


@pytest.mark.parametrize("name", PROGRAMS)
def test_rows_stay_split(two_ranks, name):
    assert two_ranks(ops_that_move_rows, name) == [[], []]


def changed_through_a_view(x, labels):
    rows = torch.arange(ROWS)
    rows[:2].add_(1)
    return x[rows, labels]


@pytest.mark.parametrize(
    "function",
    [
        changed_through_a_view,
        lambda x, labels: x[torch.arange(-1, ROWS - 1), labels],
        lambda x, labels: x[torch.arange(ROWS).flip(0), labels],
        lambda x, labels: x[torch.arange(ROWS), labels[:, None]],
        lambda x, labels: x[torch.arange(1).expand(ROWS), labels],
        lambda x, labels: x[torch.arange(ROWS - 1), labels[1:]],
    ],
)
def test_an_index_that_only_looks_like_the_row_numbers_is_followed(function):
    x, labels = torch.randn(ROWS, 4), torch.randint(4, (ROWS,))
    assert_close(whole(flow.nn.Graph.trace(function)(x, labels)), function(x, labels))


@pytest.mark.parametrize("bad", [(4, 0), (-5, 0), (0, 3), (1, -4)])
def test_an_index_out_of_range_within_a_row_is_an_error(bad):
    graph = flow.nn.Graph.trace(lambda x, i, j: x[torch.arange(ROWS), i, j])
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        graph(torch.randn(ROWS, 4, 3), *(torch.full((ROWS,), index) for index in bad))
