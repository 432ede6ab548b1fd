"""A small step sends its count of labels with the gradients, where backward is provably linear."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from devices import on_every_device
from torch import nn
from torch.testing import assert_close
from training import S, assert_trains_like_pytorch, collectives, everyone, spread, whole

import braidflow as flow
from braidflow._compiler.passes import label_counts
from braidflow._compiler.runtime import binding
from braidflow._tensor.comm import health

ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, lambda: nn.Softmax(1)]


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.05, 0.05)


def mean(model, x, labels):
    return F.cross_entropy(model(x), labels)


def summed(model, x, labels):
    return F.cross_entropy(model(x), labels, reduction="sum") / 7


def hooked(model, x, labels):
    (logits := model(x)).register_hook(lambda grad: grad + 0.01)
    return F.cross_entropy(logits, labels)


OTHER_LOSSES = {
    "custom backward": lambda model, x, y: F.cross_entropy(Clamped.apply(model(x)), y),
    "hook": hooked,
    "penalty": lambda model, x, y: mean(model, x, y) + model[0].weight.square().sum(),
    "square": lambda model, x, y: mean(model, x, y).square(),
    "class weights": lambda model, x, y: F.cross_entropy(model(x), y, torch.full((3,), 0.01)),
    "two losses": lambda model, x, y: mean(model, x, y) + mean(model, 2 * x, y.clamp(min=0)),
}


def train(rows, name=None, width=5):
    torch.manual_seed(rows)
    layers = [each for make in ACTIVATIONS for each in (nn.Linear(width, width), make())]
    model = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, 3))
    batches = [(torch.randn(rows, width), torch.randint(3, (rows,))) for _ in range(3)]
    batches[0][1][1:] = -100  # Only the first rank has a label.
    if name is None:
        batches[1][1][:] = -100  # The loss is NaN, and the gradients are zero.
    loss_of = summed if name == "summed" else OTHER_LOSSES.get(name, mean)
    options = {"equal_nan": True, "rtol": 1e-4, "atol": 1e-5}
    graph = assert_trains_like_pytorch(model, loss_of, batches, parallel=True, **options)
    return len(collectives(graph))


@on_every_device
@pytest.mark.parametrize("rows", [2, 7])
def test_a_mean_loss_takes_one_collective(three_ranks, rows):
    assert three_ranks(train, rows) == [1] * 3


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_any_other_loss_has_its_count_before_backward(two_ranks, name):
    assert min(two_ranks(train, 7, name)) > 1


def test_so_has_a_large_step(two_ranks):
    assert label_counts.MOST_BYTES < 4 * 7 * 100**2
    assert two_ranks(train, 7, None, 100) == [2] * 2


def test_a_summed_loss_sends_no_count(two_ranks):
    assert two_ranks(train, 7, "summed") == [1] * 2


def accumulate_in_turn():
    """Each rank sends its term of the loss only when the one before it has sent its own."""
    torch.manual_seed(0)
    model, x, labels = nn.Linear(5, 3), torch.randn(7, 5), torch.randint(3, (7,))
    expected, me, start = summed(model, x, labels), flow.env.get_rank(), binding._start_loss_sum

    def in_turn(*arguments):
        if me:
            health.hear(f"has sent its loss/{me - 1}", me - 1)
        wait = start(*arguments)
        health.tell(f"has sent its loss/{me}", "")
        return wait

    def step(*batch):
        (loss := summed(model, *batch)).backward()
        return loss

    flow.to_global(model, everyone(), flow.sbp.broadcast)
    graph = flow.nn.Graph.trace(step)
    graph.config._set("accumulation", leaves_partial_sums=True)
    with mock.patch.object(binding, "_start_loss_sum", side_effect=in_turn) as started:
        assert_close(whole(graph(spread(x, S(0)), spread(labels, S(0)))), expected)
    return started.call_count


def test_backward_does_not_wait_for_a_loss_that_is_only_returned(three_ranks):
    assert three_ranks(accumulate_in_turn) == [1] * 3
