"""Each rank computes only its shard of a deferred model, and the values never change."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from deferred_models import built, is_deferred, tensors
from devices import device_type, on_every_device
from torch.testing import assert_close
from training import B, P, S, Train, everyone, sgd, spread, train_plain, whole

import braidflow as flow
from braidflow._tensor import formulas, global_tensor
from braidflow._tensor.layout.layout import Layout, Split
from braidflow._tensor.moving import move_in_place

pytestmark = on_every_device


def values(model):
    return {name: whole(tensor) for name, tensor in tensors(model).items()}


def every_layout():
    expected, rank = values(built()), flow.env.get_rank()
    grid, three = (
        flow.placement(device_type(), [[0, 1], [2, 3]]),
        flow.placement(device_type(), [0, 3, 1]),
    )
    for route in (
        [(everyone(), S(0))],
        [(everyone(), B), (everyone(), S(0))],
        [(three, S(0)), (grid, [B, S(0)])],
        [(grid, [S(0), S(0)]), (flow.placement(device_type(), [2]), B)],
    ):
        model = built(seed=rank)  # The first rank's draws count.
        for placement, sbp in route:
            flow.to_global(model, placement, sbp)
        assert is_deferred(model) and model.head.weight is model.embedding.weight
        twin = copy.deepcopy(model)
        assert is_deferred(twin)
        assert_close([values(model), values(twin)], [expected] * 2, rtol=0, atol=0)
    assert_close(values(flow.to_global(built(), everyone(), P)), expected)
    model = built()
    move_in_place(model.embedding.weight, Layout(grid, [Split(1, outer=2), Split(0)]))
    assert is_deferred(model) and isinstance(model.head.weight, torch.nn.Parameter)
    assert_close(whole(model.head.weight), expected["embedding.weight"], rtol=0, atol=0)


def test_values_are_the_same_in_every_layout(four_ranks):
    four_ranks(every_layout)


def one_rank_acts_alone():
    rank, expected = flow.env.get_rank(), values(built())
    model = built()
    if rank == 0:
        model.old.data.add_(1)
    with torch.no_grad():
        model.shift.fill_(rank + 5)
    flow.to_global(model, everyone(), B)
    if rank == 1:
        model.head.weight.to_local().sum()
    flow.to_global(model, everyone(), S(0))
    expected |= {"old": expected["old"] + 1, "shift": torch.full((6,), 5.0)}
    assert_close(values(model), expected)


def test_ranks_that_differ_agree_on_the_first(four_ranks):
    four_ranks(one_rank_acts_alone)


def global_from_the_start():
    made = []
    for sbp in B, S(0), S(1):
        x = built(lambda sbp=sbp: flow.randn(5, 7, placement=everyone(), sbp=sbp)).mul_(2)
        assert not x.is_determined
        made.append(whole(x))
    assert_close(made, [whole(built(lambda: torch.randn(5, 7))) * 2] * 3)
    inside = built(lambda: flow.nn.Linear(5, 7).to_global(everyone(), S(0)))
    assert is_deferred(inside)
    assert_close(values(inside), values(built(lambda: flow.nn.Linear(5, 7))))
    with pytest.raises(RuntimeError, match="mix local and global"):
        x + built(lambda: torch.ones(7, requires_grad=True))
    weight = built(lambda: torch.nn.Parameter(torch.ones(5)))
    (weight.to_global(everyone(), S(0)) * 3).sum().backward()
    assert weight.grad.tolist() == [3] * 5
    used = built(lambda: flow.nn.Linear(5, 7))
    used(flow.ones(5)).sum().backward()
    assert used.to_global(everyone(), S(0)).bias.grad.tolist() == [1] * 7


def test_global_creation_and_gradients(four_ranks):
    four_ranks(global_from_the_start)


@contextlib.contextmanager
def computed_shards():
    with mock.patch.object(global_tensor, "evaluate", wraps=formulas.evaluate) as evaluate:
        yield lambda: sum(formulas.regions.size_of(call.args[1]) for call in evaluate.mock_calls)


def stack():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))


def loss_of(model, x):
    return model(x).square().mean()


def train(setting):
    model, reference = built(stack), built(stack)
    x = torch.randn(7, 64)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, [[x]] * 3)
    with computed_shards() as elements:
        flow.to_global(model, everyone(), B)
        graph = Train(model, sgd(model.parameters()), loss_of)
        if setting == "zero":
            graph.config.enable_zero(True, stage=3, shard_min_size=1)
        else:
            for stage in range(4):
                graph.model[stage].config.set_stage(stage, flow.placement(device_type(), [stage]))
        losses = [whole(graph(spread(x, S(0) if setting == "zero" else B))) for _ in range(3)]
        assert elements() == 64 * 64
    assert_close(losses, [*map(whole, expected)])
    assert_close(values(model), values(reference))


@pytest.mark.parametrize("setting", ["zero", "pipeline"])
def test_a_graph_moves_variables_before_they_exist(four_ranks, setting):
    four_ranks(train, setting)
