"""`explain` and the layout search know what a mixture of experts computes and sends."""

import copy

import torch
from mixtures import TOP, WIDTH, WORDS, HandWritten
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, op_types, sgd, train_plain, whole

from braidflow.parallel import Mesh, lay_out, simulate


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def explained(rows, **axes):
    with simulate(4):
        mesh = Mesh("cpu", **axes)
        model = lay_out(HandWritten("inverse", count=8), mesh)
        graph = Train(model, sgd(model.parameters()), loss_of)
        return graph.explain(mesh.batch(torch.zeros(rows, 64, dtype=torch.int64))).data


def test_explain_counts_the_rows_that_travel_and_the_experts_that_stay():
    by_expert, by_data = explained(8, expert=4), explained(8, data=4)
    module = by_expert["modules"]["model.layers.0.experts"]
    assert not module["fallbacks"] and {each["kind"] for each in module["collectives"]} == {
        "all_to_all"
    }
    own = 2 * 64 * TOP * 4  # The bytes of one column of a rank's rows.
    sent = [8 * 8, own, *[own * WIDTH] * 4]  # The counts, the biases' ones, and the four trips.
    assert sorted(each["bytes"] for each in module["collectives"]) == [n * 3 // 4 for n in sent]
    whole_state, own_state = (
        each["stages"][0]["peak_by_kind"]["optimizer"] for each in (by_data, by_expert)
    )
    experts = sum(
        weight.nbytes for weight in HandWritten("inverse", count=8).layers[0].experts.parameters()
    )
    assert whole_state - own_state == experts * 3 // 4


def searched():
    torch.manual_seed(0)
    model, batches = HandWritten("inverse", count=4), [[torch.randint(WORDS, (6, 5))]] * 2
    reference, mesh = copy.deepcopy(model), Mesh("cpu", expert=2)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    graph = Train(lay_out(model, mesh), sgd(model.parameters()), loss_of)
    graph.config.enable_auto_parallel()
    assert_close([whole(graph(*mesh.batch(batch))) for batch in batches], expected)
    assert_same_state(model, reference)
    assert model.layers[0].experts.up.sbp == (S(0),) and "sort" not in op_types(graph)


def test_a_searched_layout_gives_the_numbers_of_one_process(two_ranks):
    two_ranks(searched)
