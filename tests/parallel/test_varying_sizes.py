"""In every layout, batches of changing sizes share a plan, and give plain PyTorch's numbers."""

import copy

import pytest
import torch
from devices import device_type, on_every_device
from layouts import Settings, Transformer, token_batches, token_loss, train_both
from torch.testing import assert_close
from training import S, Train, assert_same_state, sgd, train_plain, whole

import braidflow as flow

pytestmark = on_every_device

# Among them are the model's width, and its numbers of heads, words and hidden units.
LENGTHS = [(6, length) for length in (5, 9, 12, 3, 11, 2, 7, 4, 16)]
ROWS_TOO = [(6, 5), (9, 8), (2, 3), (3, 12), (12, 7), (4, 4), (7, 2)]
CASES = {
    "data and ZeRO-3": ({"data": 2, "zero": 3}, ROWS_TOO),
    "tensor": ({"tensor": 2}, ROWS_TOO),
    "sequence": ({"tensor": 2, "sequence": True}, LENGTHS),
    "pipeline": ({"pipeline": 2, "accumulate": 4, "recompute": True, "layers": 2}, LENGTHS),
}


def train_on(settings, shapes):
    torch.manual_seed(1)
    batches = [token_batches(rows, 1, length)[0] for rows, length in shapes]
    graph = train_both(Settings(**{"layers": 1} | settings), batches=batches)
    return [step.free.guards for step in graph._cache._steps]


@pytest.mark.parametrize("case", CASES)
def test_one_plan_serves_all_sizes(two_ranks, case):
    for guards in two_ranks(train_on, *CASES[case]):
        assert len(guards) == 2, guards


def train_searched(memory_limit):
    torch.manual_seed(0)
    model, mesh = Transformer(layers=1), flow.parallel.Mesh(device_type(), data=2)
    batches = [token_batches(5, 1, length)[0] for length in (4, 9, 7, 3, 12, 11)]
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), token_loss, batches)
    graph = Train(flow.parallel.lay_out(model, mesh), sgd(model.parameters()), token_loss)
    graph.config.enable_auto_parallel(memory_limit=memory_limit)
    assert_close([whole(graph(*mesh.batch(batch))) for batch in batches], expected)
    assert_same_state(model, reference)
    return len(graph._called)


def test_a_searched_layout_serves_all_sizes_that_fit(two_ranks):
    # A GPU's memory is a limit by default.
    assert two_ranks(train_searched, None) == [3 if device_type() == "cuda" else 2] * 2
    assert two_ranks(train_searched, 1e9) == [3, 3]  # A length of 12 needs another search.


def everyone():
    return flow.placement.all(device_type())


def split(x, dim=0):
    return flow.to_global(x, everyone(), flow.sbp.broadcast).to_global(sbp=S(dim))


def reduce_uneven_and_empty_shards():
    def build(x):
        return x.mean(0), x.flatten().softmax(0), x.t().to_global(sbp=S(0)).var(1), x[1:].amax(0)

    def plain(x):
        return x.mean(0), x.flatten().softmax(0), x.t().var(1), x[1:].amax(0)

    graph = flow.nn.Graph.trace(build)
    torch.manual_seed(0)
    plans = []
    for shape in (7, 5), (8, 4), (9, 7), (4, 3), (6, 6), (2, 9), (2, 5), (3, 2):
        x = torch.randn(shape)
        assert_close([whole(result) for result in graph(split(x))], list(plain(x)))
        plans.append(len(graph._cache._steps))
    return plans


def test_uneven_and_empty_shards(three_ranks):
    for plans in three_ranks(reduce_uneven_and_empty_shards):
        assert plans[:5] == [1, 2, 2, 2, 2] and plans[5] == plans[6]  # Emptiness is a guard.


def branch_on_own_rows():
    def build(x):
        own = x.to_local()
        return x.sum(), own.sum() * (2 if own.shape[0] > 3 else 1)

    graph = flow.nn.Graph.trace(build)
    for rows in 10, 9, 7, 8, 6, 5, 7, 12:  # With 7, only the second rank's branch changes.
        total, own = graph(split(torch.ones(rows)))
        count = len(range(flow.env.get_rank(), rows, 2))
        assert (total.item(), own.item()) == (rows, count * (2 if count > 3 else 1))
    return len(graph._cache._steps)


def test_a_guard_that_fails_on_one_rank_compiles_on_all(two_ranks):
    first, second = two_ranks(branch_on_own_rows)
    assert first == second <= 5


def differ_in_length():
    graph = flow.nn.Graph.trace(lambda x: x.sum())
    for length in 4, 5, 6 + flow.env.get_rank():
        x = flow.ones(2, length, placement=everyone(), sbp=S(0))
        if length < 6:
            graph(x)
    with pytest.raises(flow.errors.RankError, match="varying sizes"):
        graph(x).item()


def test_ranks_that_differ_in_a_free_size_stop(two_ranks):
    try:
        two_ranks(differ_in_length)
    finally:
        two_ranks.close()
