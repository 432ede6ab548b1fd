"""Grouped products and the sort around them, in any layout and in forms that only look alike."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from rule_checks import Apply, check, laid_out, with_gradients
from torch.testing import assert_close
from training import B, P, S, op_types, whole

import braidflow as flow
from braidflow._tensor import routing
from braidflow._tensor.routed_ops import ROUTED_MM, ROUTED_OUTER
from braidflow.errors import ShapeError

TOKENS, WIDTH, EXPERTS = 7, 4, 3


def in_all_layouts():
    """The fifth expert has no row, and one row has no expert."""
    torch.manual_seed(0)
    x, weight, grad = torch.randn(8, 4), torch.randn(5, 4, 2), torch.randn(8, 2)
    ids = torch.tensor([3, 0, 5, 1, 3, 3, 2, 0])
    picks = F.one_hot(ids, 6)[:, :5].float()
    expected = torch.einsum("ne,nk,ekm->nm", picks, x, weight)
    expected_outer = torch.einsum("ne,nk,nm->ekm", picks, x, grad)
    for rows, experts in itertools.product((B, P, S(0), S(1)), (B, P, S(0), S(1), S(2))):
        a, g, w = laid_out(x, rows), laid_out(grad, rows), laid_out(weight, experts)
        by = laid_out(ids, S(0) if rows == S(0) else B)
        product, outer = ROUTED_MM(a, w, by), ROUTED_OUTER(a, g, by, 5, w)
        assert_close([whole(product), whole(outer)], [expected, expected_outer])
        if rows == experts == S(0):
            assert product.sbp == outer.sbp == (S(0),)


def test_every_signature_gives_the_whole_result(three_ranks):
    three_ranks(in_all_layouts)


def _offsets(counts):
    return counts.cumsum(0).int()


def _tally(ids):
    return ids.new_zeros(EXPERTS).index_add(0, ids, torch.ones_like(ids))


# In each table, the first entries are what a mixture does. The others must not pass for them.
SORTS = [
    lambda ids: ids.argsort(stable=True),
    lambda ids: ids.argsort(descending=True, stable=True),
]
OFFSETS = [
    lambda ids: _offsets(_tally(ids)),
    lambda ids: _offsets(torch.histc(ids.float(), EXPERTS, 0, EXPERTS - 1)),
    lambda ids: _offsets(torch.histc(ids.float(), EXPERTS, 0, 2 * EXPERTS)),
    lambda ids: _offsets(_tally(EXPERTS - 1 - ids)),
    lambda ids: _offsets(_tally(ids).flip(0)),
]
TOKENS_OF = [
    lambda order: order // 2,
    lambda order: torch.arange(TOKENS)[:, None].repeat(1, 2).view(-1)[order],
    lambda order: torch.arange(TOKENS).repeat(2)[order],
    lambda order: order // 3,
    lambda order: (order // 2).flip(0),
]
BETWEEN = [
    lambda h, bias, ids: h.tanh() + bias[ids],
    lambda h, bias, ids: F.layer_norm(h, (WIDTH,), bias[0]),
    lambda h, bias, ids: h + bias[EXPERTS - 1 - ids],
    lambda h, bias, ids: h.softmax(0) + h.mean(0),
    lambda h, bias, ids: h * torch.arange(len(h))[:, None],
    lambda h, bias, ids: torch.cat([h[3:], h[:3]]),
]
BACK = [
    lambda y, order, tokens, x: x.index_add(0, tokens, y),
    lambda y, order, tokens, x: y[torch.empty_like(order).scatter(0, order, torch.arange(len(y)))],
    lambda y, order, tokens, x: y[order],
    lambda y, order, tokens, x: y[order.argsort(descending=True)],
    lambda y, order, tokens, x: x.index_add(0, tokens, y, alpha=2),
    lambda y, order, tokens, x: y.index_copy(0, order.argsort(), y),
]
TABLES, USUAL = (SORTS, OFFSETS, TOKENS_OF, BETWEEN, BACK), (1, 2, 2, 2, 2)


def program(picks):
    sort, offsets, tokens_of, between, back = (t[i] for t, i in zip(TABLES, picks, strict=True))

    def mixture(x, weight, bias, ids):
        tokens, ends = tokens_of(order := sort(ids)), offsets(ids)
        hidden = between(F.grouped_mm(x[tokens], weight, offs=ends), bias, ids[order])
        return back(F.grouped_mm(hidden, weight.mT, offs=ends), order, tokens, x) / 8

    return mixture


def operands():
    torch.manual_seed(0)
    floats = torch.randn(TOKENS, WIDTH), torch.randn(EXPERTS, WIDTH, WIDTH) / 2
    return [*floats, torch.randn(EXPERTS, WIDTH), torch.randint(EXPERTS, (2 * TOKENS,))]


def variations():
    """Each entry once, beside usual ones that are drawn at random."""
    draw = random.Random(0)
    for at, table in enumerate(TABLES):
        for entry in range(len(table)):
            yield tuple(entry if i == at else draw.randrange(n) for i, n in enumerate(USUAL))


@pytest.mark.parametrize("picks", sorted(set(variations())), ids=str)
def test_a_sort_goes_only_where_that_is_proved(picks):
    function = with_gradients(program(picks))
    found = (graph := Apply(function))(*operands())
    assert_close(list(map(whole, found)), function(*operands()))
    is_usual = all(pick < count for pick, count in zip(picks, USUAL, strict=True))
    assert "sort" not in op_types(graph) or not is_usual


def split_variations():
    for picks in random.Random(1).sample(sorted(set(variations())), 5):
        check(program(picks), operands(), [S(0)] * 4, "graph")


def test_any_variation_is_right_with_split_rows_and_experts(two_ranks):
    two_ranks(split_variations)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_each_form_of_a_grouped_product(has_kernel):
    """The CPU has a grouped kernel too, so it can stand in for that of a GPU."""
    torch.manual_seed(0)
    x, weight, ends = torch.randn(12, 8), torch.randn(3, 8, 4), torch.tensor([4, 4, 12]).int()

    @with_gradients
    def forms(x, weight, ends):
        return (
            F.grouped_mm(x, weight, offs=ends),
            F.grouped_mm(weight.mT, x.t(), offs=ends),
            F.grouped_mm(x.t(), x, offs=ends),
            F.grouped_mm(weight.mT, weight),
        )

    with mock.patch.object(routing, "_has_grouped_kernel", return_value=has_kernel):
        found = Apply(forms)(x, weight, ends)
    assert_close(list(map(whole, found)), forms(x, weight, ends), rtol=1e-4, atol=1e-3)


def test_bad_operands_are_refused():
    x, weight = flow.ones(4, 4), flow.ones(3, 4, 4)
    graph = Apply(lambda x, weight, ends: F.grouped_mm(x, weight, offs=ends))
    with pytest.raises(ShapeError, match="one offset a group"):
        graph(x, weight, torch.tensor([2, 4]).int())
    with pytest.raises(ShapeError, match="one dtype"):
        graph(x.bfloat16(), weight, torch.tensor([1, 2, 4]).int())
    with pytest.raises(RuntimeError, match="an expert's number is negative"):
        ROUTED_MM(x, weight, torch.tensor([0, -1, 1, 2]))
