"""A count that `build` reads, once it has varied, is a free size of one plan."""

from unittest import mock

import pytest
import torch
from graph_helpers import graph_of, mlp
from torch import nn
from torch.testing import assert_close
from training import Train, assert_trains_like_pytorch, sgd


def labelled(*sizes):
    """For each number of rows and count, a batch in which that many rows have a label."""
    torch.manual_seed(0)
    return [
        (torch.randn(rows, 4), torch.randint(3, (rows,)).where(torch.randperm(rows) < count, -100))
        for rows, count in sizes
    ]


def selected_loss(model, x, labels):
    logits = model(x)[labels != -100]
    return nn.functional.cross_entropy(logits, labels[labels != -100], reduction="sum")


def plans(graph):
    return len(graph._cache._steps)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(12, count) for count in (5, 7, 2, 3, 4, 12, 5, 9)], 2),
        ([(12, count) for count in (0, 7, 1, 2, 0, 1, 9)], 3),
        ([(9, 5), (11, 7), (20, 17), (9, 2), (5, 5), (11, 3)], 2),
    ],
)
def test_one_plan_takes_all_counts_but_0_and_1(sizes, expected):
    assert plans(assert_trains_like_pytorch(mlp(), selected_loss, labelled(*sizes))) == expected


def test_a_count_is_free_under_accumulation():
    model = mlp()
    graph = Train(model, sgd(model.parameters()), selected_loss)
    graph.config.set_gradient_accumulation_steps(2)
    for batch in labelled((9, 5), (9, 7), (9, 6), (9, 8)):
        expected = selected_loss(model, *batch)
        assert_close(graph(*batch).mean(), expected)
    assert plans(graph) == 2


def count_of(x):
    return (x > 0).sum().item()


def branching(x):
    kept = x[x > 0]
    return kept[kept > kept[5]] if kept.shape[0] > 5 else -kept


def sliced(x):
    return x[: count_of(x)] / count_of(x), count_of(x) + 1, isinstance(count_of(x), int)


def parted(x):
    return x.split(torch.stack([x > 0, x <= 0]).sum(1).tolist())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (branching, 5),
        (sliced, 2),
        (parted, 2),
        (lambda x: (x.masked_select(x > 0), x.argwhere(), torch.where(x > 0)), 2),
        (lambda x: x.repeat_interleave((x > 0) * 2), 2),
        (lambda x: x.long().unique(return_inverse=True, return_counts=True), 2),
        (lambda x: x.long().bincount(x / 3), 2),
        (lambda x: sum(x[i] for i in range(count_of(x))), 6),
        (lambda x: (x * len(x[x > 0]), x[x <= 0]), 6),
    ],
)
def test_a_count_is_free_unless_its_number_is_needed(function, expected):
    graph = graph_of(function)
    for count in (3, 9, 10, 2, 4, 6, 9):
        x = (torch.arange(13.0) + count - 12).relu()
        assert_close(graph(x), function(x))
    assert plans(graph) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.flatten().bincount(minlength=2),
        lambda x: x.flatten().int().bincount(x.flatten() * 2),
        lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
        lambda x: x.float().unique(dim=-1),
        lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
        lambda x: x.unique_consecutive(dim=0, return_inverse=True, return_counts=True),
        lambda x: (x[:0].unique(return_counts=True), x[:0, 0].bincount(minlength=2)),
        lambda x: nn.functional.one_hot(x),
        lambda x: torch.repeat_interleave(x[:, 0]),
    ],
)
def test_ops_whose_shapes_depend_on_values(function):
    graph = graph_of(function)
    torch.manual_seed(0)
    for classes in (2, 1, 4):
        x = torch.randint(classes, (7, 2))
        assert_close(graph(x), function(x))


def test_an_index_beside_a_free_count_is_not_tried_as_a_symbol():
    graph = graph_of(lambda x: x[x > 0] * [1, 2, 3][(x > -1).all() * 2])
    with mock.patch.object(graph._debug, "say") as say:
        for count in (3, 4, 5):
            assert graph(torch.ones(6).where(torch.arange(6) < count, 0)).tolist() == [3] * count
    assert plans(graph) == 2 and "fixed sizes" not in str(say.mock_calls)


def test_bincount_refuses_a_negative_number():
    with pytest.raises(RuntimeError, match="no negative number"):
        graph_of(lambda x: x.bincount())(torch.tensor([2, -1]))
